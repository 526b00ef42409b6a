"""Checks that the arrays given to `fit` are really loads, as far as the numbers can show."""

import numpy as np
from numpy.typing import ArrayLike

_SHAPE = "[layers, micro-batches, experts]"
_MOST_CHOICES = 64
_MOST_EXPERTS = 4096
_ROWS_TO_LOOK_AT = 32  # along each of the first two axes
_EQUAL = 0.01  # how far equal totals may differ
_ALIKE, _LEAD = 0.5, 0.4  # thresholds for the rows' correlation, and for a difference of two


def checked_tables(loads: ArrayLike) -> list[np.ndarray]:
    """Each layer's `[micro-batches, experts]`."""
    try:
        tables = [np.asarray(layer) for layer in loads]  # type: ignore[union-attr]
    except (TypeError, ValueError):
        tables = []
    if not tables or any(t.ndim != 2 or not t.size or t.dtype.kind not in "iuf" for t in tables):
        raise ValueError(f"loads must be numbers of the shape {_SHAPE}")
    for layer, table in enumerate(tables):
        if table.shape[1] != tables[0].shape[1]:
            raise ValueError(
                f"layer {layer} has {table.shape[1]} experts, and layer 0 {tables[0].shape[1]}: "
                "fit each kind of layer by itself"
            )
    if len({table.shape for table in tables}) == 1:
        if are_routes(tables):
            raise ValueError(
                "these are experts' numbers, as in routes [tokens, layers, k], and not loads "
                f"{_SHAPE}: count them, or give their file to `paddle-qb place`"
            )
        if all(map(are_counts, tables)) and layer_axis(tables) == 1:
            raise ValueError(
                f"loads must be {_SHAPE}, but these have their layers on the second axis: a "
                "micro-batch has the same total in every layer, and a layer the same busy experts "
                "in every micro-batch. Pass loads.swapaxes(0, 1)"
            )
    for layer, table in enumerate(tables):
        if not are_counts(table):
            raise ValueError(f"layer {layer} has a load that is negative or not finite")
    return tables


def are_counts(table: np.ndarray) -> bool:
    return bool(np.isfinite(table).all() and table.min() >= 0)


def are_routes(tables: list[np.ndarray] | np.ndarray) -> bool:
    """Whether these are routes. A route never repeats a value, while small loads often do."""
    if not 2 <= tables[0].shape[1] <= _MOST_CHOICES:
        return False
    rows = np.sort(_sample(tables, 8 * _ROWS_TO_LOOK_AT), axis=2)
    is_used = rows[..., 0] != rows[..., -1]  # Padding and dense layers repeat one value.
    totals, rows = np.where(is_used, rows.sum(axis=2), np.nan), rows[is_used]
    if not len(rows) or rows.min() < 0 or rows.max() >= _MOST_EXPERTS or (rows % 1).any():
        return False
    equal_by_chance = len(rows) * rows.shape[1] * (rows.shape[1] - 1) / 2 / (np.ptp(rows) + 1)
    has_equal_totals = _is_constant(totals, axis=0) or _is_constant(totals, axis=1)
    return bool(equal_by_chance > 10 and np.diff(rows).all() and not has_equal_totals)


def layer_axis(tables: list[np.ndarray] | np.ndarray) -> int | None:
    """Which of the first two axes of these loads counts the layers. None if nothing shows it."""
    loads = _sample(tables, _ROWS_TO_LOOK_AT)
    totals = np.where(loads.any(axis=2), loads.sum(axis=2), np.nan)
    alike = [_likeness(loads), _likeness(loads.swapaxes(0, 1))]
    for layers, samples in ((0, 1), (1, 0)):
        lead = alike[samples] - alike[layers]  # NaN compares false with anything.
        # Two totals may be those of two kinds of layer, such as text and vision.
        kinds = np.unique(np.round(np.log(np.fmax.reduce(totals, layers)) / (2 * _EQUAL)))
        if _is_constant(totals, layers) and np.isfinite(kinds).sum() > 2 and not lead < -_LEAD / 2:
            return layers
        if alike[samples] > _ALIKE and lead > _LEAD:
            return layers
    return None


def _sample(tables: list[np.ndarray] | np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced rows along the first two axes."""
    stride = -(-len(tables[0]) // count)
    return np.array([table[::stride] for table in tables[:: -(-len(tables) // count)]], np.float64)


def _is_constant(totals: np.ndarray, axis: int) -> bool:
    """Whether totals are equal along the axis. NaN stands for an empty row."""
    is_known = (~np.isnan(totals)).sum(axis=axis) > 1
    low, high = np.fmin.reduce(totals, axis)[is_known], np.fmax.reduce(totals, axis)[is_known]
    return bool(is_known.any() and (high <= (1 + _EQUAL) * low).all())


def _likeness(loads: np.ndarray) -> float:
    """The mean correlation of consecutive rows on the first axis. NaN if there are too few."""
    centred = loads - loads.mean(axis=2, keepdims=True)
    norms = np.linalg.norm(centred, axis=2)
    scale = norms[1:] * norms[:-1]
    # A row that is repeated exactly was not measured, and shows nothing.
    counts = (scale > 0) & (loads[1:] != loads[:-1]).any(axis=2)
    if counts.sum() * loads.shape[2] < 128:
        return np.nan
    return float(((centred[1:] * centred[:-1]).sum(axis=2)[counts] / scale[counts]).mean())
