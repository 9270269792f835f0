"""Synthetic chats, and the loopback provider in a process of its own, so that it does not share our GIL."""

import gzip
import json
import multiprocessing
import os
import random
from contextlib import contextmanager

from tests.provider import Provider

THINGS = "kettle lamp jacket bicycle printer sofa camera blender backpack monitor".split()
TROUBLES = [
    "arrived broken",
    "has not arrived",
    "was charged twice",
    "is the wrong colour",
    "stopped working",
]
FIXES = ["sent a replacement", "refunded the payment", "booked a repair", "created a return label"]


def chats(count, start=0):
    for number in range(start, start + count):
        pick = random.Random(number).choice
        turns = [
            f"Hello, the {pick(THINGS)} that I ordered {pick(TROUBLES)}.",
            "I am sorry to hear that. What is the order number?",
            f"It is A-{number}.",
            f"Thank you. I have {pick(FIXES)}.",
            "Great, thanks.",
        ]
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        yield {"id": f"c{number}", "messages": messages}


def load(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


class _Forgetful(list):
    """A list that keeps nothing, so that the provider's memory does not grow with each request."""

    def append(self, item):
        pass


def _serve(latency, pipe):
    with Provider(latency=latency) as server:
        server.requests = server.statuses = _Forgetful()
        pipe.send(server.environment)
        pipe.recv()


@contextmanager
def provider(latency):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(latency, theirs), daemon=True)
    process.start()
    os.environ.update(ours.recv())
    try:
        yield
    finally:
        ours.send("stop")
        process.join()
