"""An evaluation as sentences and tables, and as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from string import Template

from extractor.evaluation.results import Evaluation, Interval, TurnResult
from extractor.text.strings import count

_NAMES = {
    "none": "No examples",
    "random": "Random episodes",
    "recalled": "Recalled episodes",
    "recalled_minus_none": "Recalled minus none",
    "recalled_minus_random": "Recalled minus random",
}
_KINDS = {"reply": "Replies", "call": "Tool calls"}
_MEANINGS = {
    "replay": "A score runs from 0 to 1: how close the model's next step was to what the agent really did.",
    "block": "A block holds the next step if it shows the same tool, or a reply of the same meaning.",
}

_CHART_LEFT = 150
_CHART_WIDTH = 520
_ROW_HEIGHT = 40

Row = tuple[str, ...]


@dataclass(frozen=True)
class Table:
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
    lines = [
        f"{count(found.turns, 'turn')} {how}; something was recalled for {found.turns_with_recall}.",
        f"The memory holds {count(found.remembered, 'conversation')}, written by {found.memory_model}.",
    ]
    if found.turns_with_user:
        lines.append(
            f"{found.turns_with_user} of the turns have a user; sharing is {found.settings.sharing}."
        )
    else:
        lines.append("No turn has a user. In a memory with users, details would be withheld from others.")
    return lines + [f"{count(number, 'turn')} left out: {why}" for why, number in found.left_out.items()]


def tables(found: Evaluation) -> list[Table]:
    figure = "Score" if found.settings.mode == "replay" else "Held the next step"
    arms = tuple(_NAMES[arm] for arm in found.scores)
    answers = ("Gain", "After", "The agent", "With no examples", "With recalled ones")
    missed = [(turn.asked, turn.actual, turn.answers["recalled"] or "(none)") for turn in found.missed]
    every = [
        Table("", ("", figure, "95% interval", "Tokens added"), _score_rows(found)),
        Table("By kind of step", ("", "Turns", *arms), _kind_rows(found)),
        Table("The next steps that recall suggested", ("", "Share of turns"), _suggestion_rows(found)),
        Table("Helped most", answers, _answer_rows(found.helped), wrap_from=1),
        Table("Hurt most", answers, _answer_rows(found.hurt), wrap_from=1),
        Table("Some misses", ("", "After", "The agent", "First suggestion"), _numbered(missed), wrap_from=1),
        Table("Outcome judgements", ("Against the labels", ""), _outcome_rows(found)),
    ]
    return [table for table in every if table.rows]


def _score_rows(found: Evaluation) -> list[Row]:
    added = {str(arm): f"{tokens:.0f}" for arm, tokens in found.tokens_added.items()}
    rows: list[Row] = []
    for name, interval in found.intervals.items():
        form = ".3f" if name in added else "+.3f"
        span = f"{interval.low:{form}} to {interval.high:{form}}"
        rows.append((_NAMES[name], f"{interval.mean:{form}}", span, added.get(name, "")))
    return rows


def _kind_rows(found: Evaluation) -> list[Row]:
    kinds = found.by_kind if len(found.by_kind) > 1 else {}
    return [
        (_KINDS[kind], str(some.turns), *(f"{score:.3f}" for score in some.scores.values()))
        for kind, some in kinds.items()
    ]


def _suggestion_rows(found: Evaluation) -> list[Row]:
    if found.suggestions is None:
        return []
    return [
        ("Some were suggested", f"{found.suggestions.offered:.3f}"),
        ("The first was right", f"{found.suggestions.first_right:.3f}"),
        ("One of them was right", f"{found.suggestions.any_right:.3f}"),
    ]


def _answer_rows(turns: Sequence[TurnResult]) -> list[Row]:
    return [(f"{t.gain:+.2f}", t.asked, t.actual, t.answers["none"], t.answers["recalled"]) for t in turns]


def _numbered(rows: Sequence[Row]) -> list[Row]:
    return [(str(number), *row) for number, row in enumerate(rows, 1)]


def _outcome_rows(found: Evaluation) -> list[Row]:
    values = found.outcomes.model_dump() if found.outcomes else {}
    return [
        (name.replace("_", " ").capitalize(), f"{value:,}" if isinstance(value, int) else f"{value:.3g}")
        for name, value in values.items()
    ]


def as_html(found: Evaluation) -> str:
    parts = []
    if found.turns:
        parts.append(f"<p class=verdict>{escape(found.verdict)}</p>")
        parts.append(f"<p>{escape(' '.join(description(found)))}</p>")
        parts.append(_chart({arm: found.intervals[arm] for arm in found.scores}))
    parts += map(_html_table, tables(found))
    page = files("extractor.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return Template(page).substitute(body="\n".join(parts), meaning=_MEANINGS[found.settings.mode])


def _html_table(table: Table) -> str:
    title = f"<h2>{table.title}</h2>" if table.title else ""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in table.headings)
    rows = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in table.rows)
    return f"{title}<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _chart(bars: Mapping[str, Interval]) -> str:
    """Bars on a scale from 0 to 1, each with its interval as a whisker."""
    bottom = 6 + _ROW_HEIGHT * len(bars)
    shapes = []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x = _CHART_LEFT + tick * _CHART_WIDTH
        shapes.append(f'<path class="grid" d="M{x} 0V{bottom}"/>')
        shapes.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick:g}</text>')
    for row, (arm, interval) in enumerate(bars.items()):
        y = 22 + row * _ROW_HEIGHT
        length = interval.mean * _CHART_WIDTH
        low = _CHART_LEFT + interval.low * _CHART_WIDTH
        high = _CHART_LEFT + interval.high * _CHART_WIDTH
        shapes += [
            f'<text x="{_CHART_LEFT - 10}" y="{y + 5}" text-anchor="end">{_NAMES[arm]}</text>',
            f'<rect class="{arm}" x="{_CHART_LEFT}" y="{y - 12}" width="{length:.1f}" height="24" rx="3"/>',
            f'<path class="whisker" d="M{low:.1f} {y - 5}v10m0 -5H{high:.1f}m0 -5v10"/>',
            f'<text x="{high + 8:.1f}" y="{y + 5}">{interval.mean:.3f}</text>',
        ]
    return f'<svg viewBox="0 0 730 {bottom + 24}" role="img" aria-label="The scores">{"".join(shapes)}</svg>'
