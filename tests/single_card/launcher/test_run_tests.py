"""The launcher's guarantees, on small projects that it runs for real."""

import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.configs import ROOT, entry_of, read_entries
from tests.support.launch import launch
from tools.run_tests import assign

ENTRY = "test_case: [a], timeout: 1"
PASSES = "def test_passes(): pass"
# It leaves an orphan in a session of its own, which no signal to a group or tree would reach.
LEAVES_A_PROCESS = """
    import os, pathlib, subprocess, time

    def leave_a_process():
        start = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]
        orphan = subprocess.check_output(start, start_new_session=True, text=True)
        rank = os.environ.get("PADDLE_TRAINER_ID", "0")
        pathlib.Path(f"{rank}.new").write_text(f"{os.getpid()} {orphan}")
        os.rename(f"{rank}.new", f"{rank}.pids")
"""
HANGS = LEAVES_A_PROCESS + "\n    def test_hangs(): leave_a_process(); time.sleep(600)"


def start(folder, files, *arguments, ranks=1, timeout=300):
    for name, source in files.items():
        (folder / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "tests" / name).write_text(textwrap.dedent(source))
    entry = {"test_case": ["tests/test_*"], "products": [{"num_gpus": ranks}], "timeout": timeout}
    (folder / "configs.yaml").write_text(yaml.safe_dump({"tests": [entry]}))
    command = [sys.executable, ROOT / "tools/run_tests.py", "--config=configs.yaml", *arguments]
    return subprocess.Popen(
        ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", "PYTHONDONTWRITEBYTECODE=1", *command],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(runner):
    try:
        output = runner.communicate(timeout=400)[0]
    finally:
        runner.kill()
    return runner.returncode, output, output.splitlines()[-1] if output else ""


def survivors(folder):
    pids = [int(pid) for file in folder.glob("*.pids") for pid in file.read_text().split()]
    assert pids
    return list(filter(psutil.pid_exists, pids))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_test_file_of_this_project_has_the_right_kind_of_entry():
    entries = read_entries()
    for file in (ROOT / "tests").rglob("test_*.py"):
        assert (entry_of(file, entries).ranks > 1) == ("multi_card" in file.parts), file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tests: [", "not YAML"),
        ("", "a list named `tests`"),
        ("tests: [{test_case: [a], products: [{num_gpus: 2}]}]", "entry 1: needs"),
        ("tests: [{test_case: [a], products: [{num_gpus: 2}], timeout: 1, layuot: {}}]", "layuot"),
        (
            f"tests: [{{{ENTRY}, products: [{{num_gpus: 2}}], layout: a, trainer: b}}]",
            "or `trainer`",
        ),
        (
            f"tests: [{{{ENTRY}, products: [{{num_gpus: 2}}], launch: x}},"
            f" {{{ENTRY}, products: [{{num_gpus: 4}}], launch: x}}]",
            "launch 'x' differ in num_gpus",
        ),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "configs.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_entries(tmp_path / "configs.yaml")


def test_entries_that_name_one_launch_share_it_in_the_configs_order(tmp_path):
    common = {"products": [{"num_gpus": 2}], "timeout": 10}
    entries = [
        common | {"name": name, "test_case": [f"tests/test_{name}.py"], "launch": shared}
        for name, shared in [("c", "x"), ("b", None), ("unused", "x"), ("a", "x")]
    ]
    (tmp_path / "configs.yaml").write_text(yaml.safe_dump({"tests": entries}))
    (tmp_path / "tests").mkdir()
    for name in "abc":
        (tmp_path / f"tests/test_{name}.py").touch()
    batches, _ = assign([], tmp_path / "configs.yaml")
    assert [(batch.name, batch.timeout) for batch in batches] == [("c, a", 20), ("b", 10)]
    assert [Path(test).name for test in batches[0].tests] == ["test_c.py", "test_a.py"]


@pytest.mark.slow
class TestOneProcess:
    def test_pytests_arguments_are_passed_on(self, tmp_path):
        files = {"test_a.py": PASSES + "\ndef test_fails(): assert 0", "test_b.py": "broken("}
        code, _, last = finish(start(tmp_path, files, "tests/test_a.py", "--", "-k", "passes"))
        assert (code, last) == (0, "1 passed, 0 failed")

    def test_a_file_without_an_entry_fails(self, tmp_path):
        code, output, last = finish(start(tmp_path, {"test_a.py": PASSES, "new/test_b.py": PASSES}))
        assert (code, last) == (1, "1 passed, 1 failed") and "test_b.py has no entry" in output

    @pytest.mark.parametrize(
        ("source", "arguments", "message"),
        [
            ("", [], "rank 0 ran no test"),
            (PASSES, ["--", "-k", "other"], "no test ran"),
            (PASSES, ["--", "--no-such-option"], "unrecognized arguments"),
            ("import no_such_module", [], "No module named 'no_such_module'"),
            (
                "import os\ndef test_dies(): os.abort()",
                [],
                "test_dies: rank 0 exited with code 134",
            ),
            (PASSES + "\nimport os\ndef test_quits(): os._exit(0)", [], "test_quits"),
        ],
    )
    def test_what_does_not_run_to_its_end_fails(self, tmp_path, source, arguments, message):
        code, output, last = finish(start(tmp_path, {"test_a.py": source}, *arguments))
        assert code == 1 and last.endswith(" 1 failed") and message in output

    def test_the_time_limit_ends_a_launch(self, tmp_path):
        code, output, last = finish(start(tmp_path, {"test_a.py": HANGS}, timeout=1))
        assert (code, last) == (1, "0 passed, 1 failed") and "out of time" in output
        # On a busy machine the time may be up before the test has begun.
        assert not any(tmp_path.glob("*.pids")) or not survivors(tmp_path)

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
    def test_no_process_outlives_a_signal(self, tmp_path, monkeypatch, number):
        monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed launcher cannot tidy up
        runner = start(tmp_path, {"test_a.py": HANGS})
        wait_until(lambda: any(tmp_path.glob("*.pids")))
        assert len(survivors(tmp_path)) == 2
        runner.send_signal(number)
        assert finish(runner)[0] != 0
        if number == signal.SIGKILL:
            wait_until(lambda: not survivors(tmp_path))
        assert not survivors(tmp_path)


ONE_RANK_FAILS = (
    LEAVES_A_PROCESS
    + """
    def test_passes(): leave_a_process()

    def test_differs():
        if os.environ["PADDLE_TRAINER_ID"] == "0":
            pathlib.Path("waiting").touch()
            time.sleep(600)
        while not os.path.exists("waiting"):
            time.sleep(0.05)
        raise RuntimeError("only here")
"""
)
ONE_RANK_SKIPS = """
    import os, pytest

    @pytest.mark.skipif(os.environ["PADDLE_TRAINER_ID"] == "1", reason="")
    def test_on_rank_0(): pass
"""


@pytest.mark.slow
def test_two_launches_at_once_each_name_the_rank_at_fault(tmp_path):
    folders = tmp_path / "fails", tmp_path / "skips"
    runners = [
        start(folder, {"test_a.py": source}, ranks=2)
        for folder, source in zip(folders, [ONE_RANK_FAILS, ONE_RANK_SKIPS], strict=True)
    ]
    (code, output, last), (other_code, other_output, _) = map(finish, runners)

    assert (code, last) == (1, "1 passed, 1 failed")
    assert "FAILED on rank 1: tests/test_a.py::test_differs" in output
    assert "RuntimeError: only here" in output
    assert not survivors(folders[0])
    assert other_code == 1 and "rank 1 ran no test" in other_output
    # Nothing is left in the project, least of all the launcher's dump of the environment.
    assert {file.name for file in folders[1].rglob("*")} == {"configs.yaml", "tests", "test_a.py"}


def test_our_settings_reach_the_ranks_and_a_clusters_do_not(monkeypatch):
    monkeypatch.setenv("PADDLE_QB_TRACES", "here")
    monkeypatch.setenv("PADDLE_MASTER", "elsewhere")
    program = "import os; print(os.getenv('PADDLE_QB_TRACES'), os.getenv('PADDLE_MASTER'))"
    assert launch("-c", program, ranks=1).logs == ["here None\n"]
