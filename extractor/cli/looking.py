"""`list`, `show`, `review` and `sharing`."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from extractor.arguments import Listing, Where, to_filters
from extractor.cli import filters, views
from extractor.cli.invocation import SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, print_table, say
from extractor.errors import NotFoundError
from extractor.records.knowledge import TaskLog
from extractor.sharing import Sharing
from extractor.storage.arms import ArmRows
from extractor.text.strings import count

if TYPE_CHECKING:
    from extractor.manager import EpisodeManager

TABLE_ROWS = 50
MEANINGS = {
    "depersonalised": "Other users see an episode with slots such as [name] in place of its owner's details.",
    "strict": (
        "Other users see what a capable model wrote and the names of calls, but no quoted text. "
        "To share those depersonalised, run `episodes sharing depersonalised`."
    ),
    "none": "No user sees another's episodes. To share them, run `episodes sharing depersonalised`.",
    "whole": "Every user sees the others' episodes whole, with all their details.",
}


@command(filters.FILTERS, SCOPE)
def list_episodes(
    call: Invocation,
    limit: Annotated[
        int | None, typer.Option(min=0, help="At most this many. Default: 50, or all with --json.")
    ] = None,
    user: filters.User = None,
    state: Annotated[
        str | None, typer.Option(help="active, flagged or retired.", rich_help_panel="Filters")
    ] = None,
    matching: Annotated[
        str | None, typer.Option(help="Has this phrase, or calls this tool.", rich_help_panel="Filters")
    ] = None,
    all_scopes: filters.AllScopes = False,
) -> None:
    """List episodes, newest first."""
    memory = call.memory()
    scope = None if all_scopes else call.scope
    where = filters.where(call.flags)
    chosen = to_filters(where, Where, scope=scope, user=user, states=(state,) if state else ())
    newest_first = memory.components.catalog.stream(
        lambda transaction, last: transaction.browsing.batch(chosen, matching, last)
    )
    if call.as_json:
        for episode in itertools.islice(newest_first, limit):
            print_json(episode)
        return
    page = list(itertools.islice(newest_first, TABLE_ROWS if limit is None else limit))
    if matching is None:
        with memory.components.catalog.read() as transaction:
            total = transaction.episodes.count(chosen)
    else:
        total = len(page) + sum(1 for _ in newest_first)
    if page:
        views.print_episodes(page)
    elsewhere = 0 if total or all_scopes else memory.count(scope=None) - memory.count(scope=scope)
    hint = f" Other scopes hold {elsewhere:,}: use --scope or --all-scopes." if elsewhere else ""
    notice(f"{len(page):,} of {count(total, 'episode')}.{hint}")


@command(SCOPE)
def show(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="ID", help="An episode, lesson, conversation or task.")],
) -> None:
    """Show one record in full, with its steps, evidence and links, or what a conversation was shown."""
    memory = call.memory()
    with contextlib.suppress(NotFoundError):
        episode = memory.get(name)
        return print_json(episode) if call.as_json else views.print_episode(episode)
    with contextlib.suppress(NotFoundError):
        lesson = memory.lessons.get(name)
        return print_json(lesson) if call.as_json else views.print_lessons([lesson], memory)
    return _show_conversation(call, memory, name)


@command(SCOPE)
def review(
    call: Invocation,
    approved_only: Annotated[
        bool | None,
        typer.Option(
            "--approved-only/--any", help="Set whether recall uses only what is approved.", show_default=False
        ),
    ] = None,
) -> None:
    """List what needs a person: flagged episodes, unverified lessons and contradictions."""
    memory = call.memory(create=approved_only is not None)
    if approved_only is not None:
        memory.approved_only = approved_only
    where: Listing = {"scope": call.scope, "state": "flagged"}
    flagged = memory.list(limit=None if call.as_json else TABLE_ROWS, **where)
    with memory.components.catalog.read() as transaction:
        lessons = transaction.browsing.lessons_to_review(call.scope)
    contradictions = memory.lessons.contradictions(scope=call.scope)
    if call.as_json:
        records = {
            "episodes": [episode.model_dump(mode="json") for episode in flagged],
            "lessons": [lesson.model_dump(mode="json") for lesson in lessons],
            "contradictions": [
                {"id": one.id, "older": [e.id for e in one.older], "newer": [e.id for e in one.newer]}
                for one in contradictions
            ],
        }
        print_json({**records, "approved_only": memory.approved_only})
        return
    if flagged:
        rows = [(episode.id, episode.state_reason, episode.situation) for episode in flagged]
        print_table(["FLAGGED", "WHY", "SITUATION"], rows, wrap_from=1)
        say()
    views.print_lessons(lessons, memory)
    for contradiction in contradictions:
        views.print_contradiction(contradiction)
    say(
        f"{count(memory.count(**where), 'flagged episode')}, "
        f"{count(len(lessons), 'unverified lesson')}, {count(len(contradictions), 'contradiction')}. "
        "Use approve, edit or retire with an id."
    )
    if memory.approved_only:
        blocked = memory.count(scope=call.scope, state="active", approved=False)
        say(f"Recall uses only what is approved, which leaves out {count(blocked, 'active episode')}.")
    else:
        say("Recall uses every active episode.")


@command()
def sharing(
    call: Invocation,
    way: Annotated[
        Sharing | None,
        typer.Argument(help="The new setting. Without it, the current one is shown.", show_default=False),
    ] = None,
) -> None:
    """Show or set what one user's episodes show to other users, in the whole db."""
    memory = call.memory(create=way is not None)
    if way is not None:
        memory.sharing = way
    if call.as_json:
        print_json({"sharing": memory.sharing})
    else:
        say(f"Sharing is set to {memory.sharing}. {MEANINGS[memory.sharing]}")


