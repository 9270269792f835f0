import gzip
import io
import json
import sys
import zipfile

import pyarrow.parquet
import pytest

from extractor.errors import InputError, SetupError
from extractor.readers import ReadOptions, ReadProblem, detection, read, register_reader, sources
from extractor.readers import options as registry
from extractor.readers.formats import plain_text, table
from tests.readers.support import (
    ANSWER,
    ASK,
    chat,
    lines,
    only_problem,
    read_all,
    read_clean,
    read_one,
    turns,
    typed,
    workbook,
    zipped,
)


def test_a_folder_is_walked_in_order_without_its_hidden_files(save, tmp_path):
    for number, name in enumerate(["b/one", "a", ".episodes/two", ".hidden", "~$lock"]):
        save(chat(number), name)
    assert [conversation.id for conversation in read_clean(tmp_path)] == ["c1", "c0"]


def test_other_files_in_an_archive_are_skipped_with_one_warning(save):
    members = {"chats.gz": gzip.compress(lines(chat(1)).encode()), "user.json": '{"id": 1}', "a.pdf": "%PDF"}
    conversations, (problem,) = read_all(save(zipped({**members, "__MACOSX/chats": "x"})))
    assert [conversation.id for conversation in conversations] == ["c1"]
    assert problem.is_warning
    assert "skipped 2 of its files" in problem.cause


def test_a_folder_with_nothing_readable_is_a_failure(save, tmp_path):
    save("Just some prose.", "notes.txt")
    assert not only_problem(tmp_path).is_warning


def test_a_problem_in_an_archive_names_the_member(save):
    path = save(zipped({"logs/a.jsonl": lines(chat(1)) + "oops\n"}))
    assert only_problem(path).place == f"{path}/logs/a.jsonl:2"


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: zipped({"a": content})])
def test_standard_input_is_read_like_a_file(monkeypatch, pack):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(pack(lines(chat(1)).encode()))))
    assert read_one("-").id == "c1"


def test_a_gzip_that_is_cut_short_gives_what_it_has_and_says_so(save):
    packed = gzip.compress(lines(*map(chat, range(3000))).encode())
    conversations, problems = read_all(save(packed[: len(packed) // 2]))
    assert len(conversations) > 1000
    (failure,) = [problem for problem in problems if not problem.is_warning]
    assert "damaged or cut short" in failure.cause


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped({"a": content})])
def test_an_archive_that_expands_too_far_is_refused(save, monkeypatch, pack):
    monkeypatch.setattr(sources, "FREE_EXPANSION_BYTES", 2**20)
    conversations, (problem,) = read_all(save(pack(b"[" + b" " * 2**23)), save(chat(1), "next"))
    assert "more than 250 times" in problem.cause
    assert len(conversations) == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bounded_lines_gives_a_plain_or_packed_files_lines(save, pack):
    assert list(sources.bounded_lines(save(pack(b"one\ntwo")))) == [b"one\n", b"two"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"a\n" * 2**20), "more than 250 times"),
        (b"a" * 2**17, "a line is over the limit"),
        (gzip.compress(b"one\ntwo\n")[:-9], "damaged or cut short"),
    ],
    ids=["expansion", "long line", "damage"],
)
def test_bounded_lines_raises_at_a_limit_or_at_damage(save, monkeypatch, content, cause):
    monkeypatch.setattr(sources, "FREE_EXPANSION_BYTES", 2**16)
    monkeypatch.setattr(sources, "MAX_GROUP_BYTES", 2**16)
    with pytest.raises(InputError, match=cause):
        list(sources.bounded_lines(save(content)))


