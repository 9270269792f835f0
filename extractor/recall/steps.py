"""An episode's steps: which of them stand, which matter to a reader, and how each is written."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from extractor.records import Step, StoredEpisode
from extractor.sharing import WITHHELD
from extractor.text import phrases, shell
from extractor.text.strings import count, elide, shorten, strings_in, unquoted
from extractor.text.words import STOP_WORDS, is_english, keywords

SHORT_EPISODE = 3
"""An episode with no more steps than this is shown whole, wherever the conversation is."""
LONG_EPISODE = 6
COMING_FIRST = 3
COMMAND_LINES = 7
UNCUT = 10**9
"""The length allowed for a step that a person corrected."""
NEW_WORDS = 0.4
"""A reply with a smaller share of words that the prose lacks only repeats it."""

SLOT = re.compile(r"\[(?<![^\W_]\[)[a-z]{2,}(?: [a-z]+)?\]")
"""What stands for a withheld detail in another user's episode."""

_TOKEN = re.compile(r"\w+(?:[.-]\w+)*")
# What cannot be guessed: `a command`, --a-flag, a_name, or a number.
_SPECIFIC = re.compile(r"(?<=`)[^`]{1,80}(?=`)|(?<!\S)--\w[\w-]*|\b[^\W_]+_\w+|\b\w*\d(?:[\w.,:]*\w)?")
_DIGITS = re.compile(r"\d+")
_BEFORE = re.compile(r"\b(?:before|until)\b", re.I)


class Line(NamedTuple):
    """A named text. Code keeps its line breaks and its angle brackets."""

    name: str
    text: str
    is_code: bool = False


def standing_steps(episode: StoredEpisode) -> list[Step]:
    """None of them once a person has rewritten the action and left the steps that it corrects."""
    edited = episode.edited_fields
    return [] if "action" in edited and "steps" not in edited else episode.steps


def command_of(step: Step) -> str | None:
    return shell.command_of(step.tool, step.arguments)


def tool_name(tool: str | None) -> str:
    """Coding agents each have their own name for the shell, and any of them can run a command."""
    return "shell" if tool and shell.is_shell(tool) else tool or ""


def missing_tools(episodes: Iterable[StoredEpisode], offered: Collection[str] | None) -> set[str]:
    """Those that the episodes called and the agent lacks. None are if it is not known what it has."""
    called = () if offered is None else {step.tool for one in episodes for step in one.steps if step.tool}
    known = set(map(tool_name, offered or ()))
    return {tool for tool in called if tool_name(tool) not in known}


def without_tools(text: str, missing: Collection[str]) -> str:
    """Prose, less the names of the tools that the agent is not offered."""
    for name in missing:
        # A name such as "refund" or "Edit" is also a word of the sentence.
        if re.search(r"[_.-]|[a-z][A-Z]", name):
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "(a tool that you do not have)", text)
    return text


def other_messages_before(steps: Sequence[Step], first_message: int) -> dict[int, int]:
    """For each step's message, how many before it are neither steps nor results: mostly the user's turns."""
    gaps: dict[int, int] = {}
    free_from = first_message
    for number, group in groupby(steps, key=lambda step: step.message):
        together = list(group)
        gaps[number] = max(number - free_from, 0)
        results = sum(step.repeats for step in together if step.kind == "tool")
        free_from = number + max(step.repeats for step in together) + results
    return gaps


def detours(episode: StoredEpisode) -> set[int]:
    """The places of the steps that ran without an error and yet are not the way to do it.

    The model marks them. For an episode without marks, an English takeaway is searched for calls that it
    speaks against, or that were made before the word with the user that it asks for.
    """
    steps = standing_steps(episode)
    found = {at for at, step in enumerate(steps) if step.detour}
    if not found and episode.takeaway and not _is_corrected(episode):
        advised, warned = phrases.advice_in(episode.takeaway)
        found = _spoken_against(steps, advised, warned) | _made_too_early(episode, advised)
    return {at for at in found if not steps[at].error and not steps[at].edited}