def _show_conversation(call: Invocation, memory: "EpisodeManager", name: str) -> None:
    scope = call.scope
    with memory.components.catalog.read() as transaction:
        scopes = transaction.conversations.scopes_with(name)
    if call.settings.scope is None and scopes:
        if scope not in scopes and len(scopes) > 1:
            raise NotFoundError(
                f"{name} is in several scopes ({', '.join(scopes)}). Choose one with --scope."
            )
        scope = scope if scope in scopes else scopes[0]
    try:
        conversation = memory.conversation(name, scope=scope)
    except NotFoundError:
        raise NotFoundError(
            f"There is no episode, lesson, conversation or task {name} in scope {scope}."
        ) from None
    source = memory.transcript(name, scope=scope)
    with memory.components.catalog.read() as transaction:
        episodes = transaction.episodes.of_conversation(conversation.key)
        shown = transaction.browsing.shown_in(conversation.key)
        lessons = transaction.browsing.lessons_shown_in(conversation.key)
        arm = transaction.rows(ArmRows).get(conversation.key)
    if call.as_json:
        kind = "task" if isinstance(source, TaskLog) else "transcript"
        print_json(
            {
                **conversation.model_dump(mode="json"),
                kind: source and source.model_dump(mode="json"),
                "episodes": [e.model_dump(mode="json") for e in episodes],
                "shown": [one.id for one in shown] + [one.id for one in lessons],
                "held_out": bool(arm and arm.held_out),
            }
        )
        return
    if isinstance(source, TaskLog):
        views.print_task(source)
    else:
        heading = f"Conversation {name} in scope {scope}: {conversation.status}."
        say(f"{heading} {conversation.reason}" if conversation.reason else heading)
        for number, message in enumerate(source.messages if source else (), 1):
            calls = [f"calls {tool.name}" for tool in message.tool_calls]
            say(" ".join([f"[{number}] {message.role}:", *filter(None, [message.content[:600], *calls])]))
    for episode in episodes:
        say()
        views.print_episode(episode)
    if arm and arm.held_out:
        say("\nIt was held out, so memory showed it nothing.")
    if shown:
        say("\nMemory showed it these episodes:")
        views.print_episodes(shown)
    if lessons:
        say("\nMemory showed it these lessons:")
        views.print_lessons(lessons, memory)
