"""An evaluation as sentences and tables, and as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import NamedTuple

from extractor.evaluation.results import Evaluation, TurnResult
from extractor.text.strings import count

_NAMES = {"none": "No examples", "random": "Random episodes", "recalled": "Recalled episodes"}

Row = tuple[str, ...]


class Table(NamedTuple):
    """A table for the terminal or the page. The columns from `wrap_from` on hold prose."""

    title: str
    headings: Row
    rows: list[Row]
    wrap_from: int | None = None


def description(found: Evaluation) -> list[str]:
    """What was tested, and what could make the figures mislead."""
    if not found.turns:
        return []
    how = f"replayed with {found.model}" if found.settings.mode == "replay" else "tested with no model"
    return [
        f"{count(found.turns, 'turn')} {how}; something was recalled for {found.turns_with_recall}.",
        f"The memory holds {count(found.remembered, 'conversation')}, written by {found.memory_model}.",
        f"{found.turns_with_user} of the turns have a user; sharing is {found.settings.sharing}."
        if found.turns_with_user
        else "No turn has a user. In a memory with users, details would be withheld from others.",
        *(f"{count(number, 'turn')} left out: {why}" for why, number in found.left_out.items()),
    ]


def tables(found: Evaluation) -> list[Table]:
    figure = "Score, 0 to 1" if found.settings.mode == "replay" else "Held the next step"
    added = {str(arm): f"{tokens:.0f}" for arm, tokens in found.tokens_added.items()}
    scores: list[Row] = []
    for name, interval in found.intervals.items():
        form = ".3f" if name in added else "+.3f"
        span = f"{interval.low:{form}} to {interval.high:{form}}"
        scores.append((_name(name), f"{interval.mean:{form}}", span, added.get(name, "")))
    kinds = [
        (_name(kind), str(some["turns"]), *(f"{score:.3f}" for score in some["scores"].values()))
        for kind, some in found.by_kind.items()
        if len(found.by_kind) > 1
    ]
    answers = ("Gain", "After", "The agent", "With no examples", "With recalled ones")
    missed: list[Row] = [(str(t.message), t.asked, t.actual, t.answers["recalled"]) for t in found.missed]
    every = [
        Table("", ("", figure, "95% interval", "Tokens added"), scores),
        Table("By kind of step", ("", "Turns", *map(_name, found.scores)), kinds),
        Table("The next steps that recall suggested", ("", "Share of turns"), _figures(found.suggestions)),
        Table("Helped most", answers, _answers(found.helped), wrap_from=1),
        Table("Hurt most", answers, _answers(found.hurt), wrap_from=1),
        Table("Some misses", ("Message", "After", "The agent", "First suggestion"), missed, wrap_from=1),
        Table("Outcome judgements", ("Against the labels", ""), _figures(found.outcomes)),
    ]
    return [table for table in every if table.rows]


def as_html(found: Evaluation) -> str:
    parts = [f"<p class=verdict>{escape(found.verdict)}</p><p>{escape(' '.join(description(found)))}</p>"]
    for arm in found.scores:
        parts.append(f"<label>{_name(arm)}<meter value={found.intervals[arm].mean:.3f}></meter></label>")
    for table in tables(found):
        rows = [_html_row("th", table.headings), *(_html_row("td", row) for row in table.rows)]
        parts.append(f"<table><caption>{table.title}</caption>{''.join(rows)}</table>")
    page = files("extractor.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return Template(page).substitute(body="\n".join(parts))


def _name(key: str) -> str:
    return _NAMES.get(key) or key.replace("_", " ").capitalize()


def _figures(figures: Mapping[str, float] | None) -> list[Row]:
    return [(_name(key), f"{round(value, 3):,}") for key, value in (figures or {}).items()]


def _answers(turns: Sequence[TurnResult]) -> list[Row]:
    return [(f"{t.gain:+.2f}", t.asked, t.actual, t.answers["none"], t.answers["recalled"]) for t in turns]


def _html_row(tag: str, cells: Row) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
