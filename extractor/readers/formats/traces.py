"""What LangSmith, Langfuse and OpenTelemetry share: each trace becomes one turn of its thread."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import count

from extractor.readers.accounting import Doubt, Item, Origin, reported, unread_fields
from extractor.readers.conversation import assemble, is_blank, outcome_of_scores
from extractor.readers.formats import UNNAMED, JsonReader, Spool
from extractor.readers.formats.spans import History, Score, Span, is_answer, merge_spans, with_tool_spans
from extractor.readers.formats.text_calls import with_text_calls
from extractor.readers.messages import MessageDecoder, decode_messages, is_message, message_fields, updated
from extractor.readers.options import ReadOptions
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, as_number, as_text, objects, pick, unwrap_json
from extractor.records import Message, Role
from extractor.records.base import EPOCH

SIDE_CALL = "a model call with a prompt of its own, such as a judge, a router or another agent, was left out"
_UNPLACED_TOOL = "a tool span matches no call in the model's messages, and was left out"
_UNREAD_CALL = "a model call's input or output is in no known shape, and was left out"
_RESPONSE_ENVELOPE = frozenset({"generations", "choices", "candidates", "output", "content", "usage"})
_MAX_OPEN_CHAINS = 20

_Exchange = tuple[list[Message], list[Message]]
"""What was sent, and what was produced."""


class TraceReader(JsonReader):
    """A subclass turns its records into `spans`; this class makes conversations of them."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self.spans = Spool[Span]()
        """The spans by the id of their trace."""
        self.thread_scores = Spool[Score]()
        self._turns = Spool[tuple[list[Message], list[Message], str | None, list[Score]]]()
        """For each trace, the history that it started from, what it added, its user and its scores."""
        self._threads = Spool[tuple[datetime, str, Origin]]()
        """For each thread, the start time, id and origin of its traces."""
        self.unique_ids = (f"{UNNAMED}{number}" for number in count())
        """For the spans that have none."""

    def finish(self) -> Iterator[Item]:
        empty: list[Origin] = []
        for trace, span in self.spans.groups():
            yield from reported(span.origin, self._add_trace, trace, empty)
        for thread, (_, _, origin) in self._threads.groups():
            yield from reported(origin, self._conversation, thread)
        if empty:
            yield empty[0].problem(
                f"no messages were recorded in {len(empty)} of the traces; if they called "
                "a model, turn on content capture and export inputs and outputs too",
                is_warning=any(self._threads.groups()),
            )

    def _add_trace(self, trace: str, empty: list[Origin]) -> Iterable[Item]:
        spans = merge_spans(self.spans.all(trace))
        ordered = sorted(spans.values(), key=lambda span: span.started or EPOCH)
        doubts: list[Doubt] = []
        sent, produced = _read_turn(ordered, spans, doubts)
        if sent or produced:
            outermost = sorted(ordered, key=lambda span: span.kind != "root")
            thread = next((span.thread for span in outermost if span.thread), trace)
            started = next((span.started for span in ordered if span.started), EPOCH)
            user = next((span.user for span in ordered if span.user), None)
            self._turns.add(trace, (sent, produced, user, [one for span in ordered for one in span.scores]))
            self._threads.add(thread, (started, trace, ordered[0].origin))
        elif any(span.kind for span in ordered):
            empty.append(ordered[0].origin)
            return ()
        return doubts

    def _conversation(self, thread: str) -> Iterator[Item]:
        history = History()
        user = None
        scores: list[Score] = []
        for _, trace, _ in sorted(self._threads.all(thread), key=lambda entry: entry[0]):
            # Only the last turn's scores say how the conversation ended.
            ((sent, produced, own_user, scores),) = self._turns.each(trace)
            history.add(sent, produced, is_new_turn=True)
            user = user or own_user
        scores = [(name, as_number(value)) for name, value in (*scores, *self.thread_scores.each(thread))]
        yield assemble(
            decode_messages(with_text_calls([*history.system, *history.messages])),
            id=None if thread.startswith(UNNAMED) else thread,
            user=user,
            outcome=outcome_of_scores(scores),
            scores=dict(scores),
        )


class _Chain(History):
    """Model calls that continue one another."""

    def __init__(self, first_call: Span, sent: list[Message]) -> None:
        super().__init__()
        self.first_call = first_call
        self.sent = sent