def test_archives_nested_too_deeply_are_refused(save):
    content = lines(chat(1)).encode()
    for _ in range(3):
        content = zipped({"a": content})
    assert read_one(save(content)).id == "c1"
    assert "nested more than 3 deep" in only_problem(save(gzip.compress(content))).cause


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7", "application/pdf"),
        (b"\xd0\xcf\x11\xe0 old workbook", "save it as xlsx"),
        (bytes(range(256)) * 9, "format is unknown"),
        (b"From a@b.example Mon Mar  1 09:00:00 2021\nFrom: a@b.example\nTo: Sam\n\nHi\n", "e-mail"),
        (b"From: a@b.example\nSubject: Late\nMIME-Version: 1.0\n\nCustomer: Hi\nAgent: Hello\n", "e-mail"),
        (b"PK\x03\x04 and no more", "damaged"),
        (b"# Notes\n\nNote: this is prose.\nAnd more of it.\n", "format is unknown"),
        (b"p {\n  margin: 0;\n  color: red;\n}\na {\n  margin: 0;\n  color: red;\n}\n", "format is unknown"),
        (b"name: app\nversion: 2\nport: 80\n", "format is unknown"),
    ],
)
def test_a_file_that_is_no_conversation_gets_its_cause(save, content, cause):
    problem = only_problem(save(content))
    assert cause in problem.cause
    assert not problem.is_warning


def test_an_empty_list_is_not_passed_over_in_silence(save):
    assert "no conversations" in only_problem(save("[]")).cause


def test_a_first_accent_far_into_a_file_is_read_as_utf_8_or_warned_of(save):
    text = "Customer: " + "la " * 100_000 + "\nAgent: Déjà vu, 5 €.\n"
    assert turns(read_one(save(text)))[1] == ("assistant", "Déjà vu, 5 €.")
    assert "save the file as UTF-8" in only_problem(save(text.encode("cp1252"))).cause


@pytest.mark.parametrize("word", ["Привет".encode("cp1251"), "café".encode()])
def test_a_word_that_an_earlier_program_garbled_is_warned_of(save, word):
    assert "look garbled" in only_problem(save(f"Customer: {word.decode('cp1252')}\nAgent: Hello\n")).cause


def test_another_legacy_encoding_is_guessed_with_a_warning(save):
    question = "Здравствуйте, моя посылка до сих пор не пришла, хотя её обещали доставить ещё в понедельник."
    text = f"Customer: {question}\nAgent: Сейчас проверю, пожалуйста, подождите одну минуту.\n" * 3
    (conversation,), (problem,) = read_all(save(text.encode("cp1251")))
    assert typed(conversation)[0] == question
    assert problem.is_warning


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("missing.jsonl", ReadOptions(), "no such file"),
        ("mysql://me:secret@db/x", ReadOptions(), r"^mysql:// cannot"),
        (".", ReadOptions(format="xml"), "choose one of chat"),
        (".", ReadOptions(date_order="ymd"), "dmy or mdy"),
        (".", ReadOptions(columns={"words": "Body"}), "the parts are conversation"),
    ],
)
def test_a_wrong_call_raises_before_anything_is_read(path, options, cause):
    with pytest.raises(InputError, match=cause):
        read([path], options)


def test_a_registered_reader_gets_decoded_text_and_is_detected(save, monkeypatch):
    monkeypatch.setattr(registry, "_added", {})

    def read_arrows(text, name):
        yield {"messages": [("user" if line[0] == ">" else "assistant", line[2:].strip()) for line in text]}
        yield {"messages": 1}
        yield ReadProblem(f"{name}:9", "odd", is_warning=True)

    register_reader("arrows", read_arrows, detect=lambda head: head.startswith("> "))
    path = save(gzip.compress("> Café?\r\n< Yes.\r\n".encode("utf-16")))
    (conversation,), problems = read_all(path)
    assert turns(conversation) == [("user", "Café?"), ("assistant", "Yes.")]
    assert list(map(str, problems)) == [
        f"{path}: item 2: messages must be a list, not int",
        f"{path}:9: warning: odd",
    ]
    assert len(read_all(save("< Hello\n"), format="arrows")[0]) == 1


def test_a_registered_reader_that_raises_costs_only_its_file(save, monkeypatch):
    monkeypatch.setattr(registry, "_added", {})

    def read_arrows(text, name):
        yield chat(1)
        raise KeyError("secret")

    register_reader("arrows", read_arrows, detect=lambda head: head.startswith("> "))
    conversations, (problem,) = read_all(save("> Hi", "a"), save(chat(2), "b"))
    assert [conversation.id for conversation in conversations] == ["c1", "c2"]
    assert not problem.is_warning
    assert "the reader arrows stopped" in problem.cause
    assert "KeyError at test_sources.py:" in problem.cause
    assert "secret" not in problem.cause


