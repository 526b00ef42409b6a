"""Rank the remedies for a job's stragglers by the time that they would save."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_qb.log import printable

if TYPE_CHECKING:
    from paddle_qb.stragglers.plan.advice import Advice, Choice
    from paddle_qb.stragglers.plan.situation import Assumptions

_MOST_LISTED = 32
_MOST_FINDINGS = 5


def _number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {least} to {most:,}")
        return value

    return parse


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part) for part in text.split(",")]


_AMOUNT = _number(float, 0, 10**15)
_FLAGS = {
    "--remaining-steps": (_number(int, 1, 10**12), "steps still to run (default: 10000)"),
    "--restart-seconds": (_AMOUNT, "what a restart from a checkpoint costs (default: 600)"),
    "--spares": (_number(int, 0, 10**6), "hosts that can replace evicted ones (default: 0)"),
    "--tensor-parallel": (
        _number(int, 1, 10**6),
        "the TP degree, for a CSV or profiler traces (default: 1)",
    ),
    "--micro-batches": (
        _number(int, 1, 10**6),
        "how many the global batch has (default: a trace's, or else 8 a replica)",
    ),
    "--layers": (
        _list_of(_number(int, 1, 10**4)),
        "the model's layers, in all or like 8,8,7 by stage (default: 8 a stage)",
    ),
    "--link-delays": (
        _list_of(_AMOUNT),
        "seconds of a transfer on each pipeline link, like 0.03,0 (default: a trace's, or else 0)",
    ),
    "--all-reduce-seconds": (_AMOUNT, "the gradient sync's own time (default: as measured)"),
    "--max-in-flight": (
        _number(int, 1, 10**6),
        "micro-batches that a stage has room for (default: by memory, or else as many as stages)",
    ),
    "--memory-limit": (_AMOUNT, "a rank's memory, in any unit (default: no limit)"),
    "--layer-memory": (_AMOUNT, "a layer's weights, gradients and optimizer state"),
    "--activation-memory": (_AMOUNT, "what a layer keeps of one micro-batch"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="whatever `paddle-qb stragglers` reads")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    group = parser.add_argument_group("assumptions")
    group.add_argument(
        "--host-trainer",
        action="store_true",
        help="the job runs in a Trainer: leave out what needs a loop of your own",
    )
    for flag, (parse, meaning) in _FLAGS.items():
        group.add_argument(flag, type=parse, metavar="N", help=meaning)


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.stragglers.plan.advice import advise
    from paddle_qb.stragglers.sources import diagnose

    assumptions, path = _assumptions(arguments), Path(arguments.path)
    advice = advise(diagnose(path), assumptions, path if path.is_dir() else None)
    if arguments.json:
        print(json.dumps(advice.to_json(), indent=2, allow_nan=False))
    else:
        print("\n".join(map(printable, _lines(advice))))


def _assumptions(arguments: argparse.Namespace) -> "Assumptions":
    from paddle_qb.stragglers.plan.job import Memory
    from paddle_qb.stragglers.plan.situation import Assumptions

    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    memory = Memory.if_given(
        arguments.memory_limit, arguments.layer_memory, arguments.activation_memory or 0.0
    )
    return Assumptions(
        **{name: flags[name] for name in vars(Assumptions()) & flags.keys()}, memory=memory
    )


def _lines(advice: "Advice") -> Iterator[str]:
    situation = advice.situation
    yield f"{situation.diagnosis.verdict} A step takes {_time(situation.step_seconds)}."
    yield from (f"  {finding.headline}" for finding in situation.lasting[:_MOST_FINDINGS])
    for place, choice in enumerate(advice.choices, start=1):
        yield from ("", f"{place}. {choice.option.action}")
        if choice.option.remedy != "nothing":
            yield f"   {_price(choice)}"
        for name, value in choice.option.settings.items():
            yield from [f"   {name} = {_setting(value)}"] if value != [] else []
    yield ""
    yield from (f"Not {remedy}: {reason}." for remedy, reason in advice.ruled_out)
    yield from (f"Note: {note}" for note in advice.notes)
    yield f"Assumed: {' '.join(_as_flags(situation.assumed))}"


def _price(choice: "Choice") -> str:
    step = f"A step then takes {_time(choice.step_seconds)}"
    if choice.saved_seconds == 0 and choice.option.saves > 0:
        step += ", which is within the model's error"
    cost = f", less {_time(choice.cost_seconds)} to restart" if choice.cost_seconds else ""
    outcome = "loses" if choice.net_seconds < 0 else "saves"
    return f"{step}{cost}: {outcome} {_time(abs(choice.net_seconds))} in all."


def _time(seconds: float) -> str:
    for unit, size, least in (("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1e-9)):
        if seconds >= least * size:
            amount = seconds / size
            return f"{amount:.3g} {unit}" if amount < 100 else f"{amount:,.0f} {unit}"
    return "nothing"


def _setting(value: Any) -> str:
    if isinstance(value, list | dict) and len(value) > _MOST_LISTED:
        return f"({len(value)} entries, which --json lists)"
    if isinstance(value, dict):
        return ", ".join(f"{old} becomes {new}" for old, new in value.items())
    return str(value)


def _as_flags(assumed: "Assumptions") -> Iterator[str]:
    values = {name: value for name, value in vars(assumed).items() if name != "memory"}
    if memory := assumed.memory:
        values |= {"memory_limit": memory.limit, "layer_memory": memory.layer}
        values["activation_memory"] = memory.activations
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            yield from [flag] * value
        elif value not in (None, []):
            parts = value if isinstance(value, list) else [value]
            yield f"{flag} {','.join(str(n) if isinstance(n, int) else f'{n:.4g}' for n in parts)}"
