import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.telemetry import read_records, run_log
from paddle_qb.telemetry.run_log import RunLogWriter


def write(folder, steps, stream="main", **fields):
    writer = RunLogWriter(folder, stream)
    for step in steps:
        writer.append("thing", step, **fields)
    writer.close()
    return writer.path


def steps_in(folder):
    return [record["step"] for record in read_records(folder)]


def test_records_come_back_by_kind_as_strict_json(tmp_path):
    writer = RunLogWriter(tmp_path / "new", "main")
    writer.append("a", 1, load=np.arange(2), odd={"x": [math.nan, np.float32("inf")]}, name="层{\n")
    writer.append("b", 1)
    writer.append("b", 1)
    (record,) = read_records(tmp_path / "new", ["a"])
    assert record.pop("attempt") > 0
    fields = {"load": [0, 1], "odd": {"x": [None, None]}, "name": "层{\n"}
    assert record == {"format": 1, "kind": "a", "step": 1, "stream": "main", **fields}
    assert len(list(read_records(tmp_path / "new", "b"))) == 2
    writer.close()


def test_a_line_cut_anywhere_loses_only_itself(tmp_path):
    path = write(tmp_path, [1, 2], values={"loss": 1.5})
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole) - 1):
        path.write_bytes(whole[:length])
        write(tmp_path, [3])
        assert steps_in(tmp_path) == [1, 3]


def test_a_resume_whose_only_line_is_cut_takes_nothing_back(tmp_path):
    write(tmp_path, [1, 2, 3])
    path = write(tmp_path, [2], values={"loss": 1.5})
    path.write_bytes(path.read_bytes()[:-2])
    assert steps_in(tmp_path) == [1, 2, 3]


def test_steps_repeated_after_a_resume_count_once(tmp_path):
    write(tmp_path, [10, 20, 30, 40], attempt_number=1)
    write(tmp_path, [10, 20, 30], "other", attempt_number=1)
    write(tmp_path, [30, 40, 50], attempt_number=2)
    write(tmp_path, [20, 30], attempt_number=3)
    found = [(r["stream"], r["step"], r["attempt_number"]) for r in read_records(tmp_path)]
    assert found[:3] == [("main", 10, 1), ("main", 20, 3), ("main", 30, 3)]
    assert found[3:] == [("other", 10, 1), ("other", 20, 1), ("other", 30, 1)]


def test_each_change_of_pipeline_degree_replaces_every_stream(tmp_path):
    for stages, steps in ((3, [1, 2, 3, 4]), (2, [3, 4, 5, 6]), (1, [5])):
        for stage in range(stages):
            write(tmp_path, steps, f"metrics-{stage}")
            write(tmp_path, steps, f"balance-{stage}", stage=stage, stages=stages)
    found = {}
    for record in read_records(tmp_path):
        found.setdefault(record["stream"], []).append(record["step"])
    for name in ("balance", "metrics"):
        assert [found[f"{name}-{n}"] for n in range(3)] == [[1, 2, 3, 4, 5], [1, 2, 3, 4], [1, 2]]


def test_the_folder_may_start_with_a_tilde_and_outlasts_a_change_of_directory(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    writers = RunLogWriter("~/run", "a"), RunLogWriter("run", "b")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for writer in writers:
        writer.append("thing", 1)
        writer.close()
    assert steps_in(tmp_path / "run") == steps_in("~/run") == [1, 1]


def test_a_full_disk_warns_once_and_the_log_goes_on_when_there_is_room(tmp_path):
    script = f"""
import resource
from paddle_qb.telemetry.run_log import RunLogWriter
writer = RunLogWriter({str(tmp_path)!r}, "main")
writer.append("thing", 1)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (writer.path.stat().st_size + 20, limits[1]))
writer.append("thing", 2)
writer.append("thing", 3)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
writer.append("thing", 4)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stderr.count("cannot write the run log") == 1
    assert steps_in(tmp_path) == [1, 4]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_again_by_other_tools(tmp_path, encoding):
    path = write(tmp_path, [1, 2])
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in path.read_text().splitlines()]
    path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert steps_in(tmp_path) == [1, 2]


def test_other_files_and_rubbish_are_passed_over(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a sample", "format": 7}\n' * 200)
    (tmp_path / "folder.jsonl").mkdir()
    path = write(tmp_path, [1])
    with path.open("ab") as file:
        file.write(b"[" * 100_000 + b"\n[1]\n\xff\xfe\n" + b"\0" * 100)
    write(tmp_path, [2])
    assert steps_in(tmp_path) == [1, 2]


def test_a_newer_format_and_an_endless_line_are_refused(tmp_path, monkeypatch):
    path = write(tmp_path, [1], padding="x" * 200)
    path.write_text(path.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        steps_in(tmp_path)
    monkeypatch.setattr(run_log, "LONGEST_LINE", 100)
    with pytest.raises(ValueError, match="line of over 100 characters"):
        steps_in(tmp_path)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="is a file"):
        RunLogWriter(write(tmp_path, [1]), "main")
    with pytest.raises(ValueError, match="plain file name"):
        RunLogWriter(tmp_path, "../main")
    with pytest.raises(ValueError, match="attempt"):
        write(tmp_path, [1], attempt=1)
    with pytest.raises(ValueError, match="not a folder"):
        steps_in(tmp_path / "absent")


def test_whole_numbers_saved_as_floats_are_read(tmp_path):
    path = write(tmp_path, [1, 2])
    lines = [
        json.dumps(json.loads(line, parse_int=float)) for line in path.read_text().splitlines()
    ]
    path.write_text("\n".join(lines))
    assert [repr(step) for step in steps_in(tmp_path)] == ["1", "2"]


def test_damaged_lines_are_listed(tmp_path):
    path = write(tmp_path, [1, 2])
    first, second = path.read_text().splitlines()
    path.write_text("\n".join([first, "", second[:-9], '{"step": 2}', second]))
    assert run_log.damaged_lines(path) == [3, 4]
