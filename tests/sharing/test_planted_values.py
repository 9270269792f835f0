"""Values of every script, planted in every position, reach no other user and do not outlast `forget`."""

import asyncio
import json
import random
import string

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import Client
from sqlalchemy import MetaData

from extractor import EpisodeExampleSelector, create_search_tool
from extractor.agents.mcp import create_server
from extractor.readers.messages import decode_messages
from extractor.records import StoredEpisode, Transcript, utc_now
from extractor.sharing import stored_copy, with_shared_copies
from extractor.sharing.masking import with_personal_phrases
from extractor.testing import ScriptedModel
from extractor.text import facts
from extractor.web.app import Background, create_app
from extractor.web.tokens import Tokens
from tests.samples import tool_use, written

ALPHABETS = {
    "latin": (string.ascii_lowercase, 9),
    "accented": ("áéíöüñçłøğkrst", 8),
    "cyrillic": ("бвгджзклмнпрстаеиоу", 8),
    "greek": ("αβγδεζηθικλμνξ", 8),
    "arabic": ("ابتثجحخدذرزسشصط", 7),
    "hebrew": ("אבגדהוזחטיכלמ", 7),
    "devanagari": ("कखगचजटडतदनपबमािीु", 7),
    "tibetan": ("ཀཁགངཅཆཇཉཏཐ", 7),
    "chinese": ("岚澈桐闻欧阳霖珏昕翊琛璟芮彧", 4),
    "katakana": ("アイウエオカキクケコサシスセソ", 6),
    "korean": ("김박최윤장임한권황송류홍", 4),
    "thai": ("กขคงจชญดตถนบปผ", 7),
    "digits": ("123456789", 8),
    "full-width": ("１２３４５６７８９", 8),
    "code": ("BCDFGHJK23456789", 8),
}
SURROUNDINGS = [
    "{}", "for {}", "from {}, please", '"{}"', "({})", "ref:{}", "a/{}/b", "**{}**", "order_{}", "{}'s order",
    "within {}", "请为{}退款", "{}の注文", "{}입니다", "ของ{}ครับ", "x={};", "{}@shop",
]  # fmt: skip
REQUEST = "My parcel is late and I want a refund."
REPLY = "I have put it right, and nothing more is needed."


