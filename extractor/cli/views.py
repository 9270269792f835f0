"""Records as a person reads them in a terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from extractor.cli.output import print_table, say
from extractor.text import shorten

if TYPE_CHECKING:
    from extractor.records import Step, StoredEpisode
    from extractor.records.base import Link
    from extractor.records.knowledge import Lesson, TaskLog


def print_episodes(episodes: "Iterable[StoredEpisode]") -> None:
    rows = [
        (
            episode.id,
            f"{episode.occurred_at:%Y-%m-%d}",
            shorten(episode.conversation_id, 18),
            episode.outcome + ("" if episode.state == "active" else f" ({episode.state})"),
            shorten(episode.situation, 160),
        )
        for episode in episodes
    ]
    print_table(["ID", "DATE", "CONVERSATION", "OUTCOME", "SITUATION"], rows)


def print_episode(episode: "StoredEpisode") -> None:
    e = episode
    fields = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in e.content.items()
    }
    if e.thoughts_source == "inferred":
        fields["thoughts"] += " (inferred)"
    rows = {
        "episode": e.id,
        "from": (
            f"conversation {e.conversation_id}, messages {e.first_message}-{e.last_message}, scope {e.scope}"
        )
        + (f", user {e.user}" if e.user else ""),
        "happened": f"{e.occurred_at:%Y-%m-%d %H:%M} UTC",
        "written": f"{e.recorded_at:%Y-%m-%d %H:%M} UTC by {e.model}"
        + ", edited" * e.edited
        + ", approved" * e.approved,
        "state": e.state != "active" and f"{e.state}: {e.state_reason}",
        "outcome": f"{e.outcome} (decided by: {e.outcome_source}"
        + (f"; {e.outcome_reason})" if e.outcome_reason else ")"),
        **fields,
        "avoid": e.avoid,
        "steps": "\n".join(map(_step, e.steps)),
        "evidence": "\n".join(f"[{quote.message}] {quote.role}: {quote.text}" for quote in e.evidence),
        "usefulness": e.usefulness and f"{e.usefulness:+.2f}",
        "tags": ", ".join(e.tags),
        "metadata": e.metadata and json.dumps(e.metadata, ensure_ascii=False),
    }
    print_table(["", ""], [row for row in rows.items() if row[1]])


def print_lessons(lessons: "Sequence[Lesson]") -> None:
    for lesson in lessons:
        rows = {
            lesson.id: f"{lesson.state}, {lesson.basis}"
            + (f". {lesson.state_reason}" if lesson.state_reason else ""),
            "when": lesson.applies_when,
            "do": lesson.do,
            "avoid": lesson.avoid,
            "seen": lesson.since and f"{lesson.since:%Y-%m-%d} to {lesson.until:%Y-%m-%d}",
            "for": _some(lesson.supporting),
            "against": _some(lesson.contradicting),
            "links": _links(lesson.links),
        }
        print_table(["", ""], [row for row in rows.items() if row[1]])
        say()


def print_task(log: "TaskLog") -> None:
    say(
        f"Task {log.id} in scope {log.scope}"
        + ("" if log.is_finished else ": not finished (running, or it crashed)")
    )
    rows = []
    for entry in log.entries:
        kind = entry.outcome or entry.kind + " (routine)" * entry.routine
        text = entry.text + (f"\n-> {entry.result}" if entry.result else "")
        rows.append((f"{entry.at:%m-%d %H:%M}", entry.id, kind, text, _links(entry.links, entry.id)))
    print_table(["TIME", "ID", "KIND", "WHAT", "LINKS"], rows, wrap_from=3)


def _links(links: "Sequence[Link]", own: str | None = None) -> str:
    return "\n".join(
        f"{'' if k.source == own else k.source} {k.kind.replace('_', ' ')} {k.target}".strip() for k in links
    )


def _some(ids: Sequence[str]) -> str:
    return " ".join(ids[:5]) + (f" and {len(ids) - 5} more" if len(ids) > 5 else "")


def _step(step: "Step") -> str:
    text = f"{step.tool}({json.dumps(step.arguments, ensure_ascii=False)[1:-1]})" if step.tool else step.text
    notes = [
        step.result and f"-> {step.result}",
        step.repeats > 1 and f"({step.repeats} times)",
        step.error and f"FAILED: {step.error}",
    ]
    return " ".join([f"[{step.message}]", text, *(note for note in notes if note)])
