"""`consolidate`, `lessons`, `add-lesson` and `preferences`."""

from typing import Annotated

import typer

from extractor.cli import filters
from extractor.cli.invocation import MODEL, REDACTION, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, print_table, say
from extractor.cli.progress import Progress
from extractor.cli.views import print_lessons
from extractor.text.strings import count

Past = Annotated[bool, typer.Option("--all", help="Also those that no longer hold.")]


@command(SCOPE, MODEL)
def consolidate(
    call: Invocation,
    min_support: Annotated[int, typer.Option(help="Distinct conversations that a lesson needs.")] = 3,
    all_scopes: filters.AllScopes = False,
) -> None:
    """Write a lesson for each group of similar episodes. Unchanged groups cost no call."""
    memory = call.memory()
    scope = None if all_scopes else call.scope
    with Progress("Groups") as progress:
        done = memory.components.consolidator.run(scope, min_support, progress.advance)
    for failure in done.failures:
        notice(failure)
    if call.as_json:
        print_json(done)
    else:
        print_lessons(done.written, memory.components.browse)
        say(
            f"{count(done.groups, 'group')}: {len(done.written)} written, {done.unchanged} "
            f"unchanged, {len(done.failures)} failed."
        )
    if done.failures:
        raise typer.Exit(1)


@command(SCOPE)
def lessons(
    call: Invocation,
    about: Annotated[str | None, typer.Argument(help="A topic, such as auth.")] = None,
    past: Past = False,
) -> None:
    """List lessons: those consolidated from episodes, from mistakes in tasks, and added facts."""
    memory = call.memory()
    found = memory.lessons.list(about, scope=call.scope, include_past=past)
    if call.as_json:
        for lesson in found:
            print_json(lesson)
    else:
        print_lessons(found, memory.components.browse)
        waiting = memory.components.browse.lessons_to_review(call.scope)
        proposed = sum(lesson.state == "proposed" for lesson in waiting)
        hint = f" `episodes review` has {count(proposed, 'proposed lesson')}." if proposed else ""
        notice(f"{count(len(found), 'lesson')} in scope {call.scope}.{hint}")


@command(SCOPE, REDACTION)
def add_lesson(
    call: Invocation,
    applies_when: Annotated[str, typer.Argument(help="The situation that it applies to.")],
    source: Annotated[str, typer.Option(help="Where the fact comes from.")],
    do: Annotated[str, typer.Option(help="What to do.")] = "",
    avoid: Annotated[str, typer.Option(help="What to avoid.")] = "",
) -> None:
    """Add a fact in the form of a lesson."""
    memory = call.memory(create=True)
    lesson = memory.lessons.add(applies_when, do=do, avoid=avoid, source=source, scope=call.scope)
    print_json(lesson) if call.as_json else print_lessons([lesson], memory.components.browse)


@command(SCOPE)
def preferences(
    call: Invocation, user: Annotated[str, typer.Argument(help="The user's id.")], past: Past = False
) -> None:
    """List a user's preferences."""
    found = call.memory().preferences.list(user, scope=call.scope, include_past=past)
    if call.as_json:
        for preference in found:
            print_json(preference)
        return
    rows = [
        (p.id, f"{p.stated_at:%Y-%m-%d}", f"{p.basis}, {p.state}", p.subject, p.context, p.value)
        for p in found
    ]
    if rows:
        print_table(["ID", "DATE", "BASIS", "SUBJECT", "CONTEXT", "VALUE"], rows, wrap_from=3)
    notice(f"{count(len(found), 'preference')} in scope {call.scope}.")
