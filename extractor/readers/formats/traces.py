"""What the trace readers share: spans are gathered by trace, and traces by thread, across all the files."""

from collections.abc import Iterable, Iterator
from itertools import count

from extractor.readers.conversation import assemble
from extractor.readers.formats.base import JsonReader
from extractor.readers.formats.history import History
from extractor.readers.formats.span import LONG_AGO, Score, Span, merge_spans
from extractor.readers.formats.turns import Turn, read_turn
from extractor.readers.messages import decode_messages
from extractor.readers.options import ReadOptions
from extractor.readers.outcomes import outcome_of_scores
from extractor.readers.problems import Item, Origin, reported
from extractor.readers.spool import Spool

UNNAMED = "\0"
"""Starts a key that groups spans but is no id of the source."""


class TraceReader(JsonReader):
    """A subclass turns its records into `spans`; this class makes conversations of them."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self.spans = Spool[Span]()
        """The spans by the id of their trace."""
        self.thread_scores = Spool[Score]()
        self._turns = Spool[Turn]()
        self._threads = Spool[tuple[float, str, Origin]]()
        """For each thread, the start time, id and origin of its traces."""
        self._first_without_messages: Origin | None = None
        self._count_without_messages = 0
        self._numbers = count()

    def unique_id(self) -> str:
        """An id for a span that has none."""
        return f"{UNNAMED}{next(self._numbers)}"

    def finish(self) -> Iterator[Item]:
        for trace, span in self.spans.groups():
            yield from reported(span.origin, self._add_trace, trace)
        found_any = False
        for thread, (_, _, origin) in self._threads.groups():
            found_any = True
            yield from reported(origin, self._conversation, thread)
        if self._first_without_messages:
            yield self._first_without_messages.problem(
                f"no messages were recorded in {self._count_without_messages} of the traces; if they called "
                "a model, turn on content capture and export inputs and outputs too",
                is_warning=found_any,
            )

    def close(self) -> None:
        for spool in (self.spans, self.thread_scores, self._turns, self._threads):
            spool.close()

    def _add_trace(self, trace: str) -> Iterable[Item]:
        spans = merge_spans(self.spans.all(trace))
        turn = read_turn(spans)
        if turn.sent or turn.produced:
            outermost = sorted(
                spans.values(), key=lambda span: (span.kind != "root", span.started or LONG_AGO)
            )
            thread = next((span.thread for span in outermost if span.thread), trace)
            self._turns.add(trace, turn)
            self._threads.add(thread, (turn.started.timestamp() if turn.started else 0, trace, turn.origin))
        elif any(span.kind for span in spans.values()):
            self._first_without_messages = self._first_without_messages or turn.origin
            self._count_without_messages += 1
            return ()
        return turn.doubts

    def _conversation(self, thread: str) -> Iterator[Item]:
        history = History()
        user = None
        scores: list[Score] = []
        for _, trace, _ in sorted(self._threads.all(thread), key=lambda entry: entry[0]):
            for turn in self._turns.each(trace):
                history.add(turn.sent, turn.produced, is_new_turn=True)
                user = user or turn.user
                scores = turn.scores  # Only the last turn's scores say how the conversation ended.
        scores = [*scores, *self.thread_scores.each(thread)]
        yield assemble(
            decode_messages([*history.system, *history.messages]),
            id=None if thread.startswith(UNNAMED) else thread,
            user=user,
            outcome=outcome_of_scores(scores),
            scores=dict(scores),
        )
