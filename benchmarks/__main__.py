"""Run the benchmarks behind docs/benchmarks.md in turn: `make bench DATA=folder ONLY="name ..."`."""

import argparse
import os
import subprocess
import sys


def commands(data):
    url = os.environ.get("TEST_POSTGRES_URL")
    postgres = ["--postgres", url] if url else []
    synthetic = {
        "throughput": ["-m", "benchmarks.throughput", *postgres],
        "batch_memory": ["-m", "benchmarks.batch_memory"],
        "turn_cost": ["-m", "benchmarks.turn_cost"],
        "hook_wait": ["-m", "benchmarks.hook_wait"],
        "recall_speed": ["-m", "benchmarks.recall_speed"],
        "read_memory": ["benchmarks/read_memory.py"],
        "http_posts": ["benchmarks/http_load.py", "posts"],
        "http_pages": ["benchmarks/http_load.py", "pages"],
    }
    labelled = {
        "know_how": ["-m", "benchmarks.know_how", data],
        "tokens": ["-m", "benchmarks.tokens", data],
        "cost": ["-m", "benchmarks.cost", data],
        "privacy": ["-m", "benchmarks.privacy", data],
        "recall_quality": ["benchmarks/recall_quality.py", data],
        "recall_moments": ["-m", "benchmarks.recall_moments", data],
        "outcomes": ["-m", "benchmarks.outcomes", data],
        "blocks": ["-m", "benchmarks.replay", data, "blocks"],
        "replay": ["-m", "benchmarks.replay", data, "run"],
    }
    return synthetic | (labelled if data else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these")
    parser.add_argument(
        "--data", help="the folder of labelled conversations; without it, those that need it are left out"
    )
    options = parser.parse_args()
    known = commands(options.data)
    if unknown := set(options.names) - set(known):
        parser.error(f"{min(unknown)} is not one of {', '.join(known)}; some need DATA")
    for name in options.names or known:
        print(f"\n== {name}", flush=True)
        subprocess.run([sys.executable, *known[name]], check=True)


if __name__ == "__main__":
    main()
