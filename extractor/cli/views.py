"""Records as a person reads them in a terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from extractor.cli.output import print_table, say
from extractor.text.strings import count, shorten

if TYPE_CHECKING:
    from extractor.manager import EpisodeManager
    from extractor.records import Step, StoredEpisode
    from extractor.records.base import Link
    from extractor.records.knowledge import Contradiction, Lesson, TaskLog

_PURPOSES = {
    "example": "an example",
    "limit": "a limit that the agent was right to keep",
    "warning": "a warning",
}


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
    fields = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in episode.content.items()
    }
    if episode.thoughts_source == "inferred" and "thoughts" not in episode.edited_fields:
        fields["thoughts"] += " (inferred)"
    # A schema's own `takeaway` or `avoid` is the same text as the episode's, so it is shown once.
    fields.pop("takeaway", None)
    fields.pop("avoid", None)
    span = f"messages {episode.first_message}-{episode.last_message}"
    origin = [f"conversation {episode.conversation_id}", span, f"scope {episode.scope}"]
    written = [f"{episode.recorded_at:%Y-%m-%d %H:%M} UTC by {episode.model}"]
    if episode.user:
        origin.append(f"user {episode.user}")
    if episode.edited:
        written.append(f"edited ({', '.join(episode.edited_fields)})" if episode.edited_fields else "edited")
    if episode.approved:
        written.append("approved")
    decided = "; ".join(filter(None, [episode.outcome_source, episode.outcome_reason]))
    above = {
        "episode": episode.id,
        "from": ", ".join(origin),
        "happened": f"{episode.occurred_at:%Y-%m-%d %H:%M} UTC",
        "written": ", ".join(written),
        "state": episode.state != "active" and f"{episode.state}: {episode.state_reason}",
        "retirement": episode.retirement,
        "was flagged": episode.lifted_flag,
        "outcome": f"{episode.outcome} (decided by: {decided})",
        "conduct": episode.conduct,
        "recalled as": episode.state == "active" and _PURPOSES[episode.purpose],
        "takeaway": episode.takeaway or episode.content.get("takeaway"),
    }
    below = {
        "avoid": episode.avoid or episode.content.get("avoid"),
        "steps": "\n".join(_step(number, step) for number, step in enumerate(episode.steps, 1)),
        "evidence": "\n".join(f"[{quote.message}] {quote.role}: {quote.text}" for quote in episode.evidence),
        "usefulness": episode.usefulness and f"{episode.usefulness:+.2f}",
        "rating": episode.rating and f"{episode.rating:+.2f}",
        "tags": ", ".join(episode.tags),
        "metadata": episode.metadata and json.dumps(episode.metadata, ensure_ascii=False),
    }
    # The rows are not merged by name, since a schema may have a `state` or `steps` of its own.
    rows: list[tuple[str, object]] = [*above.items(), *fields.items(), *below.items()]
    print_table(["", ""], [row for row in rows if row[1]])


def print_lessons(lessons: "Sequence[Lesson]", memory: "EpisodeManager") -> None:
    """Print each lesson, and for a proposed one also the lessons that it would replace."""
    for lesson in lessons:
        reason = f". {lesson.state_reason}" if lesson.state_reason else ""
        rows = {
            lesson.id: f"{lesson.state}{', pinned' if lesson.pinned else ''}, {lesson.basis}{reason}",
            "when": lesson.applies_when,
            "do": lesson.do,
            "avoid": lesson.avoid,
            "seen": lesson.since and f"{lesson.since:%Y-%m-%d} to {lesson.until:%Y-%m-%d}",
            "for": _first_ids(lesson.supporting),
            "against": _first_ids(lesson.contradicting),
            "links": _links(lesson.links),
            "retirement": lesson.retirement,
            "rejected before": _lessons(memory, lesson.rejected_before),
        }
        if lesson.state == "proposed":
            earlier = _lessons(memory, lesson.replaces)
            rows |= {
                "in place of": earlier,
                "note": f"It is not recalled until `episodes approve {lesson.id}`.",
            }
        print_table(["", ""], [row for row in rows.items() if row[1]])
        say()


def print_contradiction(found: "Contradiction") -> None:
    rows = [(found.id, "Newer cases contradict older ones.")]
    for side, episodes in (("older", found.older), ("newer", found.newer)):
        period = f"{episodes[-1].occurred_at:%Y-%m-%d} to {episodes[0].occurred_at:%Y-%m-%d}"
        rules = list(dict.fromkeys(episode.takeaway or episode.situation for episode in episodes))[:3]
        rows.append((side, "\n".join([f"{count(len(episodes), 'case')}, {period}", *rules])))
    rows.append(("note", f"`episodes retire {found.id}` retires the older side; `approve` keeps both."))
    print_table(["", ""], rows)
    say()


def print_task(log: "TaskLog") -> None:
    remark = "" if log.is_finished else ": not finished (running, or it crashed)"
    say(f"Task {log.id} in scope {log.scope}{remark}")
    rows = []
    for entry in log.entries:
        kind = entry.outcome or (f"{entry.kind} (routine)" if entry.routine else entry.kind)
        text = entry.text + (f"\n-> {entry.result}" if entry.result else "")
        rows.append((f"{entry.at:%m-%d %H:%M}", entry.id, kind, text, _links(entry.links, entry.id)))
    print_table(["TIME", "ID", "KIND", "WHAT", "LINKS"], rows, wrap_from=3)


def _links(links: "Sequence[Link]", own: str | None = None) -> str:
    return "\n".join(
        f"{'' if k.source == own else k.source} {k.kind.replace('_', ' ')} {k.target}".strip() for k in links
    )


def _lessons(memory: "EpisodeManager", ids: Sequence[str]) -> str:
    with memory.components.catalog.read() as transaction:
        return "\n".join(map(_lesson, filter(None, map(transaction.lessons.find, ids))))


def _lesson(lesson: "Lesson") -> str:
    texts = {"when": lesson.applies_when, "do": lesson.do, "avoid": lesson.avoid}
    lines = [f"{name}: {text}" for name, text in texts.items() if text]
    return "\n".join([f"{lesson.id} ({lesson.state})", *lines])


def _first_ids(ids: Sequence[str]) -> str:
    return " ".join(ids[:5]) + (f" and {len(ids) - 5} more" if len(ids) > 5 else "")


def _step(number: int, step: "Step") -> str:
    from extractor.learning.edits import step_text

    notes = [
        step.result and f"-> {step.result}",
        step.repeats > 1 and f"({step.repeats} times)",
        step.error and f"FAILED: {step.error}",
    ]
    return " ".join([f"{number}. [{step.message}]", step_text(step), *(note for note in notes if note)])
