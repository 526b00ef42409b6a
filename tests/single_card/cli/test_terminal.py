"""A command's output: a user's names in it stay text, and its reader may leave early."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

from paddle_qb.cli import main
from paddle_qb.cli._terminal import plain_output

NAME = "run\x1b[2J\r\x9b\u202e"


@pytest.mark.parametrize("command", ["report", "doctor", "stragglers", "plan"])
def test_a_folders_name_is_text_in_every_error(command, tmp_path, capsys):
    (tmp_path / NAME).mkdir()
    assert main([command, str(tmp_path / NAME)]) == 2
    assert r"run\x1b[2J\r\x9b\u202e" in capsys.readouterr().err


def test_it_is_text_in_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "checkpoint", NAME])
    assert r"run\x1b[2J" in capsys.readouterr().err


def test_letters_that_the_locale_lacks_are_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with plain_output():
        print("n\u0153ud\t\udcff\x07")
    assert sys.stdout.buffer.getvalue() == b"n\\u0153ud\t\\udcff\\x07\n"


def test_progress_bars_still_redraw(capsys):
    with plain_output(), tqdm(total=1, desc=NAME), tqdm(total=1):
        pass
    shown = capsys.readouterr().err
    assert shown.startswith("\rrun\\x1b[2J") and "\x1b[A" in shown and "\x1b[2J" not in shown


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_a_command_without_a_message(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed_pipe:
        ended = subprocess.run(
            [sys.executable, "-m", "paddle_qb", "stragglers", "tests/fixtures/format_1/stragglers"],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
            timeout=60,
        )
    assert (ended.returncode, ended.stderr) == (141, b"")