class ExampleSteps:
    """The steps of an example that are fit to follow.

    `prose` is what the example says besides, `reached` the number of the first message that is still to
    come, and `missing` the tools that the agent is not offered.
    """

    def __init__(self, episode: StoredEpisode, prose: str, reached: int, missing: Collection[str]) -> None:
        steps = standing_steps(episode)
        self._gaps = other_messages_before(steps, episode.first_message)
        self._missing = {step.tool for step in steps if step.tool in missing}
        unwanted = detours(episode)
        unwanted |= {at for at, step in enumerate(steps) if step.tool in self._missing}
        steps = [step for at, step in enumerate(steps) if at not in unwanted]
        if _is_corrected(episode):
            # Older releases did not note which step a person had corrected, so none is dropped or folded.
            order = [*_by_importance(steps, reached, ""), *range(len(steps))]
            order.sort(key=lambda at: not steps[at].edited)
        else:
            steps = [step for step in _of_this_case(steps, prose) if adds_to(step, prose, episode)]
            steps = _without_repeats(steps)
            reached = reached if len(steps) > SHORT_EPISODE else 0
            order = _by_importance(steps, reached, episode.takeaway or "")
        self.steps = steps
        self._order = list(dict.fromkeys(order))
        self._written = cache(lambda at, length: step_line(steps[at], length))

    def lines(self, limit: int, length: int) -> list[Line]:
        """The `limit` most important, in their order."""
        places = sorted(self._order[:limit])
        kept = [self.steps[at] for at in places]
        lines = []
        for at, before, step, after in zip(places, [None, *kept], kept, [*kept[1:], None], strict=False):
            # Or a change that the user agreed to would read as made unasked.
            has_waited = before and before.tool and _has_turn(self._gaps, before, step)
            if has_waited and _changes_something(step) and not (after and _is_a_preview(step, after)):
                lines.append(Line("wait", "asked the user, and waited for the answer"))
            lines.append(self._written(at, length))
        if lines and (left_out := len(self.steps) - len(kept)):
            lines.append(Line("omitted", count(left_out, "other step")))
        if self._missing:
            lines.append(Line("omitted", "calls of a tool that you do not have"))
        return lines