def test_a_registered_reader_whose_detection_raises_is_passed_over(save, monkeypatch):
    monkeypatch.setattr(registry, "_added", {})
    register_reader("arrows", lambda text, name: [], detect=lambda head: head[10**6])
    (conversation,), (problem,) = read_all(save(chat(1)))
    assert conversation.id == "c1"
    assert "IndexError" in problem.cause


def test_a_programs_own_reader_may_keep_a_name_that_is_also_built_in(save, monkeypatch):
    monkeypatch.setattr(registry, "_added", {})
    register_reader("whatsapp", lambda text, name: [chat(1)])
    assert read_one(save("anything"), format="WhatsApp").id == "c1"


def test_a_workbook_whose_shared_texts_expand_too_far_is_refused(save, monkeypatch):
    monkeypatch.setattr(sources, "FREE_EXPANSION_BYTES", 2**20)
    rows = [["chat_id", "role", "text"], *([number, "user", 1e9] for number in range(1, 300))]
    with zipfile.ZipFile(io.BytesIO(workbook(rows))) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    sheet = "xl/worksheets/sheet2.xml"
    parts[sheet] = parts[sheet].replace('t="n"><v>1000000000<', 't="s"><v>0<')
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{main}"><si><t>{"a" * 30_000}</t></si></sst>'
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", listed)
    conversations, (problem,) = read_all(save(zipped(parts)))
    assert conversations == []
    assert "more than 250 times" in problem.cause


def test_an_installed_package_can_add_a_reader(save, tmp_path, monkeypatch):
    save("Name: shout\nVersion: 1\n", "site/shout-1.dist-info/METADATA")
    save("[episode_extractor.readers]\nshout = shout_reader\n", "site/shout-1.dist-info/entry_points.txt")
    plug_in = "lambda text, name: [{'messages': [('user', text.read().upper())]}]"
    save(
        f"from extractor.readers import register_reader\nregister_reader('shout', {plug_in})",
        "site/shout_reader.py",
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(registry, "_added", {})
    registry._import_installed_readers.cache_clear()
    assert typed(read_one(save("hello"), format="shout")) == ["HELLO"]


@pytest.mark.parametrize(
    "content",
    [
        lines({"messages": [ASK] * 9}),
        lines(*[ASK] * 9),
        lines(*[{"type": "user", "sessionId": "s", "message": ASK}] * 9),
        "role,text\n" + "user,Hi\n" * 9,
        "User: Hi\nAgent: Hello\n" * 5,
    ],
    ids=["record", "lines", "log", "table", "text"],
)
def test_too_many_messages_are_refused_and_the_next_file_is_read(save, monkeypatch, content):
    for module in (registry, detection, table, plain_text):
        monkeypatch.setattr(module, "MAX_MESSAGES", 5)
    conversations, problems = read_all(save(content), save(chat(1), "next"))
    assert [conversation.id for conversation in conversations] == ["c1"]
    assert ["messages; split it" in problem.cause for problem in problems if not problem.is_warning] == [True]


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": "c1", "messages": [ASK, {**ANSWER, "name": "Sam"}]}],
        [{"id": "c1", "messages": json.dumps([ASK, ANSWER])}],
        [{"id": "c1", "conversations": {"from": ["human", "gpt"], "value": ["Where is it?", "On its way."]}}],
        [{"chat_id": "c1", **message} for message in (ASK, ANSWER)],
    ],
    ids=["nested", "as JSON", "by column", "a row for each message"],
)
def test_parquet_is_read_as_data_sets_are_shipped(save, tmp_path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train")
    content = (tmp_path / "train").read_bytes()
    conversation = read_one(save(zipped({"train.parquet": content})))
    assert (conversation.id, turns(conversation)) == (
        "c1",
        [("user", "Where is it?"), ("assistant", "On its way.")],
    )
    assert "damaged" in only_problem(save(content[:-9])).cause


def test_parquet_without_its_extra_names_the_extra(save, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(SetupError, match="'parquet' extra"):
        read_all(save(b"PAR1"))
    assert "'parquet' extra" in only_problem(tmp_path).cause
