"""Reading the files that people write, and writing files that survive a crash."""

import codecs
import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

SETTINGS_BYTES = 64 << 10
SETTINGS_DEPTH = 8

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes announce; UTF-8 if they announce none."""
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")


def read_text(path: str | Path, *, limit: int) -> str:
    """A text file of at most `limit` bytes, without its byte order mark and with `\\n` lines."""
    with Path(path).open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > limit
        data = b"" if too_large else file.read(limit + 1)  # a pipe has no size to ask for
    if too_large or len(data) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit:,} bytes")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_settings(path: str | Path) -> dict[str, Any]:
    """A YAML file of `name: value` lines. An empty file has no settings."""
    # Text pasted from a web page has non-breaking spaces, which YAML takes for letters.
    text = re.sub(r"\xa0?:\xa0|\xa0:", ": ", read_text(path, limit=SETTINGS_BYTES))
    try:
        _refuse_blow_ups(text)
        settings = yaml.load(text, _SettingsLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path}: {str(error).splitlines()[0]}") from None
    if not isinstance(settings, dict | None):
        raise ValueError(f"{path} must hold `name: value` lines, with a space after each colon")
    return settings or {}


def _refuse_blow_ups(text: str) -> None:
    """Deep nesting overflows the parser's stack, and aliases of aliases grow exponentially."""
    depth, scalar_anchors = 0, set()
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > SETTINGS_DEPTH:
            raise _problem(f"nested deeper than the limit of {SETTINGS_DEPTH}", event)
        if isinstance(event, yaml.ScalarEvent):
            scalar_anchors.add(event.anchor)
        elif isinstance(event, yaml.AliasEvent) and event.anchor not in scalar_anchors:
            raise _problem(f"*{event.anchor} must stand for a single value", event)


def _problem(text: str, where: yaml.Event | yaml.Node) -> yaml.MarkedYAMLError:
    mark: Any = where.start_mark
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


class _SettingsLoader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML trusts a value to fit its tag, and fails in many ways on `!!bool maybe`."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            raise _problem(f"this is not a valid {node.tag.rpartition(':')[2]}", node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Names stay text (`on` is no boolean), and a repeated one does not silently win."""
        mapping = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _problem("a setting's name must be plain text", name)
            if name.value in mapping:
                raise _problem(f"{name.value!r} is set twice", name)
            mapping[name.value] = self.construct_object(value, deep=True)
        return mapping


# YAML 1.1 reads 1e-3 as text, which nobody who types a learning rate means.
_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


@contextmanager
def write_whole(path: str | Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; it becomes `path` only if all goes well.

    A file replaces an existing one. A folder cannot do that in one step, so `path` must be new.
    """
    path = Path(path)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a device or a pipe, which must not be replaced: name a file")
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    _remove(draft)  # left by a killed process that had our id
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush_to_disk(written)
        draft.replace(path)
        _flush_to_disk(path.parent)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        _remove(draft)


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
