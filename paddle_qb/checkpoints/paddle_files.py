"""Where the tensors of `paddle.save`'s files and of flex checkpoints are.

Both are pickles, which can name any function to call. Here every name becomes a placeholder that
only keeps its arguments. So nothing is imported or run, and the arrays' bytes are not even read.
"""

import io
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

from paddle_qb.checkpoints.tensor_files import DTYPES, is_safetensors, require_file, safetensors_in
from paddle_qb.checkpoints.tensors import Piece, Shape, StoredTensor

_NAME_TABLE = "StructuredToParameterName@@"
_STORED_AS = {dtype.str[1:]: name for name, dtype in DTYPES.items()} | {"u2": "BF16"}  # as Paddle
# Once PaddleFormers is imported, an array may have one of ml_dtypes' types. FP8 is only moved.
_STORED_AS |= {"bfloat16": "BF16", "float8_e4m3fn": "U8", "float8_e5m2": "U8"}


class Saved(NamedTuple):
    tensors: list[StoredTensor]  # nested keys are joined by dots
    parameters: dict[str, str]  # maps each tensor name, which an optimizer uses, to its key


def saved_in(file: Path) -> Saved:
    if is_safetensors(file):  # `paddle.save(safetensors=True)` writes it under any name.
        return Saved([replace(each, has_hub_layout=False) for each in safetensors_in(file)], {})
    saved = Saved([], {})
    with _unpickled(file) as content:
        for key, value in _flattened(content):
            match value:
                case _Placeholder(name="tuple", arguments=((str(tensor_name), array),)):
                    saved.parameters.setdefault(tensor_name, key)
                    saved.tensors.append(_tensor(file, key, array))
                case _Placeholder(name="_reconstruct"):
                    saved.tensors.append(_tensor(file, key, value))
                case _Placeholder(name="eval" | "_frombuffer"):
                    raise ValueError(f"{key!r} is not an array in the form that paddle.save gives")
                case str() if key.startswith(_NAME_TABLE):
                    saved.parameters.setdefault(value, key.removeprefix(f"{_NAME_TABLE}."))
    return saved


def flex_tensors(metadata: Path) -> list[StoredTensor]:
    """The tensors that a flex checkpoint's `.metadata` file lists, each in its ranks' pieces."""
    tensors_in = cache(partial(_tensors_by_name, metadata.parent))
    local_tensors: dict[str, StoredTensor] = {}
    pieces = defaultdict(list)
    for name, file, corner, shape, values in _flex_pieces(metadata):
        local = tensors_in(file).get(name)
        if local is None or not _holds(local, shape, values):
            raise ValueError(f"{metadata.parent / file} lacks {name!r} as {metadata.name} lists it")
        local_tensors[name] = local
        pieces[name].append(replace(local.pieces[0], corner=corner, shape=shape, values=values))
    return [
        replace(local, shape=_extent(pieces[name]), pieces=tuple(pieces[name]), is_flex=True)
        for name, local in local_tensors.items()
    ]


def _holds(local: StoredTensor, shape: Shape, values: range) -> bool:
    can_reshape = not local.pieces[0].is_column_major
    return local.size == len(values) and (can_reshape or local.shape == shape)


def _flex_pieces(metadata: Path) -> list[tuple[str, str, Shape, Shape, range]]:
    """Each piece's tensor, file, corner, shape and values."""
    pieces = []
    with _unpickled(metadata) as content:
        shapes = {
            (name, tuple(part.state["global_offset"])): tuple(map(int, part.state["local_shape"]))
            for name, parts in content.state["state_dict_metadata"].items()
            for part in parts
        }
        for index, file in content.state["storage_metadata"].items():
            name, corner = index.state["tensor_key"], tuple(map(int, index.state["global_offset"]))
            shape = shapes[name, corner] or (1,)
            values = range(*index.state.get("flattened_range") or (0, math.prod(shape)))
            pieces.append((name, Path(file).name, corner or (0,), shape, values))
    return pieces


def _tensors_by_name(folder: Path, name: str) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for tensor in saved_in(folder / name).tensors}


def _extent(pieces: list[Piece]) -> Shape:
    ends = (map(sum, zip(piece.corner, piece.shape, strict=True)) for piece in pieces)
    return tuple(map(max, zip(*ends, strict=True)))


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield key, value
        return
    for name, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flattened(each, f"{key}.{name}" if key else str(name))


def _tensor(file: Path, name: str, array: "_Placeholder") -> StoredTensor:
    _, shape, dtype, is_column_major, data = array.state
    kind = getattr(dtype.arguments[0], "name", dtype.arguments[0])
    shape, stored_as = tuple(map(int, shape)) or (1,), _STORED_AS[kind]
    if not isinstance(data, range):
        raise ValueError("its pickle protocol is 2; save it again with paddle.save's default")
    if len(data) != math.prod(shape) * DTYPES[stored_as].itemsize:
        raise ValueError(f"the bytes of {name!r} do not fit its shape")
    pieces = (Piece.whole(file, data.start, shape, bool(is_column_major)),)
    return StoredTensor(name, DTYPES[stored_as], stored_as, shape, pieces)


@contextmanager
def _unpickled(file: Path) -> Iterator[Any]:
    """Yield the file's content. Errors in the `with` block are reported as faults of the file."""
    require_file(file)
    try:
        with file.open("rb") as stream:
            yield _Unpickler(stream).load()
    except EOFError:
        raise ValueError(f"{file} is cut short") from None
    except ValueError as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise any kind of error
        cause = f"{type(error).__name__}: {error!s:.80}"
        raise ValueError(f"{file} is damaged, or was not saved by Paddle ({cause})") from None


class _Placeholder:
    """Stands for the result of calling the function or class `name`."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):
    """Replaces each `bytes` object by its range in the file. The C unpickler cannot do this."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._stream = stream

    def find_class(self, module: str, name: str) -> Any:
        if name == "scalar":
            return self._scalar
        if name in ("OrderedDict", "dict"):
            return type(name, (dict,), {})
        return type("Placeholder", (_Placeholder,), {"name": name})

    def _scalar(self, dtype: _Placeholder, data: Any) -> Any:
        """Under `split_param`, a flex checkpoint gives its ranges in NumPy's integers."""
        if dtype.arguments[0] not in ("i4", "i8", "u4", "u8") or not isinstance(data, range):
            return _Placeholder()
        stored = os.pread(self._stream.fileno(), min(len(data), 8), data.start)
        return int.from_bytes(stored, "little", signed=True)

    def _skip_bytes(self: Any, length_bytes: int) -> None:
        length = int.from_bytes(self._stream.read(length_bytes), "little")
        end = self._stream.seek(length, io.SEEK_CUR)
        self.append(range(end - length, end))

    def _skip_frame_length(self) -> None:
        self._stream.read(8)  # reading a whole frame ahead would lose the file positions

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.FRAME[0]: _skip_frame_length,
        pickle.SHORT_BINBYTES[0]: partial(_skip_bytes, length_bytes=1),
        pickle.BINBYTES[0]: partial(_skip_bytes, length_bytes=4),
        pickle.BINBYTES8[0]: partial(_skip_bytes, length_bytes=8),
    }
