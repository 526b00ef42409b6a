"""Run a Python program on real ranks, under paddle.distributed.launch on 127.0.0.1."""

import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from examples.one_machine import gpu_count, launcher, rank_environment

ROOT = Path(__file__).resolve().parents[2]

# Below the ports that Linux hands out by itself: Paddle picks one long before it binds it.
_PORTS = range(20000, 32000, 100)
# Each rank notes how it ended: the launcher tells neither which failed first nor its own code.
_NOTE_EXIT = (
    'exits=$1; shift; "$@"; code=$?; echo ${PADDLE_TRAINER_ID:-0} $code >>"$exits"; exit $code'
)


@dataclass(frozen=True)
class Launch:
    backend: str | None  # None: one plain process
    logs: list[str]  # each rank's stdout and stderr
    exits: dict[int, int]  # rank: exit code, in order of ending, without those that were killed
    launcher_log: str
    timed_out: bool

    @property
    def ok(self):
        return list(self.exits.values()) == [0] * len(self.logs)

    @property
    def first_failed_rank(self):
        return next((rank for rank, code in self.exits.items() if code), None)

    def explain(self):
        """What went wrong, with the end of the log that shows it."""
        if (rank := self.first_failed_rank) is not None:
            return f"rank {rank} exited with code {self.exits[rank]}:\n{_tail(self.logs[rank])}"
        if not self.timed_out:
            return f"the launcher failed:\n{_tail(self.launcher_log)}"
        rank = next((rank for rank in range(len(self.logs)) if rank not in self.exits), 0)
        return f"out of time, with rank {rank} still running:\n{_tail(self.logs[rank])}"


def launch(
    *arguments, ranks, timeout=300, cwd=None, env=None, check=True, gloo_patches=False, stop=None
):
    """Run `python ARGUMENTS...` on each rank, and leave no process behind.

    `launch("-m", "paddle_qb", "train", ..., ranks=2).logs[0]` is what rank 0 printed. One rank is
    a plain process. `env` adds variables, `gloo_patches` applies tests.support.gloo first (for
    fleet's subgroups), and setting the threading.Event `stop` ends the launch early.
    """
    python = [sys.executable, "-u", *(["-m", "tests.support.gloo"] if gloo_patches else [])]
    backend = None if ranks == 1 else "nccl" if gpu_count() >= ranks else "gloo"
    # The launcher writes the whole environment into its log folder, so that must not last.
    with tempfile.TemporaryDirectory(prefix="qb-launch-") as scratch, _own_ports() as ports:
        folder = Path(scratch)
        command = ["sh", "-c", _NOTE_EXIT, "sh", folder / "exits", *python, *arguments]
        if backend:
            command = [*launcher(ranks, folder), *command]
        environment = rank_environment(backend, ranks, ports) | (env or {})
        output = folder / ("launcher.log" if backend else "workerlog.0")
        timed_out = _supervise(command, output, timeout, stop, cwd=cwd or folder, env=environment)
        result = Launch(
            backend=backend,
            logs=[_read(folder / f"workerlog.{rank}") for rank in range(ranks)],
            exits=dict(map(int, line.split()) for line in _read(folder / "exits").splitlines()),
            launcher_log=_read(output),
            timed_out=timed_out,
        )
    if check and not result.ok:
        raise AssertionError(result.explain())
    return result


def _supervise(command, output, timeout, stop, **options):
    """Run `command` with its output in a file, and say whether it ran out of time."""
    supervisor = [sys.executable, "-I", Path(__file__).with_name("supervisor.py")]
    deadline = time.monotonic() + timeout
    with output.open("wb") as log:
        process = subprocess.Popen(
            [str(word) for word in [*supervisor, *command]],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must not interrupt its cleaning up
            **options,
        )
    try:
        while process.poll() is None and not (stop and stop.is_set()):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        return False
    finally:
        process.stdin.close()
        process.wait()


@contextlib.contextmanager
def _own_ports():
    """A range of ports that no other launch uses: binding its first one claims it."""
    for first in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with socket.socket() as claim:
            try:
                claim.bind(("127.0.0.1", first))
            except OSError:
                continue
            yield range(first + 1, first + _PORTS.step)
            return
    raise OSError(f"no free range of ports from {_PORTS.start} to {_PORTS.stop}")


def _read(path):
    return path.read_text(errors="replace") if path.exists() else ""


def _tail(log, lines=100):
    return "\n".join(log.splitlines()[-lines:])
