"""Work out, once, what other users do not see of each text of an episode.

Prose that a capable model wrote crosses as written, less the phrases that are known to be the owner's.
Every other text crosses by origin: a word that reached the agent from the user or from a tool is masked.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from extractor.privacy.labelled import parse_json
from extractor.records import Message, StoredEpisode, ToolCall, Transcript
from extractor.records.episode import QUOTING_WRITERS, Masks
from extractor.sharing import details
from extractor.sharing.copies import Mask, Place, packed, shown_texts, text_key, unpacked
from extractor.sharing.orders import repeats_a_planted_order
from extractor.sharing.words import Origins, Turn, Word, term, terms_in, words_in

ANYONES = "*"
"""It begins the term of a word that is shown once enough users have it. A name or an id never is."""

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_.:-]*(?:[0-9]{1,2}[A-Za-z_.:-]*)?")
# A shorter text may be the same as a user's turn by chance.
_SHORTEST_QUOTATION = 20


def with_personal_phrases(episode: StoredEpisode, personal: Iterable[str]) -> StoredEpisode:
    """A capable model's episode, with the places of the phrases that it listed. The list is not kept."""
    known = _located(details.listed(personal), episode)
    return episode.model_copy(update={"shared": Masks(is_cleared=True, known=known)})


def with_shared_copies(
    episodes: Sequence[StoredEpisode],
    before: Sequence[StoredEpisode],
    load_transcript: Callable[[], Transcript | None],
) -> list[StoredEpisode]:
    """A conversation's episodes, with masks for every text that is new since `before`."""
    old = {episode.id: episode for episode in before}

    @functools.cache
    def source() -> _Source | None:
        transcript = load_transcript()
        return transcript and _Source(transcript.messages)

    return [_brought_up_to_date(episode, old.get(episode.id), source) for episode in episodes]


def is_told_by(episode: StoredEpisode, messages: Sequence[Message]) -> bool:
    """Whether these are the messages that the episode was written from, and not a later replacement."""
    span = messages[episode.first_message - 1 : episode.last_message]
    said = "".join("".join(message.content[:2000].split()) for message in span)
    replies = [s.text for s in episode.steps if s.kind == "reply" and "steps" not in episode.edited_fields]
    openings = ("".join(re.split(r"[…(]", text)[0].split())[:40] for text in [*episode.user_turns, *replies])
    return len(messages) >= episode.last_message and all(opening in said for opening in openings)


def lesson_masks(goal: str, texts: Sequence[str]) -> list[list[Mask]]:
    """The masks for the goal of a user's task, and for each text of the lesson that was recorded in it."""
    origins = Origins([Turn(False, goal), Turn(False, _names_and_values(texts))])
    return [sorted(_by_origin(text, origins)) for text in (goal, *texts)]


class _Source:
    """What the messages behind some episodes tell of their words."""

    def __init__(self, messages: Sequence[Message], doubtful: str = "") -> None:
        self.messages = messages
        self.phrases: dict[str, str] = {}
        turns = [Turn(False, doubtful)]
        for message in messages:
            data = parse_json(message.content) if message.role == "tool" else None
            text = message.content if data is None else "\n".join(_values_in(data))
            passed = [value for call in message.tool_calls for value in _values_in(call.arguments)]
            # However the agent came by a value for a field such as `city`, it did not think of it.
            about_somebody = [value for call in message.tool_calls for value in _slotted(call.arguments)]
            turns.append(Turn(False, "\n".join(about_somebody)))
            turns.append(Turn(message.role == "assistant", "\n".join([text, *passed])))
            if message.role in ("user", "assistant"):
                names = details.names_in(text, is_users=message.role == "user")
                self.phrases |= dict.fromkeys(names, "name")
            else:
                self.phrases |= details.labelled(data or message.content, message.name or "")
            for call in message.tool_calls:
                self.phrases |= details.labelled(call.arguments, call.name)
        # Redaction hid where the words of an address came from, so any street may be a part of it.
        if any("[ADDRESS_" in turn.text for turn in turns):
            said = "\n".join(turn.text for turn in turns if turn.is_agents)
            self.phrases |= dict.fromkeys(details.streets_in(said), "place")
        self.origins = Origins(turns)


