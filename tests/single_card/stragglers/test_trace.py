"""Reading per-operation traces, and what-if replay."""

import collections
import gzip
import itertools
import json
import math
import os
import random
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from paddle_qb.cli import main
from paddle_qb.stragglers import Cause, diagnose
from paddle_qb.stragglers.trace import read
from tests.single_card.stragglers.synthetic_trace import rank_of, trace_rows, write_trace


def published(name):
    if not (folder := os.environ.get("PADDLE_QB_TRACES")):
        pytest.skip("PADDLE_QB_TRACES names no folder with the published traces")
    return Path(folder) / f"trace-{name}.parquet"


def json_of(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def diagnosed(tmp_path):
    return lambda rows: diagnose(write_trace(tmp_path / "trace.parquet", rows))


@pytest.mark.slow
def test_ar_names_rank_0_alone(capsys):
    result = json_of(capsys, "stragglers", published("AR"))
    assert result["slow_ranks"] == [0]
    assert [finding["ranks"] for finding in result["findings"]] == [[0]]
    assert result["slowdown"] == pytest.approx(1.9730, rel=1e-3)
    assert [rank for rank, share in result["share_by_rank"].items() if share > 0.05] == ["0"]
    replay = result["replay"]
    assert replay["replayed_seconds"] == pytest.approx(replay["traced_seconds"], rel=0.02)
    # The authors' figures.
    assert replay["slowdown_by"]["stage"]["0"] == pytest.approx(1.9792, rel=1e-3)
    assert replay["slowdown_by"]["operation"]["backward-compute"] == pytest.approx(1.5805, rel=1e-3)


@pytest.mark.slow
def test_st_names_no_worker_and_blames_the_last_stage(capsys):
    result = json_of(capsys, "stragglers", published("ST"))
    assert result["slow_ranks"] == []
    assert [(one["cause"], one["stage"]) for one in result["findings"]] == [("heavy stage", 3)]
    assert result["slowdown"] == pytest.approx(1.1787, rel=1e-3)
    assert result["share_by_stage"] == {"0": 0, "1": 0, "2": 0, "3": 1}


@pytest.mark.slow
def test_plan_weighs_evicting_rank_0_of_ar_against_replanning(capsys):
    replan, evict, nothing, *_ = json_of(capsys, "plan", published("AR"))["remedies"]
    assert (replan["remedy"], evict["remedy"], nothing["remedy"]) == ("replan", "evict", "nothing")
    assert replan["settings"]["micro_batches"] == [17, 37, 37, 37]
    assert evict["settings"]["exclude_ranks"] == [0]
    assert json_of(capsys, "plan", published("AR"), "--spares", 1)["best"] == "evict"


@pytest.mark.slow
def test_plan_moves_layers_off_the_last_stage_of_st_and_evicts_nobody(capsys):
    result = json_of(capsys, "plan", published("ST"), "--layers", 36)
    layers = result["remedies"][0]["settings"]["layers"]
    assert sum(layers) == 36
    assert layers[-1] < 9
    assert "evict" in result["ruled_out"]


def test_a_healthy_trace_replays_to_its_own_length(diagnosed):
    diagnosis = diagnosed(trace_rows(stages=3))
    replay = diagnosis.details["replay"]
    assert replay["replayed_seconds"] == pytest.approx(replay["traced_seconds"], rel=1e-9)
    assert (replay["micro_batches"], replay["link_delays"]) == (16, pytest.approx([0.001] * 2))
    assert diagnosis.slowdown == pytest.approx(1, abs=0.005)
    assert (diagnosis.findings, diagnosis.notes) == ((), ())
    assert diagnosis.details["share_by_rank"] == {}


def test_slowdown_of_a_case_worked_by_hand(diagnosed):
    """Passes take 2.4 s on one of four workers and 1.2 s on the rest; all else takes 0.121 s."""
    diagnosis = diagnosed(trace_rows(stages=1, slow=lambda r, *_: 1 + (r == 2), noise=0))
    assert diagnosis.slowdown == pytest.approx((2.4 + 0.121) / (1.5 + 0.121))
    assert diagnosis.slow_ranks == [rank_of(2, 0)]
    assert diagnosis.details["share_by_rank"] == {"0": 0, "2": 0, "4": 1, "6": 0}


def test_a_worker_that_slows_down_midway_gets_its_first_step(diagnosed):
    rows = trace_rows(
        steps=30, slow=lambda r, s, step: 1.5 if (r, s) == (1, 1) and step >= 12 else 1
    )
    random.Random(0).shuffle(rows)
    diagnosis = diagnosed(rows)
    (finding,) = diagnosis.findings
    assert (finding.ranks, finding.first_step) == ((rank_of(1, 1),), 123)
    assert diagnosis.change_points == (123,)


def test_a_heavy_stage_is_no_bad_worker(diagnosed):
    diagnosis = diagnosed(trace_rows(stages=3, slow=lambda _, stage, __: 1 + 0.6 * (stage == 1)))
    assert [(one.cause, one.stage) for one in diagnosis.findings] == [(Cause.HEAVY_STAGE, 1)]
    assert diagnosis.slow_ranks == []


@pytest.mark.parametrize(("every", "cause"), [(1, Cause.SLOW_LINK), (3, Cause.LINK_JITTER)])
def test_a_slow_link_names_both_ends_and_blames_neither(diagnosed, every, cause):
    def link(replica, link, step):
        return 300 if (replica, link, step % every) == (3, 1, 0) else 1

    diagnosis = diagnosed(trace_rows(stages=3, link=link))
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.ranks) == (cause, (rank_of(3, 1), rank_of(3, 2)))
    assert diagnosis.slow_ranks == []


