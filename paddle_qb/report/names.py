"""Short names for runs and layers that are still distinct."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from paddle_qb.log import printable

_LONGEST_LABEL = 16
_BEFORE_A_DIFFERENCE = 4  # characters


def run_names(folders: Sequence[Path]) -> dict[Path, str]:
    """The shortest path endings that distinguish the runs. A run given twice counts once."""
    given = {os.path.abspath(folder): folder for folder in folders}  # noqa: PTH100 (keeps links)
    parts = [Path(path).parts for path in given]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return {
        folder: printable(str(Path(*each[-depth:])))
        for folder, each in zip(given.values(), parts, strict=True)
    }


def layer_labels(names: Sequence[str]) -> list[str]:
    """Labels for an axis. Long names lose the parts that they share, and keep where they differ."""
    if max(map(len, names)) <= _LONGEST_LABEL:
        return list(names)
    labels = _without_shared_words(names)
    if len(set(labels)) < len(labels) or not all(labels):
        labels = list(names)
    return [_around_first_difference(label, labels) for label in labels]


def _without_shared_words(names: Sequence[str]) -> list[str]:
    """Drop the words that all names share, so `model.layers.12.mlp.gate` becomes `12`."""
    words = [re.findall(r"[^\W_]+", name) for name in names]
    shared = {word for word in set(words[0]).intersection(*words) if not word.isdigit()}
    return [
        "…".join(
            ".".join(run) for is_shared, run in groupby(each, shared.__contains__) if not is_shared
        )
        for each in words
    ]


def _around_first_difference(label: str, labels: Sequence[str]) -> str:
    if len(label) <= _LONGEST_LABEL:
        return label
    prefixes = [os.path.commonprefix([label, x]) for x in labels if x != label]  # noqa: RUF071
    start = max(map(len, prefixes), default=0) - _BEFORE_A_DIFFERENCE
    start = max(min(start, len(label) - _LONGEST_LABEL), 0)
    stop = start + _LONGEST_LABEL
    return "…" * (start > 0) + label[start:stop] + "…" * (stop < len(label))
