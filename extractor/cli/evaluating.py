"""`eval`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from extractor.cli.extracting import MaxCost
from extractor.cli.invocation import RECIPE, REDACTION, Invocation, command
from extractor.cli.output import notice, print_json, print_table, say
from extractor.cli.progress import Progress
from extractor.cli.reading import (
    AgentOption,
    ColumnsOption,
    DateOrderOption,
    FormatOption,
    Paths,
    read_options,
)
from extractor.errors import InputError, SetupError
from extractor.text import count, dollars

if TYPE_CHECKING:
    from extractor.evaluation.results import Evaluation


@command(RECIPE, REDACTION)
def evaluate(
    call: Invocation,
    paths: Paths,
    turns: Annotated[int, typer.Option(help="How many turns to replay; each is three calls.")] = 100,
    memory_model: Annotated[
        str | None, typer.Option(help="What writes the episodes. Default: --model.")
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(help="Split by this metadata key (or user), not by time.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The part of the logs kept out of the memory.")] = 0.3,
    k: Annotated[int, typer.Option("-k", help="How many examples.")] = 2,
    max_steps: Annotated[int, typer.Option(help="Steps shown for each example.")] = 12,
    style: Annotated[str, typer.Option(help="How examples are shown: text, xml or messages.")] = "text",
    seed: Annotated[int, typer.Option(help="Chooses the turns and the random episodes.")] = 0,
    labels: Annotated[
        Path | None, typer.Option(help="Known outcomes, JSON or CSV: also score the judgements.")
    ] = None,
    work: Annotated[Path, typer.Option(help="The throwaway memory and saved answers.")] = Path(
        ".episodes-eval"
    ),
    report: Annotated[
        Path | None, typer.Option(help="The HTML report. Default: report.html in --work.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the cost.")] = False,
    max_cost: MaxCost = None,
    format: FormatOption = None,
    columns: ColumnsOption = None,
    agent: AgentOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Measure whether memory would help on your logs. It leaves --db alone, and resumes when run again."""
    from extractor.evaluation.labels import read_labels
    from extractor.evaluation.report import as_html
    from extractor.evaluation.results import Settings
    from extractor.evaluation.run import Evaluator
    from extractor.manager import EpisodeManager
    from extractor.readers import ReadProblem, read
    from extractor.records.base import validated

    if call.settings.app:
        raise SetupError("eval builds its own memory, so it takes --model and --schema instead of --app.")
    settings = validated(
        Settings,
        turns=turns,
        test_share=test_share,
        group_by=group_by,
        k=k,
        max_steps=max_steps,
        style=style,
        seed=seed,
    )
    items = list(read(paths, read_options(format, columns, agent, date_order)))
    problems = [item for item in items if isinstance(item, ReadProblem)]
    for problem in problems:
        notice(str(problem))
    call.fall_back_to_local()
    with ExitStack() as cleanup:

        def open_memory(model: str | None, db: Path) -> EpisodeManager:
            given = call.manager_options
            given["model"] = model or given["model"]
            return cleanup.enter_context(EpisodeManager(db=db, **given))

        logs = [item for item in items if not isinstance(item, ReadProblem)]
        evaluator = Evaluator(
            logs, settings, open_memory, memory_model, read_labels(labels) if labels else None, work
        )
        cost = evaluator.estimate()
        notice(
            f"Estimate: {count(cost.calls, 'call')}, {cost.input_tokens + cost.output_tokens:,} "
            f"tokens, {dollars(cost.cost)}."
        )
        if dry_run:
            return print_json(cost) if call.as_json else None
        with Progress("Evaluating") as progress:
            found = evaluator.run(max_cost, progress.update_stage)
    print_json(found) if call.as_json else _print_evaluation(found)
    page = report or work / "report.html"
    try:
        page.write_text(as_html(found), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the report to {page}: {error.strerror}.") from error
    notice(f"The report is {page}. Delete {work} when you are done: it holds redacted transcripts.")
    if any(not problem.is_warning for problem in problems):
        raise typer.Exit(1)
    return None


def _print_evaluation(found: "Evaluation") -> None:
    from extractor.evaluation import report

    if found.turns:
        say(f"{report.description(found)}\n")
        print_table(report.SCORE_HEADINGS, report.score_rows(found))
    for title, turns in (("Helped most", found.helped), ("Hurt most", found.hurt)):
        if turns:
            say(f"\n{title}")
            print_table(report.TURN_HEADINGS, report.turn_rows(turns), wrap_from=1)
    if found.outcomes:
        say("\nOutcome judgements")
        print_table(["", ""], report.outcome_rows(found))
    if found.verdict:
        say(f"\n{found.verdict}")
