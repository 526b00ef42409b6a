"""Copying a checkpoint's files with some tensors' values changed.

Headers, names and sizes stay as they are. So each rank's file keeps its layout in any format, and
undoing the change restores the original files byte for byte.
"""

import glob
import os
import re
import shlex
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_qb._writing import fill_whole, write_whole
from paddle_qb.checkpoints.folders import FLEX_FOLDERS, holds_tensors
from paddle_qb.checkpoints.tensor_files import require_file, shards_of
from paddle_qb.checkpoints.tensors import StoredTensor

_CHUNK_BYTES = 16 << 20
_OF_A_NEW_DISK = "lost+found"
_OTHER_FORMATS = re.compile(
    r"(?!\.|rng_state|training_args|trainer_state|scheduler|scaler|tokenizer)"
    r".*\.(?:bin|pt|pth|ckpt|npz|h5|msgpack|gguf|onnx|pkl|pickle|pd|pdiparams|pdtensor)"
)


class Change(NamedTuple):
    tensor: StoredTensor
    new_rows: Callable[[], Iterator[np.ndarray]]  # yields all rows in order, a few at a time


def files_to_copy(checkpoint: Path, leave_out: Sequence[str]) -> list[Path]:
    """List the files, without hidden folders. Raises for weights that we could not renumber."""
    if not checkpoint.is_dir():
        return [checkpoint, *(shards_of(checkpoint) if checkpoint.suffix == ".json" else [])]
    files = sorted(_files_under(checkpoint, checkpoint, leave_out))
    for file in files:
        require_file(file)
        path = file.relative_to(checkpoint)
        is_in_place = str(path.parent) in (".", *FLEX_FOLDERS)
        if _OTHER_FORMATS.fullmatch(file.name) or (holds_tensors(file) and not is_in_place):
            pattern = shlex.quote(glob.escape(path.parts[0]))
            raise ValueError(
                f"{file} may hold weights, in a format or a subfolder that is not read, and they "
                f"would keep the old numbers. To go on without it: --leave-out {pattern}"
            )
        if file.name.endswith(".index.json") and not file.name.startswith("."):
            for shard in shards_of(file):
                require_file(shard)
    return files


def check_destination(checkpoint: Path, out: Path) -> None:
    is_empty = out.is_dir() and {each.name for each in out.iterdir()} <= {_OF_A_NEW_DISK}
    if os.path.lexists(out) and (out.is_symlink() or not is_empty):
        raise ValueError(f"{out} exists already: name a new folder")
    if out.resolve().is_relative_to(checkpoint.resolve()):
        raise ValueError(f"{out} is inside the checkpoint, which is never written to")


@contextmanager
def copy_of(
    root: Path, files: list[Path], changes: list[Change], contents: dict[str, bytes], out: Path
) -> Iterator[Path]:
    """Yield a draft copy of `files` under `root`, plus `contents`. On success it becomes `out`."""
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
    # An existing folder may be a mount point, which cannot be replaced and has its own free space.
    write, disk = (fill_whole, out) if out.exists() else (write_whole, out.parent)
    size, free = sum(file.stat().st_size for file in files), shutil.disk_usage(disk).free
    if 0 < free < size:  # some network file systems report no free space at all
        raise ValueError(f"the copy needs {size:,} bytes, but {disk} has {free:,} free")
    with write(out) as draft:
        draft.mkdir(mode=0o700)
        copies = {file: draft / file.relative_to(root) for file in files}
        with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as progress:
            for file, copy in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                _copy_around(sorted(changed[file]), file, copy, progress.update)
            for tensor, new_rows in changes:
                row = 0
                for array in new_rows():
                    progress.update(tensor.write(array, row, copies))
                    row += len(array)
        for name, content in contents.items():
            (draft / name).write_bytes(content)
        yield draft
        _copy_modes(root, draft, files[0], keeps_folder=out.exists())


def _copy_modes(root: Path, draft: Path, example: Path, *, keeps_folder: bool) -> None:
    """Copy permissions, so that the copy is as private as the source. New files get `example`'s."""
    allowed, folder = 0o7777, root.stat().st_mode
    # We must not change this folder's mode, so the files take over the limits of `root`.
    if keeps_folder:
        allowed = 0o7700 | (0o070 if folder & stat.S_IXGRP else 0) | (0o007 * (folder & 0o001))
    for copy in (*draft.rglob("*"), draft):
        source = root / copy.relative_to(draft)
        mode = (source if source.exists() else example).stat().st_mode & allowed
        # We must still be able to move a folder, or to remove it if the last step fails.
        copy.chmod(mode | stat.S_IRWXU if copy.is_dir() else mode)


def _files_under(root: Path, folder: Path, leave_out: Sequence[str]) -> Iterator[Path]:
    for path in folder.iterdir():
        if any(fnmatchcase(str(path.relative_to(root)), each.rstrip("/")) for each in leave_out):
            continue
        if not path.is_dir():
            yield path
        elif not path.name.startswith(".") and path.name != _OF_A_NEW_DISK:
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
