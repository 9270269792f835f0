"""Read known outcomes: a JSON object of id to outcome, or CSV lines of id and outcome."""

import csv
import json
from pathlib import Path

from extractor.errors import InputError

_SUCCEEDED = {"success": True, "true": True, "1": True, "1.0": True}
_SUCCEEDED |= dict.fromkeys(("failure", "partial", "false", "0", "0.0"), False)


def read_labels(path: Path) -> dict[str, bool]:
    """Whether each conversation succeeded, by its id."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{"):
            data = json.loads(text)
            pairs = list((data["outcomes"] if isinstance(data.get("outcomes"), dict) else data).items())
        else:
            rows = [(row[0], row[-1]) for row in csv.reader(text.splitlines()) if row]
            pairs = rows[1:] if rows and rows[0][1].strip().lower() not in _SUCCEEDED else rows
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the labels in {path}: {error}.") from error
    labels = {}
    for name, value in pairs:
        if (word := str(value).strip().lower()) not in _SUCCEEDED:
            raise InputError(f"{path}: the label of {name} must be success, partial or failure.")
        labels[name] = _SUCCEEDED[word]
    return labels
