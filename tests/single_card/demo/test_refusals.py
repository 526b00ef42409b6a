"""What `paddle-qb train` refuses: in one line, and with every file left as it was."""

import errno
import math

import numpy as np
import pytest

from paddle_qb.demo.model import LanguageModel
from paddle_qb.demo.run_folder import RunFolder
from tests.single_card.demo.tiny import TEXT, checkpoints, contents, train, write_inputs


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def refused(out, *options):
        before = contents(tmp_path)
        assert train(out, *options) == 2
        assert contents(tmp_path) == before
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refused


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", "--config", write_inputs(tmp_path, steps=2))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("--text", b"", "holds no text"),
        ("--text", b" \r\n" * 400, "holds no text"),
        ("--text", b"Too short.", "has 10 bytes, but sequence_length 32 needs at least 330"),
        ("--text", b"\x7fELF\0\0\0", "save the file as UTF-8"),
        ("--config", b"stepz: 3", "unknown key 'stepz'"),
        ("--config", b"top_k: 32", "top_k=32 must be below num_experts=32"),
        ("--config", b"text: lost.txt", "lost.txt: No such file"),
        ("--config", b"steps: [3", "given, line 1"),
        ("--config", b"hidden_size: 4096\nexpert_size: 4096\nnum_experts: 4096", "GB of memory"),
    ],
)
def test_a_bad_file(tmp_path, refusal, option, content, message):
    (tmp_path / "given").write_bytes(content)
    assert message in refusal("new", option, "given")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "--steps", "0"], "steps must be an integer from 1"),
        (["new", "--text", "."], "Is a directory"),
        (["new", "--resume"], "new holds no run"),
        (["new", "--compare", "."], ". holds no run"),
        (["."], "is not empty"),
        ([".", "--resume"], "holds no run"),
        (["notes.txt"], "notes.txt: Not a directory"),
        (["notes.txt/run"], "Not a directory"),
    ],
)
def test_a_bad_argument(tmp_path, refusal, arguments, message):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "checkpoints/of another trainer").mkdir(parents=True)
    assert message in refusal(*arguments)


def test_a_used_folder_and_a_resume_that_would_be_another_run(run, refusal):
    assert "holds a run: pass --resume" in refusal(run)
    assert "balance: k3, as the run has margin" in refusal(run, "--resume", "--balance", "k3")
    assert "at step 2, past --steps 1" in refusal(run, "--resume", "--steps", 1)
    with RunFolder(run).claimed():
        assert "another paddle-qb train is writing" in refusal(run, "--resume")
    (run.parent / "text.txt").write_text(TEXT + "One more line.")
    assert "not the text that the run began with" in refusal(run, "--resume")


def test_a_full_disk_keeps_the_last_checkpoint(run, capsys, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(run / "checkpoints")
    monkeypatch.setattr(np, "savez", no_space)
    assert train(run, "--resume", "--steps", 4) == 2
    assert "step-000004.npz: No space left" in capsys.readouterr().err
    assert contents(run / "checkpoints") == before


def test_a_run_that_diverges_stops_before_it_replaces_a_checkpoint(run, capsys, monkeypatch):
    forward = LanguageModel.forward
    monkeypatch.setattr(LanguageModel, "forward", lambda *given: forward(*given) * math.nan)
    assert train(run, "--resume", "--steps", 8) == 2
    assert "the loss is nan at step 3" in capsys.readouterr().err
    assert [path.stem for path in checkpoints(run)] == ["step-000002"]
