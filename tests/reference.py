"""The reference pages and published schemas, made from the code. `make reference` writes them."""

import inspect
import json
import re

import typer

import extractor
from extractor import arguments, readers, testing
from extractor.cli import app
from extractor.jobs.worker import Worker
from extractor.learning.lessons import Lessons
from extractor.learning.preferences import Preferences
from extractor.learning.tasks import Task
from extractor.records import base, conversation, episode, knowledge, moments, report
from tests.samples import ROOT

NOTICE = "Made from the code by `make reference`."
CLASSES = {
    "EpisodeManager": extractor.EpisodeManager,
    "Recall": extractor.Recall,
    "ConversationTracker": extractor.ConversationTracker,
    "Guidance": extractor.Guidance,
    "memory.lessons": Lessons,
    "memory.preferences": Preferences,
    "memory.task(...)": Task,
    "memory.worker()": Worker,
}
RECORDS = "Episode StoredEpisode Report Summary Transcript Message ToolCall Lesson Preference".split()
RETURNED = [
    *(episode.Hit, episode.Step, episode.Quote, base.Link, report.Usage, conversation.Conversation),
    *(report.MemoryStatus, report.Preview, report.Removed, report.Imported),
    *(knowledge.Consolidation, knowledge.TaskLog, knowledge.TaskEntry),
    *(moments.NextStep, moments.Fix, moments.Caution),
]
BOOKKEEPING = {"version", "content_hash", "crashes", "prompt_version", "redaction_version", "sealed"}


def _option(parameter):
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    is_argument = parameter.param_type_name == "argument"
    default = f" Default: {parameter.default}." if parameter.default not in (None, False, "", (), []) else ""
    return (
        f"| `{(parameter.metavar or names.upper()) if is_argument else names}` | "
        f"{parameter.help or ''}{default} |"
    )


def cli_page():
    commands = typer.main.get_command(app).commands
    every = set.intersection(*({p.name for p in command.params} for command in commands.values()))
    lines = [
        "# Command line",
        "",
        f"{NOTICE} Every command takes `--db` and `--json`; see also [settings](settings.md).",
    ]
    described = {}
    for name, command in commands.items():
        rows, shared = [], []
        for parameter in command.params:
            row = _option(parameter)
            if parameter.name not in every:
                is_shared = parameter.param_type_name == "option" and described.setdefault(row, name) != name
                shared.append(f"`{parameter.opts[0]}`") if is_shared else rows.append(row)
        lines += ["", f"## {name}", "", command.help]
        lines += ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []
        lines += ["", f"As above: {', '.join(shared)}."] if shared else []
    return "\n".join(lines) + "\n"


def _signature(function):
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<class '.*?(\w+)'>", r"\1", text).replace("datetime.", "")


def _entry(name, thing):
    call = "" if isinstance(thing, property) else _signature(thing)
    return f"- `{name}{call}` {' '.join((thing.__doc__ or '').split())}".rstrip()


def _described(name, cls):
    doc = inspect.getdoc(cls) or ""
    doc = re.sub(r"\n {8}", " ", doc.replace("Args:\n", ""))
    return [f"`{name}{_signature(cls.__init__)}`", "", re.sub(r"(?m)^    (\w+):", r"- `\1`:", doc)]


def _returned(record):
    is_hit = record is episode.Hit
    left_out = episode.StoredEpisode.model_fields if is_hit else BOOKKEEPING
    fields = ", ".join(name for name in record.model_fields if name not in left_out)
    return f"| {record.__name__} | {'those of `StoredEpisode`, ' * is_hit}{fields} |"


def api_page():
    lines = [
        "# Python API",
        "",
        f"{NOTICE} Names come from `extractor` unless a module is given; anything else is private.",
    ]
    for title, cls in CLASSES.items():
        lines += ["", f"## {title}", ""]
        lines += (
            [*_described(title, cls), ""]
            if cls in (extractor.EpisodeManager, extractor.ConversationTracker)
            else []
        )
        members = {
            n: m for n, m in vars(cls).items() if n[0] != "_" and (callable(m) or isinstance(m, property))
        }
        twins = [name for name, member in members.items() if inspect.iscoroutinefunction(member)]
        lines += [_entry(name, member) for name, member in members.items() if name not in twins]
        lines += ["", f"Async twins: {', '.join(f'`{name}`' for name in twins)}."] if twins else []
    lines += ["", "## Keyword groups", ""]
    groups = {
        "`**about`": arguments.About,
        "`**where` of `recall`": arguments.Where,
        "`**where` elsewhere": arguments.Listing,
    }
    lines += [
        f"- {title}: {', '.join(f'`{key}`' for key in group.__annotations__)}. {group.__doc__}"
        for title, group in groups.items()
    ]
    for cls in (extractor.EpisodeMiddleware, extractor.EpisodeExampleSelector, testing.ScriptedModel):
        name = f"{'extractor.testing.' * (cls is testing.ScriptedModel)}{cls.__name__}"
        lines += ["", f"## {name}", "", *_described(cls.__name__, cls)]
    lines += ["", "## Functions", "", _entry("create_search_tool", extractor.create_search_tool)]
    lines += [
        f"- `extractor.readers` has {', '.join(f'`{name}`' for name in readers.__all__)}; see "
        "[formats](formats.md)."
    ]
    lines += ["", "## Records", "", "| Record | Fields |", "|---|---|"]
    lines += [f"| `{name}` | {', '.join(getattr(extractor, name).model_fields)} |" for name in RECORDS]
    lines += ["", "These are only ever returned, so read their fields and do not import them:"]
    lines += ["", "| Record | Fields |", "|---|---|", *map(_returned, RETURNED)]
    lines += ["", "## Errors", "", "```text", extractor.errors.__doc__.split("\n\n")[1].rstrip(), "```"]
    return "\n".join(lines) + "\n"


def generated():
    schemas = {"transcript": extractor.Transcript, "stored-episode": extractor.StoredEpisode}
    files = {
        f"schemas/{name}.schema.json": json.dumps(model.model_json_schema(), indent=2) + "\n"
        for name, model in schemas.items()
    }
    return files | {"docs/cli.md": cli_page(), "docs/api.md": api_page()}


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text, encoding="utf-8")
