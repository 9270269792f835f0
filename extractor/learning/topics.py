"""Sort advice into named topics by its words alone, so that the same texts always give the same topics."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from extractor.text.words import keywords

OTHER = "Other"
STEM = 6
"""Words that begin with the same letters count as one: cancel, cancelled, cancellation."""
SMALLEST_TOPIC = 3
SMALLEST_SHARE = 0.04
"""Rarer words than this make headings that come and go with every few texts."""
LEAST_COHESION = 0.03
"""How much more alike than usual a topic's texts must be, apart from the word that names it."""
BREADTH = 1.25
"""Above 1, it favours a broad topic over a small one that is tighter."""
NEAR = 0.05
"""A text needs this much likeness to join a topic. The topic's word in its condition counts for more."""
LONGEST_TITLE = 3


def topics_of(texts: Sequence[str]) -> list[str]:
    """Each text's topic: a word of its condition ("When X,") that it shares with texts that are like it."""
    conditions = [re.split(r"[,:;.]\s", text, maxsplit=1)[0] for text in texts]
    stems = [set(_stems(text).values()) for text in texts]
    frequency = Counter(stem for found in stems for stem in found)
    shared = sorted(stem for stem, count in frequency.items() if count > 1)
    if not shared:
        return [OTHER] * len(texts)
    has = np.array([[stem in found for stem in shared] for found in stems])
    opens = np.array(
        [[stem in found for stem in shared] for found in ({*_stems(c).values()} for c in conditions)]
    )
    weights = has * np.sqrt(np.log(1 + len(texts) / has.sum(axis=0)))
    weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-9)
    others = ~np.eye(len(texts), dtype=bool)
    likeness = weights @ weights.T
    likeness = (likeness - likeness[others].mean()) * others

    cores = {}
    free = np.ones((len(texts), 1), bool)
    while True:
        members = has & free
        sizes = members.sum(axis=0)
        own = (weights * free).sum(axis=0) ** 2 - (weights**2 * free).sum(axis=0)
        cohesion = (((likeness @ members) * members).sum(axis=0) - own) / (sizes * (sizes - 1)).clip(1)
        opened = (opens & free).sum(axis=0)
        is_common = opened >= max(SMALLEST_TOPIC, SMALLEST_SHARE * len(texts))
        qualifies = is_common & (cohesion >= LEAST_COHESION) & (has.mean(axis=0) <= 0.5)
        # Rounded, so that no machine's arithmetic breaks a tie its own way.
        scores = (qualifies * cohesion * sizes**BREADTH * opened / has.sum(axis=0)).round(6)
        if not scores.any():
            break
        best = int(scores.argmax())
        cores[best] = members[:, best]
        free &= ~has[:, [best]]

    titles = [OTHER, *(_title(shared[at], conditions) for at in cores)]
    fits = [
        likeness[:, core].mean(axis=1) + NEAR * (has[:, at] / 4 + 2 * opens[:, at])
        for at, core in cores.items()
    ]
    return [titles[at] for at in np.array([np.full(len(texts), NEAR), *fits]).round(6).argmax(axis=0)]


def _stems(text: str) -> dict[str, str]:
    """The stem of each word that carries meaning."""
    meaningful = keywords(text)
    words = re.findall(r"[^\W\d_]+", text.lower())
    return {word: word.removesuffix("s")[:STEM] for word in words if {word, word[:-1]} & meaningful}


def _title(stem: str, conditions: Sequence[str]) -> str:
    """The longest phrase around the word that half of its uses share, as "changed-mind" for "mind"."""
    uses = [(text, stems) for text in conditions if stem in (stems := _stems(text)).values()]
    counts: Counter[str] = Counter()
    for text, stems in uses:
        words = re.findall(r"[$€£]?[^\W_]+", text)
        found = [stems.get(word.lower()) for word in words]
        counts.update(
            {
                " ".join(words[first : last + 1])
                for first in range(len(words))
                for last in range(first, min(first + LONGEST_TITLE, len(words)))
                if found[first]
                and (found[last] or words[last][-1].isdigit())
                and stem in found[first : last + 1]
            }
        )
    common = [phrase for phrase, count in counts.items() if 2 * count >= len(uses) or " " not in phrase]
    title = min(common, key=lambda phrase: (-phrase.count(" "), -counts[phrase], phrase), default=stem)
    return title[0].upper() + title[1:]
