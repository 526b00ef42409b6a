"""Where the tensors of safetensors files are, and the JSON files that come with them."""

import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_qb._reading import read_json_object
from paddle_qb.checkpoints.tensors import Piece, Shape, StoredTensor

MAX_JSON_BYTES = 100_000_000  # the format's own limit for a header

DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "c": (8,)}.items()
    for size in sizes
} | {"BF16": np.dtype(ml_dtypes.bfloat16), "BOOL": np.dtype(bool)}


def safetensors_in(file: Path) -> list[StoredTensor]:
    require_file(file)
    try:
        with safe_open(file, "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            forms = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
            framework = (opened.metadata() or {}).get("format")
    except SafetensorError as error:
        raise ValueError(
            f"{file} is cut short, damaged, or not a safetensors file that the installed "
            f"safetensors package can read ({error!s:.200})"
        ) from None
    except OSError as error:  # It names no file. Some FUSE file systems refuse mmap.
        raise ValueError(f"{file} cannot be memory-mapped ({error})") from None
    has_hub_layout = None if framework is None else framework == "pt"
    # The library gives no offsets, but has checked that the tensors fill the file to its end.
    tensors, end = [], file.stat().st_size
    for name, (stored_as, shape) in reversed(forms.items()):
        dtype, shape = _as_read(stored_as, tuple(shape) or (1,))
        end -= math.prod(shape) * dtype.itemsize
        pieces = (Piece.whole(file, end, shape),)
        tensors.append(StoredTensor(name, dtype, stored_as, shape, pieces, "", has_hub_layout))
    return tensors[::-1]


def is_safetensors(file: Path) -> bool:
    """Detect the format by the file's start: a 64-bit length, and then JSON."""
    require_file(file)
    with file.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"


def shards_of(index: Path) -> list[Path]:
    weight_map = json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} is not a safetensors index: it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.isprintable():
            raise ValueError(f"{index}: the shard {name!r:.80} is not a file in the index's folder")
    return [index.parent / name for name in sorted(set(weight_map.values()))]


def json_object(file: Path) -> dict[str, Any]:
    require_file(file)
    return read_json_object(file, limit=MAX_JSON_BYTES)


def require_file(path: Path) -> None:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ValueError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open("rb") as stream:
        if stream.read(8) == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer: run `git lfs pull`")


def _as_read(stored_as: str, shape: Shape) -> tuple[np.dtype, Shape]:
    """FP8, FP6 and FP4 are only ever moved, so they are read as bytes."""
    if stored_as in DTYPES:
        return DTYPES[stored_as], shape
    bits = int(re.findall(r"\d+", stored_as)[0])
    *leading, last = shape if shape[-1] * bits % 8 == 0 else (math.prod(shape),)
    return DTYPES["U8"], (*leading, last * bits // 8)
