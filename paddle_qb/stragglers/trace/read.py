"""Reads a Parquet file with one row for each operation of each worker."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from paddle_qb.log import printable
from paddle_qb.stragglers.pipeline import PASSES, Kind, Operation

MAX_ROWS = 20_000_000
OPTYPES = {
    "params-all-gather": Kind.ALL_GATHER,
    "forward-recv": Kind.FORWARD_RECV,
    "forward-compute": Kind.FORWARD,
    "forward-send": Kind.FORWARD_SEND,
    "backward-recv": Kind.BACKWARD_RECV,
    "backward-compute": Kind.BACKWARD,
    "backward-send": Kind.BACKWARD_SEND,
    "gc": Kind.GC,
    "layernorm-grads-all-reduce": Kind.NORM_ALL_REDUCE,
    "embedding-grads-all-reduce": Kind.EMBEDDING_ALL_REDUCE,
    "grads-reduce-scatter": Kind.REDUCE_SCATTER,
    "separate-grads-all-reduce": Kind.GRADIENT_ALL_REDUCE,
    "optimizer-clip-main-grad": Kind.CLIP,
    "optimizer": Kind.OPTIMIZER,
}
_IDS = ("step", "dp_rank", "stage", "rank", "seq_id")
_TIMES = ("start_ts", "duration")
_CHUNK = "mc"  # only interleaved pipelines need it


@dataclass(frozen=True)
class Trace:
    """Steps that all hold the same operations, listed in the order in which they start."""

    operations: list[Operation]
    steps: np.ndarray  # [steps], their numbers
    starts: np.ndarray  # [operations, steps], seconds
    durations: np.ndarray  # [operations, steps], seconds, with the time spent waiting for peers
    ranks: np.ndarray  # [replicas, stages]
    skipped_steps: int  # Steps whose operations differ from the usual ones, as when a trace is cut.


def read_trace(stream: BinaryIO) -> Trace:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(stream)
        names = _wanted_columns(file.schema_arrow, file.metadata.num_rows)
        table = parquet.ParquetFile(stream, read_dictionary=["optype"]).read(names)
        table.validate(full=True)
        columns = {name: _column(name, table[name].combine_chunks()) for name in names}
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise ValueError(f"not a readable Parquet file: {printable(str(error)):.200}") from None
    return _arrange(columns)


def _wanted_columns(schema: Any, rows: int) -> list[str]:
    present, required = schema.names, [*_IDS, "optype", *_TIMES]
    if missing := [name for name in required if name not in present]:
        raise ValueError(f"not a per-operation trace: it has no column {', '.join(missing)}")
    names = required + [_CHUNK] * (_CHUNK in present)
    if repeated := [name for name in names if present.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    if nested := [schema.field(name) for name in names if schema.field(name).type.num_fields]:
        raise ValueError(f"column {nested[0].name} holds {nested[0].type}, not plain values")
    if not 0 < rows <= MAX_ROWS:
        raise ValueError(f"it has {rows:,} rows, and a trace may have 1 to {MAX_ROWS:,}")
    return names


def _column(name: str, array: Any) -> np.ndarray:
    if array.null_count and name != _CHUNK:
        row = array.is_null().index(True).as_py()
        raise ValueError(f"row {row + 1}: {name} is empty")
    if name == "optype":
        return _kinds(array.dictionary_encode())
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "iuf":
        raise ValueError(f"column {name} holds {array.type}, not numbers")
    values = values.astype(np.float64)
    if name == _CHUNK:
        values = np.fmax(values, 0)  # operations that belong to no chunk hold -1, or nothing
    valid = (np.abs(values) < 2**53) & ((values >= 0) | (name == "start_ts"))
    if name not in _TIMES:
        valid &= values == np.floor(values)
    if not valid.all():
        row = int(valid.argmin())
        wanted = "a time in seconds" if name in _TIMES else "a whole number from 0"
        raise ValueError(f"row {row + 1}: {name} is {values[row]:g}, not {wanted}")
    return values if name in _TIMES else values.astype(np.int64)


def _kinds(optypes: Any) -> np.ndarray:
    names, indices = optypes.dictionary.to_pylist(), optypes.indices.to_numpy()
    kinds = np.array([OPTYPES.get(name, -1) for name in names])[indices]
    if kinds.min() < 0:
        row = int(kinds.argmin())
        raise ValueError(f"row {row + 1}: unknown optype {names[indices[row]]!r:.60}")
    return kinds


def _arrange(columns: dict[str, np.ndarray]) -> Trace:
    rows, skipped = _rows_by_step(columns)
    first = rows[:, 0]
    rows = rows[np.lexsort([columns[name][first] for name in ("seq_id", "optype", "start_ts")])]
    first = rows[:, 0]
    kinds, stages, replicas, ranks = (
        columns[name][first] for name in ("optype", "stage", "dp_rank", "rank")
    )
    if not all(kind in kinds for kind in PASSES):
        raise ValueError("it needs both forward-compute and backward-compute operations")
    # A trace may cover only some of a job's replicas.
    replicas = np.unique(replicas, return_inverse=True)[1]
    chunks = columns[_CHUNK][first] if _CHUNK in columns else np.zeros_like(first)
    fields = (map(Kind, kinds), stages.tolist(), replicas.tolist(), chunks.tolist())
    return Trace(
        operations=list(map(Operation, *fields)),
        steps=columns["step"][rows[0]],
        starts=columns["start_ts"][rows],
        durations=columns["duration"][rows],
        ranks=_rank_grid(replicas, stages, ranks),
        skipped_steps=skipped,
    )


def _rows_by_step(columns: dict[str, np.ndarray]) -> tuple[np.ndarray, int]:
    """The row numbers [operations, steps] of the usual steps, and the count of other steps."""
    keys = [columns[name] for name in ("seq_id", "optype", "rank", "stage", "dp_rank")]
    order = np.lexsort([*keys, columns["step"]])
    by_step = np.split(order, 1 + np.flatnonzero(np.diff(columns["step"][order])))
    contents = [hash(b"".join(key[rows].tobytes() for key in keys)) for rows in by_step]
    rows_in_all: Counter[int] = Counter()
    for content, rows in zip(contents, by_step, strict=True):
        rows_in_all[content] += len(rows)
    usual = rows_in_all.most_common(1)[0][0]
    kept = [rows for content, rows in zip(contents, by_step, strict=True) if content == usual]
    repeated = np.all([np.diff(key[kept[0]]) == 0 for key in keys], axis=0)
    if repeated.any():
        one, other = kept[0][repeated.argmax() :][:2] + 1
        raise ValueError(f"rows {one} and {other} have the same step, rank, optype and seq_id")
    return np.stack(kept, axis=1), len(by_step) - len(kept)


def _rank_grid(replicas: np.ndarray, stages: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    workers = np.unique(np.stack([replicas, stages, ranks], axis=1), axis=0)
    shape = (int(replicas.max()) + 1, int(stages.max()) + 1)
    places, distinct = len(np.unique(workers[:, :2], axis=0)), len(np.unique(ranks))
    if not len(workers) == places == distinct == shape[0] * shape[1]:
        raise ValueError(
            f"{shape[0]} replicas of {shape[1]} stages need one rank for each dp_rank and stage, "
            f"but there are {distinct} ranks in {places} places"
        )
    return workers[:, 2].reshape(shape)
