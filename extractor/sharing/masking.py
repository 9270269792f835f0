"""Work out, once, what other users do not see of each text of an episode.

Prose that a capable model wrote crosses as written, less the phrases that are known to be the owner's.
Every other text crosses by origin: a word that reached the agent from the user or from a tool is masked.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

from extractor.privacy.labelled import parse_json
from extractor.privacy.vocabulary import is_everyday
from extractor.records import Message, Role, StoredEpisode, ToolCall, Transcript
from extractor.records.conversation import TASK
from extractor.records.episode import Masks
from extractor.sharing import details
from extractor.sharing.copies import Mask, Place, masked, packed, shown_texts, text_key, unpacked
from extractor.sharing.orders import PlantedOrders
from extractor.sharing.words import Origins, Turn, Word, terms_in, words_in
from extractor.text.shell import is_shell

ANYONES = "*"
"""It begins the term of a word that is shown once enough users have it. A name or an id never is."""

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_.:-]*(?:[0-9]{1,2}[A-Za-z_.:-]*)?")
_SLOT = re.compile(r"\[[a-z]+\]")
# A shorter text may be the same as a user's turn by chance.
_SHORTEST_QUOTATION = 20

_Text = tuple[Place, str]


def with_personal_phrases(episode: StoredEpisode, personal: Iterable[str]) -> StoredEpisode:
    """A capable model's episode, with the places of the phrases that it listed. The list is not kept."""
    masks = Masks(is_cleared=True, known=_located(details.listed(personal), episode))
    return episode.model_copy(update={"shared": masks})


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
        return _Source(transcript.messages) if transcript else None

    return [_with_masks(episode, old.get(episode.id), source) for episode in episodes]


def is_told_by(episode: StoredEpisode, messages: Sequence[Message]) -> bool:
    """Whether these are the messages that the episode was written from, and not a later replacement."""
    span = messages[episode.first_message - 1 : episode.last_message]
    said = "".join("".join(message.content[:2000].split()) for message in span)
    replies = [s.text for s in episode.steps if s.kind == "reply" and "steps" not in episode.edited_fields]
    openings = ("".join(re.split(r"[…(]", text)[0].split())[:40] for text in [*episode.user_turns, *replies])
    return len(messages) >= episode.last_message and all(opening in said for opening in openings)


def lesson_masks(
    texts: Sequence[str], log: Transcript | None, task: StoredEpisode | None
) -> list[list[Mask]]:
    """For the goal of a user's task, and for the other texts of a lesson that was recorded in it."""
    source = _Source(log.messages) if log else task and _remembered_source(task, texts)
    origins = (source or _Source([], "\n".join(texts))).origins
    return [sorted(_by_origin(text, origins)) for text in texts]


class _Source:
    """What the messages behind some episodes tell of their words."""

    def __init__(self, messages: Sequence[Message], doubtful: str = "") -> None:
        self.messages = messages
        self.orders = PlantedOrders(messages, has_owner=True)
        self.phrases: dict[str, str] = {}
        turns = [Turn(False, doubtful)]
        for message in messages:
            data = parse_json(message.content) if message.role == "tool" else None
            text = "\n".join(value for _, value in details.values_in(data or message.content))
            passed = list(details.values_in([call.arguments for call in message.tool_calls]))
            # However the agent came by a value for a field such as `city`, it did not think of it.
            turns.append(Turn(False, "\n".join(value for path, value in passed if details.field_slot(path))))
            said = "\n".join([text, *(value for _, value in passed)])
            turns.append(Turn(message.role == "assistant", said))
            if message.role in ("user", "assistant"):
                names = details.names_in(text, is_users=message.role == "user")
                self.phrases |= dict.fromkeys(names, "name")
            else:
                self.phrases |= details.labelled(data or message.content, message.name or "")
            for call in message.tool_calls:
                self.phrases |= details.labelled(call.arguments, call.name)
        # Redaction hid where the words of an address came from, so any place may be a part of it.
        if any("[ADDRESS_" in turn.text for turn in turns):
            replies = "\n".join(turn.text for turn in turns if turn.is_agents)
            turns.insert(0, Turn(False, "\n".join(details.possible_places_in(replies))))
        self.origins = Origins(turns)


