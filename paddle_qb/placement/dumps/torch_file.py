"""The tensors of a `torch.save` file, without PyTorch.

It is a zip file with a pickle, which can name any function to call. Here the few names that stand
for tensors lead to code of our own, and any other name is refused, so nothing is imported or run.
"""

import math
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

MOST_BYTES = 2 << 30  # unpacked; SGLang's 1,000 steps of 92 x 896 experts take a sixth of that

_LARGEST_PICKLE = 4 << 20
_DTYPES = {
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "i2",
    "IntStorage": "i4",
    "LongStorage": "i8",
    "HalfStorage": "f2",
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
    "BoolStorage": "?",
}


def is_torch_file(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/data.pkl") for name in archive.namelist())


def read_torch_file(archive: zipfile.ZipFile) -> Any:
    """What was saved, with NumPy arrays for tensors."""
    name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    if archive.getinfo(name).file_size > _LARGEST_PICKLE:
        raise ValueError("it holds far more objects than a table of loads does")
    with archive.open(name) as stream:
        return _Unpickler(stream, archive, Path(name).parent.as_posix()).load()


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, since the C one allocates room for any index in a file."""

    def __init__(self, stream: IO[bytes], archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(stream)
        self._archive, self._folder = archive, folder
        self._storages: dict[str, bytes] = {}
        has_order = f"{folder}/byteorder" in archive.namelist()
        self._order = ">" if has_order and archive.read(f"{folder}/byteorder") == b"big" else "<"

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (dict,), {})
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            # A new function each time, as a pickle can set attributes on what it is given.
            return lambda storage, offset, shape, strides, *_: _view(
                storage, offset, shape, strides
            )
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise ValueError(f"it holds a {module:.80}.{name:.80}, where only plain tensors are read")

    def persistent_load(self, identity: Any) -> np.ndarray:
        _, dtype, key, *_ = identity
        if dtype not in _DTYPES.values():
            raise ValueError("a tensor has no known type")
        if key not in self._storages:
            self._storages[key] = self._archive.read(f"{self._folder}/data/{key}")
        return np.frombuffer(self._storages[key], self._order + dtype)


def _view(storage: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    """NumPy checks that the view lies within the storage."""
    if math.prod(map(int, shape)) > storage.size:
        raise ValueError("a tensor is larger than its data")
    size = storage.itemsize
    in_bytes = [int(stride) * size for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.data, int(offset) * size, in_bytes)
