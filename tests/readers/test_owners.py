"""A conversation that loses its owner is shown to everyone."""

import pytest

from extractor import EpisodeManager
from extractor.readers import conversation
from extractor.readers.conversation import decode_conversation
from tests.readers.support import ANSWER, ASK, chat, lines, only_problem, read_clean, read_one


@pytest.mark.parametrize("field", ["user", "user_id", "userId", "UserID", "customer_id", "endUserId"])
def test_usual_spellings_name_the_owner_in_dicts_and_files(save, field):
    record = {**chat(1), field: "ines"}
    assert decode_conversation(record).user == "ines"
    assert read_one(save(record)).user == "ines"


@pytest.mark.parametrize(
    "record",
    [
        {"user": "ines", "user_id": "other", "messages": [ASK, ANSWER]},
        {"user": None, "user_id": "ines", "messages": [ASK, ANSWER]},
        {"userId": "ines", "msgs": [ASK, ANSWER]},
        {"request": {"user": "ines", "messages": [ASK]}, "response": ANSWER},
        {"model": "m", "metadata": {"user_id": "ines"}, "messages": [ASK, ANSWER]},
        [{**ASK, "user_id": "ines"}, {**ANSWER, "user_id": "bot"}],
    ],
)
def test_the_owner_is_found_where_each_source_puts_it(save, record):
    assert read_one(save(record)).user == "ines"


def test_a_dict_with_a_user_id_is_reached_by_forget(tmp_path):
    with EpisodeManager("verbatim", db=tmp_path) as memory:
        memory.extract_many([{**chat(1), "userId": "ines"}])
        assert memory.count() == 1
        memory.forget(user="ines")
        assert memory.count() == 0


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"owner": "ines"}, "owner looks like an owner"),
        ({"customer": {"email": "ines@shop.example"}}, "customer looks like an owner"),
        ({"metadata": {"user_id": "ines"}}, "metadata.user_id looks like an owner"),
        ({"user": "ines", "tenant_id": 7}, "tenant_id looks like a tenant"),
    ],
)
def test_a_field_that_looks_like_an_owner_or_a_tenant_is_warned_of_once(save, caplog, fields, warning):
    records = [{**chat(number), **fields} for number in range(3)]
    problem = only_problem(save(lines(*records)))
    assert problem.is_warning
    assert problem.cause.startswith(warning)
    assert "ines" not in problem.cause

    conversation._log_once.cache_clear()
    for record in records:
        decode_conversation(record)
    assert caplog.messages == [problem.cause]


def test_other_fields_and_settled_owners_get_no_warning(save):
    settled = {**chat(1), "user": "ines", "scope": "acme", "owner": "ines", "org_id": 7}
    unrelated = {**chat(2), "user_agent": "curl", "is_user": True, "owner": None}
    assert len(read_clean(save(lines(settled, unrelated)))) == 2


def test_an_owner_beside_a_list_of_conversations_is_warned_of(save):
    problem = only_problem(save({"user_id": "ines", "conversations": [chat(1), chat(2)]}))
    assert "put it in each conversation" in problem.cause


@pytest.mark.parametrize(
    "table",
    [
        "chat_id,userId,role,text\n1,u7,customer,Hi\n1,a2,agent,Hello\n",
        "chat_id,userId,role,text\n1,a2,agent,Hello\n1,u7,customer,Hi\n",
        "chat_id,User ID,speaker,text\n1,u7,customer,Hi\n1,u7,agent,Hello\n",
        "user_id,question,answer\nu7,Hi,Hello\n",
    ],
)
def test_a_tables_user_id_is_the_owner_but_an_agents_is_not(save, table):
    assert read_one(save(table)).user == "u7"


def test_a_tenant_column_is_warned_of_until_it_is_named(save):
    path = save("chat_id,Tenant,role,text\n1,acme,customer,Hi\n1,acme,agent,Hello\n")
    assert "--columns scope=Tenant" in only_problem(path).cause
    assert read_one(path, columns={"scope": "Tenant"}).scope == "acme"
