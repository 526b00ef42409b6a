"""Copying a checkpoint's files with some tensors' values changed.

Headers, names and sizes stay as they are. So each rank's file keeps its layout in any format, and
the opposite change gives the first files back byte for byte.
"""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_qb._writing import write_whole
from paddle_qb.checkpoints.folders import FLEX_FOLDERS, holds_tensors
from paddle_qb.checkpoints.tensor_files import require_file, shards_of
from paddle_qb.checkpoints.tensors import StoredTensor

_CHUNK_BYTES = 16 << 20
_OTHER_FORMATS = re.compile(
    r"(?!\.|rng_state|training_args|trainer_state|scheduler|scaler|tokenizer)"
    r".*\.(?:bin|pt|pth|ckpt|npz|h5|msgpack|gguf|onnx|pkl|pickle|pd|pdiparams|pdtensor)"
)


class Change(NamedTuple):
    tensor: StoredTensor
    new_rows: Callable[[], Iterator[np.ndarray]]  # all of them, from the top, some at a time


def files_to_copy(checkpoint: Path, leave_out: Sequence[str]) -> list[Path]:
    """Refuses weights that the copy would hold unchanged. Hidden folders stay behind."""
    if not checkpoint.is_dir():
        return [checkpoint, *(shards_of(checkpoint) if checkpoint.suffix == ".json" else [])]
    files = sorted(_files_under(checkpoint, checkpoint, leave_out))
    for file in files:
        require_file(file)
        path = file.relative_to(checkpoint)
        is_in_place = str(path.parent) in (".", *FLEX_FOLDERS)
        if _OTHER_FORMATS.fullmatch(file.name) or (holds_tensors(file) and not is_in_place):
            raise ValueError(
                f"{file} may hold weights, in a format or a subfolder that is not read, and they "
                f"would keep the old numbers. To go on without it: --leave-out '{path.parts[0]}'"
            )
        if file.name.endswith(".index.json") and not file.name.startswith("."):
            for shard in shards_of(file):
                require_file(shard)
    return files


def check_destination(checkpoint: Path, out: Path) -> None:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} exists already: name a new folder")
    if out.resolve().is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{out} is inside the checkpoint, which is never written to")


def write_copy(
    root: Path, files: list[Path], changes: list[Change], texts: dict[str, str], out: Path
) -> None:
    """Make the folder `out`, whole or not at all, of `files` under `root` and of `texts`."""
    changed = defaultdict(list)
    for tensor, _ in changes:
        if not tensor.is_complete:
            raise ValueError(f"part of {tensor} is in no rank's file")
        for piece in tensor.pieces:
            changed[piece.file].append((piece.start, len(piece.values) * tensor.dtype.itemsize))
    if missing := set(changed) - set(files):
        raise ValueError(f"{min(missing)} is part of a flex checkpoint, and cannot be left out")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    size, free = sum(file.stat().st_size for file in files), shutil.disk_usage(out.parent).free
    if 0 < free < size:  # some network file systems report no free space at all
        raise ValueError(f"the copy needs {size:,} bytes, but {out.parent} has {free:,} free")
    with (
        write_whole(out) as draft,
        tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as progress,
    ):
        copies = {file: draft / file.relative_to(root) for file in files}
        for file, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            _copy_around(sorted(changed[file]), file, copy, progress.update)
        for tensor, new_rows in changes:
            row = 0
            for array in new_rows():
                progress.update(tensor.write(array, row, copies))
                row += len(array)
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")


def _files_under(root: Path, folder: Path, leave_out: Sequence[str]) -> Iterator[Path]:
    for path in folder.iterdir():
        if any(fnmatchcase(str(path.relative_to(root)), each.rstrip("/")) for each in leave_out):
            continue
        if not path.is_dir():
            yield path
        elif not path.name.startswith("."):
            yield from _files_under(root, path, leave_out)


def _copy_around(
    gaps: list[tuple[int, int]], file: Path, copy: Path, advance: Callable[[int], object]
) -> None:
    """Copies all but the `gaps`, each a start and a length, so that no byte is written twice."""
    with file.open("rb") as source, copy.open("wb") as target:
        for start, length in [*gaps, (file.stat().st_size, 0)]:
            while chunk := source.read(min(max(start - source.tell(), 0), _CHUNK_BYTES)):
                advance(target.write(chunk))
            target.seek(source.seek(start + length))
        target.truncate()
