"""How alike some texts are, and the named topics that they fall into. No model is loaded or asked."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from extractor.recall.words import terms
from extractor.text.words import keywords

OTHER = "Other"
SMALLEST_TOPIC = 3
SAME_TOPIC = 0.06
"""Two groups join if their texts are on average this much more alike than any two texts."""
CHANCE = 0.15
"""How alike two unrelated texts can be. The mean of many pairs strays less."""
LONGEST_NAME = 3
FEW_TEXTS = 5
"""The mean of so few texts is their own subject, and not what all of a scope's texts share."""

Matrix = NDArray[np.float32]
Stems = tuple[int, ...]


def likeness_of(texts: Sequence[str], vectors: Sequence[Matrix | None]) -> Matrix:
    """For each pair, up to 1: half by their rarer words, and half by the stored vectors of their cases."""
    keys = [{term.key for term in terms(text)} for text in texts]
    frequency = Counter(key for found in keys for key in found)
    weight = {key: np.log(1 + len(texts) / count) for key, count in frequency.items()}
    column = {key: at for at, key in enumerate(sorted(key for key in frequency if frequency[key] > 1))}
    words = np.zeros((len(texts), len(column)), np.float32)
    for row, found in zip(words, keys, strict=True):
        length = np.linalg.norm([weight[key] for key in found])
        for key in found & column.keys():
            row[column[key]] = weight[key] / length
    likeness = words @ words.T
    if known := [at for at, vector in enumerate(vectors) if vector is not None]:
        meanings = np.array([vectors[at] for at in known])
        meanings -= meanings.sum(axis=0) / (len(known) + FEW_TEXTS)
        meanings /= np.linalg.norm(meanings, axis=1, keepdims=True)
        pairs = np.ix_(known, known)
        likeness[pairs] = (likeness[pairs] + meanings @ meanings.T) / 2
    # Rounded, so that no machine's arithmetic breaks a tie its own way.
    return likeness.round(3)


def topics_of(cases: Sequence[tuple[str, str]], likeness: Matrix) -> list[str]:
    """For each advice and its situation, a topic that is named in the words of its conditions ("When X,").

    Situations only weigh those words, since they name one customer's product.
    """
    conditions = [_phrases(re.split(r"[,:;.]\s", text, maxsplit=1)[0]) for text, _ in cases]
    uses = [Counter([*own, *_phrases(text)]) for own, (_, text) in zip(conditions, cases, strict=True)]
    everywhere = Counter(stems for found in uses for stems in found.elements())
    topics: dict[int, str] = {}
    for group in _groups(likeness):
        title = _title([(conditions[at], uses[at]) for at in group], everywhere)
        topics |= dict.fromkeys(group, title if len(group) >= SMALLEST_TOPIC else OTHER)
    return [topics[at] for at in range(len(cases))]


def _groups(likeness: Matrix) -> list[list[int]]:
    """Average linkage: the two groups that are most alike join, until none are alike enough."""
    groups = [[at] for at in range(len(likeness))]
    is_pair = ~np.eye(len(groups), dtype=bool)
    usual = likeness[is_pair].sum(dtype=float) / (len(groups) + FEW_TEXTS) / max(len(groups) - 1, 1)
    between = np.where(is_pair, likeness - usual, -np.inf)
    sizes = np.ones(len(groups))
    while (scores := between - CHANCE / np.sqrt(np.outer(sizes, sizes))).max(initial=0) >= SAME_TOPIC:
        one, other = divmod(int(scores.argmax()), len(groups))
        between[one] = between[:, one] = np.average(
            between[[one, other]], axis=0, weights=sizes[[one, other]]
        )
        between[other] = between[:, other] = -np.inf
        sizes[one] += sizes[other]
        groups[one], groups[other] = groups[one] + groups[other], []
    return groups


def _phrases(text: str) -> dict[Stems, str]:
    """The short runs of words that begin and end with one that carries meaning."""
    words = re.findall(r"[^\W_]+", text)
    stems = [terms(word)[:1] if keywords(word) and not word.isdigit() else [] for word in words]
    return {
        tuple(stem[0].key for stem in stems[first:end] if stem): " ".join(words[first:end])
        for first in range(len(words))
        for end in range(first + 1, min(first + LONGEST_NAME, len(words)) + 1)
        if stems[first] and stems[end - 1]
    }


def _title(group: Sequence[tuple[dict[Stems, str], Counter[Stems]]], everywhere: Counter[Stems]) -> str:
    """The phrase that most of the group and few others have, and a second if many of the group lack it."""
    names: dict[Stems, str] = {}
    left = group
    while len(names) < 2 and 3 * len(left) >= len(group):
        named = Counter(stems for phrases, _ in left for stems in phrases)
        used = Counter(stems for _, uses in left for stems in uses.elements())
        fitting = [one for one in sorted(named) if named[one] > 1 and 4 * used[one] >= everywhere[one]]
        fitting = [one for one in fitting if not any({*one} & {*name} for name in names)]
        if not fitting:
            break
        best = max(fitting, key=lambda one: used[one] ** 2 / everywhere[one] * len(one) ** 0.5)
        # "Changed mind" for "mind", if that is how most of them put it.
        whole = max((one for one in fitting if {*best} <= {*one} and 2 * named[one] > named[best]), key=len)
        names[whole] = mode(phrases[whole] for phrases, _ in left if whole in phrases)
        left = [(phrases, uses) for phrases, uses in left if best not in uses]
    title = ", ".join(names.values()) or OTHER
    return title[0].upper() + title[1:]
