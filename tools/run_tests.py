"""Run the tests, each file under the launch that test_configs.yaml gives it.

python tools/run_tests.py                                  everything
python tools/run_tests.py tests/multi_card/hybrid          folders, files or FILE::TEST
python tools/run_tests.py tests/multi_card -- -k replay    pytest's arguments follow `--`
"""

import argparse
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.configs import CONFIG, by_launch, entry_of, read_entries
from tests.support.launch import launch
from tests.support.rank_events import read_events
from tests.support.verdict import Verdict, judge

FEW_RANKS = 2  # Many single-card tests launch as many themselves.


class Batch(NamedTuple):
    """The tests that one launch runs."""

    name: str
    ranks: int
    timeout: float
    tests: list[str]


def parse_arguments(argv):
    ours, pytest_args = argv, []
    if "--" in argv:
        ours, pytest_args = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="*", metavar="PATH")
    parser.add_argument("--config", type=Path, default=CONFIG)
    # One more than two cores, since ranks often wait for each other.
    parser.add_argument("--jobs", type=int, default=3, help="launches that run at a time")
    parser.add_argument("--verbose", "-v", action="store_true", help="show what rank 0 printed")
    return parser.parse_args(ours, argparse.Namespace(pytest_args=pytest_args))


def find_tests(paths):
    """(file, what to hand pytest) for each test file that the paths name."""
    for path in paths:
        name, separator, test = str(path).partition("::")
        place = Path(name).resolve()
        if not place.exists():
            raise ValueError(f"{name} does not exist")
        for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            if file == place or file.match("test_*.py") or file.match("*_test.py"):
                yield file, f"{file}{separator}{test}"


def assign(paths, config):
    """Each launch's tests, in the config's order, and the files that have no entry."""
    root, entries = config.resolve().parent, read_entries(config)
    tests = {entry: [] for entry in [*entries, None]}
    for file, test in dict.fromkeys(find_tests(paths or [root / "tests"])):
        tests[entry_of(file, entries, root)].append(test)
    batches = [
        Batch(
            name=", ".join(entry.name for entry in shared),
            ranks=shared[0].ranks,
            timeout=sum(entry.timeout for entry in shared),
            tests=[test for entry in shared for test in tests[entry]],
        )
        for shared in by_launch(entry for entry in entries if tests[entry])
    ]
    return batches, tests[None]


def run_batch(batch, options, stop):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="qb-") as folder:
        result = launch(
            *["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "tests.support.rank_events"],
            *["--tb=short", f"--events-folder={folder}"],
            f"--override-ini=faulthandler_timeout={batch.timeout / 2}",  # shows where it hangs
            *(["--exitfirst"] if batch.ranks > 1 else []),  # after a failure, ranks are out of step
            *options.pytest_args,
            *batch.tests,
            ranks=batch.ranks,
            timeout=batch.timeout,
            cwd=options.config.resolve().parent,
            # No test on ranks needs a plugin, and each rank would import them all.
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} if batch.ranks > 1 else None,
            check=False,
            stop=stop,
        )
        verdict = judge(result, [read_events(Path(folder), rank) for rank in range(batch.ranks)])
    where = f"{batch.ranks} ranks on {result.backend}" if result.backend else "one process"
    heading = f"{batch.name} ({where}, {time.monotonic() - started:.0f} s): {tally([verdict])}"
    shown = [heading, *(result.logs[:1] if options.verbose else []), *verdict.failures]
    return verdict, "\n".join(shown)


def run_batches(batches, options):
    """Yield the verdicts. Launches of many ranks run one at a time, beside the small ones."""
    stop = threading.Event()
    has_large = any(batch.ranks > FEW_RANKS for batch in batches)
    small_jobs = max(options.jobs - has_large, 1)
    with ThreadPoolExecutor(small_jobs) as small, ThreadPoolExecutor(1) as other:
        large = other if options.jobs > 1 else small
        try:
            runs = [
                (large if batch.ranks > FEW_RANKS else small).submit(
                    run_batch, batch, options, stop
                )
                for batch in batches
            ]
            for run in as_completed(runs):
                verdict, report = run.result()
                print(report, flush=True)
                yield verdict
        except BaseException:
            stop.set()
            for pool in (small, large):
                pool.shutdown(wait=False, cancel_futures=True)
            raise


def tally(verdicts):
    skipped = sum(verdict.skipped for verdict in verdicts)
    passed = sum(verdict.passed for verdict in verdicts)
    failed = sum(len(verdict.failures) for verdict in verdicts)
    return f"{skipped} skipped, " * bool(skipped) + f"{passed} passed, {failed} failed"


def main(argv):
    options = parse_arguments(argv)
    batches, orphans = assign(options.paths, options.config)
    problems = [f"FAILED: {file} has no entry in {options.config.name}" for file in orphans]
    verdicts = list(run_batches(batches, options))
    if not problems and not any(verdict.passed or verdict.failures for verdict in verdicts):
        problems.append("FAILED: no test ran")
    verdicts.append(Verdict(passed=0, skipped=0, failures=problems))
    # The last line is always 'N passed, N failed'.
    print(*problems, tally(verdicts).replace(" skipped, ", " skipped\n"), sep="\n")
    return int(any(verdict.failures for verdict in verdicts))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main(sys.argv[1:]))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
