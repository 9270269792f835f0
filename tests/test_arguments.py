import os
import subprocess
import sys

import pytest

from extractor import InputError
from tests.samples import PARCEL, PASSWORD, tool_use


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("after", lambda memory: memory.submit(PARCEL, after=float("inf"))),
        ("after", lambda memory: memory.submit(PARCEL, after=float("nan"))),
        ("after", lambda memory: memory.submit(PARCEL, after="10m")),
        ("k", lambda memory: memory.recall("parcel", k=1.5)),
        ("k", lambda memory: memory.recall("parcel", k=None)),
        ("limit", lambda memory: memory.list(limit="3")),
        ("offset", lambda memory: memory.list(offset=-1)),
        ("limit", lambda memory: memory.preview(2.5)),
        ("max_cost", lambda memory: memory.extract_many([], max_cost=float("nan"))),
        ("helpful", lambda memory: memory.feedback("e-1", "no")),
        ("episode_id", lambda memory: memory.get(memory.extract(PARCEL).episodes[0])),
        ("tags", lambda memory: memory.count(tags=7)),
        ("matching", lambda memory: memory.list(matching=" ")),
    ],
)
def test_a_wrong_argument_is_named(make, name, call):
    with pytest.raises(InputError, match=f"^{name}"):
        call(make())


@pytest.mark.parametrize(
    "named",
    [
        {"user": None, "scope": "shop"},
        {"conversation_id": None, "scope": "shop"},
        {"user": "u1", "scope": None},
    ],
)
def test_a_variable_that_is_none_does_not_widen_a_forget(make, named):
    memory = make()
    memory.extract(PARCEL, scope="shop", user="u1")
    with pytest.raises(InputError, match="is None"):
        memory.forget(**named)
    assert memory.count(scope="shop") == 1
    assert memory.forget(scope="shop").episodes == 1


def test_a_listing_matches_a_whole_phrase_or_tool_name(memory):
    for tool in ("send_label", "send_label_v2"):
        memory.extract([PARCEL[0], *tool_use(tool, "done"), *PARCEL[1:]], conversation_id=tool)
    memory.extract(
        [("user", "返品は30日以内ですか? Within 130 days?"), *PASSWORD[1:]], conversation_id="days"
    )

    def found(phrase):
        return [episode.conversation_id for episode in memory.list(matching=phrase)]

    assert found("SEND_LABEL") == ["send_label"]
    assert found("within  130 days") == found("30日以内") == ["days"]
    assert found("30 days") == found("takeaway") == []


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full", "--json >/dev/full", ">&-"])
def test_output_that_cannot_be_written_gives_one_line(make, tmp_path, redirection):
    make().extract(PARCEL)
    command = f'"$0" -m extractor list --db "$1" {redirection}'
    done = subprocess.run(
        ["sh", "-c", command, sys.executable, tmp_path / "db"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "output" in done.stderr.splitlines()[-1]
