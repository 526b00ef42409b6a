import errno
import os

import pytest

from paddle_qb._reading import read_settings, read_text
from paddle_qb._writing import write_whole


@pytest.mark.parametrize(
    "value",
    [
        "!!bool maybe",
        "!!timestamp soon",
        "!!float ''",
        "!!set [a]",
        "2024-13-45",
        "1:" * 200 + "1.",
    ],
    ids=lambda value: value[:16],
)
def test_a_value_that_does_not_fit_its_type_is_named_by_its_line(tmp_path, value):
    path = tmp_path / "settings.yaml"
    path.write_text(f"rate: !!float 1e-3\nother: {value}\n")
    with pytest.raises(ValueError, match=r"settings\.yaml, line 2: this is not a valid"):
        read_settings(path)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="a device or a pipe"), write_whole(pipe) as draft:
        draft.write_text("new")
    assert pipe.is_fifo()


def failing_with(code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_file_system_that_cannot_flush_is_written_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EINVAL))
    with write_whole(tmp_path / "file") as draft:
        draft.write_text("new")
    assert (tmp_path / "file").read_text() == "new"


def test_a_full_disk_leaves_the_old_file_alone(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", failing_with(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"), write_whole(path) as draft:
        draft.write_text("new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb\xa0: 2\n", "line 2: this has a non-breaking space"),
        ("a:\xa01\nb: 2\n", "line 1: this has a non-breaking space"),
        ("a: 1\nb:\xa02\nc: 3\n", r"line 2: could not find expected ':' in 'b:\\xa02'"),
        ("a: 1\nb: \x1b[0m\n", r"line 2: YAML does not allow '\\x1b'"),
    ],
)
def test_a_character_that_cannot_be_seen_is_named_with_its_line(tmp_path, text, cause):
    (tmp_path / "pasted.yaml").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        read_settings(tmp_path / "pasted.yaml")


@pytest.mark.parametrize("error", [OSError(errno.EFBIG, "Too large"), OSError("9 of 20 written")])
def test_a_failed_write_names_the_path_and_keeps_the_cause(tmp_path, error):
    cause = error.args[-1]
    with pytest.raises(OSError, match=cause) as failure, write_whole(tmp_path / "checkpoint"):
        raise error
    assert (failure.value.filename, failure.value.strerror) == (str(tmp_path / "checkpoint"), cause)


def test_a_failure_inside_a_new_folder_names_the_file_by_its_final_path(tmp_path):
    with pytest.raises(FileNotFoundError) as failure, write_whole(tmp_path / "out") as draft:
        (draft / "weights").write_text("new")
    assert failure.value.filename == str(tmp_path / "out" / "weights")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_settings_read_the_same_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "ours.yaml").write_bytes("log_dir: 日志\r\nrate: 1e-3\r\n".encode(encoding))
    assert read_settings(tmp_path / "ours.yaml") == {"log_dir": "日志", "rate": 0.001}


def test_a_code_page_does_no_harm_in_a_comment_and_is_refused_in_a_value(tmp_path):
    (path := tmp_path / "ours.yaml").write_bytes("# 日志\nsteps: 3\n".encode("gbk"))
    assert read_settings(path) == {"steps": 3}
    path.write_bytes("steps: 3\nlog_dir: 日志\n".encode("gbk"))
    with pytest.raises(ValueError, match="line 2: not UTF-8 text"):
        read_settings(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 5000, "nested deeper than the limit of 8"),
        ("a: &list [1]\nb: [*list, *list]", "list must stand for a single value"),
        ("a: 1\na: 2", "line 2: 'a' is set twice"),
        ("#" * 70_000, "larger than the limit of 65,536 bytes"),
    ],
    ids=["deep", "aliases", "twice", "large"],
)
def test_settings_past_a_limit_are_refused(tmp_path, text, cause):
    (tmp_path / "ours.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_settings(tmp_path / "ours.yaml")


def test_an_alias_may_stand_for_a_single_value(tmp_path):
    (tmp_path / "ours.yaml").write_text("a: &n 3\nb: *n")
    assert read_settings(tmp_path / "ours.yaml") == {"a": 3, "b": 3}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("rank,host\n0,т\n", "utf-8"),
        ("█ é ñ ü 🚀", "utf-8"),
        ("# coding: cp1252\ncafé", "utf-8"),
        ("Größe der Straße\n" * 3, "utf-8-sig"),
        ("节点一\n节点二\n", "utf-16"),
        ("two\nlines", "utf-32"),
    ],
)
def test_a_text_reads_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "text", limit=1000) == text


@pytest.mark.parametrize(("word", "encoding"), [("Größe", "cp1252"), ("节点", "gbk")])
def test_a_text_in_a_code_page_is_refused_and_not_guessed_at(tmp_path, word, encoding):
    (tmp_path / "text").write_text(f"plain\n{word}\n", encoding)
    with pytest.raises(ValueError, match="text, line 2: not UTF-8 text; save the file as UTF-8"):
        read_text(tmp_path / "text", limit=1000)
