"""What the events of a launch's ranks add up to."""

from dataclasses import dataclass

_PYTEST_FOUND_FAILURES = 1
_PYTEST_FOUND_NO_TESTS = 5


@dataclass(frozen=True)
class Verdict:
    passed: int  # tests that passed on some rank, ended on all and failed on none
    skipped: int
    failures: list[str]  # each with its traceback


def judge(launch, events_by_rank):
    def tests(events, *kinds):
        return {event["test"] for event in events if event["kind"] in kinds}

    events = [event for of_rank in events_by_rank for event in of_rank]
    ended = set.intersection(*(tests(of_rank, "passed", "skipped") for of_rank in events_by_rank))
    ended -= tests(events, "failed")
    passed = ended & tests(events, "passed")
    return Verdict(len(passed), len(ended - passed), _failures(launch, events_by_rank))


def _failures(launch, events_by_rank):
    failed = [event for events in events_by_rank for event in events if event["kind"] == "failed"]
    # Once a rank has failed, its peers fail for want of it: their tracebacks say nothing.
    first_rank = min(failed, key=lambda event: event["time"])["rank"] if failed else None
    by_test = {event["test"]: event for event in reversed(failed) if event["rank"] == first_rank}
    tracebacks = [
        f"FAILED on rank {first_rank}: {test}\n{event['text']}"
        for test, event in reversed(by_test.items())
    ]
    rank = launch.first_failed_rank
    code = launch.exits.get(rank)
    if rank is not None and any(event["rank"] == rank for event in failed):
        if code in (_PYTEST_FOUND_FAILURES, 2):  # 2: a file could not be collected
            return tracebacks
    elif launch.ok or code == _PYTEST_FOUND_NO_TESTS:
        return _idle_ranks(events_by_rank)
    stuck = dict.fromkeys(e[-1]["test"] for e in events_by_rank if e and e[-1]["kind"] == "started")
    return [f"FAILED in {', '.join(stuck) or 'no test'}: {launch.explain()}", *tracebacks]


def _idle_ranks(events_by_rank):
    kinds = [{event["kind"] for event in events} for events in events_by_rank]
    if all("deselected" in of_rank and "started" not in of_rank for of_rank in kinds):
        return []  # as the user asked, with -k or -m
    idle = [rank for rank, of_rank in enumerate(kinds) if "passed" not in of_rank]
    # The launcher stops all ranks when one ends for want of tests: they have no events either.
    return [f"FAILED: rank {idle[0]} ran no test"] if idle else []
