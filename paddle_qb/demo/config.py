"""The settings of a training run, and their YAML form."""

from __future__ import annotations

import dataclasses
import difflib
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from paddle_qb._reading import number_in, read_settings
from paddle_qb._writing import write_whole
from paddle_qb.kernels.routing import MAX_EXPERTS, MAX_TOP_K, Routing

FORMAT = 1
BALANCE_RULES = ("margin", "k3", "sign", "none")
# A resume may change these, since no weight depends on them. The text is checked by its digest.
_FREE_ON_RESUME = ("text", "steps", "checkpoint_every", "log_every")


def _within(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


def _one_of(*choices: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Config:
    text: str | None = None  # None: Python's own reference manual
    steps: int = _within(400, 1, 10**9)
    seed: int = _within(0, 0, 2**32 - 1)
    balance: str = _one_of(*BALANCE_RULES)
    jitter: bool = False
    sign_rate: float = _within(0.001, 0, 1)
    score: str = _one_of("sigmoid", "softmax", "sqrt-softplus")
    num_layers: int = _within(2, 1, 64)
    hidden_size: int = _within(32, 2, 4096)
    expert_size: int = _within(16, 1, 4096)
    num_experts: int = _within(32, 2, MAX_EXPERTS)
    top_k: int = _within(4, 1, MAX_TOP_K)
    sequence_length: int = _within(32, 1, 4096)
    batch_size: int = _within(64, 1, 65536)  # sequences a step, on all ranks together
    learning_rate: float = _within(0.01, 0, 1)
    warmup_steps: int = _within(40, 1, 10**9)
    checkpoint_every: int = _within(100, 1, 10**9)
    log_every: int = _within(5, 1, 10**9)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        Routing(self.num_experts, self.top_k)  # refuses top_k >= num_experts

    def require_same_run(self, saved: Config) -> None:
        for name, was in dataclasses.asdict(saved).items():
            if name not in _FREE_ON_RESUME and getattr(self, name) != was:
                raise ValueError(
                    f"cannot resume with {name}: {getattr(self, name)}, as the run has {was}"
                )


def read_config(path: Path) -> dict[str, Any]:
    """The settings that a YAML file gives, each checked. Its `text` is relative to the file."""
    settings = read_settings(path)
    try:
        settings = checked_settings(settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if settings.get("text") is not None:
        settings["text"] = str((path.parent / settings["text"]).absolute())
    return settings


def write_config(path: Path, config: Config) -> None:
    settings = {"format": FORMAT, **dataclasses.asdict(config)}
    with write_whole(path) as draft:
        draft.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")


def checked_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    if (version := settings.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise ValueError(f"this paddle-qb reads format {FORMAT}, not {reprlib.repr(version)}")
    known = {setting.name: setting for setting in dataclasses.fields(Config)}
    given = {name: value for name, value in settings.items() if name != "format"}
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:100].lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key {reprlib.repr(name)}; {hint}")
    return {name: _checked(known[name], value) for name, value in given.items()}


def _checked(setting: dataclasses.Field, value: Any) -> Any:
    if "range" in setting.metadata:
        least, most = setting.metadata["range"]
        whole = setting.type == "int"
        number = number_in(value)
        if least <= number <= most and (number.is_integer() or not whole):
            return int(number) if whole else number
        fits, wanted = False, f"{'an integer' if whole else 'a number'} from {least} to {most}"
    elif "choices" in setting.metadata:
        choices = setting.metadata["choices"]
        fits, wanted = value in choices, f"one of {', '.join(choices)}"
    elif setting.type == "bool":
        fits, wanted = isinstance(value, bool), "true or false"
    else:
        fits, wanted = value is None or isinstance(value, str), "a file's path"
    if not fits:
        raise ValueError(f"{setting.name} must be {wanted}, not {reprlib.repr(value)}")
    return value
