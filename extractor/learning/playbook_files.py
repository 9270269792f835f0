"""Write a playbook where coding agents read it: into a section of AGENTS.md, or as an Agent Skill."""

import json
import re
from pathlib import Path

from extractor.errors import InputError
from extractor.files import replace_file
from extractor.learning.playbook import GENERAL_HEADINGS, plain_name
from extractor.text.strings import shorten

_SKILL_NAME = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
_GENERATED = "<!-- Written by `episodes playbook`, which replaces this file. -->"


def write_section(path: Path, scope: str, text: str) -> bool:
    """Put a playbook between its marks in a Markdown file, or at the end. Returns whether the file changed.

    Every other byte stays as it is.
    """
    old = _read(path)
    if b"\0" in old:
        raise InputError(f"{path} is not UTF-8 text, so it was left as it is.")
    opening, closing = (f"<!-- {end} episodes playbook: {plain_name(scope)} -->" for end in ("begin", "end"))
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    body = re.sub(r"(?m)^#", "##", text)
    section = f"{opening}\n{body}{closing}".encode().replace(b"\n", newline)
    starts, ends = (
        list(re.finditer(rb"(?m)(?:^|(?<=\A\xef\xbb\xbf))%b(?=[ \t]*\r?$)" % re.escape(mark.encode()), old))
        for mark in (opening, closing)
    )
    if not (starts or ends):
        gap = newline * (2 - old.endswith(newline)) if old else b""
        return _write(path, old, old + gap + section + newline)
    if len(starts) != 1 or len(ends) != 1 or ends[0].start() < starts[0].start():
        raise InputError(f"{path} needs one line `{opening}`, and later one `{closing}`. Mend it first.")
    return _write(path, old, old[: starts[0].start()] + section + old[ends[0].end() :])


def write_skill(folder: Path, scope: str, text: str) -> bool:
    """Write a playbook as an Agent Skill, which is named after its folder. Returns whether it changed."""
    name = folder.resolve().name
    if len(name) > 64 or not _SKILL_NAME.fullmatch(name):
        raise InputError(
            f"A skill is named after its folder, and {name!r} is no valid name. Use up to 64 lower-case "
            "letters, digits and single hyphens, as in .claude/skills/support-playbook."
        )
    path = folder / "SKILL.md"
    old = _read(path)
    if old and _GENERATED.encode() not in old:
        raise InputError(f"{path} was not written by `episodes playbook`. Name another folder.")
    topics = [topic for topic in re.findall(r"(?m)^## (.+)", text) if topic not in GENERAL_HEADINGS]
    description = (
        f"Rules, fixes and mistakes learnt from past cases in {shorten(plain_name(scope), 100)}. Use it "
        "before handling a request there, or after an error."
    ) + (f" Topics: {'; '.join(topics)}." if topics else "")
    # A JSON string is also a YAML one.
    header = f'name: "{name}"\ndescription: {json.dumps(shorten(description, 1024), ensure_ascii=False)}'
    return _write(path, old, f"---\n{header}\n---\n\n{_GENERATED}\n\n{text}".encode())


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _write(path: Path, old: bytes, new: bytes) -> bool:
    if new != old:
        replace_file(path, new)
    return new != old
