import json

import pytest
import typer
from typer.testing import CliRunner

from extractor.cli.reading import read_command, read_options
from extractor.errors import InputError
from tests.readers.support import SAMPLES, chat, lines, read_clean


def episodes_read(*arguments):
    app = typer.Typer()
    app.command()(read_command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_json_output_reads_back_as_the_same_conversations(save):
    result = episodes_read(SAMPLES, "--json", "--db", "unused")
    originals = [original.model_copy(update={"id": original.identity}) for original in read_clean(SAMPLES)]
    assert result.exit_code == 0
    assert result.stderr == ""
    assert read_clean(save(result.stdout)) == originals


def test_the_table_has_a_row_for_each_conversation_and_no_control_characters(save):
    result = episodes_read(save({"id": "c\x1b[2J", "messages": [("user", "Hello\x1b]0;x\x07\nthere")]}))
    header, row = result.stdout.splitlines()
    assert header.split() == ["ID", "ENDED", "MESSAGES", "USER", "CALLS", "OUTCOME", "OPENING"]
    assert "Hello" in row
    assert row.isprintable()


@pytest.mark.parametrize(("ending", "exit_code"), [("oops\n", 1), ('{"id": "cut', 0)])
def test_a_failure_exits_with_1_and_a_warning_with_0(save, ending, exit_code):
    path = save(lines(chat(1)) + ending)
    result = episodes_read(path, "--json")
    assert result.exit_code == exit_code
    assert json.loads(result.stdout)["id"] == "c1"
    assert result.stderr.startswith(f"{path}:2: ")


def test_flags_become_options():
    columns = ["Text=Body, plain, speaker=From", "time=At"]
    options = read_options(
        {"format": "CSV", "columns": columns, "agent": ["Lee, Sam", "Bot"], "date_order": "DMY"}
    )
    assert options.columns == {"text": "Body, plain", "speaker": "From", "time": "At"}
    assert options.format == "csv"
    assert options.date_order == "dmy"
    assert options.agents == ("Lee, Sam", "Lee", "Sam", "Bot")
    with pytest.raises(InputError, match="part=heading"):
        read_options({"columns": ["Body"]})
