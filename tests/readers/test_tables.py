from datetime import UTC, date, datetime, time

import pytest

from extractor.readers import formats
from tests.readers.support import (
    SAMPLES,
    only_problem,
    read_all,
    read_clean,
    read_one,
    roles,
    turns,
    typed,
    workbook,
)

CLEAN = (SAMPLES / "table.csv").read_text("utf-8")
HEADER = "conversation_id,speaker,text\n"
MOMENT = datetime(2021, 3, 25, 14, 30, tzinfo=UTC)


def with_delimiter(delimiter):
    return "".join(delimiter.join(line.split(",", 3)) for line in CLEAN.splitlines(keepends=True))


@pytest.mark.parametrize(
    "text",
    [
        with_delimiter(";"),
        with_delimiter("\t"),
        with_delimiter("|"),
        with_delimiter(", "),
        "sep=;\n" + with_delimiter(";"),
        "Chats, March\nExported by: Sam\nAgent: all\n,,,\n" + CLEAN + ",,,\n",
        CLEAN.replace("conversation_id,timestamp,speaker,text", "Conversation ID,Sent At (UTC),FROM,Message"),
        CLEAN.replace("customer,", "Customer,").replace("4471,", "4471.0,"),
        CLEAN.replace("\n4480", "\n" + CLEAN.splitlines()[0] + "\n4480"),
    ],
    ids=["semicolons", "tabs", "bars", "spaces", "sep line", "title", "headings", "values", "joined files"],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(save, text):
    assert read_clean(save(text)) == read_clean(SAMPLES / "table.csv")


def test_a_workbook_is_read_from_its_sheets_of_messages(save):
    day = date(2021, 3, 25)
    rows = [["Export"], [], ["Ticket", "Date", "Time", "Role", "Body", "Remark"]]
    rows += [[7, day, time(14, 30), "agent", 42], [], [7.0, day, time(14, 29), "customer", "How many?"]]
    conversation = read_one(save(workbook([["About", "this"]], rows)))
    assert conversation.id == "7"
    assert conversation.ended_at == MOMENT
    assert turns(conversation) == [("user", "How many?"), ("assistant", "42")]


def test_a_workbook_without_messages_names_the_flag(save):
    assert "--columns" in only_problem(save(workbook([["a", "b"], [1, 2]]))).cause


@pytest.mark.parametrize(
    "spelling",
    [
        *("25/03/2021 14:30", "3/25/21 2:30 PM", "25.03.2021 14:30:00"),
        *("2021/03/25 14:30", "25-Mar-2021 14:30"),
        *("March 25th, 2021 at 2:30pm", "Thu Mar 25 14:30:00 +0000 2021", "2021-03-25 10:30 EDT"),
        "Thu Mar 25 2021 16:30:00 GMT+0200 (Eastern European Time)",
        *("2021-03-25T20:00+0530", "2021年3月25日 14:30"),
        *("1616682600", "1616682600000", "1.6166826e9", "20210325143000", "44280.6041666667"),
    ],
)
def test_every_spelling_of_a_time_is_the_same_moment(save, spelling):
    assert read_one(save(f'time,speaker,text\n"{spelling}",customer,Hi\n')).ended_at == MOMENT


@pytest.mark.parametrize("spelling", ["March 25", "yesterday", "2021-03-25 10:30 IST", "31/02/2021"])
def test_a_time_that_cannot_be_known_is_not_invented(save, spelling):
    path = save(f"time,speaker,text\n{spelling},customer,Hi\n")
    conversations, (problem,) = read_all(path)
    assert conversations == []
    assert problem.place == f"{path}:2"


def test_day_and_month_are_settled_by_any_row_or_by_the_option(save):
    text = "chat_id,date,speaker,text\n1,03/04/2021,customer,Hi\n"
    assert "03/04/2021" in only_problem(save(text)).cause
    assert "--date-order dmy" in only_problem(save(text)).cause
    assert read_one(save(text), date_order="mdy").ended_at.month == 3
    assert read_clean(save(text + "2,25/04/2021,customer,Hi\n"))[0].ended_at.month == 4
    assert "does not fit" in only_problem(save(text + "2,25/04/2021,customer,Hi\n"), date_order="mdy").cause


def test_rows_are_ordered_by_their_turn_number(save):
    text = "chat_id,turn,speaker,text\n1,10,customer,c\n1,2,agent,b\n1,1,customer,a\n"
    assert [message.content for message in read_one(save(text)).messages] == ["a", "b", "c"]


def test_a_newest_first_export_is_reversed_even_within_a_minute(save):
    text = "time,role,text\n2021-03-25 14:31,user,c\n2021-03-25 14:30,agent,b\n2021-03-25 14:30,user,a\n"
    assert [message.content for message in read_one(save(text)).messages] == ["a", "b", "c"]


def test_rows_are_grouped_by_reply_links(save):
    text = (
        "tweet_id,author_id,inbound,text,in_response_to_tweet_id\n"
        "3,u1,True,Thanks,2.0\n8,u2,True,Other,\n2,shop,False,Tomorrow,1.0\n1,u1,True,When?,\n9,shop,False,Yes,8\n"
    )
    first, second = read_clean(save(text))
    assert first.id == "1"
    assert turns(first) == [("user", "When?"), ("assistant", "Tomorrow"), ("user", "Thanks")]
    assert second.id == "8"
    assert roles(second) == ["user", "assistant"]


def test_reply_links_in_a_loop_are_one_conversation(save):
    text = "id,parent_id,role,text\n1,3,user,a\n2,1,agent,b\n3,2,user,c\n"
    assert len(read_one(save(text)).messages) == 3


def test_unusual_headings_are_listed_and_can_be_named(save):
    path = save("Fall;Wer;Inhalt\n1;Kunde;Hallo\n1;Berater;Guten Tag\n")
    assert "Fall, Wer, Inhalt" in only_problem(path).cause
    assert "--columns" in only_problem(path).cause
    conversation = read_one(path, columns={"conversation": "fall", "speaker": "Wer", "text": "Inhalt"})
    assert conversation.id == "1"
    assert roles(conversation) == ["user", "assistant"]
    assert "--columns headings Text" in only_problem(path, columns={"text": "Text"}).cause


def test_two_likely_text_columns_are_not_chosen_between(save):
    path = save("speaker,message,body\ncustomer,a,b\n")
    assert "message or body" in only_problem(path).cause
    assert typed(read_all(path, columns={"text": "body"})[0][0]) == ["b"]


def test_named_speakers_are_guessed_with_a_warning_that_the_option_settles(save):
    path = save(HEADER + "1,Sam,Hello\n1,Ines,Hi\n2,Sam,Hello\n2,Omar,Hi\n")
    guessed, (problem,) = read_all(path)
    assert problem.is_warning
    assert "--agent" in problem.cause
    assert [roles(conversation) for conversation in guessed] == [["assistant", "user"]] * 2
    assert read_clean(path, agents=["sam"]) == guessed
    assert "none of this conversation's speakers" in only_problem(path, agents=["Pam"]).cause


def test_the_one_named_speaker_beside_a_customer_is_the_agent(save):
    assert roles(read_one(save(HEADER + "1,Sam,Hello\n1,Customer,Hi\n"))) == ["assistant", "user"]


def test_speakers_a_and_b_are_not_a_question_and_an_answer(save):
    (conversation,), (problem,) = read_all(save(HEADER + "1,A,Hi\n1,B,Hello\n"))
    assert roles(conversation) == ["user", "assistant"]
    assert problem.is_warning


def test_columns_of_names_beside_a_transcript_are_not_messages(save):
    text = 'ticket_id,user,agent,transcript\n1,Ines,Sam,"Customer: a\nAgent: b"\n'
    assert turns(read_all(save(text))[0][0]) == [("user", "a"), ("assistant", "b")]


def test_a_system_that_answers_every_turn_is_the_agent(save):
    assert roles(read_one(save(HEADER + "1,USER,a\n1,SYSTEM,b\n" * 2))) == ["user", "assistant"] * 2
    assert roles(read_one(save(HEADER + "1,USER,a\n1,SYSTEM,Chat ended\n"))) == ["user", "system"]


def test_private_rows_are_not_replies(save):
    text = (
        "ticket_id,user_id,public,body\n1,7,TRUE,<p>Help &amp; quick</p>\n1,9,FALSE,Odd one\n1,9,TRUE,Done\n"
    )
    assert turns(read_one(save(text))) == [
        ("user", "Help & quick"),
        ("system", "Private note: Odd one"),
        ("assistant", "Done"),
    ]


def test_a_row_may_hold_an_exchange_or_a_whole_transcript(save):
    pairs = read_one(save("session_id,question,answer,resolved\n1,a,b,\n1,c,d,yes\n"))
    assert roles(pairs) == ["user", "assistant"] * 2
    assert pairs.outcome == "success"
    whole = read_clean(
        save('id,transcript\n1,"Customer: a\nAgent: b"\n2,"[{""role"":""user"",""content"":""c""}]"\n')
    )
    assert [(c.id, typed(c)) for c in whole] == [("1", ["a"]), ("2", ["c"])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2,customer,one, two\n", "4 cells"),
        ("2,customer\n", "2 cells"),
        ('2,"customer,a, b\n', "quote is not closed"),
        ("1.03082E+12,customer,a\n", "rounded the id"),
        ("2,,a\n", "who is speaking"),
    ],
)
def test_a_broken_row_is_reported_with_its_line_and_the_rest_is_read(save, row, cause):
    path = save(HEADER + '1,customer,"two\nlines"\n' + row + '1,agent,"Yes, sure"\n')
    (conversation,), (problem,) = read_all(path)
    assert turns(conversation) == [("user", "two\nlines"), ("assistant", "Yes, sure")]
    assert problem.place == f"{path}:4"
    assert cause in problem.cause


