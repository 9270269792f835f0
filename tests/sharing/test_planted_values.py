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
from extractor.records import Step
from extractor.testing import ScriptedModel
from extractor.web.app import create_app
from extractor.web.background import Background
from extractor.web.tokens import Tokens
from tests.samples import tool_use, written
from tests.sharing.support import call, shown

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


class Planter:
    """Makes up random values to plant in an episode, and finds those that turn up in a text."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.values = []

    def value(self, script=None):
        letters, length = ALPHABETS[script or self.chance.choice(list(ALPHABETS))]
        self.values.append("".join(self.chance.choices(letters, k=length)))
        return self.chance.choice([str.lower, str.title, str.upper, str])(self.values[-1])

    def text(self, sentence):
        return f"{sentence} {self.chance.choice(SURROUNDINGS).format(self.value())}"

    def found_in(self, text):
        return [value for value in self.values if value.casefold() in text.casefold()]


@settings(max_examples=150)
@given(st.integers())
def test_no_planted_value_is_in_a_copy(seed):
    plant = Planter(seed)
    arguments = {
        plant.value(): plant.value(),
        "items": [{"note": plant.text("Late")}],
        "n": int(plant.value("digits")),
    }
    copy = shown(
        content={"observation": plant.text(REQUEST), "result": [plant.text("It was refunded")]},
        takeaway=plant.text("Check the order status before a refund"),
        avoid=plant.text("Do not refund the order twice"),
        said=[plant.text(REQUEST), plant.value()],
        steps=[
            plant.text("I have refunded the order"),
            call(f"refund_{plant.value()}", plant.text("There is no such order"), **arguments),
            Step(message=2, kind="action", text=plant.text("Opened it"), result=plant.text("It is empty")),
        ],
        model=plant.chance.choice(["scripted", "verbatim", "task"]),
    )
    assert plant.found_in(copy.model_dump_json(exclude={"occurred_at", "recorded_at"})) == []


def remember_everything(make, db, plant):
    """A verbatim example, a model's example and warning, a task and its lesson, all of one user's."""

    def conversation():
        calls = tool_use(
            f"refund_{plant.value('latin')}", plant.text("Error: no order"), **{plant.value(): plant.value()}
        )
        calls += tool_use("refund", {"order": plant.value()}, "second", note=plant.text("Late"))
        return [
            ("user", plant.text(REQUEST)),
            *calls,
            ("assistant", plant.text("I have refunded the parcel")),
        ]

    about = {"user": "owner", "metadata": {"note": plant.value(), "tags": [plant.value()]}}
    make("verbatim", db=db).extract(conversation(), outcome="success", **about)
    for outcome in ("success", "failure"):
        messages = conversation()
        answer = written(
            observation=messages[0][1],
            action=messages[-1][1],
            takeaway=f"Check the order before a refund {plant.values[-2]}",
            avoid=f"Do not refund the parcel twice {plant.values[-3]}",
            outcome=outcome,
        )
        memory = make(ScriptedModel(answer), db=db)
        assert memory.extract(messages, outcome=outcome, **about).episodes[0].state == "active"
    with memory.task(plant.text("Refund the late parcel"), user="owner") as task:
        step = task.step(plant.text("Opened the order"), outcome=plant.text("It was empty"))
        task.mistake(step, plant.text("It was the wrong order"), lesson=plant.text("Check the parcel first"))
        task.finish(plant.text("It was refunded"))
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
        "fix": memory.recall("Error: no order", user=user).as_dict(),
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