def test_plan_reshapes_the_schedule_for_a_traced_slow_link(tmp_path, capsys, short_search):
    rows = trace_rows(micro_batches=8, link=lambda replica, *_: 150 if replica == 0 else 1)
    result = json_of(capsys, "plan", write_trace(tmp_path / "t", rows), "--max-in-flight", 4)
    best = result["remedies"][0]
    assert (best["remedy"], best["settings"]["link_delays"]) == ("reshape", [0.15])
    assert best["settings"]["overlap"]
    assert best["saved_seconds"] > 0


def test_a_step_that_was_cut_short_is_left_out(diagnosed):
    diagnosis = diagnosed(trace_rows()[:-40])
    assert len(diagnosis.timings.steps) == 5
    assert "left out" in diagnosis.notes[0]


def test_a_replica_with_fewer_micro_batches_makes_no_other_look_slow(diagnosed):
    diagnosis = diagnosed(without(dp_rank=1, seq_id=3)(trace_rows(replicas=2)))
    assert diagnosis.findings == ()
    assert diagnosis.details["replay"]["micro_batches"] == 7


def uneven_rows(pace=lambda replica, stage: 1, stages=2):
    """Each micro-batch has a length of its own, for both its passes on every stage."""

    def slow(replica, stage, step):
        index = next(issued[replica, stage, step]) % 4
        return pace(replica, stage) * 8 ** random.Random(f"{replica} {step} {index}").random()

    issued = collections.defaultdict(itertools.count)
    return trace_rows(stages=stages, steps=20, slow=slow)


def test_passes_that_vary_together_point_to_uneven_tokens(diagnosed):
    (finding,) = diagnosed(uneven_rows(stages=1)).findings
    assert (finding.cause, finding.bad_worker) == (Cause.UNEVEN_TOKENS, False)
    assert finding.share == pytest.approx(1, abs=0.05)


def test_a_heavy_stage_does_not_hide_uneven_tokens(tmp_path, capsys, short_search):
    def heavy(_, stage):
        return 1.3 if stage == 1 else 1

    path = write_trace(tmp_path / "t", uneven_rows(heavy))
    tokens, stage = diagnose(path).findings
    assert (tokens.cause, stage.cause) == (Cause.UNEVEN_TOKENS, Cause.HEAVY_STAGE)
    assert 0.1 < stage.share < 0.4 and tokens.share > 0.7
    packing, layers, *_ = json_of(capsys, "plan", path, "--layers", 32)["remedies"]
    assert packing["remedy"] == "even_tokens" and layers["settings"]["layers"][1] in (13, 14)
    packed = trace_rows(
        slow=lambda *worker: heavy(*worker[:2]) * 7 / math.log(8)
    )  # the mean length
    expected = diagnose(write_trace(tmp_path / "packed", packed)).details["replay"]
    assert packing["step_seconds"] == pytest.approx(expected["traced_seconds"], rel=0.05)


