"""Input that is nearly as a reader expects it. Whatever is not read is reported."""

import json

from extractor.readers import json_stream
from tests.readers.support import ANSWER, ASK, read_all, read_one


def test_a_long_record_of_pairs_keeps_its_owner(save, monkeypatch):
    monkeypatch.setattr(json_stream, "_WHOLE_OBJECT_CHARACTERS", 100)
    pairs = [{"user": f"Question {number}?", "assistant": "Yes."} for number in range(20)]
    read = read_one(save({"id": "c", "user": "ann", "conversation": pairs}))
    assert (read.user, len(read.messages)) == ("ann", 40)


def test_a_tree_goes_on_past_a_parent_that_was_deleted(save):
    links = {"q1": None, **{f"x{n}": "q1" for n in range(4)}, "a1": "q1", "q2": "gone", "a2": "q2"}
    nodes = [
        {"id": name, "parent_id": parent, "role": "user" if "q" in name else "assistant", "content": name}
        for name, parent in links.items()
    ]
    assert [m.content for m in read_one(save({"messages": nodes})).messages] == ["q1", "a1", "q2", "a2"]


def test_a_second_list_of_messages_inside_a_record_is_reported(save):
    handed_over = [{"role": "assistant", "content": "I have refunded the second charge to your card."}]
    _, (problem,) = read_all(save({"messages": [ASK, ANSWER], "handoff": {"messages": handed_over}}))
    assert "handoff" in problem.cause


def test_what_a_cline_user_types_on_leaving_plan_mode_is_kept(save):
    turns = [
        "<task>\nMend the login\n</task>\n<environment_details>None</environment_details>",
        "<plan_mode_respond>\n<response>I will patch it.</response>\n</plan_mode_respond>",
        "[plan_mode_respond] Result:\nIn ACT MODE:\n<user_message>\nSpare the db\n</user_message>",
        "Done.",
    ]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    asked = [message.content for message in read_one(save(messages)).messages if message.role == "user"]
    assert asked == ["Mend the login", "Spare the db"]


def test_a_tag_that_a_person_only_names_leaves_their_prompt_whole(save):
    prompt = "Our <use-hook> element throws on mount. Mend it."
    line = {"type": "user", "uuid": "1", "sessionId": "s", "message": {"role": "user", "content": prompt}}
    assert [message.content for message in read_one(save(json.dumps(line) + "\n")).messages] == [prompt]