def _brought_up_to_date(
    episode: StoredEpisode, old: StoredEpisode | None, load_source: Callable[[], "_Source | None"]
) -> StoredEpisode:
    masks = episode.shared
    is_complete = episode.user is None or (masks is not None and masks.texts is not None)
    if (is_complete and episode == old) or (masks is None and episode.user is None):
        return episode
    # Only a capable model judges conduct, and no prompt that asked for that let it keep personal details.
    masks = masks or Masks(is_cleared=(episode.overruled or episode).conduct is not None)
    phrases = _recovered(masks, [episode, old] if old else [episode])
    if episode.user is None:
        known = masks.known if old is None else _located(phrases, episode)
        return episode.model_copy(update={"shared": masks.model_copy(update={"known": known})})
    places = _places(episode)
    if masks.texts is not None and masks.texts.keys() == places.keys():
        return episode
    source = load_source()
    if source is None or not is_told_by(episode, source.messages):
        source = _remembered_source(episode, [text for _, text in places.values()])
    phrases = source.phrases | details.labelled(episode.metadata) | phrases
    if len(episode.user) > 3 and not episode.user.isalpha():
        phrases[episode.user] = "id"
    masker = _Masker(episode, phrases, source.origins, places.values() if masks.is_cleared else ())
    texts = {key: masker.masks(place, text) for key, (place, text) in places.items()}
    terms = {mask.term for found in texts.values() for mask in found}
    masks = Masks(
        is_cleared=masks.is_cleared,
        is_suspect=repeats_a_planted_order(episode, source.messages),
        known=_located(masker.phrases, episode),
        texts={key: packed(found) for key, found in texts.items()},
        terms=" ".join(sorted(term for term in terms if term.startswith(ANYONES))),
    )
    return episode.model_copy(update={"shared": masks})


class _Masker:
    """Finds the masks for the texts of one episode. `cleared` has them all if its prose is cleared."""

    def __init__(
        self,
        episode: StoredEpisode,
        phrases: details.Phrases,
        origins: Origins,
        cleared: Iterable[tuple[Place, str]],
    ) -> None:
        self._episode = episode
        self._origins = origins
        self.phrases = details.present_in(phrases, _every_text(episode))
        self._private_terms = terms_in(phrases)
        self._written = {text for place, text in cleared if self._is_the_models(place, text)}
        self._prose = "\n".join(_without(text, self._known(text)) for text in self._written)
        self._prose_terms = terms_in([self._prose])

    def masks(self, place: Place, text: str) -> list[Mask]:
        known = self._known(text)
        # A schema's own field, such as `customer`, says what its value is, unless it holds a sentence.
        is_a_value = place.part in ("argument", "command") or (place.part == "prose" and text.count(" ") <= 3)
        if is_a_value and text not in ("0", "1") and (slot := details.field_slot(place.field)):
            return [Mask(0, len(text), slot)]
        if text in self._written and place.part == "prose":
            return known
        # The developer named the tools and their fields. A key with a capital may be a value, though.
        if place.part == "name" and _IDENTIFIER.fullmatch(text) and not (place.field and text.istitle()):
            return known
        quoted = self._quoted_part(place, text)
        # A command's `test` is not the user's "tests".
        found = _by_origin(text, self._origins, in_any_form=place.part != "command")
        settled = known + self._added_in_review(place, text)
        unsettled = (mask for mask in found if mask.start in quoted and not _is_within(mask, settled))
        return known + list(filter(None, (self._in_view_of_the_prose(mask, text) for mask in unsettled)))

    def _known(self, text: str) -> list[Mask]:
        spans = [*details.placeholders(text), *details.occurrences(self.phrases, text)]
        return [Mask(*span) for span in spans]

    def _is_the_models(self, place: Place, text: str) -> bool:
        is_copied = len(text) >= _SHORTEST_QUOTATION and any(
            text in turn for turn in self._episode.user_turns
        )
        return place.part == "prose" and not is_copied and not self._is_the_codes(place, text)

    def _is_the_codes(self, place: Place, text: str) -> bool:
        """Whether it stands in for an account that a later outcome contradicted, or for missing advice."""
        first = self._episode.overruled
        if first is None or place.field in self._episode.edited_fields or place.part != "prose":
            return False
        return place.field in ("result", "avoid") and text != getattr(first, place.field)

    def _quoted_part(self, place: Place, text: str) -> range:
        """In a sentence of our own, only the reason that was given for the outcome is somebody's words."""
        episode = self._episode
        is_advice = place == ("prose", "avoid") and "avoid" not in episode.edited_fields
        if not self._is_the_codes(place, text) and not (is_advice and episode.model == "verbatim"):
            return range(len(text))
        reason = (episode.outcome_reason or "").rstrip(".")
        if " It ended: " in text or reason[1:] not in text:
            return range(len(text))
        start = text.find(reason[1:]) - 1
        return range(start, start + len(reason)) if episode.outcome_source != "signal" else range(0)

    def _in_view_of_the_prose(self, mask: Mask, text: str) -> Mask | None:
        """What the cleared prose has is shown anyway. A word of a personal phrase is never shown."""
        word = mask.term.removeprefix(ANYONES)
        if word in self._prose_terms if word else text[mask.start : mask.end] in self._prose:
            return None
        return mask._replace(term="") if word in self._private_terms else mask

    def _added_in_review(self, place: Place, text: str) -> list[Mask]:
        field = place.field.partition(".")[0] if place.part == "prose" else "steps"
        passages = self._episode.written_in_review if field in self._episode.edited_fields else []
        return [Mask(*span) for span in details.occurrences(dict.fromkeys(passages, ""), text)]


