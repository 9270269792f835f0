"""Small helpers that the reader tests share."""

import io
import json
import zipfile
from pathlib import Path

import openpyxl

from extractor.readers import ReadOptions, ReadProblem, read
from extractor.readers.accounting import NO_AGENT_TURN

SAMPLES = Path(__file__).parents[2] / "fixtures" / "formats"
SAMPLE_NAMES = sorted(path.name for path in SAMPLES.iterdir())

ASK = {"role": "user", "content": "Where is it?"}
ANSWER = {"role": "assistant", "content": "On its way."}


def read_all(*paths, **options):
    """The conversations and the problems. Many inputs have no agent turn, so that warning is left out."""
    items = list(read(paths, ReadOptions(**options)))
    problems = [item for item in items if isinstance(item, ReadProblem) and NO_AGENT_TURN not in item.cause]
    return [item for item in items if not isinstance(item, ReadProblem)], problems


def read_clean(*paths, **options):
    conversations, problems = read_all(*paths, **options)
    assert problems == [], problems
    return conversations


def read_one(*paths, **options):
    (conversation,) = read_clean(*paths, **options)
    return conversation


def only_problem(*paths, **options):
    (problem,) = read_all(*paths, **options)[1]
    return problem


def turns(conversation):
    return [(message.role, message.content) for message in conversation.messages]


def typed(conversation):
    return [message.content for message in conversation.messages if message.role == "user"]


def roles(conversation):
    return [message.role for message in conversation.messages]


def calls(conversation):
    return [(call.name, call.arguments) for message in conversation.messages for call in message.tool_calls]


def results(conversation):
    return [
        (message.content, message.is_error) for message in conversation.messages if message.role == "tool"
    ]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chat(number):
    return {"id": f"c{number}", "messages": [ASK, ANSWER]}


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    buffer = io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()
