"""Does memory help? `episodes eval` on STAR's replies and tau-bench's tool calls, every chat with a user.

blocks   with no model: how often the block held the real next step
prepare  only build the two memories in WORK
run      replay a turn of each set in turn, for two hours. With WORK, a stopped run goes on where it was
table    the results of the turns that have finished in WORK
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from extractor import EpisodeManager
from extractor.evaluation import report
from extractor.evaluation.results import DEFAULT_TURNS, Evaluation, Settings, TurnResult, summarise
from extractor.evaluation.run import Allowance, Evaluator, LeftOut
from extractor.llm.meter import Meter
from extractor.readers import read

SPLITS = {
    "star": {},
    "tau": {"group_by": "task", "test_share": 0.4, "only_calls": True},
}
# Reading and writing take nearly all of a local model's time.
SIZES = {
    "star": {"history_tokens": 160, "answer_tokens": 24},
    "tau": {"history_tokens": 300, "answer_tokens": 40},
}


def conversations(name, data):
    """Each STAR dialogue has a user of its own, and each tau task one for its four trials."""
    if name == "star":
        logs = read([data / "star-memory.jsonl.gz"])
        return [log.model_copy(update={"user": f"user-{log.id}"}) for log in logs]
    labels = json.loads((data / "tau-labels.json").read_text(encoding="utf-8"))
    logs = []
    for log in read([data / "tau-runs.jsonl.gz"]):
        task = labels[log.id]["task"]
        outcome = "success" if labels[log.id]["reward"] == 1 else "failure"
        about = {"user": f"user-{task}", "outcome": outcome, "metadata": {"task": task}}
        logs.append(log.model_copy(update=about))
    return logs


def evaluator_for(name, settings, model, options, cleanup):
    def open_memory(writer, db):
        return cleanup.enter_context(EpisodeManager(writer or model, db=db))

    logs = conversations(name, options.data)
    return Evaluator(logs, settings, open_memory, options.work / name, memory_model="verbatim")


def replay_settings(name, options):
    sizes = {} if options.uncut else SIZES[name]
    shown = {"style": options.style, "with_random": options.random}
    return Settings(turns=options.turns or DEFAULT_TURNS["replay"], **shown, **SPLITS[name], **sizes)


def quietly(*_):
    pass


def blocks(options, cleanup):
    for name, split in SPLITS.items():
        turns = options.turns or DEFAULT_TURNS["block"]
        settings = Settings(mode="block", turns=turns, style=options.style, **split)
        started = time.process_time()
        found = evaluator_for(name, settings, "verbatim", options, cleanup).run(None, quietly)
        print(f"\n{name}: {' '.join(report.description(found))} {time.process_time() - started:.0f} CPU s.")
        show(found)


def prepare(options, cleanup):
    evaluators = {}
    for name in SPLITS:
        evaluators[name] = evaluator_for(
            name, replay_settings(name, options), options.model, options, cleanup
        )
        evaluators[name].build_memory(Allowance(), quietly)
    return evaluators


def run(options, cleanup):
    evaluators = prepare(options, cleanup)
    deadline = time.monotonic() + 60 * options.minutes
    done = {(row["set"], row["number"]) for row in finished(options)}
    for number in range(max(len(evaluator.turns) for evaluator in evaluators.values())):
        for name, evaluator in evaluators.items():
            if number < len(evaluator.turns) and (name, number) not in done and time.monotonic() < deadline:
                replay_turn(name, number, evaluator, options)
    table(options, cleanup)


def replay_turn(name, number, evaluator, options):
    started = time.monotonic()
    result = evaluator.test(number, Meter())
    row = {"set": name, "number": number, "seconds": round(time.monotonic() - started, 1)}
    row |= {"left_out": result.reason} if isinstance(result, LeftOut) else {"result": result.model_dump()}
    with results_file(options).open("a", encoding="utf-8") as file:
        file.write(f"{json.dumps(row)}\n")
    print(name, number + 1, f"{row['seconds']} s", row.get("left_out") or result.scores, flush=True)


def results_file(options):
    """One for each way of running, so that a table never mixes two."""
    parts = [Path(options.model).name.replace(":", "-"), options.style]
    parts += ["uncut"] * options.uncut + ["random"] * options.random
    return options.work / f"{'_'.join(parts)}.jsonl"


def finished(options):
    path = results_file(options)
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []


def table(options, _):
    for name in SPLITS:
        rows = [row for row in finished(options) if row["set"] == name]
        results = [TurnResult(**row["result"]) for row in rows if "result" in row]
        minutes = sum(row["seconds"] for row in rows) / 60
        print(
            f"\n{name}: {len(results)} turns in {minutes:.1f} minutes; {len(rows) - len(results)} left out."
        )
        if not results:
            continue
        settings = replay_settings(name, options)
        found = Evaluation(model="", memory_model="", remembered=0, settings=settings, **summarise(results))
        better = sum(result.gain > 0 for result in results)
        worse = sum(result.gain < 0 for result in results)
        print(f"Something was recalled for {found.turns_with_recall}; {better} got better and {worse} worse.")
        show(found)


def show(found):
    for figures in (one for one in report.tables(found) if one.wrap_from is None):
        print()
        for row in (figures.headings, ["---"] * len(figures.headings), *figures.rows):
            print(f"| {' | '.join(row)} |")
    print(f"\n{found.verdict}")


def main():
    parts = {"blocks": blocks, "prepare": prepare, "run": run, "table": table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("work", type=Path, nargs="?", help="keeps the memories, the answers and the results")
    parser.add_argument("--model", default="local")
    parser.add_argument("--turns", type=int, help="of each set")
    parser.add_argument("--minutes", type=float, default=120, help="begin no turn after this long")
    parser.add_argument("--style", choices=["text", "xml", "messages", "note"], default="text")
    parser.add_argument("--random", action="store_true", help="also replay with an unrelated block")
    parser.add_argument("--uncut", action="store_true", help="do not shorten histories and answers")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        options.work = options.work or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        parts[options.part](options, cleanup)


if __name__ == "__main__":
    main()