def _read_turn(ordered: list[Span], spans: dict[str, Span], doubts: list[Doubt]) -> _Exchange:
    """Take the messages from a graph's final state, else the main model calls, else the root span."""
    # A span inside a tool is the tool's work, and not the agent's own.
    own = [span for span in ordered if all(ancestor.kind != "tool" for ancestor in span.ancestors(spans))]
    exchanges = [_application_exchange(root) for root in _of_kind("root", own, ordered)]
    asked, answered = next(filter(any, exchanges), ([], []))
    calls = _innermost(_of_kind("model", own, ordered), spans)
    chains = _chains(calls, doubts)
    chain = _main_chain(chains, asked)
    system = chain.system if chain else []
    if any(message.role == "user" for message in answered):
        # A graph's final state is the conversation itself, across all of its agents.
        messages = answered if answered[0].role == "system" else [*system, *answered]
        sent_count = _after_last_prompt(messages)
    elif chain:
        unsent = [] if _last_prompt(chain.messages) else [m for m in asked if m.role == "user"]
        messages = [*system, *unsent, *_as_typed(chain.messages, asked)]
        sent_count = len(system) + len(unsent) + sum(message.role != "system" for message in chain.sent)
        doubts += [Doubt(other.first_call.origin, SIDE_CALL) for other in chains if other is not chain]
    else:
        messages = [*asked, *answered] if len(answered) > 1 or not is_answer(answered) else asked
        sent_count = len(asked)
    answer = next((said for _, said in exchanges if is_answer(said)), [])
    if messages or answer:
        start = min(sent_count, _after_last_prompt(messages))
        completed, unplaced = with_tool_spans(messages[start:], _called_tools(own, calls, spans))
        messages = [*messages[:start], *completed]
        messages += _missing_answer(completed, answer, has_model_calls=chain is not None)
        doubts += [Doubt(tool.origin, _UNPLACED_TOOL) for tool in unplaced]
    return messages[:sent_count], messages[sent_count:]


def _after_last_prompt(messages: Sequence[Message]) -> int:
    return max((number for number, message in enumerate(messages, 1) if message.role == "user"), default=0)


def _missing_answer(turn: list[Message], answer: list[Message], *, has_model_calls: bool) -> list[Message]:
    """The application's own answer, where the turn ends without one."""
    if not answer or (turn and is_answer(turn[-1:]) and turn[-1].content):
        return []
    # An application may return a tool's result, or an earlier reply, as it is.
    is_repeated = has_model_calls and any(m.content.strip() == answer[-1].content.strip() for m in turn)
    return [] if is_repeated else answer


def _of_kind(kind: str, own: Sequence[Span], every: Sequence[Span]) -> list[Span]:
    """The agent's own spans of this kind. Only where it has none do those inside tools count."""
    return [span for span in own if span.kind == kind] or [span for span in every if span.kind == kind]


def _innermost(calls: Sequence[Span], spans: dict[str, Span]) -> list[Span]:
    """Keep only the inner span where a framework and a provider's SDK have both recorded one call."""
    recorded = (call for call in calls if call.sent or call.produced or (call.inputs and call.outputs))
    wrappers = {ancestor.id for call in recorded for ancestor in call.ancestors(spans)}
    return [call for call in calls if call.id not in wrappers]


def _called_tools(own: Sequence[Span], calls: Sequence[Span], spans: dict[str, Span]) -> list[Span]:
    """The tool spans, less one that the agent runs inside and one in which ADK merges parallel results."""
    enclosing = {ancestor.id for call in calls for ancestor in call.ancestors(spans)}
    tools = (span for span in own if span.kind == "tool" and span.id not in enclosing)
    return [tool for tool in tools if "(merged" not in (tool.name or "")]


def _application_exchange(root: Span) -> _Exchange:
    """What the application was asked and what it answered, each only if it has the shape of messages."""
    asked, answered = (items if all(map(is_message, items)) else [] for items in root.recorded())
    return _decode(asked, root.started), _decode(answered, root.ended or root.started)


def _model_exchange(call: Span, doubts: list[Doubt]) -> _Exchange:
    sent, produced = call.recorded()
    output = unwrap_json(call.outputs)
    if not produced and output and _RESPONSE_ENVELOPE.isdisjoint(as_fields(output)):
        produced = [("assistant", as_text(output))]  # structured output
    sent = [item for item in sent if not _defines_tool(item)]
    asked, answered = _decode(sent, call.started), _decode(produced, call.ended or call.started)
    for item in (*sent[-1:], *produced):  # The rest is history, which an earlier call has accounted for.
        causes = unread_fields(message_fields(item), [*asked, *answered])
        doubts += [Doubt(call.origin, cause) for cause in causes]
    return asked, answered


