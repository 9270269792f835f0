"""An evaluation as rows for a table, and as one self-contained HTML page."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template

from extractor.evaluation.results import ARMS, Evaluation, Interval, TurnResult

_NAMES = {
    "none": "No examples",
    "random": "Random episodes",
    "recalled": "Recalled episodes",
    "recalled_minus_none": "Recalled minus none",
    "recalled_minus_random": "Recalled minus random",
}
SCORE_HEADINGS = ("", "Score", "95% interval", "Tokens added")
TURN_HEADINGS = ("Gain", "After", "The agent", "With no examples", "With recalled ones")


def description(found: Evaluation) -> str:
    return (
        f"{found.turns} turns replayed with {found.model}; something was recalled for "
        f"{found.turns_with_recall}. "
        f"The memory holds {found.remembered:,} conversations, written by {found.memory_model}."
    )


def score_rows(found: Evaluation) -> list[tuple[str, ...]]:
    added = {str(arm): f"{tokens:.0f}" for arm, tokens in found.tokens_added.items()}
    rows: list[tuple[str, ...]] = []
    for name, interval in found.intervals.items():
        form = ".3f" if name in ARMS else "+.3f"
        rows.append(
            (
                _NAMES[name],
                f"{interval.mean:{form}}",
                f"{interval.low:{form}} to {interval.high:{form}}",
                added.get(name, ""),
            )
        )
    return rows


def turn_rows(turns: Sequence[TurnResult]) -> list[tuple[str, ...]]:
    return [(f"{t.gain:+.2f}", t.asked, t.actual, t.answers["none"], t.answers["recalled"]) for t in turns]


def outcome_rows(found: Evaluation) -> list[tuple[str, ...]]:
    values = found.outcomes.model_dump() if found.outcomes else {}
    return [(name.replace("_", " ").capitalize(), f"{value:.3g}") for name, value in values.items()]


def as_html(found: Evaluation) -> str:
    parts = []
    if found.turns:
        parts += [f"<p class=verdict>{escape(found.verdict)}</p><p>{escape(description(found))}</p>"]
        parts += [
            _chart({_NAMES[arm]: found.intervals[arm] for arm in ARMS}),
            _table(SCORE_HEADINGS, score_rows(found)),
        ]
    sections = (
        ("Helped most", TURN_HEADINGS, turn_rows(found.helped)),
        ("Hurt most", TURN_HEADINGS, turn_rows(found.hurt)),
        ("Outcome judgements", ("Against the labels", ""), outcome_rows(found)),
    )
    parts += [f"<h2>{title}</h2>{_table(headings, rows)}" for title, headings, rows in sections if rows]
    page = files("extractor.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    return Template(page).substitute(body="\n".join(parts))


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _chart(bars: dict[str, Interval]) -> str:
    """Bars on a scale from 0 to 1, each with its interval as a whisker."""
    left, width, shapes = 150, 520, []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x = left + tick * width
        shapes.append(
            f'<path class="grid" d="M{x} 0V126"/><text x="{x}" y="144" text-anchor="middle">{tick:g}</text>'
        )
    for row, (name, interval) in enumerate(bars.items()):
        y, (low, mean, high) = (
            22 + row * 40,
            (value * width for value in (interval.low, interval.mean, interval.high)),
        )
        shapes += [
            f'<text x="{left - 10}" y="{y + 5}" text-anchor="end">{name}</text>',
            f'<rect class="bar{row}" x="{left}" y="{y - 12}" width="{mean:.1f}" height="24" rx="3"/>',
            f'<path class="whisker" d="M{left + low:.1f} {y - 5}v10m0 -5H{left + high:.1f}m0 -5v10"/>',
            f'<text x="{left + high + 8:.1f}" y="{y + 5}">{interval.mean:.3f}</text>',
        ]
    return f'<svg viewBox="0 0 730 150" role="img" aria-label="The three scores">{"".join(shapes)}</svg>'
