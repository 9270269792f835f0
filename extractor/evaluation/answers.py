"""The model's answers, saved as they come, so that a run resumes and pays for no request twice."""

import json
import threading
from pathlib import Path


class SavedAnswers:
    """A file with one `[key, answer]` on each line. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = threading.Lock()
        self._answers: dict[str, str] = {}
        for line in path.read_bytes().split(b"\n") if path.exists() else ():
            try:
                key, answer = json.loads(line)
            except ValueError:
                continue  # A kill cut this line short, so its call is made again.
            self._answers[key] = answer

    def get(self, key: str) -> str | None:
        return self._answers.get(key)

    def put(self, key: str, answer: str) -> None:
        with self._writing, self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, in case the line before was cut short.
            file.write(f"\n{json.dumps([key, answer])}")
            self._answers[key] = answer
