"""`paddle-qb stragglers` on CSV files and run folders."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_qb.cli import main
from paddle_qb.stragglers import Cause, diagnose
from paddle_qb.stragglers.files import csv_table
from paddle_qb.stragglers.files.straggler_log import StragglerLog
from tests.support.simulated_jobs import noisy, table

ROOT = Path(__file__).parents[3]
FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format_1" / "stragglers"
PLAIN = "step,rank,seconds,tokens,host\n10,0,1.5,4096,né\n10,4,2.25,1000,b\n1000,0,,4096,né\n"
SAVED = {
    "plain": PLAIN.encode(),
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r").strip().encode(),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "windows-1252": PLAIN.encode("cp1252"),
    "title and blank rows": f"Run 7, timings,,,\n,,,,\n\n{PLAIN},,,,\n\n# the end\n".encode(),
    "two files joined": (PLAIN + PLAIN).encode(),
    "german": "sep=;\nStep;Rank;Seconds;Tokens;Host;\n10;0;1,5;4.096;né;\n10;4;2,25;1.000;b;\n"
    "1.000;0;#NV;4.096;né;\n".encode(),
    "quoted, with more columns": ',HOST,"Seconds (s)",note,tokens, rank ,step\n'
    '0,né,"1.5","two\nlines","4,096",0.0,10\n1,né,N/A,,4096,0,"1,000"\n'
    "2, b ,2.25e0,,1 000,4.000,10\n".encode(),
    "gzipped": gzip.compress(PLAIN.encode()),
    "a comma in a name": PLAIN.replace(",", ";").replace("host", "host;note, if any").encode(),
    "more bars than commas": PLAIN.replace("host", "host,a|b|c|d|e|f|g").encode(),
    "spaces before quotes": PLAIN.replace(",né", ', "né"').replace(",b", ', "b"').encode(),
    "a blank line after each row": PLAIN.replace("\n", "\r\r\n").encode(),
    "zero for missing": PLAIN.replace(",,", ",0,").encode(),
}
HEAD = "step,rank,seconds,stage\n1,0,1.0,0\n"
BROKEN = {
    "line 3: seconds must be a number, not 'fast'": HEAD + "1,1,fast,0\n",
    "line 4: seconds must be zero or more": HEAD + "\n1,1,-2,0\n",
    "line 3: seconds must be less than": HEAD + "1,1,inf,0\n",
    "line 3: rank must be a whole number, not '1.5'": HEAD + "1,1.5,1,0\n",
    "line 3: rank must be a number, not '1ӿ'": HEAD + "1,1ӿ,1,0\n",
    "line 3: stage must be zero or more": HEAD + "1,1,1,-1\n",
    "line 3: step must be a whole number, not ''": HEAD + ",1,1,0\n",
    "line 3: step must be a number, not 'Total'": HEAD + "Total,,1,\n",
    "line 3: the header has 4 cells, but this row has 2": HEAD + "1,1\n1,2,1,0,0,0\n",
    "line 3: .* this row has 5; quote numbers": HEAD + "1,1,1,5,0\n",
    "line 3: .*quote never closed": HEAD + '1,"1,1.0,0\n1,2,1.0,0\n',
    "line 3: step 1 of rank 0 is also on line 2": HEAD + "1,0,2.0,0\n",
    "line 3: rank 0 is in stage 1 here, but in 0 above": HEAD + "2,0,1.0,1\n",
    "line 3: rank 1 has no stage": HEAD + "1,1,1.0,\n",
    "line 2: a CSV's header lacks seconds": "title\nstep,rank,ms\n1,0,5\n",
    "line 2: tokens is '1,250', .* or thousands": 'step,rank,seconds,tokens\n1,0,"1,250","1,250"',
    "line 2: tokens is '1.250', .* or thousands": "step;rank;seconds;tokens\n1;0;1.250;1.250",
    "line 2: a quote is never closed": 'step,rank,seconds,host\n1,0,1,"a\n2,0,1,b',
    "line 1: two columns are named rank": "step,rank,Rank,seconds\n",
    "it is a workbook": "PK\3\4",
    "it is empty": "",
}


@pytest.fixture(params=["among the first rows", "past the first rows"])
def path(request, tmp_path, monkeypatch):
    if request.param == "past the first rows":
        monkeypatch.setattr(csv_table, "_FIRST_ROWS", 1)
    return tmp_path / "timings.csv"


def read_csv(path):
    return diagnose(path).timings


@pytest.fixture
def slow_csv(tmp_path):
    seconds = noisy(60, 4)
    seconds[30:, 2:] *= 1.5
    rows = [
        f"{10 * step},{4 * rank},{seconds[step, rank]:.4f},node\x1b{rank // 2}"
        for step, rank in np.ndindex(seconds.shape)
    ]
    (tmp_path / "slow.csv").write_text("\n".join(["step,rank,seconds,host", *reversed(rows)]))
    return str(tmp_path / "slow.csv")


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(path, form):
    path.write_bytes(SAVED[form])
    timings = read_csv(path)
    assert (timings.steps.tolist(), timings.ranks.tolist()) == ([10, 1000], [0, 4])
    np.testing.assert_array_equal(timings.seconds, [[1.5, 2.25], [np.nan, np.nan]])
    np.testing.assert_array_equal(timings.tokens, [[4096, 1000], [4096, np.nan]])
    assert timings.layout.hosts == ("né", "b")


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_csv_gets_its_line_and_cause(path, message):
    path.write_text(BROKEN[message], "utf-8")
    with pytest.raises(ValueError, match=rf"timings\.csv: {message}"):
        read_csv(path)


def test_gaps_and_spellings_of_numbers(path):
    rows = ["0,0,1.5,,7,a,0", "0,1.0,,,,,1", "", "1e1, 1 ,nan,x,8, b ,1", "10,0,2,y,,None,"]
    path.write_text("\n".join(["step,rank,seconds,note,tokens,host,stage", *rows]))
    timings = read_csv(path)
    assert (timings.steps.tolist(), timings.ranks.tolist()) == ([0, 10], [0, 1])
    np.testing.assert_array_equal(timings.seconds, [[1.5, np.nan], [2, np.nan]])
    np.testing.assert_array_equal(timings.tokens, [[7, np.nan], [np.nan, 8]])
    assert (timings.layout.hosts, timings.layout.stage.tolist()) == (("a", "b"), [0, 1])


def test_a_cell_of_two_lines_does_not_move_the_line_of_an_error(path):
    path.write_text('step,rank,seconds,note\n1,0,1,"a\nb"\n\n2,0,x,\n')
    with pytest.raises(ValueError, match="line 5: seconds must be a number"):
        read_csv(path)


@pytest.mark.parametrize("host", ["Zürich", "São_Paulo", "nœud", "ÄÖÜ", "çà"])
def test_a_host_in_windows_1252_keeps_its_name(path, host):
    path.write_text(f"step,rank,seconds,host\n1,0,1.5,{host}\n", "cp1252")
    assert read_csv(path).layout.hosts == (host,)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_in_a_long_file(tmp_path, encoding):
    rows = [f"{step},0,1.5,a" for step in range(30_000)]
    text = "\n".join(["step,rank,seconds,host", *rows, "1,1,1.5,ÄÖÜ"])
    (tmp_path / "t.csv").write_text(text, encoding)
    assert read_csv(tmp_path / "t.csv").layout.hosts == ("a", "ÄÖÜ")


@pytest.mark.parametrize("encoding", ["gb18030", "cp1251", "cp932"])
def test_a_title_and_notes_may_be_in_any_code_page(path, encoding):
    note = "заметка" if encoding == "cp1251" else "第一次"
    path.write_text(f"{note}\nstep,rank,note,seconds\n1,0,{note},1.5\n", encoding)
    assert read_csv(path).seconds.item() == 1.5


def test_a_row_of_data_is_no_comment_whatever_its_first_cell(path):
    path.write_text("host,step,rank,seconds\n#1,1,0,1.5\n\n# a comment\n#2,1,1,2.5\n")
    assert read_csv(path).layout.hosts == ("#1", "#2")


def test_a_table_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(csv_table, "MOST_CELLS", 8)
    path.write_text("step,rank,seconds\n1,1,1\n2,2,1\n3,3,1\n")
    with pytest.raises(ValueError, match="line 4: 3 steps x 3 ranks pass the limit of 8"):
        read_csv(path)


@pytest.mark.parametrize("rows", ["", "1,0,\n1,1,NaN\n"])
def test_a_csv_without_timings_gives_no_verdict(path, rows, capsys):
    path.write_text(f"step,rank,seconds\n{rows}")
    assert main(["stragglers", str(path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["slow_ranks"], result["slowdown"], result["findings"]) == ([], None, [])


def test_the_text_names_the_host_and_leaves_its_escapes_dead(slow_csv, capsys):
    assert main(["stragglers", slow_csv]) == 0
    text = capsys.readouterr().out
    assert text.startswith("At fault: ranks 8, 12. The job takes 1.2")
    assert r"host node\x1b1 (ranks 8, 12): 1.5" in text


@pytest.mark.slow
def test_json_without_paddle(slow_csv):
    program = "import sys; sys.modules['paddle'] = None; import paddle_qb.cli as c; c.main()"
    command = [sys.executable, "-c", program, "stragglers", slow_csv, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout)
    assert (result["slow_ranks"], result["change_points"]) == ([8, 12], [300])
    assert result["findings"][0]["cause"] == "unknown"


def test_a_wrong_path(tmp_path, capsys):
    assert main(["stragglers", str(tmp_path / "gone")]) == 2
    assert "gone: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [None, b"1,0,1.0\n", b"\0\1\2\xff", b"x" * 200_000, b'{"a": 1}'],
    ids=["folder", "no header", "binary", "long", "json"],
)
@pytest.mark.parametrize("command", ["stragglers", "plan"])
def test_what_is_of_no_known_kind_gets_the_list_of_kinds(tmp_path, capsys, command, content):
    (tmp_path / "notes.json").write_bytes(content or b"{}")
    assert main([command, str(tmp_path / "notes.json" if content else tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(kind in line for kind in ("workerlog", "Megatron", "profiler", "Parquet", "CSV"))


def test_a_cut_gzip_file_is_refused(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(PLAIN.encode())[:-12])
    with pytest.raises(ValueError, match="is a damaged gzip file"):
        diagnose(tmp_path / "t.gz")


def test_a_pipe_is_read_whole():
    reading, writing = os.pipe()
    os.write(writing, PLAIN.encode())
    os.close(writing)
    with os.fdopen(reading):
        assert read_csv(f"/dev/fd/{reading}").steps.tolist() == [10, 1000]


@pytest.mark.parametrize("shift", range(3))
def test_a_character_may_straddle_two_reads(tmp_path, shift):
    rows = [f"{step},0,1,{'节' * 40}" for step in range(2500)]
    text = "\n".join(["#" * shift, "step,rank,seconds,host", *rows])
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert read_csv(tmp_path / "t.csv").layout.hosts == ("节" * 40,)


@pytest.mark.parametrize(
    ("rows", "tokens"),
    [("1;0;0,950;812,345", 812.345), ("1;0;1,250;1.250", 1250), ("1,0,1.250,812.345", 812.345)],
)
def test_three_decimals_are_read_where_the_file_settles_the_mark(path, rows, tokens):
    path.write_text(rows[1].join(["step", "rank", "seconds", "tokens"]) + f"\n{rows}")
    assert read_csv(path).tokens.item() == pytest.approx(tokens)


def test_a_log_of_format_1_still_reads():
    diagnosis = diagnose(FORMAT_1)
    found = [(finding.cause, finding.ranks, finding.first_step) for finding in diagnosis.findings]
    assert found == [(Cause.CORRUPTION, (1,), 20), (Cause.DATA_LOADING, (2,), 12)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "format 2"),
        ('"seconds":[', '"seconds":[1,', "5 values for 4 ranks"),
        ('"seconds"', '"minutes"', "lacks 'seconds'"),
        ('"waits":{', '"waits":3,"w":{', "cannot read its straggler_timings"),
    ],
)
def test_a_log_that_cannot_be_read_says_why(tmp_path, old, new, message):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "stragglers.jsonl"
    log.write_text(log.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        diagnose(log.parent)


def write_log(folder, timings):
    log = StragglerLog(folder)
    log.write(timings)
    log.close()


def test_the_steps_that_a_resume_repeats_are_judged_and_a_new_layout_starts_afresh(tmp_path):
    write_log(tmp_path, table(noisy(50, 4) * [1, 1, 2, 1]))
    write_log(tmp_path, table(noisy(30, 4), first_step=40))
    diagnosis = diagnose(tmp_path)
    assert diagnosis.timings.steps.tolist() == [*range(70)]
    (finding,) = diagnosis.findings
    assert (finding.ranks, finding.launch, finding.episodes) == ((2,), 1, ((0, 50),))
    assert diagnosis.speed[2] == 1
    write_log(tmp_path, table(noisy(30, 3), first_step=70))
    diagnosis = diagnose(tmp_path)
    assert diagnosis.findings == ()
    assert "layout changed at step 70" in diagnosis.notes[0]


def test_a_job_that_starts_anew_keeps_the_log_of_the_last(tmp_path):
    write_log(tmp_path, table(noisy(50, 4) * [1, 1, 2, 1], first_step=2))
    write_log(tmp_path, table(noisy(30, 4), first_step=2))
    assert (diagnose(tmp_path).slow_ranks, diagnose(tmp_path / "earlier-1").slow_ranks) == ([], [2])


def test_a_damaged_line_of_a_log_gets_a_note(tmp_path):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "stragglers.jsonl"
    lines = log.read_text().splitlines()
    log.write_text("\n".join([*lines[:4], lines[4][:70], *lines[5:]]))
    diagnosis = diagnose(log.parent)
    assert diagnosis.notes == ("Damaged lines of stragglers.jsonl are left out: 1, from line 5.",)
    assert diagnosis.slow_ranks == [1, 2]


def test_a_log_resaved_with_every_number_a_float_reads_the_same(tmp_path):
    log = shutil.copytree(FORMAT_1, tmp_path / "run") / "stragglers.jsonl"
    records = [json.loads(line, parse_int=float) for line in log.read_text().splitlines()]
    log.write_text("\n".join(map(json.dumps, records)))
    assert json.dumps(diagnose(log.parent).to_json()) == json.dumps(diagnose(FORMAT_1).to_json())


@pytest.mark.slow
def test_a_host_name_that_the_locale_lacks_is_spelt_out(slow_csv):
    Path(slow_csv).write_text(Path(slow_csv).read_text().replace("node\x1b", "节点"), "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for command in ("stragglers", "plan"):
        words = [sys.executable, "-m", "paddle_qb", command, slow_csv]
        text = subprocess.check_output(words, cwd=ROOT, env=os.environ | ascii_only)
        assert rb"host \u8282\u70b91 (ranks 8, 12)" in text
