"""Write a finished task's episode from its entries. No model is needed."""

from collections.abc import Sequence

from extractor.records import Step, StoredEpisode, utc_now
from extractor.records.base import Link, digest
from extractor.records.conversation import TASK, Conversation
from extractor.records.knowledge import TaskEntry
from extractor.text.strings import shorten

CHECKPOINT_EVERY = 20

_MORE = " and other routine steps"


def task_digest(conversation: Conversation, *names: str) -> str:
    """A task that goes on after its log was pruned has a new version, so it overwrites nothing."""
    version = [conversation.version] if conversation.version > 1 else []
    return digest(conversation.key, *names, *version)


def episode_id(conversation: Conversation, task: str) -> str:
    return task_digest(conversation, task)[:16]


def checkpoint_text(entries: Sequence[TaskEntry]) -> str:
    """Sum up the entries since the last checkpoint."""
    steps = [entry for entry in entries if entry.kind == "step"]
    notable = [shorten(step.text, 50) for step in steps if not step.routine]
    named = notable if len(notable) <= 4 else [*notable[:2], "…", *notable[-2:]]
    counts = (
        f"{len(steps)} steps, {len(steps) - len(notable)} routine, "
        f"{sum(e.kind == 'mistake' for e in entries)} with a mistake"
    )
    return f"{counts}: {'; '.join(named)}" if named else counts


def task_episode(conversation: Conversation, task: str, everything: Sequence[TaskEntry]) -> StoredEpisode:
    numbered = [(number, entry) for number, entry in enumerate(everything, 1) if entry.task == task]
    entries = [entry for _, entry in numbered]
    plan = entries[0]
    result = entries[-1]
    steps = _steps(numbered)
    mistakes = [entry for entry in entries if entry.kind == "mistake"]
    outcome = result.outcome or "unknown"
    content = {
        "observation": plan.text,
        **({"thoughts": plan.result} if plan.result else {}),
        "action": shorten("; ".join(step.text for step in steps), 1200) or "(no step was recorded)",
        "result": result.text,
    }
    lessons = " ".join(f"{m.text.rstrip('.')}. {m.result or ''}".strip() for m in mistakes[-3:])
    avoid = lessons or f"It ended with: {result.text}"
    shown = {everything[step.message - 1].id for step in steps}
    links: list[Link] = [link for e in entries if e.kind != "step" or e.id in shown for link in e.links]
    return StoredEpisode(
        id=episode_id(conversation, task),
        conversation_id=conversation.id,
        scope=conversation.scope,
        user=conversation.user,
        content=content,
        outcome=outcome,
        outcome_source="supplied",
        avoid=avoid if outcome in ("failure", "partial") else None,
        thoughts_source="recorded" if plan.result else None,
        first_message=numbered[0][0],
        last_message=numbered[-1][0],
        user_turns=[shorten(plan.text, 500)],
        steps=steps,
        links=links,
        occurred_at=result.at,
        recorded_at=utc_now(),
        model=TASK,
        recipe=TASK,
    )


def _steps(numbered: Sequence[tuple[int, TaskEntry]]) -> list[Step]:
    """A checkpoint stands for the steps before it, except those that went wrong; routine runs are folded."""
    errors = {
        link.target: entry.text for _, entry in numbered if entry.kind == "mistake" for link in entry.links
    }
    is_long = sum(entry.kind == "step" for _, entry in numbered) > CHECKPOINT_EVERY
    checkpoints = [number for number, entry in numbered if entry.kind == "checkpoint"]
    covered_until = max(checkpoints, default=0) if is_long else 0
    steps: list[Step] = []
    was_routine = False
    for number, entry in numbered:
        error = errors.get(entry.id)
        is_covered = entry.kind == "step" and number < covered_until and not error
        if is_covered or entry.kind not in ("step", "checkpoint"):
            continue
        is_routine = entry.routine and not error
        if is_routine and was_routine:
            steps[-1] = _folded(steps[-1], entry)
        else:
            steps.append(_step(number, entry, error))
        was_routine = is_routine
    return steps


def _step(number: int, entry: TaskEntry, error: str | None) -> Step:
    text = f"Checkpoint: {entry.text}" if entry.kind == "checkpoint" else entry.text
    result = entry.result and shorten(entry.result, 300)
    return Step(message=number, kind="action", text=shorten(text, 400), result=result, error=error)


def _folded(step: Step, entry: TaskEntry) -> Step:
    """Fold one more routine entry into a step: "Open a" becomes "Open a and other routine steps"."""
    text = step.text if step.text == entry.text else step.text.removesuffix(_MORE) + _MORE
    return step.model_copy(update={"repeats": step.repeats + 1, "text": text, "result": None})
