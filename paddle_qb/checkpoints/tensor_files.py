"""Single tensors out of safetensors checkpoints, without opening the rest.

The `safetensors` package is no dependency of ours, and cannot hand bfloat16 to NumPy.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb._files import read_text

MAX_JSON_BYTES = 100_000_000  # the format's own limit for a header
MAX_VALUES = 1 << 20
_LENGTH_BYTES = 8
_STORED_AS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NOT_WEIGHTS = ("optimizer", "master_weights")  # a Trainer saves these beside the model


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str
    size: int
    start: int
    stop: int

    @property
    def is_float(self) -> bool:
        return self.dtype in _STORED_AS

    def read(self) -> np.ndarray:
        """The values of a small float tensor, flat."""
        stored_as = np.dtype(_STORED_AS[self.dtype])
        if self.size > MAX_VALUES:
            raise ValueError(f"{self.file}: {self.name!r} has more than {MAX_VALUES:,} values")
        if self.size * stored_as.itemsize != self.stop - self.start:
            raise ValueError(f"{self.file}: the bytes of {self.name!r} do not fit its shape")
        values = np.fromfile(self.file, stored_as, self.size, offset=self.start)
        return (values.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else values


def find_tensors(checkpoint: Path, wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    """The wanted tensors of a safetensors file, a sharded index, or a folder that holds either."""
    found = {}
    for file in _weight_files(checkpoint):
        header, data_start = _read_header(file)
        data_bytes = file.stat().st_size - data_start
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            tensor = _locate(file, name, entry, data_start)
            if tensor.stop - data_start > data_bytes:
                raise ValueError(f"{file} is cut short: it ends before {name!r} does")
            if wanted(name):
                found[name] = tensor
    return found


def _weight_files(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return _shards(checkpoint) if checkpoint.suffix == ".json" else [checkpoint]
    indexes = _weights_named(checkpoint, "*.safetensors.index.json")
    files = [shard for index in indexes for shard in _shards(index)]
    files = files or _weights_named(checkpoint, "*.safetensors")
    if not files:
        raise ValueError(f"{checkpoint} holds no .safetensors weights")
    return files


def _weights_named(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden "._" twin of each file on foreign disks.
    skipped = (".", *_NOT_WEIGHTS)
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith(skipped))


def _shards(index: Path) -> list[Path]:
    _require_file(index)
    weight_map = _json_object(read_text(index, limit=MAX_JSON_BYTES), index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} is not a safetensors index: it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.isprintable():
            raise ValueError(f"{index}: the shard {name!r:.80} is not a file in the index's folder")
    return [index.parent / name for name in sorted(set(weight_map.values()))]


def _read_header(file: Path) -> tuple[dict[str, Any], int]:
    _require_file(file)
    with file.open("rb") as stream:
        prefix = stream.read(_LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ValueError(f"{file} is a Git LFS pointer: run `git lfs pull`")
        if len(prefix) < _LENGTH_BYTES or length > MAX_JSON_BYTES:
            raise ValueError(f"{file} is not a safetensors file")
        if _LENGTH_BYTES + length > file.stat().st_size:
            raise ValueError(f"{file} is cut short: it ends inside its header")
        return _json_object(stream.read(length), file), _LENGTH_BYTES + length


def _require_file(path: Path) -> None:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")


def _json_object(text: str | bytes, file: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} holds broken JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{file} holds JSON that is not an object")
    return parsed


def _locate(file: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            is_shape = len(shape) <= 32 and all(isinstance(n, int) and n >= 0 for n in shape)
            if is_shape and 0 <= start <= stop:
                size = math.prod(shape)
                return StoredTensor(file, name, dtype, size, data_start + start, data_start + stop)
    raise ValueError(f"{file}: the header's entry for {name!r:.200} is malformed")