def test_quotes_in_an_unquoted_tsv_are_text(save):
    text = 'speaker\ttext\ncustomer\t"Soon" you said\nagent\t"Sorry\ncustomer\tFine\n'
    assert [message.content for message in read_one(save(text)).messages] == [
        '"Soon" you said',
        '"Sorry',
        "Fine",
    ]


def test_a_cell_may_be_longer_than_the_csv_modules_default(save):
    assert len(typed(read_one(save(HEADER + "1,customer," + "x" * 200_000)))[0]) == 200_000


def test_an_id_written_once_applies_to_the_rows_below_with_a_warning(save):
    conversations, (problem,) = read_all(save(HEADER + "1,customer,a\n,agent,b\n2,customer,c\n,agent,d\n"))
    assert [len(c.messages) for c in conversations] == [2, 2]
    assert problem.is_warning


@pytest.mark.parametrize(
    "broken", ["2,,c\n", "2,customer,c, d\n", '2,"customer,c, d\n', "1.03082E+12,customer,c\n"]
)
def test_rows_below_a_broken_one_do_not_join_the_conversation_above_it(save, broken):
    path = save(HEADER + "1,customer,a\n,agent,b\n" + broken + ",agent,For someone else\n")
    (conversation,), problems = read_all(path)
    assert turns(conversation) == [("user", "a"), ("assistant", "b")]
    assert [problem.place for problem in problems if not problem.is_warning] == [f"{path}:4", f"{path}:5"]


