"""The reference pages and published schemas, made from the code. `make reference` writes them."""

import inspect
import json
import re

import typer

import extractor
from extractor import arguments, readers, testing
from extractor.cli import application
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
KEYWORD_GROUPS = {
    "`**about`": arguments.About,
    "`**where` of `recall`": arguments.Where,
    "`**where` elsewhere": arguments.Listing,
}
# LangChain calls the methods of these, so a user needs only their constructors.
CONSTRUCTOR_ONLY = {
    "EpisodeMiddleware": extractor.EpisodeMiddleware,
    "EpisodeExampleSelector": extractor.EpisodeExampleSelector,
    "extractor.testing.ScriptedModel": testing.ScriptedModel,
}
RECORDS = "Episode StoredEpisode Report Summary Transcript Message ToolCall Lesson Preference".split()
RETURNED = [
    *(episode.Hit, episode.Step, episode.Quote, base.Link, report.Usage, conversation.Conversation),
    *(report.MemoryStatus, report.Preview, report.Removed, report.Imported),
    *(knowledge.Consolidation, knowledge.TaskLog, knowledge.TaskEntry),
    *(moments.Takeaway, moments.Miss, moments.NextStep, moments.Fix, moments.Caution),
]
BOOKKEEPING = {"version", "content_hash", "crashes", "prompt_version", "redaction_version", "sealed"}


def _option(parameter):
    """A parameter's row in its command's table."""
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.param_type_name == "argument":
        names = parameter.metavar or names.upper()
    default = f" Default: {parameter.default}." if parameter.default not in (None, False, "", (), []) else ""
    return f"| `{names}` | {parameter.help or ''}{default} |"


def _in_code_font(names):
    return ", ".join(f"`{name}`" for name in names)


def cli_page():
    commands = typer.main.get_command(application()).commands
    in_every_command = set.intersection(*({p.name for p in command.params} for command in commands.values()))
    lines = [
        "# Command line",
        "",
        f"{NOTICE} Every command takes `--db`, and all but `hook` take `--json`. "
        "See also [settings](settings.md).",
    ]
    rows_above = set()
    for name, command in commands.items():
        rows = []
        repeated = []
        for parameter in command.params:
            if parameter.name in in_every_command:
                continue
            row = _option(parameter)
            if parameter.param_type_name == "option" and row in rows_above:
                repeated.append(parameter.opts[0])
            else:
                rows.append(row)
        rows_above.update(rows)
        lines += ["", f"## {name}", "", command.help]
        if rows:
            lines += ["", "| Option | Meaning |", "|---|---|", *rows]
        if repeated:
            lines += ["", f"As above: {_in_code_font(repeated)}."]
    return "\n".join(lines) + "\n"


def _signature(function):
    """The parameters and their defaults, without `self` or types."""
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<class '.*?(\w+)'>", r"\1", text).replace("datetime.", "").replace("Ellipsis", "...")


def _docstring(thing):
    """Its prose on one line, and a line for each of its `Args:` and `Raises:`."""
    prose, *sections = re.split(r"\n(Args|Raises):\n", inspect.getdoc(thing) or "")
    items = [
        f"- {'Raises ' * (heading == 'Raises')}`{name}`: {' '.join(text.split())}"
        for heading, body in zip(sections[::2], sections[1::2], strict=True)
        for name, text in re.findall(r"(?m)^    (\w+):(.*(?:\n {8}.*)*)", body)
    ]
    return " ".join(prose.split()), items


def _entry(name, thing):
    """A list item for a function, a method or a property."""
    call = "" if isinstance(thing, property) else _signature(thing)
    prose, items = _docstring(thing)
    return "\n  ".join([f"- `{name}{call}` {prose}".rstrip(), *items])


def _constructor(cls):
    prose, items = _docstring(cls)
    return [f"`{cls.__name__}{_signature(cls.__init__)}`", "", prose, *([""] * bool(items)), *items]


def _class_section(title, cls):
    lines = ["", f"## {title}", ""]
    if cls in (extractor.EpisodeManager, extractor.ConversationTracker):
        lines += [*_constructor(cls), ""]
    twins = []
    for name, member in vars(cls).items():
        if name.startswith("_"):
            continue
        if inspect.iscoroutinefunction(member):
            twins.append(name)
        elif callable(member) or isinstance(member, property):
            lines.append(_entry(name, member))
    if twins:
        lines += ["", f"Async twins: {_in_code_font(twins)}."]
    return lines


def _returned(record):
    """A record's row in the table of those that are only ever returned."""
    if record is episode.Hit:
        own = [name for name in record.model_fields if name not in episode.StoredEpisode.model_fields]
        fields = ["those of `StoredEpisode`", *own]
    else:
        fields = [name for name in record.model_fields if name not in BOOKKEEPING]
    return f"| {record.__name__} | {', '.join(fields)} |"


def api_page():
    lines = [
        "# Python API",
        "",
        f"{NOTICE} Names come from `extractor` unless a module is given; what no page shows is private.",
    ]
    for title, cls in CLASSES.items():
        lines += _class_section(title, cls)
    lines += ["", "## Keyword groups", ""]
    for title, group in KEYWORD_GROUPS.items():
        lines.append(f"- {title}: {_in_code_font(group.__annotations__)}. {group.__doc__}")
    for title, cls in CONSTRUCTOR_ONLY.items():
        lines += ["", f"## {title}", "", *_constructor(cls)]
    lines += ["", "## Functions", "", _entry("create_search_tool", extractor.create_search_tool)]
    lines.append(f"- `extractor.readers` has {_in_code_font(readers.__all__)}; see [formats](formats.md).")
    lines += ["", "## Records", "", "| Record | Fields |", "|---|---|"]
    lines += [f"| `{name}` | {', '.join(getattr(extractor, name).model_fields)} |" for name in RECORDS]
    lines += ["", "These are only ever returned, so read their fields and do not import them:"]
    lines += ["", "| Record | Fields |", "|---|---|", *map(_returned, RETURNED)]
    error_tree = extractor.errors.__doc__.split("\n\n")[1].rstrip()
    lines += ["", "## Errors", "", "```text", error_tree, "```"]
    return "\n".join(lines) + "\n"


def generated():
    """The text of each generated file, by its path in the repository."""
    schemas = {"transcript": extractor.Transcript, "stored-episode": extractor.StoredEpisode}
    files = {
        f"schemas/{name}.schema.json": json.dumps(model.model_json_schema(), indent=2) + "\n"
        for name, model in schemas.items()
    }
    return files | {"docs/cli.md": cli_page(), "docs/api.md": api_page()}


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text, encoding="utf-8")
