"""Extracted outcomes against the labels of the people who took part.

python -m benchmarks.outcomes DATA [MODEL]
"""

import subprocess
import sys
import tempfile
from pathlib import Path


def main():
    data, model = Path(sys.argv[1]), (sys.argv[2:] or ["local"])[0]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "eval",
            data / "star-outcomes.jsonl.gz",
            "--labels",
            data / "star-labels.json",
            "--turns",
            "0",
        ]
        subprocess.run(
            [sys.executable, "-m", "extractor", *command, "--model", model, "--work", folder], check=True
        )


if __name__ == "__main__":
    main()