def _defines_tool(item: object) -> bool:
    """Langfuse lists the tools on offer as if they were messages."""
    content = pick(item, "content") if pick(item, "role") == "tool" else None
    definition = as_fields(pick(content, "function")) or as_fields(content)
    return "name" in definition and ("parameters" in definition or "input_schema" in definition)


class _Decoder(MessageDecoder):
    def other_role(self, label: str | None) -> Role:
        """Multi-agent frameworks put an agent's name where the role belongs."""
        return "assistant" if label else "system"


def _decode(items: list[object], at: datetime | None) -> list[Message]:
    listed = ({"content": item} if isinstance(item, str) else item for item in _with_calls_from_text(items))
    messages = _Decoder(Dates()).decode(listed)
    return [m if m.at else updated(m, at=at) for m in messages if not is_blank(m)]


def _with_calls_from_text(items: list[object]) -> list[object]:
    """Some instruments write a reply's calls as JSON in its text, and then give their results no ids."""
    converted: list[object] = []
    waiting_ids: list[object] = []
    for item in items:
        role = pick(item, "role")
        listed = objects(unwrap_json(pick(item, "content"))) if role in ("assistant", "tool") else []
        if listed and all("arguments" in as_fields(call.get("function")) for call in listed):
            item = {"role": "assistant", "tool_calls": listed}
            waiting_ids += [call.get("id") for call in listed]
        elif role == "tool" and waiting_ids:
            item = {"tool_call_id": waiting_ids.pop(0), **as_fields(item)}
        converted.append(item)
    return converted


def _chains(calls: Sequence[Span], doubts: list[Doubt]) -> list[_Chain]:
    chains: list[_Chain] = []
    for call in calls:
        sent, produced = _model_exchange(call, doubts)
        if not (sent or produced):
            if call.inputs and call.outputs:
                doubts.append(Doubt(call.origin, _UNREAD_CALL))
            continue
        recent = chains[-_MAX_OPEN_CHAINS:][::-1]
        chain = next((chain for chain in recent if chain.is_continued_by(sent)), None)
        inputs = unwrap_json(call.inputs)
        # An agent that keeps its own history may log nothing as a call's input, or only the newest message.
        if chain is None and (not sent or "content" in as_fields(inputs)):
            step = (call.name, call.parent)
            chain = next((c for c in recent if (c.first_call.name, c.first_call.parent) == step), None)
        if chain is None:
            chains.append(chain := _Chain(call, sent))
        elif inputs == {"content": "role"}:  # The Claude Agent SDK logs this for every later call.
            sent = []
        chain.add(sent, produced)
    return chains


def _main_chain(chains: Sequence[_Chain], asked: Sequence[Message]) -> _Chain | None:
    """The chain that carries the application's input, or else the longest."""
    question = _last_prompt(asked)

    def rank(chain: _Chain) -> tuple[bool, int]:
        prompts = (message.content for message in chain.messages if message.role == "user")
        return bool(question) and any(question in prompt for prompt in prompts), len(chain.messages)

    # Guardrails and routers run before the answer, and judges quote it. So among equals, take the last
    # chain that quotes no other.
    best = max(chains, key=rank, default=None)
    tied = [chain for chain in chains if best and rank(chain) == rank(best)]
    not_judges = [chain for chain in tied if not any(_quotes(chain, other) for other in tied)]
    return not_judges[-1] if not_judges and question else best


def _quotes(chain: _Chain, other: _Chain) -> bool:
    """Whether `chain` was given `other`'s answer to judge or to title."""
    answer = other.messages[-1].content if other.messages else ""
    return chain is not other and len(answer) > 20 and any(answer in m.content for m in chain.sent)


def _last_prompt(messages: Sequence[Message]) -> str:
    return next((message.content.strip() for message in reversed(messages) if message.role == "user"), "")


def _as_typed(messages: list[Message], asked: Sequence[Message]) -> list[Message]:
    """Where a template wrapped the application's input, the person typed only that input."""
    question, prompt = _last_prompt(asked), _last_prompt(messages)
    # A word or two is more likely a parameter, such as a topic or a city, than something said.
    if len(question.split()) < 3 or question not in prompt:
        return messages
    return [updated(m, content=question) if _last_prompt([m]) == prompt else m for m in messages]