def what_was_done(steps: Sequence[Step], limit: int, length: int) -> str:
    """Corrections, errors, changes and the reply that mattered, in a line that cannot pass for an example."""
    telling = [step for step in steps if step.error or _changes_something(step)]
    said = [step for step in steps if step.kind != "tool" and not _is_courtesy(step)]
    main = refusal_in(steps) or next(reversed(said or telling or steps), None)
    kept = [main, *(step for step in reversed(telling) if step is not main)][:limit]
    lengths = {id(step): length if step is main else length // 3 for step in kept}
    lengths |= {id(step): UNCUT for step in steps if step.edited}
    return "; ".join(
        shorten(step_line(step, length).text, lengths[id(step)]) for step in steps if id(step) in lengths
    )


def refusal_in(steps: Sequence[Step]) -> Step | None:
    """Of several refusals, the one with the rule or the alternative in it. The others only repeat the no."""
    refusals = [step for step in steps if phrases.is_bad_news(step.text)]
    return max(refusals, key=lambda step: (len(_SPECIFIC.findall(step.text)), len(step.text)), default=None)


def step_line(step: Step, length: int, *, with_values: bool = True) -> Line:
    """A step in about `length` characters, such as `refund(order=7) FAILED: locked` or `bash: make test`."""
    length = UNCUT if step.edited else length
    text = _call(step, length, with_values) if step.kind == "tool" else shorten(step.text, length)
    if step.result and step.result != WITHHELD:
        text += f" -> {shorten(step.result, length // 4)}"
    space = "\n" if "\n" in text else " "
    if step.repeats > 1:
        text += f"{space}({step.repeats} times)"
    if step.error:
        says_nothing = step.error in (WITHHELD, "failed")
        text += f"{space}FAILED" if says_nothing else f"{space}FAILED: {shorten(step.error, length // 2)}"
    return Line({"tool": "call", "reply": "reply", "action": "step"}[step.kind], text, step.kind == "tool")


def _is_corrected(episode: StoredEpisode) -> bool:
    return "steps" in episode.edited_fields


def _tokens(text: str) -> set[str]:
    return set(_TOKEN.findall(text.lower()))


def _mentions(clause: set[str], step: Step) -> int:
    """How closely a clause names a call: by its tool and, more so, each value, or by its command's words."""
    if step.kind != "tool":
        return 0
    if command := command_of(step):
        words = _tokens(command.partition("\n")[0]) - STOP_WORDS
        return len(words & clause) if len(words & clause) >= min(2, len(words)) else 0
    names_the_tool = (step.tool or "").lower() in clause
    return names_the_tool + 2 * sum(
        unquoted(value).lower() in clause and (names_the_tool or name.lower() in clause)
        for name, value in step.arguments.items()
    )


def _spoken_against(steps: Sequence[Step], advised: Sequence[str], warned: Sequence[str]) -> set[int]:
    """ "Skip refund with amount 0" spares the other refunds if the takeaway also advises that tool."""
    pros, cons = (list(map(_tokens, clauses)) for clauses in (advised, warned))

    def closest(clauses: list[set[str]], step: Step) -> int:
        return max((_mentions(clause, step) for clause in clauses), default=0)

    return {at for at, step in enumerate(steps) if cons and closest(cons, step) > closest(pros, step)}


def _made_too_early(episode: StoredEpisode, advised: Sequence[str]) -> set[int]:
    """The calls for which the takeaway says "ask before confirming" or the like, and nobody was asked."""
    steps = episode.steps
    gaps = other_messages_before(steps, episode.first_message)
    found = set()
    for first, then in (parts for clause in advised if len(parts := _BEFORE.split(clause, 1)) == 2):
        if any(_mentions(_tokens(first), step) for step in steps):
            continue  # It orders two calls, and asks for no word with the user.
        later = _tokens(then)
        for at, step in enumerate(steps):
            flags = tuple(name.lower() for name, value in step.arguments.items() if value is True)
            # The call with `confirm=true` should wait for the answer to the one before it, its preview.
            confirms = any(word.startswith(flags) for word in later)
            previews = [other for other in steps[:at] if confirms and other.tool == step.tool]
            if (confirms or _mentions(later, step)) and not _has_turn(gaps, (steps[:1] + previews)[-1], step):
                found.add(at)
    return found


def _has_turn(gaps: dict[int, int], earlier: Step, later: Step) -> bool:
    """Whether the user spoke between two steps."""
    return any(gap and earlier.message < number <= later.message for number, gap in gaps.items())


def _is_a_preview(step: Step, after: Step) -> bool:
    """Whether the same call follows with a switch turned, such as `confirm` or `dry_run`."""
    switches = [name for name, value in step.arguments.items() if isinstance(value, bool)]
    return step.tool == after.tool and any(after.arguments.get(n) != step.arguments[n] for n in switches)


def _is_courtesy(step: Step) -> bool:
    # With a word in its slot, "Have a nice [detail]" is still a farewell.
    return step.kind == "reply" and phrases.is_courtesy(SLOT.sub("one", step.text))


def adds_to(step: Step, prose: str, episode: StoredEpisode) -> bool:
    """False for a greeting or a farewell, and for a reply that holds nothing that the prose lacks."""
    if step.kind != "reply" or not prose:
        return not _is_courtesy(step)
    said, told = SLOT.sub(" ", step.text), prose.lower()
    specifics = _SPECIFIC.findall(said.lower())
    is_new = any(specific not in told for specific in specifics)
    is_new = is_new or bool(specifics and set(_DIGITS.findall(said)) - set(_DIGITS.findall(prose)))
    # The agent will answer in the user's language, so a figure in another does not stand for it.
    is_new = is_new or bool(specifics and not is_english(said) and is_english(prose))
    # A takeaway is the model's own word on what mattered, so other words alone do not earn a place.
    if not is_new and not episode.takeaway:
        is_new = len(keywords(said) - keywords(prose)) >= NEW_WORDS * len(keywords(said))
    return is_new and not _is_courtesy(step)


def _of_this_case(steps: Sequence[Step], prose: str) -> list[Step]:
    """A long conversation may mix requests. The changes that belong are those that the prose names."""
    changes = {step.tool or "" for step in steps if _changes_something(step) and not command_of(step)}
    unnamed = {tool for tool in changes if tool not in prose}
    is_mixed = len(steps) > LONG_EPISODE and unnamed != changes
    return [step for step in steps if not (is_mixed and step.tool in unnamed)]


def _without_repeats(steps: Sequence[Step]) -> list[Step]:
    """Five lookups, each for another id, teach no more than the first. Nor do calls that read the same."""
    kept: list[Step] = []
    seen: set[str] = set()
    for step in steps:
        if step.error:
            seen = set()  # A call that is made again is then part of the recovery.
        elif step.kind == "tool" and step.arguments and not command_of(step):
            text = _call(step, 1000, with_values=True)
            text = text if _changes_something(step) else re.sub(r"[\w-]*\d[\w-]*", "", text)
            if text in seen:
                continue
            seen.add(text)
        kept.append(step)
    return kept


def _by_importance(steps: Sequence[Step], reached: int, takeaway: str) -> list[int]:
    """Places of steps. Of those long passed, only errors, recoveries and changes are of any use."""
    with_calls = {step.message for step in steps if step.kind == "tool"}
    deeds = [at for at, step in enumerate(steps) if step.kind != "reply" or step.message not in with_calls]
    # Of the calls that failed in one way, the last stands for all: it is the one that a recovery follows.
    last_failures = {steps[at].error: at for at in deeds}
    deeds = [at for at in deeds if not steps[at].error or last_failures[steps[at].error] == at]
    coming = [at for at in deeds if steps[at].message >= reached]
    passed = [at for at in reversed(deeds) if steps[at].message < reached]
    weighty = {at for at in deeds if not _only_looks(steps[at])}
    mending = [at for at in sorted(weighty) if steps[at].kind != "reply" and not steps[at].error]
    recoveries = [
        [at, *[then for then in mending if then > at][:1]]
        for at in (*coming, *passed)
        if steps[at].error and at in weighty
    ]
    changes = [at for at in (*reversed(coming), *passed) if _changes_something(steps[at])]
    # Of the lookups, one that the takeaway names tells more than the one that every case begins with.
    named = [at for at in coming if at not in changes and (tool := steps[at].tool) and tool in takeaway]
    return [
        *(coming[:COMING_FIRST] if reached else [at for at in (*named, *coming) if at in weighty][:1]),
        *(at for pair in recoveries[:2] for at in pair),
        *changes[:3],
        *(at for pair in recoveries[2:] for at in pair if at in coming),
        *sorted(coming, key=lambda at: (at not in weighty, steps[at].kind == "reply")),
        # Where the conversation stands is a guess, so the step before may be still to come.
        *(range(len(steps)) if len(steps) <= SHORT_EPISODE else passed[:1]),
    ]


def _only_looks(step: Step) -> bool:
    """A lookup with a tool is part of a procedure. Reading files in a shell, or thinking, is not."""
    return shell.only_reads(step.tool, step.arguments) if command_of(step) else step.tool == "think"


def _changes_something(step: Step) -> bool:
    if step.kind != "tool" or step.error:
        return False
    if command_of(step):
        return shell.edits_a_file(step.tool, step.arguments)
    return not shell.only_reads(step.tool, step.arguments)


def _call(step: Step, length: int, with_values: bool) -> str:
    tool = shorten(step.tool or "", 80)
    command = command_of(step)
    if command and command != WITHHELD:
        lines = command.strip().split("\n")
        if len(lines) > COMMAND_LINES and not step.edited:
            lines[3:-2] = ["…"]
        shown = "\n".join(lines)
        return f"{tool}: {elide(shown, length)}"
    arguments = [
        f"{name}={unquoted(value)}" if with_values and not _is_withheld(value) else name
        for name, value in step.arguments.items()
    ]
    return f"{tool}({shorten(', '.join(arguments), length // 2)})"


def _is_withheld(value: object) -> bool:
    texts = list(strings_in(value))
    return bool(texts) and all(text == WITHHELD or SLOT.fullmatch(text) for text in texts)