def test_roles_that_were_guessed_in_an_earlier_cell_of_a_conversation_are_warned_of(save):
    text = 'chat_id,transcript\n1,"Ines: a\nSam: b"\n1,"Customer: c\nAgent: d"\n'
    assert "--agent" in only_problem(save(text)).cause


def test_a_table_without_a_conversation_column_says_how_to_name_one(save):
    path = save("ref,speaker,text\n1,customer,a\n2,customer,b\n")
    assert "--columns conversation=" in only_problem(path).cause


def test_a_conversation_over_the_limit_is_refused_alone(save, monkeypatch):
    monkeypatch.setattr(formats, "MAX_GROUP_BYTES", 5000)
    conversations, (problem,) = read_all(save(HEADER + "1,customer,a\n" * 100 + "2,customer,b\n"))
    assert [conversation.id for conversation in conversations] == ["2"]
    assert "split it" in problem.cause


@pytest.mark.parametrize("heading", ["user", "end_user"])
@pytest.mark.parametrize(
    "table",
    ["role,text,{}\nuser,Where is it?,ann\nassistant,Here.,\n", "question,answer,{}\nWhere?,Here.,ann\n"],
)
def test_a_user_column_that_is_not_needed_for_the_turns_names_the_owner(save, table, heading):
    assert read_one(save(table.format(heading))).user == "ann"
