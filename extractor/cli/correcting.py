"""Commands that change or remove what is stored."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from extractor.cli import filters
from extractor.cli.invocation import REDACTION, RETENTION, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, say
from extractor.cli.views import print_episode
from extractor.errors import InputError
from extractor.text.strings import count

if TYPE_CHECKING:
    from extractor.records import Outcome, Step, StoredEpisode
    from extractor.records.knowledge import Lesson
    from extractor.records.report import Removed

Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Episodes or lessons.")]
EpisodeId = Annotated[str, typer.Argument(metavar="ID", help="An episode.")]


@command()
def approve(call: Invocation, ids: Ids) -> None:
    """Approve episodes, which also clears a flag, or verify lessons."""
    memory = call.memory()
    for name in ids:
        record = memory.lessons.verify(name) if _is_lesson(name) else memory.update(name, approved=True)
        _print_changed(call, "Approved", record)


@command()
def retire(call: Invocation, ids: Ids) -> None:
    """Take episodes or lessons out of recall, reversibly."""
    memory = call.memory()
    for name in ids:
        record = memory.lessons.withdraw(name) if _is_lesson(name) else memory.update(name, state="retired")
        _print_changed(call, "Retired", record)


@command()
def restore(call: Invocation, ids: Ids) -> None:
    """Put retired episodes or withdrawn lessons back as they were."""
    memory = call.memory()
    for name in ids:
        record = memory.lessons.restore(name) if _is_lesson(name) else memory.update(name, state="active")
        _print_changed(call, "Restored", record)


@command(REDACTION)
def edit(
    call: Invocation,
    name: EpisodeId,
    fields: Annotated[
        list[str] | None, typer.Option("--set", help="field=text, such as result='Refunded.'")
    ] = None,
    outcome: Annotated[str | None, typer.Option(help=filters.OUTCOMES_HELP)] = None,
    takeaway: Annotated[str | None, typer.Option(help="The step or rule that decided the case.")] = None,
    avoid: Annotated[str | None, typer.Option(help="What went wrong and what to do instead.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", help="Replace the tags.")] = None,
    corrected: Annotated[
        list[str] | None, typer.Option("--step", help="number=text, with the step's number in `show`.")
    ] = None,
    dropped: Annotated[
        list[int] | None, typer.Option("--drop-step", help="A step's number in `show`.")
    ] = None,
) -> None:
    """Correct an episode. The change survives reprocessing."""
    from extractor.browse import new_placeholders

    if not (fields or outcome or tags or corrected or dropped) and avoid is None and takeaway is None:
        raise InputError(
            "Say what to change: --set, --outcome, --takeaway, --avoid, --tag, --step or --drop-step."
        )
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
    episodes = call.memory().set_outcome(
        conversation, cast("Outcome", outcome), scope=call.scope, reason=reason
    )
    if call.as_json:
        print_json({"episodes": [episode.model_dump(mode="json") for episode in episodes]})
    else:
        say(f"Conversation {conversation} is now {outcome} ({count(len(episodes), 'episode')}).")


@command()
def feedback(
    call: Invocation,
    name: EpisodeId,
    helpful: Annotated[bool, typer.Option("--helpful/--unhelpful", help="Whether it helped.")] = True,
    conversation: Annotated[str | None, typer.Option(help="The conversation it was shown in.")] = None,
) -> None:
    """Say whether a recalled episode helped."""
    episode = call.memory().feedback(name, helpful, conversation_id=conversation)
    if call.as_json:
        print_json(episode)
    else:
        say(f"{name} is {episode.state}, usefulness {episode.usefulness:+.2f}.")


@command(SCOPE)
def forget(
    call: Invocation,
    conversation: Annotated[str | None, typer.Option(help="A conversation's or task's id.")] = None,
    user: Annotated[str | None, typer.Option(help="A user: in every scope, unless --scope is given.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase a conversation, a user or a scope for good. A later import does not bring it back."""
    # A scope from the environment finds a conversation, but never narrows a user or is erased itself.
    scope = call.settings.scope if conversation else call.flags.get("scope")
    memory = call.memory()
    if not yes:
        found = memory.components.count_to_forget(conversation, user, scope)
        question = f"Erase {count(found, 'conversation')} for good?"
        if not sys.stdin.isatty():
            raise InputError(f"{question} Add --yes to confirm.")
        typer.confirm(question, abort=True, err=True)
    _print_removed(call, memory.forget(conversation_id=conversation, user=user, scope=scope))


@command(RETENTION)
def prune(call: Invocation) -> None:
    """Drop transcripts or conversations past their retention period, in every scope."""
    transcripts = filters.period(call.settings.keep_transcripts)
    episodes = filters.period(call.settings.keep_episodes)
    if transcripts is None and episodes is None:
        raise InputError("Give --keep-transcripts, --keep-episodes or both, such as 90d.")
    _print_removed(call, call.memory().prune(keep_transcripts=transcripts, keep_episodes=episodes))


def _is_lesson(name: str) -> bool:
    return name.startswith("l-")


def _print_changed(call: Invocation, verb: str, record: "StoredEpisode | Lesson") -> None:
    if call.as_json:
        print_json(record)
    elif verb != "Retired" and record.state_reason:
        say(f"{verb} {record.id}, but it is {record.state} and stays out of recall. {record.state_reason}")
    else:
        say(f"{verb} {record.id}.")


def _steps(episode: "StoredEpisode", texts: dict[str, str], dropped: list[int]) -> "list[Step] | None":
    from extractor.records.step_text import corrected_steps

    changes = texts | {str(number): "" for number in dropped}
    if unknown := changes.keys() - {str(number) for number in range(1, len(episode.steps) + 1)}:
        has = count(len(episode.steps), "step")
        raise InputError(f"There is no step {min(unknown)}: episode {episode.id} has {has}.")
    return corrected_steps(episode.steps, {int(number): text for number, text in changes.items()})


def _print_removed(call: Invocation, removed: "Removed") -> None:
    counts = [count(number, name.removesuffix("s")) for name, number in removed]
    print_json(removed) if call.as_json else say(f"Removed {', '.join(counts)}.")
