import json

import numpy as np
import pytest

from paddle_qb.telemetry.load_sample import (
    FOLDER,
    SampleWriter,
    Source,
    read_segments,
    segment_files,
)


def writer_for(folder, layers=1, *, stage=0, stages=1, attempt=1):
    names = [f"layers.{index}" for index in range(layers)]
    return SampleWriter(folder, Source(stage, stages, attempt, 1, 8, names, [1] * layers))


def sampled(folder, field, layer=0):
    return [row for each in read_segments(folder) for row in getattr(each, field)[layer].tolist()]


def size_of(folder):
    return sum(path.stat().st_size for path in (folder / FOLDER).iterdir())


def test_loads_come_back_exactly_without_the_micro_batches_that_have_no_tokens(tmp_path):
    writer = writer_for(tmp_path, 2)
    writer.add(10, [np.array([[1, 2], [0, 0], [3, 255]]), None])
    writer.add(20, [np.array([[70_000, 2**33]]), np.array([[4, 5, 6]])])
    assert sampled(tmp_path, "loads") == [[1, 2], [3, 255], [70_000, 2**33]]
    assert sampled(tmp_path, "steps") == [10, 10, 20]
    assert (sampled(tmp_path, "steps", 1), sampled(tmp_path, "loads", 1)) == ([20], [[4, 5, 6]])


@pytest.mark.parametrize(("accumulation", "busiest"), [(7, 60_000), (512, 60_000), (16, 10**6)])
def test_a_stage_keeps_to_its_share_of_64_mb_at_92_layers_of_896(tmp_path, accumulation, busiest):
    writer, loads = writer_for(tmp_path, 2), np.full((accumulation, 896), busiest)
    for step in range(1, 61):
        writer.add(step, [loads, loads])
        assert size_of(tmp_path) < 64e6 * 2 / 92
    steps = sampled(tmp_path, "steps")
    assert size_of(tmp_path) > 40e6 * 2 / 92
    assert sorted(set(steps)) == list(range(steps[0], 61))
    assert steps[0] <= 58


def test_a_log_step_rewrites_one_segment_of_many(tmp_path):
    writer, loads = writer_for(tmp_path), np.ones((16, 32), int)
    for step in range(1, 100):
        writer.add(step, [loads])
    before = {file.path: file.path.read_bytes() for file in segment_files(tmp_path)}
    writer.add(100, [loads])
    changed = [f for f in segment_files(tmp_path) if before.get(f.path) != f.path.read_bytes()]
    assert (len(changed), len(before), len(sampled(tmp_path, "steps"))) == (1, 16, 1024)


def test_a_write_that_fails_warns_and_leaves_the_segment_whole(tmp_path, monkeypatch, our_warnings):
    def fill_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    writer = writer_for(tmp_path)
    writer.add(1, [np.array([[1, 2]])])
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", fill_disk)
        writer.add(2, [np.array([[3, 4]])])
    assert sampled(tmp_path, "steps") == [1]
    assert "No space left on device" in our_warnings()[0]
    writer.add(3, [np.array([[5, 6]])])
    assert sampled(tmp_path, "steps") == [1, 2, 3]


def test_a_resume_clears_drafts_and_the_stages_that_are_gone(tmp_path):
    for stage in range(3):
        writer_for(tmp_path, stage=stage, stages=3).add(1, [np.ones((1, 4), int)])
    (tmp_path / FOLDER / ".0-1-1.npz.77.partial").write_bytes(b"PK")
    writer_for(tmp_path, stages=2, attempt=2).add(2, [np.ones((1, 4), int)])
    names = sorted(path.name for path in (tmp_path / FOLDER).iterdir())
    assert names == ["0-1-1.npz", "0-2-2.npz", "1-1-1.npz"]


def test_a_run_without_micro_batches_writes_no_sample(tmp_path):
    writer_for(tmp_path).add(1, [None])
    assert not list(tmp_path.iterdir())


def test_a_segment_damaged_anywhere_is_never_misread(tmp_path):
    writer_for(tmp_path).add(1, [np.array([[1, 2]])])
    (file,) = segment_files(tmp_path)
    whole = file.path.read_bytes()
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            file.path.write_bytes(damaged)
            (segment,) = read_segments(tmp_path)
            assert segment is None or segment.loads[0].tolist() == [[1, 2]]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / FOLDER).mkdir()
    header = np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8)
    np.savez(tmp_path / FOLDER / "0-1-1.npz", header=header)
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        list(read_segments(tmp_path))
