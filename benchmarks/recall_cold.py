"""The CPU time of `episodes recall` in a new process, beside another version of this package.

    python -m benchmarks.recall_cold OTHER_PYTHON

OTHER_PYTHON is the interpreter of an environment that has the version to compare with. Each version fills its
own db with the same 100 chats, and the two take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import chats

RUNS = 7


def cpu_seconds(python, folder, *arguments):
    start = sum(os.times()[2:4])
    subprocess.run([python, "-m", "extractor", *arguments], cwd=folder, check=True, capture_output=True)
    return sum(os.times()[2:4]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other_python")
    pythons = {"this": sys.executable, "other": parser.parse_args().other_python}
    seconds = {name: [] for name in pythons}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats(100)))
        for name, python in pythons.items():
            cpu_seconds(python, folder, "extract", "chats.jsonl", "--model", "verbatim", "--db", name)
        for _ in range(RUNS):
            for name, python in pythons.items():
                seconds[name].append(cpu_seconds(python, folder, "recall", "My lamp is broken", "--db", name))
    this, other = (median(seconds[name]) for name in pythons)
    print(
        json.dumps({"cpu_s": round(this, 2), "other_cpu_s": round(other, 2), "ratio": round(this / other, 2)})
    )


if __name__ == "__main__":
    main()
