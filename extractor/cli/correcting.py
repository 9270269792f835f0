"""Commands that change or remove what is stored."""

import sys
from typing import Annotated, Any, cast

import typer
from pydantic import BaseModel

from extractor.cli import filters
from extractor.cli.invocation import REDACTION, RETENTION, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, say
from extractor.cli.views import print_episode, print_episodes
from extractor.errors import InputError
from extractor.learning.edits import corrected_steps, keyed_steps, new_placeholders
from extractor.pipeline.commit.eraser import selection
from extractor.records import Outcome, Step, StoredEpisode
from extractor.records.knowledge import Lesson, Retired, is_lesson_id
from extractor.records.report import Removed
from extractor.text.strings import count, shorten

PREVIEWED = 20

EpisodeId = Annotated[str, typer.Argument(metavar="ID", help="An episode.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="From `list`, `lessons` or `review`.")]


@command()
def approve(call: Invocation, ids: Ids) -> None:
    """Approve episodes, which also clears a flag; verify lessons; or keep both sides of a contradiction."""
    memory = call.memory()
    for name in ids:
        if name.startswith("c-"):
            memory.lessons.dismiss(name)
            _print(call, {"id": name, "dismissed": True}, f"Kept both sides of {name}.")
        else:
            record = memory.lessons.verify(name) if is_lesson_id(name) else memory.update(name, approved=True)
            _print_changed(call, "Approved", record)


@command(filters.FILTERS, SCOPE, REDACTION)
def retire(
    call: Invocation,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="Episodes, lessons, or contradictions for their older side."),
    ] = None,
    matching: Annotated[
        str | None, typer.Option(help="Every episode and lesson that has this phrase or calls this tool.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Such as: the refund rule changed on 1 March.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be retired.")] = False,
    user: filters.User = None,
    all_scopes: filters.AllScopes = False,
) -> None:
    """Take episodes or lessons out of recall, reversibly: by id, or all that teach an old rule."""
    if bool(ids) == (matching is not None):
        raise InputError("Say what to retire: either ids, or --matching with a phrase or a tool's name.")
    if ids and (user or all_scopes or any(map(call.flags.get, filters.FILTERS))):
        raise InputError("Filters go with --matching, and not with ids.")
    memory = call.memory()
    corrections = memory.components.corrections
    verb = "Would retire" if dry_run else "Retired"
    if matching is not None:
        where = filters.where(call.flags)
        scope = None if all_scopes else call.scope
        found = memory.retire(matching, reason=reason, dry_run=dry_run, scope=scope, user=user, **where)
        _print_retired(call, verb, found)
    for name in ids or ():
        if name.startswith("c-"):
            _print_retired(call, verb, corrections.retire_older(name, reason, dry_run))
        elif dry_run:
            _print_changed(call, verb, memory.lessons.get(name) if is_lesson_id(name) else memory.get(name))
        elif is_lesson_id(name):
            _print_changed(call, verb, memory.lessons.withdraw(name, reason=reason))
        else:
            _print_changed(call, verb, corrections.retire_episode(name, reason))


@command()
def restore(call: Invocation, ids: Ids) -> None:
    """Put retired episodes or lessons back as they were, also by the id that `retire` printed."""
    memory = call.memory()
    for name in ids:
        if name.startswith("r-"):
            _print_retired(call, "Restored", memory.restore(name))
        elif is_lesson_id(name):
            _print_changed(call, "Restored", memory.lessons.restore(name))
        else:
            _print_changed(call, "Restored", memory.components.corrections.restore_episode(name))


@command()
def pin(
    call: Invocation,
    ids: Ids,
    undo: Annotated[bool, typer.Option("--undo", help="Recall them only where they are relevant.")] = False,
) -> None:
    """Verify lessons, and put them in every block of their scope."""
    lessons = call.memory().lessons
    for name in ids:
        lesson = lessons.unpin(name) if undo else lessons.pin(name)
        _print_changed(call, "Unpinned" if undo else "Pinned", lesson)


@command(REDACTION)
def edit(
    call: Invocation,
    name: EpisodeId,
    fields: Annotated[list[str] | None, typer.Option("--set", help="field=text, as in result=Paid")] = None,
    outcome: Annotated[str | None, typer.Option(help=filters.OUTCOMES_HELP)] = None,
    takeaway: Annotated[str | None, typer.Option(help="The step or rule that decided the case.")] = None,
    avoid: Annotated[str | None, typer.Option(help="What went wrong and what to do instead.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", help="Replace the tags.")] = None,
    corrected: Annotated[list[str] | None, typer.Option("--step", help="number=text")] = None,
    dropped: Annotated[list[int] | None, typer.Option("--drop-step", help="A step's number.")] = None,
) -> None:
    """Correct an episode. The change survives reprocessing. Steps have the numbers that `show` gives."""
    if not (fields or outcome or tags or corrected or dropped) and avoid is None and takeaway is None:
        raise InputError("Say what to change: --set, --outcome, --takeaway, --avoid, --tag or a step.")
    memory = call.memory()
    before = memory.get(name)
    content: dict[str, Any] = {
        field: text if isinstance(before.content.get(field, ""), str) else filters.as_value(text)
        for field, text in filters.pairs(fields, "--set").items()
    }
    episode = memory.update(
        name,
        content,
        outcome=cast("Outcome | None", outcome),
        takeaway=takeaway,
        avoid=avoid,
        steps=_steps(before, filters.pairs(corrected, "--step"), dropped or []),
        tags=tags or None,
        based_on=before,
    )
    if masked := new_placeholders(before, episode):
        notice(f"Personal details were masked, as {', '.join(masked)}. --no-redact keeps them.")
    print_json(episode) if call.as_json else print_episode(episode)


