"""Peak memory of `episodes extract` on a small and a ten times larger log.

python -m benchmarks.batch_memory [--sizes 5000 50000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import chats, provider
from tests.provider import MODEL


def peak_megabytes(count):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        with log.open("w") as file:
            file.writelines(json.dumps(chat) + "\n" for chat in chats(count))
        options = ["--db", Path(folder, "db"), "--model", MODEL, "--json"]
        command = [sys.executable, "-m", "extractor", "extract", log, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert json.loads(process.stdout.read())["stored"] == count
            _, _, usage = os.wait4(process.pid, 0)
            return round(usage.ru_maxrss / 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[5_000, 50_000])
    sizes = parser.parse_args().sizes
    with provider(latency=0.2):
        small, large = map(peak_megabytes, sizes)
    print(json.dumps({"sizes": sizes, "peak_mb": [small, large], "ratio": round(large / small, 2)}))


if __name__ == "__main__":
    main()
