"""Reducing the ranks' metrics to one set. The result does not depend on the ranks' order."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle_qb.log import name_ranks

Metric = float | tuple[float, float] | list[float]


def reduce_gathered(
    per_rank_dicts: Sequence[Mapping[str, Any]], reductions: Mapping[str, str] | None = None
) -> dict[str, float]:
    """Average each key, unless `reductions` names it `"min"`, `"max"` or `"sum"`.

    So does a list of two, since JSON turns a tuple into a list. Under `"min"`, `"max"` and `"sum"`,
    such a list could also mean two values. There it is an error, unless another rank gives a tuple
    for the key. NaN on any rank gives NaN. Values are numbers, or tensors or arrays of one element.
    """
    reductions = reductions or {}
    check_reductions(reductions)
    per_rank = [as_metrics(metrics) for metrics in per_rank_dicts]
    check_alike(dict(enumerate(per_rank)))
    return {
        key: _reduce(key, [metrics[key] for metrics in per_rank], reductions.get(key, "mean"))
        for key in (per_rank[0] if per_rank else ())
    }


def as_number(value: Any) -> float:
    """Integers stay integers, so that their sums are exact."""
    if hasattr(value, "item") and hasattr(value, "shape"):
        if math.prod(value.shape) != 1:
            raise ValueError(f"it must be one number, but has shape {list(value.shape)}")
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise ValueError(f"it must be a number, but is a {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def as_metrics(metrics: Mapping[str, Any]) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping):
        raise ValueError(f"metrics must be a dict, but are a {type(metrics).__name__}")
    plain: dict[str, Metric] = {}
    for key, value in metrics.items():
        try:
            plain[key] = _as_metric(value)
        except ValueError as error:
            raise ValueError(f"metric {key!r}: {error}") from None
    return plain


def _as_metric(value: Any) -> Metric:
    if not _is_pair(value):
        return as_number(value)
    pair = as_number(value[0]), as_number(value[1])
    return list(pair) if isinstance(value, list) else pair


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def check_reductions(reductions: Mapping[str, str]) -> None:
    if not isinstance(reductions, Mapping):
        raise ValueError(f"reductions must be a dict such as {{'size': 'max'}}, not {reductions!r}")
    if unknown := {key: how for key, how in reductions.items() if str(how) not in _REDUCTIONS}:
        raise ValueError(f"unknown reductions {unknown}; choose from {', '.join(_REDUCTIONS)}")


def check_alike(by_rank: Mapping[int, Mapping[str, Metric]]) -> None:
    """Check that all ranks have the same keys, and give pairs for the same keys."""
    problems = []
    for key in sorted({key for metrics in by_rank.values() for key in metrics}, key=str):
        missing = [rank for rank, metrics in by_rank.items() if key not in metrics]
        paired = [rank for rank, metrics in by_rank.items() if _is_pair(metrics.get(key))]
        if missing:
            problems.append(f"{key!r} is missing on {name_ranks(missing)}")
        elif 0 < len(paired) < len(by_rank):
            problems.append(f"{key!r} is a (sum, count) pair only on {name_ranks(paired)}")
    if problems:
        raise ValueError(f"metrics differ between ranks: {'; '.join(problems)}")


def _reduce(key: str, values: list[Any], how: str) -> float:
    if how != "mean" and all(isinstance(value, list) for value in values):
        raise ValueError(
            f"metric {key!r}: a list is ambiguous under {how!r}: pass its {how}, or a tuple for "
            "(sum, count)"
        )
    if _is_pair(values[0]):
        total, count = (_sum(column) for column in zip(*values, strict=True))
        return total / count if count else math.nan
    # Python's min and max keep or drop a NaN depending on its position.
    return math.nan if any(value != value for value in values) else _REDUCTIONS[how](values)


def _sum(values: Sequence[float]) -> float:
    if all(isinstance(value, int) for value in values):
        return sum(values)
    ordered = sorted(values)  # Whether a sum overflows depends on the order.
    try:
        return math.fsum(ordered)
    except (OverflowError, ValueError):
        return sum(ordered)


_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": lambda values: _sum(values) / len(values),
    "min": min,
    "max": max,
    "sum": _sum,
}