@command(SCOPE, REDACTION)
def set_outcome(
    call: Invocation,
    conversation: Annotated[str, typer.Argument(help="The conversation's id.")],
    outcome: Annotated[str, typer.Argument(help=filters.OUTCOMES_HELP)],
    reason: Annotated[str | None, typer.Option(help="Such as: the ticket was reopened.")] = None,
) -> None:
    """Report how a conversation really went."""
    memory = call.memory()
    episodes = memory.set_outcome(conversation, cast("Outcome", outcome), scope=call.scope, reason=reason)
    text = f"Conversation {conversation} is now {outcome} ({count(len(episodes), 'episode')})."
    _print(call, {"episodes": [episode.model_dump(mode="json") for episode in episodes]}, text)


@command()
def feedback(
    call: Invocation,
    name: EpisodeId,
    helpful: Annotated[bool, typer.Option("--helpful/--unhelpful", help="Whether it helped.")] = True,
    conversation: Annotated[str | None, typer.Option(help="The conversation it was shown in.")] = None,
) -> None:
    """Say whether a recalled episode helped."""
    episode = call.memory().feedback(name, helpful, conversation_id=conversation)
    _print(call, episode, f"{name} is {episode.state}, rating {episode.rating:+.2f}.")


@command(SCOPE)
def forget(
    call: Invocation,
    conversation: Annotated[str | None, typer.Option(help="A conversation's or task's id.")] = None,
    user: Annotated[str | None, typer.Option(help="A user: in every scope, unless --scope is given.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase a conversation, a user or a scope for good. A later import here does not bring it back."""
    # A scope from the environment finds a conversation, but never narrows a user or is erased itself.
    scope = call.settings.scope if conversation else call.flags.get("scope")
    memory = call.memory()
    if not yes:
        found = memory.components.eraser.preview(selection(conversation, user, scope))
        for lesson in found.lessons[:PREVIEWED]:
            notice(f"This also erases the {lesson.state} lesson {lesson.id}: {_in_brief(lesson)}")
        also = f" and {count(len(found.lessons), 'lesson')}" if found.lessons else ""
        question = f"Erase {count(found.conversations, 'conversation')}{also} for good?"
        if not sys.stdin.isatty():
            raise InputError(f"{question} Add --yes to confirm.")
        typer.confirm(question, abort=True, err=True)
    given = {"conversation_id": conversation, "user": user, "scope": scope}
    _print_removed(call, memory.forget(**{name: value for name, value in given.items() if value is not None}))


@command(RETENTION)
def prune(call: Invocation) -> None:
    """Drop transcripts or conversations past their retention period, in every scope."""
    if set(call.retention.values()) == {None}:
        raise InputError("Give --keep-transcripts, --keep-episodes or both, such as 90d.")
    _print_removed(call, call.memory().prune(**call.retention))


def _print(call: Invocation, value: BaseModel | dict[str, Any], text: str) -> None:
    print_json(value) if call.as_json else say(text)


def _print_changed(call: Invocation, verb: str, record: StoredEpisode | Lesson) -> None:
    is_still_out = verb in ("Approved", "Restored") and record.state_reason
    but = (
        f", but it is {record.state} and stays out of recall. {record.state_reason}" if is_still_out else "."
    )
    _print(call, record, f"{verb} {record.id}{but}")


def _steps(episode: StoredEpisode, texts: dict[str, str], dropped: list[int]) -> list[Step] | None:
    changes = texts | {str(number): "" for number in dropped}
    keys = {str(number): key for number, key in enumerate(keyed_steps(episode.steps), 1)}
    if unknown := changes.keys() - keys.keys():
        raise InputError(f"There is no step {min(unknown)}: {episode.id} has {count(len(keys), 'step')}.")
    return corrected_steps(episode.steps, {keys[number]: text for number, text in changes.items()})


def _print_retired(call: Invocation, verb: str, found: Retired) -> None:
    if call.as_json:
        records = {"lessons": found.lessons, "unsupported": found.unsupported}
        ids = {name: [one.id for one in lessons] for name, lessons in records.items()}
        print_json({"id": found.id, "episodes": [episode.id for episode in found]} | ids)
        return
    if found:
        print_episodes(found[:PREVIEWED])
    if len(found) > PREVIEWED:
        say(f"… and {len(found) - PREVIEWED:,} older ones.")
    for lesson in found.lessons:
        say(f"Lesson {lesson.id}{' (pinned)' * lesson.pinned}: {_in_brief(lesson)}")
    for lesson in found.unsupported:
        say(f"Lesson {lesson.id} loses its support: {_in_brief(lesson)}")
    undo = f" To undo it: episodes restore {found.id}" if verb == "Retired" and found.id else ""
    say(f"{verb} {count(len(found), 'episode')} and {count(len(found.lessons), 'lesson')}.{undo}")


def _in_brief(lesson: Lesson) -> str:
    return shorten(" / ".join(filter(None, lesson.text.splitlines())), 200)


def _print_removed(call: Invocation, removed: Removed) -> None:
    counts = [count(number, name.removesuffix("s")) for name, number in removed]
    _print(call, removed, f"Removed {', '.join(counts)}.")