def _by_origin(text: str, origins: Origins, *, in_any_form: bool = True) -> list[Mask]:
    shaped = [Mask(*span) for span in (*details.placeholders(text), *details.shaped(text))]
    outside = (word for word in words_in(text) if origins.is_from_outside(word, in_any_form=in_any_form))
    return shaped + [mask for mask in map(_mask_of, outside) if not _is_within(mask, shaped)]


def _mask_of(word: Word) -> Mask:
    is_a_number = word.spelling.replace(":", "").isdigit()
    slot = {"plain": "detail", "proper": "name", "value": "number" if is_a_number else "id"}[word.kind]
    may_be_common = word.kind == "plain" or (is_a_number and len(word.spelling) <= 2)
    return Mask(word.start, word.end, slot, ANYONES * may_be_common + term(word))


def _remembered_source(episode: StoredEpisode, texts: Sequence[str]) -> _Source:
    """For a task, or an episode without its transcript. A word whose origin is lost counts as the user's."""
    is_a_task = episode.model in QUOTING_WRITERS and episode.model != "verbatim"
    messages = [Message(role="user", content=turn) for turn in episode.user_turns]
    messages += [Message(role=q.role, content=q.text) for q in episode.evidence if q.role != "assistant"]
    has_read_data = False
    for step in episode.steps:
        said = f"{step.text}\n{step.error or ''}" if is_a_task else step.text
        calls = [ToolCall(name=step.tool, arguments=step.arguments)] if step.tool else []
        messages.append(
            Message(role="system" if has_read_data else "assistant", content=said, tool_calls=calls)
        )
        messages.append(Message(role="tool", content=f"{step.result or ''}\n{step.error or ''}"))
        has_read_data = has_read_data or step.kind == "tool"
    if has_read_data or not episode.user_turns:
        messages.append(Message(role="system", content="\n".join(texts)))
    return _Source(messages, doubtful=_names_and_values(texts))


def _names_and_values(texts: Iterable[str]) -> str:
    return "\n".join(text[w.start : w.end] for text in texts for w in words_in(text) if w.kind != "plain")


def _places(episode: StoredEpisode) -> dict[str, tuple[Place, str]]:
    """Every text that a copy may show, by its key."""
    places = {}

    def note(place: Place, text: str) -> str:
        places[text_key(*place, text)] = (place, text)
        return text

    shown_texts(episode, note)
    return places


def _every_text(episode: StoredEpisode) -> set[str]:
    """With those that a later outcome may bring back, and the turns that hold a personal phrase whole."""
    first = episode.overruled
    hidden = [*episode.user_turns, *([first.result, first.avoid, first.takeaway] if first else [])]
    return {*(text for _, text in _places(episode).values()), *filter(None, hidden)}


def _located(phrases: details.Phrases, episode: StoredEpisode) -> dict[str, str]:
    texts = _every_text(episode) if phrases else ()
    found = {text_key(text): packed(Mask(*s) for s in details.occurrences(phrases, text)) for text in texts}
    return {key: masks for key, masks in sorted(found.items()) if masks}


def _recovered(masks: Masks, versions: Iterable[StoredEpisode]) -> dict[str, str]:
    """The known phrases, read back from their places, so that an edit does not publish them."""
    texts = {text for version in versions for text in _every_text(version)} if masks.known else ()
    return {
        text[mask.start : mask.end]: mask.slot
        for text in sorted(texts)
        for mask in unpacked(masks.known.get(text_key(text), ""))
    }


def _values_in(data: object) -> Iterator[str]:
    """The keys of JSON data are the developer's words."""
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values_in(item)
    elif not isinstance(data, bool | None):
        yield str(data)


def _slotted(data: object, path: str = "") -> Iterator[str]:
    if isinstance(data, dict):
        for key, item in data.items():
            yield from _slotted(item, f"{path}.{key}")
    elif isinstance(data, list):
        for item in data:
            yield from _slotted(item, path)
    elif details.field_slot(path):
        yield from _values_in(data)


def _is_within(mask: Mask, others: Iterable[Mask]) -> bool:
    return any(other.start <= mask.start and mask.end <= other.end for other in others)


def _without(text: str, masks: Iterable[Mask]) -> str:
    for start, end, *_ in masks:
        text = text[:start] + "\0" * (end - start) + text[end:]
    return text