class Planter:
    """Makes up random values to plant in an episode, and finds those that turn up in a text."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.values = []

    def value(self, script=None):
        letters, length = ALPHABETS[script or self.chance.choice(list(ALPHABETS))]
        self.values.append("".join(self.chance.choices(letters, k=length)))
        return self.chance.choice([str.lower, str.title, str.upper, str])(self.values[-1])

    def placed(self, value):
        return self.chance.choice(SURROUNDINGS).format(value)

    def found_in(self, text):
        return [value for value in self.values if value.casefold() in text.casefold()]


def conversation(plant):
    """The user and a tool each bring in values, and the agent repeats them all in other surroundings."""
    told = [plant.value() for _ in range(3)]
    fetched = [plant.value() for _ in range(2)]
    number = plant.value("digits")
    return [
        ("user", " ".join([REQUEST, *map(plant.placed, told), number])),
        *tool_use("refund", f"Error: no order {number}", note=plant.placed(told[0])),
        *tool_use(
            "look_up",
            {"status": fetched[1], "note": plant.placed(fetched[0])},
            "second",
            items=[{"n": int(number)}],
        ),
        *tool_use("refund", "ok", "third", reason=plant.placed(fetched[1]), detail=told[1]),
        ("assistant", f"{REPLY} {plant.placed(told[2])} {REPLY} {plant.placed(fetched[0])}"),
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers())
def test_no_planted_value_is_in_a_copy(seed):
    plant = Planter(seed)
    messages = decode_messages(conversation(plant))
    episode = StoredEpisode(
        id="e",
        conversation_id="c",
        scope="default",
        user="owner",
        content={"observation": f"{REPLY} {plant.placed(plant.values[0])}"},
        takeaway=f"{REPLY} {plant.placed(plant.values[3])}",
        last_message=len(messages),
        user_turns=facts.user_turns(messages, 1, len(messages)),
        steps=facts.steps(messages, 1, len(messages)),
        occurred_at=utc_now(),
        recorded_at=utc_now(),
        model="local",
        recipe="r",
    )
    if plant.chance.random() < 0.5:
        episode = with_personal_phrases(episode, [plant.values[0], plant.values[3]])
    transcript = plant.chance.choice([Transcript(messages=messages), None])
    copy = stored_copy(with_shared_copies([episode], [], lambda: transcript)[0])
    assert len(copy.steps) >= 3
    assert plant.found_in(copy.model_dump_json(exclude={"occurred_at", "recorded_at"})) == []


def remember_everything(make, db, plant):
    """A verbatim example, a careless model's example and warning, a task and its lesson, all one user's."""
    about = {"user": "owner", "metadata": {"note": plant.value(), "tags": [plant.value()]}}
    make("verbatim", db=db).extract(conversation(plant), outcome="success", **about)
    for outcome in ("success", "failure"):
        messages = conversation(plant)
        answer = written(
            observation=f"A parcel is late and the user wants a refund for it {plant.values[-6]}",
            takeaway=f"Check the order and its status before a refund {plant.values[-5]}",
            avoid=f"Do not refund the same late parcel twice {plant.values[-3]}",
            outcome=outcome,
            personal=plant.values[-6:],
        )
        memory = make(ScriptedModel(answer), db=db)
        assert memory.extract(messages, outcome=outcome, **about).episodes[0].state == "active"
    asked, found = plant.value(), plant.value()
    with memory.task(f"Refund the late parcel {asked}", user="owner") as task:
        step = task.step(f"Opened the order and read its history {asked}", outcome=f"It was empty {found}")
        task.mistake(
            step, f"It was the wrong order {found}", lesson=f"Check the parcel before all else {asked}"
        )
        task.finish(f"It was refunded in the end, as it should be {found}")
    return memory


def renderings(memory, user):
    found = memory.recall(REQUEST, user=user, k=4)
    client = TestClient(create_app(memory, Tokens([]), Background()), base_url="http://localhost")

    async def over_mcp():
        async with Client(create_server(memory, "default", user=user)) as mcp:
            return (await mcp.call_tool("recall", {"query": REQUEST})).structured_content

    selector = EpisodeExampleSelector(memory, user=user, k=4)
    return {
        "text": found.as_prompt(max_tokens=5000),
        "xml": found.as_prompt(max_tokens=5000, format="xml"),
        "messages": [message.text for message in found.as_messages(max_tokens=5000)],
        "dict": found.as_dict(),
        "fix": memory.recall("Error: no order 20250001", user=user).as_dict(),
        "selector": selector.select_examples({"input": REQUEST}),
        "tool": create_search_tool(memory, user=user, k=4).invoke({"situation": REQUEST}),
        "http": client.post("/v1/recall", json={"query": REQUEST, "user": user, "k": 4}).json(),
        "mcp": asyncio.run(over_mcp()),
    }


def every_row(memory):
    tables = MetaData()
    with memory.components.catalog.database.read() as connection:
        tables.reflect(connection, only=lambda name, _: name.startswith(("episode_", "store")))
        return {name: connection.execute(table.select()).all() for name, table in tables.tables.items()}


def every_file(folder):
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return stored.decode(errors="replace")


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
def test_no_planted_value_is_in_any_rendering_or_outlasts_forgetting(db, make, tmp_path):
    plant = Planter(7)
    memory = remember_everything(make, db, plant)
    assert len(plant.found_in(memory.recall(REQUEST, user="owner", k=4).as_prompt(max_tokens=5000))) > 5

    for name, rendering in renderings(memory, "stranger").items():
        text = json.dumps(rendering, ensure_ascii=False)
        assert plant.found_in(text) == [], name
        if name == "fix":
            assert rendering["fixes"]
        else:
            assert "parcel is late" in text, name

    rows = every_row(memory)
    assert plant.found_in(repr(rows))
    assert rows["episode_term_owners"]

    memory.forget(user="owner")
    rows = every_row(memory)
    assert plant.found_in(repr(rows)) == []
    assert rows["episode_term_owners"] == []
    assert plant.found_in(every_file(tmp_path)) == []