def test_a_slow_worker_does_not_hide_uneven_tokens(diagnosed):
    findings = diagnosed(uneven_rows(lambda *worker: 3 if worker == (1, 0) else 1)).findings
    assert [one.cause for one in findings] == [Cause.UNKNOWN, Cause.UNEVEN_TOKENS]
    assert findings[0].ranks == (rank_of(1, 0),)


def test_a_gzipped_trace_reads_the_same(tmp_path):
    path = write_trace(tmp_path / "t", trace_rows())
    (tmp_path / "t.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert diagnose(tmp_path / "t.gz") == diagnose(path)


def test_one_slow_step_is_no_clean_bill_and_names_nobody(diagnosed):
    diagnosis = diagnosed(trace_rows(steps=1, slow=lambda replica, *_: 1 + (replica == 0)))
    assert [(one.cause, one.bad_worker) for one in diagnosis.findings] == [(Cause.UNKNOWN, False)]


def test_untraced_time_is_owned_up_to(diagnosed):
    rows = [r | {"start_ts": r["start_ts"] + (r["optype"] == "optimizer")} for r in trace_rows()]
    assert "leaves something out" in diagnosed(rows).notes[0]


def changed(**values):
    return lambda rows: [*rows[:4], rows[4] | values, *rows[5:]]


def everywhere(**values):
    return lambda rows: [row | values for row in rows]


def without(**values):
    return lambda rows: [row for row in rows if not values.items() <= row.items()]


def backwards_first(rows):
    early = ("backward-compute", 0)
    return [r | {"start_ts": -9.0} if (r["optype"], r["stage"]) == early else r for r in rows]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda _: [{"name": "a", "step": 1}],
            "not a per-operation trace: it has no column dp_rank",
        ),
        (changed(duration=None), "row 5: duration is empty"),
        (changed(duration=float("nan")), "row 5: duration is nan, not a time in seconds"),
        (changed(duration=-1.0), "row 5: duration is -1"),
        (changed(stage=0.5), "row 5: stage is 0.5, not a whole number"),
        (changed(optype="a\nb"), r"row 5: unknown optype 'a\nb'"),
        (everywhere(optype=3), "row 1: unknown optype 3"),
        (everywhere(optype=["a"]), "column optype holds list"),
        (everywhere(rank="0"), "column rank holds string, not numbers"),
        (everywhere(duration=0.0), "take no time"),
        (lambda rows: rows + rows, "have the same step, rank, optype and seq_id"),
        (lambda rows: [r | {"stage": r["stage"] * 10**12} for r in rows], "need one rank for each"),
        (without(rank=rank_of(1, 1)), "7 ranks in 7 places"),
        (without(optype="backward-compute"), "needs both forward-compute and backward-compute"),
        (without(optype="forward-recv", seq_id=3), "needs 4 forward-recv operations but has 3"),
        (backwards_first, "wait for one another in a circle"),
    ],
)
def test_a_broken_trace_gets_one_line(tmp_path, capsys, spoil, cause):
    path = write_trace(tmp_path / "trace.parquet", spoil(trace_rows(steps=1)))
    assert main(["stragglers", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line
    assert cause in line


def test_limits_of_size(tmp_path, monkeypatch):
    table = pyarrow.Table.from_pylist(trace_rows(steps=1))
    parquet.write_table(table.slice(0, 0), tmp_path / "empty.parquet")
    with pytest.raises(ValueError, match="it has 0 rows"):
        diagnose(tmp_path / "empty.parquet")
    monkeypatch.setattr(read, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="may have 1 to 10"):
        diagnose(write_trace(tmp_path / "large.parquet", trace_rows(steps=1)))


@pytest.mark.slow
def test_damaged_bytes_never_end_in_a_traceback(tmp_path, capsys):
    path = write_trace(tmp_path / "trace.parquet", trace_rows(2, 2, 2, steps=3))
    whole, rng = path.read_bytes(), random.Random(0)
    damaged = [b"", b"step,rank\n", b"PAR1", whole[:-9], whole[200:]]
    for place in rng.sample(range(len(whole)), 200):
        damaged.append(whole[:place] + rng.randbytes(2) + whole[place + 2 :])
    for content in damaged:
        path.write_bytes(content)
        code = main(["stragglers", str(path), "--json"])
        assert len(capsys.readouterr().err.splitlines()) == {0: 0, 2: 1}[code]
