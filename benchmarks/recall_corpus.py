"""Synthetic episodes and conversations for `recall_speed`.

Each vector is the real embedding of one of 1,000 requests, plus half that of one of 120 circumstances, plus
noise. An episode has four steps, a date within a year, and a summary of made-up words with Zipf frequencies.
"""

import itertools
import random
from datetime import timedelta

import numpy as np

from extractor.recall.embedding import DEFAULT_MODEL, Embedder, unit
from extractor.records import Step, StoredEpisode, utc_now

BATCH = 2000
OWNER = "owner"


def listed(text):
    return [item.strip() for item in text.split(",")]


PRODUCTS = listed(
    """kettle, laptop, router, camera, bicycle, fridge, doorbell, scooter, printer, monitor, headset, oven,
    tablet, watch, speaker, drone, mattress, desk, treadmill, blender, projector, keyboard, thermostat, drill,
    lawnmower, heater, television, guitar, tent, stroller, toaster, phone, dishwasher, vacuum, lamp, sofa,
    microphone, console, telescope, freezer"""
)
PROBLEMS = listed(
    """arrived broken, never arrived, was charged twice, will not switch on, makes a loud noise, overheats,
    is missing a part, came in the wrong colour, needs a repair under warranty, leaks, smells of burning,
    went to the wrong address, has no manual, is cheaper elsewhere, was recalled, keeps restarting,
    is too large, needs installing, was stolen, is out of stock, has a scratch, should be returned,
    needs an invoice, was a gift I want to swap, shows an error code"""
)
PEOPLE = listed(
    "my mother, my landlord, a colleague, our school, my son, a neighbour, the club, my boss, a client, us"
)
NEEDS = listed(
    """before the weekend, for a wedding, for work, by tomorrow, for a trip abroad, for an exam, after a move,
    for a birthday, every morning, for a trade fair, this winter, in the workshop"""
)
REQUESTS = [f"My {product} {problem}." for product in PRODUCTS for problem in PROBLEMS]
CIRCUMSTANCES = [f"It is needed by {person} {need}." for person in PEOPLE for need in NEEDS]
WORDS = ["".join(parts) for parts in itertools.product(*["bdfgklmnprtvz", "aiou"] * 3)][::3]
REPLIES = ["I see. Which model is it?", "When did you first notice that?", "Let me check the order for you."]
ANSWERS = listed("It is the small one., Since last Friday., Yes please., I am not sure., The newer version.")
QUESTIONS = listed(
    """Do you still have the receipt?, Could you send me a picture?, Have you tried another cable?,
    Would a replacement be all right?, Shall I book a repair?, Which day suits you best?"""
)
TOOLS = listed("send_replacement, refund_payment, book_repair, open_claim")


class Corpus:
    """The same episodes and vectors in every process."""

    def __init__(self, folder):
        path = folder / "parts.npy"
        if not path.exists():
            np.save(path, Embedder(DEFAULT_MODEL).embed(REQUESTS + CIRCUMSTANCES))
        self.requests, self.circumstances = np.split(np.load(path), [len(REQUESTS)])

    def batches(self, size):
        """Yields the numbers, requests, summaries and vectors of `size` episodes, a batch at a time."""
        for start in range(0, size, BATCH):
            chance = np.random.default_rng(start)
            count = min(BATCH, size - start)
            request = chance.integers(len(REQUESTS), size=count)
            detail = chance.integers(len(CIRCUMSTANCES), size=count)
            noise = unit(chance.standard_normal((count, self.requests.shape[1]), np.float32))
            words = (chance.zipf(1.2, (count, 40)) % len(WORDS)).tolist()
            yield (
                range(start, start + count),
                [f"{REQUESTS[r]} {CIRCUMSTANCES[d]}" for r, d in zip(request, detail, strict=True)],
                [f"{REPLIES[row[0] % 3]} {' '.join(WORDS[word] for word in row)}" for row in words],
                unit(self.requests[request] + 0.5 * self.circumstances[detail] + 0.5 * noise),
            )


def episode(number, request, summary, is_written):
    """`is_written` gives it a takeaway, as a capable model would. Else it is as `verbatim` writes it."""
    chance = random.Random(number)
    takeaway = f"For such a case use {chance.choice(TOOLS)} and {' '.join(summary.split()[-12:])}."
    return StoredEpisode(
        id=f"episode-{number}",
        conversation_id=f"chat-{number}",
        scope="default",
        user=OWNER,
        content={"observation": request, "action": summary, "result": "Settled."},
        takeaway=takeaway if is_written else None,
        conduct="sound" if is_written else None,
        outcome=("success", "success", "unknown", "failure")[number % 4],
        last_message=9,
        user_turns=[request, *chance.sample(ANSWERS, 2)],
        steps=[
            Step(message=2, kind="reply", text=chance.choice(REPLIES)),
            Step(message=4, kind="reply", text=chance.choice(QUESTIONS)),
            Step(message=6, kind="tool", tool=chance.choice(TOOLS), arguments={"order_id": f"A-{number}"}),
            Step(message=8, kind="reply", text=f"That is done for order A-{number}. Is there anything else?"),
        ],
        occurred_at=utc_now() - timedelta(days=chance.uniform(0, 365)),
        recorded_at=utc_now(),
        model="groq:openai/gpt-oss-120b" if is_written else "verbatim",
        recipe="benchmark",
    )


def conversations(turns, seed):
    """Endless conversations of `turns` user turns, in which no user turn ever comes again."""
    chance = random.Random(seed)
    said = set()
    while True:
        messages = []
        while len(messages) < 2 * turns:
            if not messages or chance.random() < 0.1:
                product = chance.choice(PRODUCTS)
                problem = chance.choice(PROBLEMS)
            person = chance.choice(PEOPLE)
            need = chance.choice(NEEDS)
            text = f"{'The' if turns == 1 else 'That'} {product} for {person} {problem}, it's wanted {need}"
            if text not in said:
                said.add(text)
                reply = " ".join([chance.choice(REPLIES), *chance.sample(WORDS[:200], 6)])
                messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        yield messages[:-1]
