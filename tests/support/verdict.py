"""What the events of a launch's ranks add up to."""

from dataclasses import dataclass

_PYTEST_FOUND_FAILURES = (1, 2)  # in a test, or in collecting a file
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
    unfinished = [events[-1] for events in events_by_rank if events]
    unfinished = [event for event in unfinished if event["kind"] == "started"]
    rank = launch.first_failed_rank
    code = launch.exits.get(rank)
    if code in _PYTEST_FOUND_FAILURES and any(event["rank"] == rank for event in failed):
        return tracebacks
    if code == _PYTEST_FOUND_NO_TESTS:
        was_asked_for = any(event["kind"] == "deselected" for event in events_by_rank[rank])
        return [] if was_asked_for else [f"FAILED: rank {rank} ran no test"]
    if launch.ok and not unfinished:
        return tracebacks or _idle_ranks(events_by_rank)
    tests = ", ".join(dict.fromkeys(event["test"] for event in unfinished)) or "no test"
    cause = "the process left without an error" if launch.ok else launch.explain()
    return [f"FAILED in {tests}: {cause}", *tracebacks]


def _idle_ranks(events_by_rank):
    return [
        f"FAILED: rank {rank} ran no test"
        for rank, events in enumerate(events_by_rank)
        if not any(event["kind"] == "passed" for event in events)
    ][:1]
