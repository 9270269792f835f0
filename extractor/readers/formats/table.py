"""Rows as conversations: grouped by a column or by reply-to links, in any order."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import get_args

from extractor.errors import InputError
from extractor.readers.accounting import Doubt, Item, Origin, reported, unread_fields
from extractor.readers.content import plain_text, text_of
from extractor.readers.conversation import (
    assemble,
    outcome_named,
    unread_owners,
    with_system_as_agent,
    without_blanks,
)
from extractor.readers.formats import UNNAMED, JsonRecord, Spool
from extractor.readers.formats.chat import last_branch
from extractor.readers.formats.columns import Cells, Columns
from extractor.readers.formats.plain_text import read_turns
from extractor.readers.formats.text_calls import with_text_calls
from extractor.readers.options import MAX_MESSAGES, ReadOptions
from extractor.readers.speakers import PRIVATE_NOTE, cast_speakers, is_named_agent, role_named, role_within
from extractor.readers.times import NO_VALUE, Dates, is_time_alone
from extractor.readers.values import as_flag, as_name, as_word, objects, pick, unwrap_json
from extractor.records import Message, Role

_ID_PARTS = ("conversation", "id", "reply_to", "speaker", "user", "user_id", "scope", "order")
_FORMATTED_NUMBER = re.compile(r"\d+\.0+|\d{1,3}(?:[, \xa0\u202f]\d{3})+(?:\.0+)?")
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d{1,10}E\+\d\d")


@dataclass(slots=True)
class Row:
    """A row's cells, by the part that each plays, such as `text` or `speaker`."""

    origin: Origin
    cells: dict[str, object]
    at: datetime | None = None

    def name(self, part: str) -> str | None:
        return as_name(self.cells.get(part))

    @property
    def speaker(self) -> str:
        return as_word(self.name("speaker") or self.name("role"))

    @property
    def is_private(self) -> bool:
        private = self.cells.get("private")
        is_note = as_word(private).startswith(("note", "private", "internal"))
        return is_note or bool(as_flag(private)) or as_flag(self.cells.get("public")) is False