def _with_masks(
    episode: StoredEpisode, old: StoredEpisode | None, load_source: Callable[[], "_Source | None"]
) -> StoredEpisode:
    masks = episode.shared
    if episode.user is None and (masks is None or old in (None, episode)):
        return episode
    places = _places(episode)
    if masks and masks.texts is not None and masks.texts.keys() == places.keys():
        return episode
    # Only a capable model judges conduct, and no prompt that asked for that let it keep personal details.
    masks = masks or Masks(is_cleared=(episode.overruled or episode).conduct is not None)
    phrases = _recovered(masks, [episode, old] if old else [episode])
    if episode.user is None:
        masks = Masks(is_cleared=masks.is_cleared, known=_located(phrases, episode))
        return episode.model_copy(update={"shared": masks})
    source = load_source()
    kept: dict[str, str] = {}
    if source is None or not (episode.model == TASK or is_told_by(episode, source.messages)):
        # What was worked out from the transcript is better than anything that can be guessed without it.
        kept = masks.texts or {}
        source = _remembered_source(episode, [text for _, text in places.values()])
    phrases = source.phrases | details.labelled(episode.metadata) | phrases
    if len(episode.user) > 3 and not episode.user.isalpha():
        phrases[episode.user] = "id"
    masker = _Masker(episode, phrases, source.origins, places.values() if masks.is_cleared else ())
    texts = {key: unpacked(kept[key]) if key in kept else masker.masks(*one) for key, one in places.items()}
    terms = {mask.term for found in texts.values() for mask in found}
    masks = Masks(
        is_cleared=masks.is_cleared,
        is_suspect=source.orders.are_repeated_by(episode),
        known=_located(masker.phrases, episode),
        texts={key: packed(found) for key, found in texts.items()},
        terms=" ".join(sorted(term for term in terms if term.startswith(ANYONES))),
    )
    return episode.model_copy(update={"shared": masks})


class _Masker:
    """Finds the masks for the texts of one episode. `cleared` has them all if its prose is cleared."""

    def __init__(
        self, episode: StoredEpisode, phrases: details.Phrases, origins: Origins, cleared: Iterable[_Text]
    ) -> None:
        self._episode = episode
        self._origins = origins
        # Of the many values that a transcript labels, an episode has few.
        whole = "\0".join(_every_text(episode))
        self.phrases = {whole[start:end]: slot for start, end, slot in details.occurrences(phrases, whole)}
        self._private_terms = terms_in(["\n".join(phrases)])
        named = (phrase for phrase, slot in self.phrases.items() if slot != "detail" or phrase.islower())
        self._names = Origins([Turn(False, "\n".join(named))]) if self.phrases else None
        self._written = {(place, text) for place, text in cleared if self._is_the_models(place, text)}
        shown = (masked(text, self._known(text), (), at_any_cost=True) for _, text in self._written)
        self._prose = "\n".join(filter(None, shown))
        self._prose_terms = terms_in([_SLOT.sub(" ", self._prose)])

    def masks(self, place: Place, text: str) -> list[Mask]:
        known = self._known(text)
        # A schema's own field, such as `customer`, says what its value is, unless it holds a sentence.
        is_a_value = place.part == "argument" or (place.part == "prose" and text.count(" ") <= 3)
        if is_a_value and text not in ("0", "1") and (slot := details.field_slot(place.field)):
            return [Mask(0, len(text), slot)]
        if (place, text) in self._written or (place.part == "name" and _is_a_developers_name(place, text)):
            return known
        if self._is_the_codes(place):
            # A reason comes from outside the conversation, and may be the customer's own words.
            found = _by_origin(text, Origins([Turn(False, text)]))
            found = [mask for mask in found if _is_within(mask, self._quoted_reason(text))]
        else:
            # A command's `test` is not the user's "tests".
            found = _by_origin(text, self._origins, in_any_form=not is_shell(place.tool))
        settled = known + self._added_in_review(place, text)
        unsettled = (mask for mask in found if not _is_within(mask, settled))
        return known + [kept for mask in unsettled if (kept := self._in_view_of_the_prose(mask, text))]

    def _known(self, text: str) -> list[Mask]:
        spans = [*details.placeholders(text), *details.occurrences(self.phrases, text)]
        known = [Mask(*span) for span in spans]
        # A name with another ending or its accents, or a part of an id, is the owner's all the same.
        odd = (w for w in words_in(text) if not text[w.start].islower() and not is_everyday(w.spelling))
        others = [w for w in odd if self._names.is_from_outside(w)] if self._names else []
        masks = (Mask(w.start, w.end, "id" if w.kind == "value" else "name") for w in others)
        return sorted([*known, *(mask for mask in masks if not _is_within(mask, known))])

    def _is_the_models(self, place: Place, text: str) -> bool:
        is_copied = len(text) >= _SHORTEST_QUOTATION and text in "\n".join(self._episode.user_turns)
        return place.part == "prose" and not is_copied and not self._is_the_codes(place)

    def _is_the_codes(self, place: Place) -> bool:
        """Whether it stands in for an account that a later outcome contradicted, or for missing advice."""
        episode = self._episode
        if episode.overruled is None or place.part != "prose" or place.field in episode.edited_fields:
            return False
        lacked_advice = place.field == "avoid" and not episode.overruled.avoid
        return lacked_advice or (episode.is_contradicted and place.field in ("result", "avoid"))

    def _quoted_reason(self, text: str) -> list[Mask]:
        """In a sentence that code wrote, only a reason that somebody gave for the outcome is quoted."""
        reason = (self._episode.outcome_reason or "").rstrip(".")[1:]
        if not reason or self._episode.outcome_source == "signal":
            return []
        start = text.find(reason)
        return [Mask(start - 1, start + len(reason), "") if start > 0 else Mask(0, len(text), "")]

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


