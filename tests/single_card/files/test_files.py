import errno
import os

import pytest

from paddle_qb._files import read_settings, write_whole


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


def test_non_breaking_spaces_around_a_colon_are_spaces(tmp_path):
    (tmp_path / "pasted.yaml").write_text("a:\xa01\nb\xa0: 2\n", "utf-8")
    assert read_settings(tmp_path / "pasted.yaml") == {"a": 1, "b": 2}
