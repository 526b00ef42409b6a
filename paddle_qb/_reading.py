"""Reading the files that people write: bytes, text and YAML settings, each within a limit."""

import io
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import yaml

SETTINGS_BYTES = 64 << 10
SETTINGS_DEPTH = 8

_NOT_UNICODE = "not UTF-8 text; save the file as UTF-8"


def encoding_of(start: bytes) -> str:
    """Detect UTF-8, 16 or 32 from a file's first bytes.

    Zeros, as a crash leaves, count as UTF-8.
    """
    return json.detect_encoding(start[:4] if any(start[:4]) else b"")


def read_bytes(path: str | Path, *, limit: int) -> bytes:
    """Read a file of at most `limit` bytes. `json.loads` accepts them in any Unicode encoding."""
    with Path(path).open("rb") as file:
        too_large = os.fstat(file.fileno()).st_size > limit
        data = b"" if too_large else file.read(limit + 1)  # a pipe has no size to ask for
    if too_large or len(data) > limit:
        raise ValueError(f"{path} is larger than the limit of {limit:,} bytes")
    return data


def read_json_object(file: Path, *, limit: int) -> dict[str, Any]:
    if not file.is_file():  # opening a pipe would wait for ever
        raise ValueError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    text = read_bytes(file, limit=limit)
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} holds broken JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{file} holds JSON that is not an object")
    return parsed


def read_text(path: str | Path, *, limit: int) -> str:
    """A Unicode text file of at most `limit` bytes, with `\\n` lines.

    Other encodings are refused, since a wrong guess would silently change the text.
    """
    data = read_bytes(path, limit=limit)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: {_NOT_UNICODE}") from None
    if "\0" in text:
        raise ValueError(f"{path} is {_NOT_UNICODE}")
    return text


def read_settings(path: str | Path) -> dict[str, Any]:
    """A YAML file of `name: value` lines. An empty file has no settings."""
    data = read_bytes(path, limit=SETTINGS_BYTES)
    text = data.decode(encoding_of(data), "replace")  # so a comment may be in any code page
    try:
        settings = yaml.load(text, _SettingsLoader)
    # The parser notices this error later than it begins.
    except yaml.scanner.ScannerError as error:
        mark: Any = error.context_mark or error.problem_mark
        cause = f"{error.problem} in {[*text.splitlines(), ''][mark.line]!r:.80}"
        raise ValueError(f"{path}, line {mark.line + 1}: {cause}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        number, cause = text.count("\n", 0, error.position) + 1, text[error.position]
        raise ValueError(f"{path}, line {number}: YAML does not allow {cause!r}") from None
    except (ValueError, OverflowError) as error:  # from an escape that is no character
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(settings, dict | None):
        raise ValueError(f"{path} must hold `name: value` lines, with a space after each colon")
    return settings or {}


def number_in(setting: Any) -> float:
    """The setting as a number, or NaN if it is not one. A number in quotes is accepted."""
    try:
        return math.nan if isinstance(setting, bool) else float(setting)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _problem(text: str, where: yaml.Event | yaml.Node) -> yaml.MarkedYAMLError:
    mark: Any = where.start_mark
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


class _SettingsLoader(yaml.SafeLoader):
    _depth = 0

    def get_event(self) -> yaml.Event:
        """Limit nesting and aliases.

        Deep nesting overflows the parser's stack, and aliases of aliases grow exponentially.
        """
        event = super().get_event()
        self._depth += isinstance(event, yaml.CollectionStartEvent)
        self._depth -= isinstance(event, yaml.CollectionEndEvent)
        if self._depth > SETTINGS_DEPTH:
            raise _problem(f"nested deeper than the limit of {SETTINGS_DEPTH}", event)
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and not isinstance(self.anchors.get(event.anchor), yaml.ScalarNode):
            raise _problem(f"*{event.anchor} must stand for a single value", event)
        if isinstance(event, yaml.ScalarEvent) and "\ufffd" in event.value:
            raise _problem(_NOT_UNICODE, event)
        # Text that was pasted from a web page has these, and YAML takes them for letters.
        if isinstance(event, yaml.ScalarEvent) and not event.style and "\xa0" in event.value:
            raise _problem("this has a non-breaking space; type a plain one in its place", event)
        return event

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Report a value that does not fit its tag, like `!!bool maybe`, as one kind of error."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            raise _problem(f"this is not a valid {node.tag.rpartition(':')[2]}", node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keep names as text (`on` is not a boolean), and refuse a name that is repeated."""
        mapping = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _problem("a setting's name must be plain text", name)
            if name.value in mapping:
                raise _problem(f"{name.value!r} is set twice", name)
            mapping[name.value] = self.construct_object(value, deep=True)
        return mapping


# YAML 1.1 reads 1e-3 as text, but a user who types a learning rate means a number.
_SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
