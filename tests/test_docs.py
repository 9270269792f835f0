"""Everything that we tell people to run, runs. Groq is a loopback stand-in."""

import importlib
import re
import runpy
import shutil

import pytest

import extractor
from tests.reference import generated
from tests.samples import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def as_a_user(groq, tmp_path, monkeypatch):
    """An empty folder; managers and middleware that a script leaves open are closed afterwards."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "fixtures/formats", "logs")
    opened = []
    for cls in (extractor.EpisodeManager, extractor.EpisodeMiddleware, extractor.ConversationTracker):

        def init(self, *arguments, _init=cls.__init__, **keywords):
            _init(self, *arguments, **keywords)
            opened.append(self)

        monkeypatch.setattr(cls, "__init__", init)
    yield groq
    for thing in reversed(opened):
        thing.close()


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, as_a_user, caplog):
    names = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("name", ["agent_with_middleware", "state_graph", "groq_loop", "demo"])
def test_an_example_puts_what_it_learnt_into_its_last_prompt(name, as_a_user):
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")
    answering = [request for request in as_a_user.requests if "response_format" not in request]
    assert "\nExample (" in answering[-1]["messages"][0]["content"]


def test_the_task_recorder_avoids_its_mistake_the_second_time(as_a_user, capsys):
    runpy.run_path(ROOT / "examples/task_recorder.py", run_name="__main__")
    first, second, _ = capsys.readouterr().out.splitlines()
    assert "as utf-8'" in first
    assert "as utf-8'" not in second
    assert not as_a_user.requests


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py")))
def test_a_benchmark_can_be_imported(name):
    """Benchmarks are too slow to run here, but they use private names, which may move."""
    importlib.import_module(f"benchmarks.{name}")


def test_the_reference_matches_the_code():
    stale = [path for path, text in generated().items() if (ROOT / path).read_text(encoding="utf-8") != text]
    assert not stale, "run `make reference`, and check that no public name was removed or changed"


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []


def test_the_public_names():
    assert " ".join(extractor.__all__) == (
        "ConflictError "
        "ConversationTracker Episode EpisodeExampleSelector EpisodeManager EpisodeMiddleware ExtractorError "
        "Guidance InputError Lesson Message ModelError NotFoundError PausedError Preference Recall Report "
        "SetupError StorageError StoredEpisode Summary TooLargeError ToolCall Transcript create_search_tool"
    )
    assert all(getattr(extractor, name).__name__ == name for name in extractor.__all__)


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    assert len(names) > 20
    assert [name for name in names if not any((ROOT / "extractor").rglob(name))] == []
