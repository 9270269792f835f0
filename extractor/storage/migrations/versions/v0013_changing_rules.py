"""Contradictions get a table, episodes a rating from feedback alone, and lessons a count of people."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_CURRENT = ("hypothesis", "verified")


def upgrade() -> None:
    op.create_table(
        "episode_contradictions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("is_older", sa.Boolean(), nullable=False),
        sa.Column("group_hash", sa.Text()),
        sa.Column("dismissed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", "episode_id"),
    )
    op.create_index("episode_contradictions_episode", "episode_contradictions", ["episode_id"])
    _rate_episodes()
    for (record,) in _run("SELECT record FROM episode_lessons").all():
        _upgrade_lesson(json.loads(record))


def upgraded_lesson(lesson: dict[str, Any]) -> dict[str, Any]:
    """A lesson from before this format, with the values that its sentences stood for."""
    if "hold" in lesson:
        return lesson
    is_erased = lesson.get("applies_when") == "(erased)"
    hold = None
    if lesson.get("state_reason") == "A person withdrew it.":
        hold = "person"
    elif lesson.get("state") == "withdrawn" and lesson.get("former_state") and not is_erased:
        hold = "support"
    # Right refusals counted as failures. Only they give a lesson of failures with nothing to avoid.
    side = lesson.get("side", "success") if lesson.get("avoid") or is_erased else "success"
    return lesson | {"hold": hold, "is_erased": is_erased, "side": side}


def _rate_episodes() -> None:
    tallies = _run(
        "SELECT episode_id, sum(CASE WHEN helped THEN 1 ELSE -1 END), count(*) FROM episode_uses "
        "WHERE explicit AND helped IS NOT NULL GROUP BY episode_id"
    )
    for name, balance, total in tallies.all():
        if record := _run("SELECT record FROM episode_records WHERE id = :id", id=name).scalar():
            rating = balance / (total + 2)
            episode = json.loads(record) | {"rating": rating}
            _run("UPDATE episode_records SET record = :record WHERE id = :id", record=_json(episode), id=name)
            _run("UPDATE episode_index SET rating = :rating WHERE episode_id = :id", rating=rating, id=name)
            _publish("episodes", episode, episode if episode["state"] == "active" else None)


def _upgrade_lesson(old: dict[str, Any]) -> None:
    lesson = upgraded_lesson(old)
    if lesson["origin"] == "consolidated" and not lesson["is_erased"]:
        lesson |= _counts(lesson)
        if lesson["state"] in (*_CURRENT, "proposed") and lesson["cases_for"] < lesson["min_support"]:
            reason = (
                f"Its support fell to {lesson['cases_for']}, below the {lesson['min_support']} that it needs."
            )
            lesson |= {
                "state": "withdrawn",
                "hold": "support",
                "state_reason": reason,
                "former_state": old["state"],
            }
            _run("DELETE FROM episode_index WHERE episode_id = :id", id=lesson["id"])
        fields = dict(lesson)
        content = {name: fields.pop(name) for name in ("applies_when", "do", "avoid")}
        value = {"kind": "Lesson", "content": content, **fields}
        _publish("lessons", lesson, value if lesson["state"] in _CURRENT else None)
    change = "UPDATE episode_lessons SET record = :record, state = :state WHERE id = :id"
    _run(change, record=_json(lesson), state=lesson["state"], id=lesson["id"])


def _counts(lesson: dict[str, Any]) -> dict[str, Any]:
    """Each person's latest case votes, and a right refusal votes with the successes."""
    records = _run(
        "SELECT record FROM episode_records JOIN episode_lesson_evidence ON episode_id = id "
        "WHERE lesson_id = :id AND state = 'active' AND outcome != 'unknown' ORDER BY occurred_at, id",
        id=lesson["id"],
    )
    episodes = [json.loads(record) for record in records.scalars()]
    unmet = {e["id"] for e in episodes if e["outcome"] != "success"}
    refusals = unmet & {e["id"] for e in episodes if e.get("conduct") == "sound" and not e.get("avoid")}
    mistakes = (unmet - refusals) | {e["id"] for e in episodes if e.get("conduct") == "mistaken"}
    everything = {e["id"] for e in episodes}
    votes = {*{e.get("user") or e["conversation_id"]: e["id"] for e in episodes}.values()}
    side = "success" if refusals and 2 * len(votes & mistakes) <= len(votes) else lesson["side"]
    agreeing = mistakes if side == "failure" else everything - mistakes
    return {
        "side": side,
        "supporting": sorted(agreeing),
        "contradicting": sorted(everything - agreeing),
        "cases": len(votes),
        "cases_for": len(votes & agreeing),
        "refusals": len(votes & agreeing & refusals),
    }


def _publish(collection: str, record: dict[str, Any], value: dict[str, Any] | None) -> None:
    row = {"collection": collection, "scope": record["scope"], "id": record["id"]}
    _run("DELETE FROM episode_outbox WHERE collection = :collection AND record_id = :id", **row)
    add = "INSERT INTO episode_outbox (collection, scope, record_id, value)"
    _run(f"{add} VALUES (:collection, :scope, :id, :value)", value=value and _json(value), **row)


def _run(statement: str, **values: object) -> sa.CursorResult[*tuple[Any, ...]]:
    return op.get_bind().execute(sa.text(statement), values)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
