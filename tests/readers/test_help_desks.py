import json

import pytest

from extractor.readers.content import html_to_text
from tests.readers.support import SAMPLES, only_problem, read_all, read_clean, read_one, roles, turns


def comment(number, author, body="Hello", **more):
    created = f"2021-03-25T14:3{number}:00Z"
    return {
        "id": number,
        "type": "Comment",
        "author_id": author,
        "body": body,
        "public": True,
        "created_at": created,
        **more,
    }


def intercom_sample():
    return json.loads((SAMPLES / "intercom.json").read_text("utf-8"))


@pytest.mark.parametrize("name", ["zendesk.jsonl", "intercom.json"])
def test_a_private_note_is_not_a_reply(name):
    assert turns(read_one(SAMPLES / name))[1] == ("system", "Private note: The carrier confirmed by phone.")


def test_html_becomes_readable_text():
    html = (
        "<style>p {}</style><p>Hi&nbsp;there,\n  <b>you</b><br>two</p><![if x]>"
        "<ul><li><p>a &lt; b</p></li></ul>"
        '<a href="https://shop.example/t">track</a> <img src="data:x"><pre>x\n  y</pre>'
    )
    assert html_to_text(html) == "Hi there, you\ntwo\n- a < b\ntrack (https://shop.example/t) [image]\nx\n  y"


def test_tags_that_never_close_are_text():
    assert html_to_text("<a " * 50_000) == ("<a " * 50_000).strip()


def test_zendesk_comments_alone_are_guessed_with_a_warning(save):
    path = save({"comments": [comment(2, 9), comment(1, 7, attachments=[{"file_name": "a.png"}])]})
    (conversation,), (problem,) = read_all(path)
    assert turns(conversation) == [("user", "Hello\n[file: a.png]"), ("assistant", "Hello")]
    assert conversation.id == "comment-1"
    assert problem.is_warning
    assert roles(read_one(path, agents=["7"])) == ["assistant", "user"]


def test_zendesk_users_settle_the_roles_from_any_file(save):
    comments = save({"comments": [comment(1, 9), comment(2, 7)]}, "comments")
    users = save(
        {"users": [{"id": 9, "name": "Sam", "role": "admin"}, {"id": 7, "name": "Ines", "role": "end-user"}]}
    )
    assert [(m.role, m.name) for m in read_one(comments, users).messages] == [
        ("assistant", "Sam"),
        ("user", "Ines"),
    ]


def test_the_pages_of_a_zendesk_ticket_are_joined(save):
    link = "https://shop.example/api/v2/tickets/12/comments.json?page="
    first = save({"comments": [comment(1, 7)], "next_page": link + "2"}, "1")
    second = save({"comments": [comment(1, 7), comment(2, 9)], "previous_page": link + "1"}, "2")
    ticket = {"id": 12, "requester_id": 7, "subject": "Late", "satisfaction_rating": {"score": "bad"}}
    (conversation,), (problem,) = read_all(first, second, save({"ticket": ticket}))
    assert conversation.id == "12"
    assert roles(conversation) == ["user", "assistant"]
    assert conversation.outcome == "failure"
    assert "one page of a longer list" in problem.cause


@pytest.mark.parametrize(("listing", "events"), [("audits", "events"), ("ticket_events", "child_events")])
def test_zendesk_audits_and_events_are_grouped_by_ticket(save, listing, events):
    records = [
        {"ticket_id": ticket, events: [{"type": "Change", "value": "open"}, comment(number, author)]}
        for number, (ticket, author) in enumerate([(1, 7), (2, 8), (1, 9)])
    ]
    conversations = read_clean(
        save({listing: records, "end_of_stream": True, "next_page": "x"}), agents=["9"]
    )
    assert [(c.id, roles(c)) for c in conversations] == [("1", ["user", "assistant"]), ("2", ["user"])]


def test_zendesk_tickets_without_comments_say_what_is_missing(save):
    path = save({"tickets": [{"id": 1, "requester_id": 7, "description": "Help"}]})
    assert "export the comments too" in only_problem(path).cause


@pytest.mark.parametrize(("rating", "outcome"), [(1, "failure"), (3, None), ("4", "success"), (None, None)])
def test_a_clear_intercom_rating_is_the_outcome(save, rating, outcome):
    assert read_one(save({**intercom_sample(), "conversation_rating": {"rating": rating}})).outcome == outcome


def test_intercom_warns_of_parts_and_pages_that_are_missing(save):
    record = intercom_sample()
    record["conversation_parts"]["total_count"] = 600
    assert "only 5 of this conversation's 600 parts" in only_problem(save(record)).cause
    del record["conversation_parts"]
    conversations, problems = read_all(
        save({"pages": {"next": {"page": 2}}, "conversations": [record, record]})
    )
    assert len(conversations) == 2
    assert [problem.is_warning for problem in problems] == [True, True]


def test_an_intercom_webhook_holds_a_conversation(save):
    event = {"type": "notification_event", "data": {"item": intercom_sample()}}
    assert read_one(save(event)) == read_one(SAMPLES / "intercom.json")
