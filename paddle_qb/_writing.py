"""Writing a file or folder atomically, so that a crash leaves either the old or the new one."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_whole(path: str | Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; it becomes `path` only if all goes well.

    A file replaces an existing one. A folder cannot do that in one step, so `path` must be new.
    """
    path = Path(path)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a device or a pipe, which must not be replaced: name a file")
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    _remove(draft)  # A killed process with the same id may have left one.
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush_to_disk(written)
        draft.replace(path)
        _flush_to_disk(path.parent)
    except OSError as error:
        # A failed write or flush names no file, and the user does not know the draft's name.
        error.strerror = error.strerror or str(error)
        error.filename = str(error.filename or draft).replace(str(draft), str(path))
        raise
    finally:
        _remove(draft)


@contextmanager
def fill_whole(folder: Path) -> Iterator[Path]:
    """Like `write_whole`, but fill an empty folder that must stay, such as a mount point.

    All files are complete and on the disk before the first of them appears.
    """
    finished = folder / f".{os.getpid()}.finished"
    with write_whole(finished) as draft:
        yield draft
    # Loaders start from the config and the index, so those come last.
    for entry in sorted(finished.iterdir(), key=lambda entry: entry.suffix == ".json"):
        entry.rename(folder / entry.name)
    finished.rmdir()
    _flush_to_disk(folder)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