def clean_cell(part: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if part not in ("text", "prompt", "reply") and text.lower() in NO_VALUE:
        return None
    if part in ("conversation", "reply_to") and _ROUNDED_NUMBER.fullmatch(text):
        raise InputError(f"a spreadsheet has rounded the id to {text}; export that column as text")
    if part in _ID_PARTS and _FORMATTED_NUMBER.fullmatch(text):
        return re.sub(r"\D", "", text.partition(".")[0])
    return text


def moment_of(row: Row, dates: Dates) -> object:
    """One value from a time column, a date column, or the two together."""
    day, clock = row.cells.get("date"), row.cells.get("time")
    clock = clock.isoformat() if isinstance(clock, time) else clock
    if isinstance(clock, timedelta):  # an offset into a recording
        return day
    if is_time_alone(clock) and (midnight := dates.parse(day)):
        return f"{midnight.date()} {clock}"
    return dates.parse(clock) or day


def in_order(rows: list[Row]) -> list[Row]:
    positions = [row.name("order") or "" for row in rows]
    is_numbered = all(position.isdecimal() and len(position) < 20 for position in positions)
    if is_numbered and len(set(positions)) == len(rows):
        return sorted(rows, key=lambda row: int(row.name("order") or 0))
    times = [row.at.timestamp() for row in rows if row.at]
    if len(set(times)) < 2:
        return _replies_after_parents(rows)
    if times == sorted(times, reverse=True):  # Newest first: rows of the same minute are reversed too.
        rows = rows[::-1]
    keyed = []
    latest = min(times)  # A row without a time stays after the row before it.
    for row in _replies_after_parents(rows):
        latest = row.at.timestamp() if row.at else latest
        keyed.append((latest, row))
    return [row for _, row in sorted(keyed, key=lambda pair: pair[0])]


def _replies_after_parents(rows: list[Row]) -> list[Row]:
    unplaced = dict(enumerate(rows))
    index_of = {name: index for index, row in enumerate(rows) if (name := row.name("id"))}
    ordered: list[Row] = []
    for start in range(len(rows)):
        ancestry = []
        index = start
        while row := unplaced.pop(index, None):
            ancestry.append(row)
            index = index_of.get(row.name("reply_to") or "", -1)
        ordered += reversed(ancestry)
    return ordered


class Table:
    """Collects one table's rows on disk, then yields its conversations."""

    def __init__(self, options: ReadOptions, *, spreadsheet: bool = True) -> None:
        self._agents = options.agents
        self._is_spreadsheet = spreadsheet
        self._dates = Dates(options.date_order, spreadsheet=spreadsheet)
        self._rows = Spool[Row]()
        """The rows by conversation."""
        self._linked_rows = Spool[Row]()
        """The rows that name no conversation, and wait to be grouped by their reply links."""
        self._parents = Spool[str]()
        """For a row's id, the id that it replies to."""
        self._appearances = Spool[str]()
        """For a speaker of unknown role, the conversations that they speak in."""
        self._id_above: str | None = None
        self._named_above: object = None
        self._run = 0
        """How many rows in a row have had that cell for their conversation."""

    def add(self, origin: Origin, columns: Columns, headings: Cells, values: Cells) -> Iterator[Item]:
        named = values[columns["conversation"]] if "conversation" in columns else None
        self._run = self._run + 1 if named == self._named_above else 1
        self._named_above = named
        if self._run > MAX_MESSAGES + 1 and "text" in columns and (named or "reply_to" not in columns):
            return  # The rows so far are enough to refuse this conversation.
        id_above, self._id_above = self._id_above, None  # It stays None if this row is refused.
        row = Row(origin, {part: clean_cell(part, values[position]) for part, position in columns.items()})
        unused = {str(name or ""): values[n] for n, name in enumerate(headings) if n not in columns.values()}
        if unused:
            known = {"user": "user" in columns or "user_id" in columns, "scope": "scope" in columns}
            owners = unread_owners(unused, "add --columns {part}={name}", **known)
            yield from (Doubt(origin, cause, is_urgent=True) for cause in owners)
            yield from (Doubt(origin, cause) for cause in unread_fields(unused, ()))
        self._dates.learn([row.cells.get("date"), row.cells.get("time")])
        if row.cells.get("text") and not (row.speaker or row.is_private or self._stated_role(row)):
            raise InputError("the row does not say who is speaking; fill that in")
        key = row.name("conversation")
        if key is None and "reply_to" in columns and "id" in columns:
            if (own := row.name("id")) is None:
                raise InputError("the row has no id, so replies cannot be linked to it; fill it in")
            if (parent := row.name("reply_to")) and parent != "0":
                self._parents.add(own, parent)
            self._linked_rows.add(UNNAMED, row)
            return
        if key is None and "conversation" in columns:
            if (key := id_above) is None:
                raise InputError("the row has no conversation id; fill it in, or remove the row")
            yield Doubt(origin, "rows without a conversation id were given the id above them")
        elif key is None and "text" not in columns:
            key = row.name("id") or f"{UNNAMED}{origin.line} {origin.item}"
        elif key is None and self._is_spreadsheet and any(map(str.strip, unused)):
            cause = "the table was read as one conversation; if a column tells them apart, "
            yield Doubt(origin, cause + "name it with --columns conversation=HEADING")
        self._id_above = key
        self._keep(key or UNNAMED, row)

    def skip_row(self) -> None:
        """Note a broken row. It may have begun a conversation, so the id above it does not pass below it."""
        self._id_above = None

    def conversations(self) -> Iterator[Item]:
        for row in self._linked_rows.each(UNNAMED):
            self._keep(self._first_in_thread(row.name("id") or ""), row)
        for key, row in self._rows.groups():
            yield from reported(row.origin, self._conversation, key)

    def _keep(self, key: str, row: Row) -> None:
        self._rows.add(key, row)
        if self._stated_role(row) is None and self._appearances.last(row.speaker) != key:
            self._appearances.add(row.speaker, key)

    def _first_in_thread(self, start: str) -> str:
        """The id of the message that `start` goes back to through its reply links."""
        path = {start: None}  # a set that keeps its order
        current = start
        while (parent := self._parents.last(current)) and parent != current:
            if parent in path:  # A loop: cut it here, for every row that reaches it.
                self._parents.add(current, current)
                break
            current = parent
            path[current] = None
        for step in list(path)[:-2]:  # Shortcuts keep a long thread from taking quadratic time.
            self._parents.add(step, current)
        return current

    def _conversation(self, key: str) -> Iterator[Item]:
        rows = self._rows.all(key)
        for row in rows:
            try:
                row.at = self._dates.parse(moment_of(row, self._dates))
            except InputError as error:
                yield row.origin.problem(str(error))
                return
        rows = in_order(rows)
        roles, guess = self._cast(rows, key)
        record = JsonRecord({}, rows[0].origin, self._dates)
        record.doubt(guess)
        items: list[object] = []
        user_id = None
        for row in rows:
            role = self._stated_role(row) or roles.get(row.speaker)
            if role == "user" and not (guess or role_named(row.name("user_id") or "")):
                user_id = user_id or row.name("user_id")
            items += self._listed_in(row, record) if "messages" in row.cells else _row_items(row, role)
        last = {part: value for row in rows for part, value in row.cells.items() if value not in (None, "")}
        is_resolved = as_flag(last.get("outcome"))
        # Two replies to one message are a retry in a model's chat. At a help desk, both were sent.
        if all("reply_to" in row.cells and row.speaker in get_args(Role) for row in rows):
            items = last_branch(items, {})
        messages = without_blanks(with_text_calls(record.decode(items, self._agents)))
        yield from record.doubts
        yield assemble(
            messages if any(row.is_private for row in rows) else with_system_as_agent(messages),
            id=None if key.startswith(UNNAMED) else key,
            user=last.get("user", user_id),
            scope=last.get("scope"),
            fallback_time=rows[-1].at,
            outcome=outcome_named(last.get("outcome") if is_resolved is None else is_resolved),
        )

    def _cast(self, rows: list[Row], key: str) -> tuple[dict[str, Role], str | None]:
        stated: dict[str, Role | None] = {}
        for row in rows:
            if "text" in row.cells and not row.is_private:
                stated[row.speaker] = stated.get(row.speaker) or self._stated_role(row)
        for row in rows:  # Only agents can write private notes.
            if row.is_private and row.speaker in stated:
                stated[row.speaker] = stated[row.speaker] or "assistant"
        if "public" in rows[0].cells:  # A help desk's requester writes first, however many tickets they have.
            return cast_speakers(stated, self._agents)
        seen_in = self._appearances.each
        return cast_speakers(stated, self._agents, lambda one: any(k != key for k in seen_in(one)))

    def _stated_role(self, row: Row) -> Role | None:
        cells, speaker, role = row.cells, row.name("speaker"), row.name("role")
        if "text" not in cells:
            return "user"
        if is_named_agent(self._agents, speaker, role):
            return "assistant"
        if found := role_within(role or ""):
            return found
        for part in ("from_user", "from_agent"):
            if (flag := as_flag(cells.get(part))) is not None:
                return "user" if flag == (part == "from_user") else "assistant"
        return role_within(speaker or "")

    def _listed_in(self, row: Row, record: JsonRecord) -> Sequence[object]:
        """The messages of a row that holds a whole conversation."""
        if isinstance(listed := unwrap_json(cell := row.cells["messages"]), list):
            return listed
        if turns := read_turns(plain_text(cell).split("\n"), self._agents, record):
            return turns
        raise InputError(
            "the cell holds neither a JSON list of messages nor lines like `Name: text`; "
            "if the table has a row for each message, name its columns with --columns"
        )


def _row_items(row: Row, role: Role | None) -> Iterator[object]:
    if "text" not in (cells := row.cells):
        yield Message(role="user", content=plain_text(cells.get("prompt")), at=row.at)
        yield Message(role="assistant", content=plain_text(cells.get("reply")), at=row.at)
        return
    text = text_of(plain_text(cells["text"]))
    speaker = row.name("speaker")
    yield {
        "role": "system" if row.is_private else role,
        "content": PRIVATE_NOTE + text if row.is_private and text else (objects(cells["text"]) or text),
        "name": None if speaker is None or role_named(speaker) else speaker,
        "at": row.at,
        "parent_id": row.name("reply_to"),
        **{part: pick(cells, part) for part in ("id", "reasoning", "tool_calls", "tool_call_id")},
    }