def _is_a_developers_name(place: Place, name: str) -> bool:
    """A tool's name or a parameter's is. A deeper key may be a value, unless it reads as a field."""
    return bool(_IDENTIFIER.fullmatch(name) and (not place.field or "_" in name or details.field_slot(name)))


def _by_origin(text: str, origins: Origins, *, in_any_form: bool = True) -> list[Mask]:
    shaped = [Mask(*span) for span in (*details.placeholders(text), *details.shaped(text))]
    outside = (word for word in words_in(text) if origins.is_from_outside(word, in_any_form=in_any_form))
    return shaped + [mask for mask in map(_mask_of, outside) if not _is_within(mask, shaped)]


def _mask_of(word: Word) -> Mask:
    is_a_number = word.spelling.replace(":", "").isdigit()
    slot = {"plain": "detail", "proper": "name", "value": "number" if is_a_number else "id"}[word.kind]
    may_be_common = word.kind == "plain" or (is_a_number and len(word.spelling) <= 2)
    return Mask(word.start, word.end, slot, ANYONES * may_be_common + word.term)


def _remembered_source(episode: StoredEpisode, texts: Sequence[str]) -> _Source:
    """For a task, or an episode without its transcript. A word whose origin is lost counts as the user's."""
    is_a_task = episode.model == TASK
    messages = [Message(role="user", content=turn) for turn in episode.user_turns]
    messages += [Message(role=q.role, content=q.text) for q in episode.evidence if q.role != "assistant"]
    has_read_data = False
    for step in episode.steps:
        said = f"{step.text}\n{step.error or ''}" if is_a_task else step.text
        calls = [ToolCall(name=step.tool, arguments=step.arguments)] if step.tool else []
        role: Role = "system" if has_read_data else "assistant"
        messages.append(Message(role=role, content=said, tool_calls=calls))
        messages.append(Message(role="tool", content=f"{step.result or ''}\n{step.error or ''}"))
        has_read_data = has_read_data or step.kind == "tool"
    if has_read_data or not episode.user_turns:
        messages.append(Message(role="system", content="\n".join(texts)))
    if not is_a_task:
        return _Source(messages, _names_in(texts))
    # A long task's episode leaves out steps and the ends of results, where any word may have come from.
    last = episode.first_message + 1 + sum(2 if step.error else 1 for step in episode.steps)
    is_whole = last >= episode.last_message and not any("…" in m.content for m in messages)
    return _Source(messages, "" if is_whole else "\n".join(texts))


def _names_in(texts: Iterable[str]) -> str:
    """What the agent may have had from a source that was not recorded."""
    words = ((word.kind, text[word.start : word.end]) for text in texts for word in words_in(text))
    return "\n".join(word for kind, word in words if kind == "value" or (kind == "proper" and word.istitle()))


def _places(episode: StoredEpisode) -> dict[str, _Text]:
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


def _is_within(mask: Mask, others: Iterable[Mask]) -> bool:
    return any(other.start <= mask.start and mask.end <= other.end for other in others)
