"""Floors for recall on a small shop's chats, whose topics lie close together. They are model-written.

`benchmarks/recall_quality.py` measures the same on public dialogues.
"""

from statistics import mean

import pytest

from extractor import EpisodeManager
from tests.recall.cases import find
from tests.samples import chat

# For each topic: the agent's question and a user's answer, four past requests, and three new ones.
SHOP = """
late
What does the tracking page show? / It has not moved since Friday.
My order should have come on Tuesday and there is no sign of it
The boots I bought are a week overdue
Still nothing at my door, where has the package got to?
Tracking has been stuck at the depot for days
my delivery is days late and I am still waiting
the courier has had my parcel for a fortnight
where is my order? It was due last week

damaged
Could you send a photo of the damage? / Yes, the corner is crushed.
The mirror came in pieces
My kettle arrived with a big dent in the side
The box was soaked and the books inside are ruined
I unpacked the lamp and the shade is cracked
the vase arrived shattered inside its box
my tent came with a rip
I unpacked the teapot and the lid is broken

size
Which size would you like instead? / One up, please.
These boots pinch, can I swap them for larger ones?
The jacket is far too baggy on me
I ordered a medium but need a small
Can I exchange the gloves? They do not fit
the trousers are too tight, can I exchange them
I need this jumper in a smaller size
shoes don't fit, can I trade them

charged twice
Do both payments show as settled? / One of them is pending.
You took the money twice for one order
There are two identical charges on my card
My bank shows a double payment to you
I was billed again for something I had already paid
why have I been charged two times for it
there is a duplicate payment on my bank statement
you debited me double

declined
Which message does the checkout show? / It says PAY-402.
My card keeps being refused at checkout
The payment page rejects my Visa
I cannot pay, it says the transaction failed
Checkout gives error PAY-402 every time
my mastercard gets rejected when I try to pay
what does PAY-402 mean
unable to complete the purchase with my card

password
Shall I send a reset link? / Yes, do that.
I forgot my password
My account is locked after too many tries
The login page will not accept my details
The reset email never reaches me, so I cannot sign in
I can't log in to my account any more
I don't remember my login
it says my password is wrong

address
What is the new postcode? / It is on the same street.
I have moved, can the order go to my new flat?
I typed the wrong house number
Please deliver to my office instead of home
Can I change where the parcel is sent?
I need it delivered to a different address
send it to my mum's place instead
wrong postcode, help

cancel
Has it been dispatched yet? / Not as far as I know.
Please cancel the order I placed this morning
I bought the lamp by accident, stop it
I no longer want the tent, do not ship it
Call off my purchase, I found it cheaper
I changed my mind, please cancel my order
can you stop the purchase I just made
cancel the boots

newsletter
Do you want to stop all marketing? / All of it.
Stop sending me your offers
How do I unsubscribe from the newsletter?
I get three adverts a day from you
Take me off your mailing list
I want to stop getting your promotional emails
cancel my newsletter
please remove me from your marketing list

voucher
Which code did you enter? / SPRING20, from the leaflet.
My discount code is not accepted
The voucher says it has expired but it has not
SPRING20 takes nothing off the total
I forgot to apply my coupon
the promo code I typed in is not working
is SPRING20 still valid
the basket ignores my gift voucher
"""
TOPICS = {
    topic: (*exchange.split(" / "), requests[:4], requests[4:])
    for topic, exchange, *requests in map(str.splitlines, SHOP.strip().split("\n\n"))
}
UNKNOWN = [
    "Are you hiring for the warehouse?",
    "What are your opening hours on Sunday?",
    "Is the wool in your jumpers organic?",
    "How do I descale a kettle?",
    "I would like to sell my pottery in your shop",
    "Will it rain tomorrow?",
    "Which tent is best for a festival?",
    "Can you translate this into French?",
]
NEW = [(topic, asked) for topic, (*_, requests) in TOPICS.items() for asked in requests]


@pytest.fixture(scope="module")
def first_topic(tmp_path_factory):
    with EpisodeManager("verbatim", db=tmp_path_factory.mktemp("shop")) as memory:
        for topic, (question, answer, past, _) in TOPICS.items():
            for n, said in enumerate(past):
                memory.extract(
                    chat(said, question, answer, "That is sorted."), conversation_id=f"{topic}:{n}"
                )
        yield lambda asked: "".join(find(memory, asked, 1)).partition(":")[0]


def midway(topic, asked):
    return asked, *TOPICS[topic][:2], "Is that all right?", "yes ok"


def test_an_opening_finds_its_topic(first_topic):
    assert mean(first_topic(asked) == topic for topic, asked in NEW) >= 0.65


def test_a_conversation_under_way_finds_its_topic(first_topic):
    assert mean(first_topic(chat(*midway(*new))) == new[0] for new in NEW) >= 0.95


def test_a_new_request_finds_its_own_topic(first_topic):
    before = [(*midway(*new), "Anything else?") for new in NEW[7:] + NEW[:7]]
    found = [
        first_topic(chat(*turns, asked)) == topic for turns, (topic, asked) in zip(before, NEW, strict=True)
    ]
    assert mean(found) >= 0.45


def test_an_unknown_request_finds_nothing(first_topic):
    assert mean(first_topic(asked) == "" for asked in UNKNOWN) >= 0.75
