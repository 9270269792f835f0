"""Tokens and records that the web tests share."""

import html
import re
from datetime import UTC, datetime, timedelta

from sqlalchemy import insert

from extractor.records import StoredEpisode
from extractor.storage import tables
from extractor.storage.episodes import _row
from extractor.storage.learning import ContradictionRows, FiledContradiction
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, chat, tool_use

EVERYTHING = "opens-every-scope-0123"
ONLY_ACME = "opens-only-acme-456789"
READER = "reads-only-acme-012345"
TOKENS = (EVERYTHING, f"{ONLY_ACME}:acme", f"read:{READER}:acme")
START = datetime(2026, 3, 2, tzinfo=UTC)


def remember(memory, messages, **about):
    (episode,) = memory.extract(messages, **about).episodes
    return episode


def reshipped(parcel):
    """A case whose first call fails, and is got past."""
    return [
        *chat(f"My parcel {parcel} is late and has not arrived."),
        *tool_use("reship", "Error: a new shipment needs a loss report first", "a", parcel=parcel),
        *tool_use("file_report", "filed", "b", parcel=parcel),
        *tool_use("reship", "shipped", "c", parcel=parcel),
        {"role": "assistant", "content": "A new one is on its way."},
    ]


def bare_episode(number, text="A parcel was late.", **changes):
    """An episode without a conversation. Three share each time, so that paging has ties to get right."""
    values = {
        "id": f"e{number:04}",
        "conversation_id": f"c{number}",
        "scope": "default",
        "content": {"observation": text, "result": "It was settled."},
        "occurred_at": START + timedelta(hours=number // 3),
        "recorded_at": START,
        "model": "scripted",
        "recipe": "test",
    }
    return StoredEpisode(**values | changes)


def insert_bare(memory, episodes):
    """Put episodes straight into the catalog, since listing needs no embeddings."""
    with memory.components.catalog.database.write() as connection:
        connection.execute(insert(tables.episodes), [_row(episode) for episode in episodes])


def words_on(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def edit_form(client, episode):
    return form_on(client.get(f"/episodes/{episode.id}?edit=true"))


def form_on(response):
    """The edit form's fields, as a browser would send them back untouched."""
    page = response.text
    found = re.findall(r'<input (?:type="hidden" )?name="([^"]*)" value="([^"]*)"', page)
    found += re.findall(r'<textarea name="([^"]*)"[^>]*>\n(.*?)</textarea>', page, re.DOTALL)
    return {name: html.unescape(value) for name, value in found}


def form_value(response, name):
    return html.unescape(re.search(rf'name="{name}" value="([^"]*)"', response.text)[1])


def uses_of(memory, episode):
    with memory.components.catalog.read() as db:
        return db.uses.latest(episode.id, 5)


def contradiction(memory, scope="default"):
    """Two cases under an old rule and one under the new, filed as consolidation would."""
    sides = []
    for day, rule in enumerate(["Refund within 30 days."] * 2 + ["Refund within 14 days."]):
        about = {"conversation_id": f"rule-{day}", "scope": scope, "ended_at": START + timedelta(20 * day)}
        sides.append(memory.update(remember(memory, PARCEL, **about).id, takeaway=rule).id)
    filed = FiledContradiction(
        id="c-1", scope=scope, group_hash="", dismissed=False, older={*sides[:2]}, newer={sides[2]}
    )
    with memory.components.catalog.write() as db:
        db.rows(ContradictionRows).put(filed)
    return sides


def lesson_from(memory, make, **about):
    """A lesson that a model drew from three conversations, `l0` to `l2`."""
    for number in range(3):
        remember(memory, PARCEL, conversation_id=f"l{number}", **about)
    writer = make(ScriptedModel({"applies_when": "A parcel is late", "do": "Send another", "avoid": ""}))
    return writer.lessons.consolidate().written[0], writer
