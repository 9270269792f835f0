"""`consolidate`, `lessons`, `add-lesson`, `playbook` and `preferences`."""

from pathlib import Path
from typing import Annotated

import typer

from extractor.cli import filters
from extractor.cli.invocation import MODEL, REDACTION, SCOPE, Invocation, command
from extractor.cli.output import Progress, notice, print_json, print_table, say
from extractor.cli.views import print_lessons
from extractor.learning.consolidate import MIN_SUPPORT
from extractor.learning.playbook import MAX_TOKENS, write_section, write_skill
from extractor.text.strings import count

Past = Annotated[bool, typer.Option("--all", help="Also those that no longer hold.")]


@command(SCOPE, MODEL)
def consolidate(
    call: Invocation,
    min_support: Annotated[int, typer.Option(help="How many people a lesson needs.")] = MIN_SUPPORT,
    all_scopes: filters.AllScopes = False,
) -> None:
    """Write a lesson for each group of similar episodes, and find contradictions among them."""
    memory = call.memory()
    scope = None if all_scopes else call.scope
    with Progress("Groups") as progress:
        done = memory.components.consolidator.run(scope, min_support, progress.advance)
    for failure in done.failures:
        notice(failure)
    if call.as_json:
        print_json(done)
    else:
        print_lessons(done.written, memory)
        tally = f"{len(done.written)} written, {done.unchanged} unchanged, {len(done.failures)} failed"
        say(f"{count(done.groups, 'group')}: {tally}.")
        if done.contradictions:
            say(f"{count(done.contradictions, 'contradiction')} found: see `episodes review`.")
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
        print_lessons(found, memory)
        everything = memory.lessons.list(scope=call.scope, include_past=True)
        proposed = sum(lesson.state == "proposed" for lesson in everything)
        hint = f" `episodes review` has {count(proposed, 'proposed lesson')}." if proposed else ""
        if memory.approved_only and any(lesson.state == "hypothesis" for lesson in found):
            hint += " Hypotheses are held back, since recall uses only what is approved."
        notice(f"{count(len(found), 'lesson')} in scope {call.scope}.{hint}")


@command(SCOPE, REDACTION)
def add_lesson(
    call: Invocation,
    applies_when: Annotated[str, typer.Argument(help="The situation that it applies to.")],
    source: Annotated[str, typer.Option(help="Where the fact comes from.")],
    do: Annotated[str, typer.Option(help="What to do.")] = "",
    avoid: Annotated[str, typer.Option(help="What to avoid.")] = "",
    pin: Annotated[bool, typer.Option("--pin", help="Put it in every block of the scope.")] = False,
    replaces: Annotated[str | None, typer.Option(help="The id of a lesson that no longer holds.")] = None,
) -> None:
    """Add a fact in the form of a lesson."""
    memory = call.memory(create=True)
    lesson = memory.lessons.add(
        applies_when, do=do, avoid=avoid, source=source, scope=call.scope, pinned=pin, replaces=replaces
    )
    print_json(lesson) if call.as_json else print_lessons([lesson], memory)


@command(SCOPE)
def playbook(
    call: Invocation,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most that it may take.")] = MAX_TOKENS,
    into: Annotated[
        Path | None, typer.Option(help="Update its marked section of this file, such as AGENTS.md.")
    ] = None,
    skill: Annotated[Path | None, typer.Option(help="Write it as an Agent Skill in this folder.")] = None,
) -> None:
    """Print a scope's know-how as Markdown, in the form that any user may see. It needs no model."""
    memory = call.memory(must_exist=bool(into or skill))  # An empty playbook could replace a good one.
    text = memory.playbook(scope=call.scope, max_tokens=max_tokens)
    changed = {}
    if skill:
        changed[str(skill / "SKILL.md")] = write_skill(skill.expanduser(), call.scope, text)
    if into:
        changed[str(into)] = write_section(into.expanduser(), call.scope, text)
    if call.as_json:
        print_json({"playbook": text, "changed": changed})
    elif not changed:
        say(text.removesuffix("\n"))
    else:
        for path, is_changed in changed.items():
            say(f"Wrote {path}." if is_changed else f"{path} is up to date.")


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
