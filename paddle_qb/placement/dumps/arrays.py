"""The named arrays of a JSON, NumPy or PyTorch file, whatever the file is called."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb.checkpoints.tensor_files import require_file
from paddle_qb.placement.dumps.torch_file import MOST_BYTES, is_torch_file, read_torch_file
from paddle_qb.placement.json_files import NotJson, read_json

UNNAMED = ""

_MOST_VALUES_IN_JSON = 32 << 20  # SGLang's 1,000 steps of DeepSeek-V3 are half as many


def read_arrays(path: Path) -> dict[str, Any]:
    """A file's values by key, or under `UNNAMED` if it has no keys. Empty for an unknown format."""
    require_file(path)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith((b"PK", b"\x93NUMPY")):
        content = _binary(path, is_zip=start.startswith(b"PK"))
    elif start.decode("latin-1").strip("\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in ("{", "[", ""):
        try:
            content = read_json(path, most_values=_MOST_VALUES_IN_JSON, values_a_list=4)
        except NotJson as error:
            raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    else:
        return {}
    return content if isinstance(content, dict) else {UNNAMED: content}


def numbers_in(value: Any) -> np.ndarray | None:
    """The value as an array. None unless it is numbers, in an array or rectangular nested lists."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "iuf" and value.size else None
    rows, shape = [value], list[int]()
    while len(shape) < 4 and all(isinstance(row, list) for row in rows):
        if len(lengths := set(map(len, rows))) != 1 or not rows[0]:
            return None
        shape.append(lengths.pop())
        if len(rows) * shape[-1] > _MOST_VALUES_IN_JSON:  # A small pickle can repeat a list.
            return None
        rows = [each for row in rows for each in row]
    if not shape or not set(map(type, rows)) <= {int, float}:
        return None
    try:
        return np.array(rows, np.float64).reshape(shape)
    except OverflowError:
        return None


def _binary(path: Path, *, is_zip: bool) -> Any:
    try:
        if not is_zip:
            return np.load(path, mmap_mode="r")
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MOST_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MOST_BYTES:,} bytes")
            if is_torch_file(archive):
                return read_torch_file(archive)
        with np.load(path) as stored:
            return dict(stored)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error!s:.300}") from None
    except PermissionError:
        raise
    except Exception as error:  # A damaged zip file or pickle can raise any kind of error.
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error!s:.80})") from None
