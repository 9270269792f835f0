"""`eval` and `impact`: whether memory would help on logs, and whether it does on live traffic."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from extractor.cli import filters
from extractor.cli.extracting import MaxCost
from extractor.cli.invocation import RECIPE, REDACTION, SCOPE, Invocation, command
from extractor.cli.output import Progress, notice, print_json, print_table, say
from extractor.cli.reading import READING, Paths, read_options
from extractor.errors import InputError, SetupError
from extractor.text.strings import count, dollars

if TYPE_CHECKING:
    from extractor.evaluation.results import Evaluation

_DEFAULT_TURNS = {"replay": 100, "block": 200}
_WORK = Path(".episodes-eval")
_TURNS = "Which turns"
_SHOWN = "What they are shown"
_REPLAY = "Replay"


def _option(text: str, panel: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel=panel)


@command(READING, RECIPE, REDACTION)
def evaluate(
    call: Invocation,
    paths: Paths,
    no_model: Annotated[
        bool, typer.Option("--no-model", help="Only count how often the block held the real next step.")
    ] = False,
    memory_model: Annotated[
        str | None, typer.Option(help="What writes the episodes. Default: --model, or verbatim with none.")
    ] = None,
    turns: Annotated[int | None, _option("How many. Default: 100, or 200 with no model.", _TURNS)] = None,
    only_calls: Annotated[bool, _option("Only those that call a tool.", _TURNS, "--only-calls")] = False,
    group_by: Annotated[str | None, _option("Split by this metadata key or user, not time.", _TURNS)] = None,
    test_share: Annotated[float, _option("The part of the logs kept out of the memory.", _TURNS)] = 0.3,
    seed: Annotated[int, _option("Chooses the turns and the random episodes.", _TURNS)] = 0,
    k: Annotated[int, _option("How many examples.", _SHOWN, "-k")] = 2,
    max_steps: Annotated[int, _option("Steps shown for each example.", _SHOWN)] = 12,
    style: Annotated[str, _option("text, xml, messages, or note: next steps and fixes.", _SHOWN)] = "text",
    sharing: Annotated[
        Literal["depersonalised", "strict", "none", "whole"],
        _option("What one user's episodes show to another.", _SHOWN),
    ] = "depersonalised",
    with_random: Annotated[
        bool, _option("Also test a block for an unrelated moment.", _SHOWN, "--random/--no-random")
    ] = True,
    tools: Annotated[Path | None, _option("Tool definitions as JSON. Default: from logs.", _REPLAY)] = None,
    history_tokens: Annotated[int | None, _option("Cut each history to this size.", _REPLAY)] = None,
    answer_tokens: Annotated[int | None, _option("Cut each answer to this size.", _REPLAY)] = None,
    labels: Annotated[Path | None, typer.Option(help="Known outcomes (JSON, CSV) to score ours by.")] = None,
    work: Annotated[Path, typer.Option(help="The throwaway memory and saved answers.")] = _WORK,
    report: Annotated[Path | None, typer.Option(help="The HTML report. Default: in --work.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the cost.")] = False,
    max_cost: MaxCost = None,
) -> None:
    """Measure whether memory would help on your logs. It leaves --db alone, and resumes when run again."""
    given = dict(locals())
    from extractor.evaluation.results import Settings
    from extractor.evaluation.run import Evaluator, read_labels
    from extractor.evaluation.tools import read_tools
    from extractor.manager import EpisodeManager
    from extractor.readers import ReadProblem, read
    from extractor.records.base import validated

    mode = _choose_mode(call, no_model)
    given |= {"mode": mode, "turns": _DEFAULT_TURNS[mode] if turns is None else turns}
    settings = validated(Settings, **{name: given[name] for name in Settings.model_fields})
    items = list(read(paths, read_options(call.flags)))
    problems = [item for item in items if isinstance(item, ReadProblem)]
    for problem in problems:
        notice(str(problem))
    with ExitStack() as cleanup:

        def open_memory(model: str | None, db: Path) -> EpisodeManager:
            options: dict[str, Any] = call.manager_options | ({"model": model} if model else {})
            return cleanup.enter_context(EpisodeManager(db=db, **options))

        evaluator = Evaluator(
            [item for item in items if not isinstance(item, ReadProblem)],
            settings,
            open_memory,
            work,
            memory_model=memory_model or (call.settings.model if mode == "block" else None),
            labels=read_labels(labels) if labels else None,
            tools=read_tools(tools) if tools else [],
            max_cost=max_cost,
        )
        cost = evaluator.estimate()
        if cost.calls or dry_run:
            tokens = cost.input_tokens + cost.output_tokens
            notice(f"Estimate: {count(cost.calls, 'call')}, {tokens:,} tokens, {dollars(cost.cost)}.")
        if dry_run:
            if call.as_json:
                print_json(cost)
            return
        with Progress("Evaluating") as progress:
            found = evaluator.run(progress.update_stage)
    _report(found, call.as_json, report or work / "report.html")
    notice(f"Delete {work} when you are done: it holds redacted transcripts.")
    if any(not problem.is_warning for problem in problems):
        raise typer.Exit(1)


@command(filters.PERIOD, SCOPE)
def impact(call: Invocation) -> None:
    """Compare the conversations that had memory with those that a holdout kept from it."""
    from extractor.arguments import Where, to_filters
    from extractor.evaluation.impact import measure_impact

    period = to_filters(filters.where(call.flags), Where, scope=call.scope)
    found = measure_impact(call.memory().components.catalog, period)
    if call.as_json:
        print_json(found.model_dump(mode="json") | {"verdict": found.verdict})
        return
    if found.finding != "no_holdout":
        print_table(["", "With memory", "Held out"], found.rows)
        say()
    say(found.verdict)


def _choose_mode(call: Invocation, no_model: bool) -> str:
    """Choose between a replay and a count with no model, and set the model that is under test."""
    from extractor.llm.providers import VERBATIM, profile_of

    if call.settings.app:
        raise SetupError("eval builds its own memory, so it takes --model and --schema instead of --app.")
    if no_model:
        if call.flags.get("model", VERBATIM) != VERBATIM:
            raise SetupError(
                "--no-model takes no --model. To have one write the episodes, use --memory-model."
            )
        call.settings.model = VERBATIM
    if call.fall_back_to_local():
        notice("On a CPU that takes hours. With --no-model, it takes minutes.")
    has_model = not call.settings.model or profile_of(call.settings.model).writes_prose
    return "replay" if has_model else "block"


def _report(found: "Evaluation", as_json: bool, page: Path) -> None:
    from extractor.evaluation import report

    if as_json:
        print_json(found)
    else:
        for line in report.description(found):
            say(line)
        for table in report.tables(found):
            say(f"\n{table.title}".rstrip())
            print_table(table.headings, table.rows, wrap_from=table.wrap_from)
        say(f"\n{found.verdict}".rstrip())
    try:
        page.write_text(report.as_html(found), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the report to {page}: {error.strerror}.") from error
    notice(f"The report is {page}.")
