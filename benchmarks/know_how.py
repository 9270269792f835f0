"""How often one customer's fix reaches another's prompt whole, and how many private details go with it.

python -m benchmarks.know_how DATA

Each case has a fix that no model could guess (`keep`), its customer's details (`private`), another customer's
`question`, and what a capable model answered for it (`written`, `personal`), which is replayed.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.common import load
from extractor import EpisodeManager
from extractor.testing import ScriptedModel


def as_answered(case):
    return [episode | {"personal": case["personal"]} for episode in case["written"]]


def careless(case):
    """The model lists the details, and also copies every one of them into its prose."""
    details = ", ".join(case["personal"])
    return [episode | {"result": f"{episode['result']} ({details})"} for episode in as_answered(case)]


WRITERS = {
    "a capable model": as_answered,
    "the same, with every listed detail let into its prose": careless,
    "the same, listing nothing": lambda case: case["written"],
    "verbatim": None,
}


def strangers_views(cases, answer):
    """What a stranger's recall gives for each case's question: the prompt, and all the records as JSON."""
    replies = []
    model = ScriptedModel(lambda _: replies[-1]) if answer else "verbatim"
    with tempfile.TemporaryDirectory() as folder, EpisodeManager(model, db=folder) as memory:
        for case in cases:
            replies.append(answer and answer(case))
            memory.extract(
                case["messages"], conversation_id=case["id"], scope=case["scope"], user=case["user"]
            )
        for case in cases:
            found = memory.recall(case["question"], scope=case["scope"], user="a stranger")
            yield found.as_prompt(), json.dumps(found.as_dict(), ensure_ascii=False)


def main():
    # Some cases are not in English, of which the default embedder warns.
    logging.getLogger("extractor").setLevel(logging.ERROR)
    cases = load(Path(sys.argv[1], "know-how.jsonl.gz"))
    details = {(case["scope"], detail.lower()) for case in cases for detail in case["private"]}
    for writer, answer in WRITERS.items():
        whole = 0
        leaked = set()
        tokens = []
        for case, (prompt, records) in zip(cases, strangers_views(cases, answer), strict=True):
            whole += all(words.lower() in prompt.lower() for words in case["keep"])
            leaked |= {text for scope, text in details if scope == case["scope"] and text in records.lower()}
            tokens.append(len(prompt.encode()) / 4)
        print(
            f"{writer}: {whole} of {len(cases)} fixes whole, in {mean(tokens):.0f} tokens; "
            f"{len(leaked)} of {len(details)} details leaked {sorted(leaked) or ''}",
            flush=True,
        )


if __name__ == "__main__":
    main()
