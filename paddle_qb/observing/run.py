"""Run a model on texts, and write its loads as a run log."""

import gc
import importlib
import importlib.util
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from paddle_qb.checkpoints.loading import cause_of
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import CONFIG_NAME, Numbering
from paddle_qb.observing import texts
from paddle_qb.observing.download import folder_of
from paddle_qb.observing.observed import Observed
from paddle_qb.placement.forecast import FEWEST_SAMPLES
from paddle_qb.telemetry import model_record
from paddle_qb.telemetry.balance_stream import BalanceStream
from paddle_qb.telemetry.claims import Claim
from paddle_qb.telemetry.earlier_jobs import set_aside_stage
from paddle_qb.telemetry.model_record import ModelRecord
from paddle_qb.telemetry.run_log import RunLogWriter, run_folder

_RANKS = 8
_ONE_STAGE = {"stage": 0, "stages": 1}


class _Library(NamedTuple):
    module: str
    observed: str
    packages: tuple[str, ...]
    how_to_get: str


# In the order in which they are tried.
LIBRARIES = {
    "paddleformers": _Library(
        "in_paddleformers", "InPaddleFormers", ("paddle", "paddleformers"), "it is not installed"
    ),
    "transformers": _Library(
        "in_transformers",
        "InTransformers",
        ("torch", "transformers"),
        "it is not installed (the `transformers` extra): pip install torch transformers",
    ),
}


@dataclass(frozen=True)
class Observation:
    folder: Path  # the model's
    library: str
    passed_over: list[str]  # why each earlier library that is installed could not run it
    shape: tuple[int, ...]  # micro-batches, sequences, length
    layers: int
    ranks: int
    rank_peak: float  # NaN without ranks


def observe(
    model: str,
    paths: Sequence[Path],
    out: Path,
    shape: tuple[int, int, int],
    *,
    ranks: int | None = None,
    library: str | None = None,
    trust_remote_code: bool = False,
) -> Observation:
    """`shape` is that of all the tokens: micro-batches, sequences in each, and their length."""
    pieces = texts.pieces_of(paths, shape[2])  # first, as the download may take an hour
    out = run_folder(out)
    if out.is_file():
        raise ValueError(f"the run log needs a folder, but {out} is a file")
    folder = folder_of(model)
    config, numbering = ModelConfig(folder / CONFIG_NAME), Numbering.load(folder)
    if not config.expert_counts and not config.layout:
        raise ValueError(f"{config.file} names no experts: is this a mixture-of-experts model?")
    ranks = ranks or math.gcd(_RANKS, *config.expert_counts)

    causes: list[str] = []
    failures: list[str] = []
    for name in [library] if library else LIBRARIES:
        try:
            observed, batches, first = _begin(
                _load(LIBRARIES[name], folder, config, ranks, trust_remote_code), pieces, shape
            )
            break
        except _TooLittleText:
            raise
        except Exception as error:  # A model's own code can raise any kind of error.
            causes.append(f"{name} cannot run it: {cause_of(error)}")
            failures += [] if isinstance(error, _Absent) else causes[-1:]
        gc.collect()  # Only one copy of the model is in memory at a time.
    else:
        raise ValueError("\n  ".join([f"cannot observe {model}:", *causes]))

    routers = {each: observed.routers[each] for each in first.names}
    record = ModelRecord(
        routers, config.model_type, str(folder), numbering.digest, observed.hash_layers
    )
    peaks = _write_log(out, record, observed, first, batches)
    return Observation(folder, name, failures, batches.shape, len(routers), ranks, peaks)


class _TooLittleText(ValueError):
    """The text is too short, so there is no point in trying another library."""


class _Absent(ValueError):
    """The library is not installed, which is worth saying only if no other can run the model."""


def _load(library: _Library, *arguments: Any) -> Observed:
    if not all(map(importlib.util.find_spec, library.packages)):
        raise _Absent(library.how_to_get)
    module = importlib.import_module(f"{__package__}.{library.module}")
    return getattr(module, library.observed)(*arguments)


def _begin(
    observed: Observed, pieces: list[str], shape: tuple[int, int, int]
) -> tuple[Observed, np.ndarray, Any]:
    """Run the first step now, since a library may load a model and still lack an operator."""
    batches = _micro_batches(observed.tokenizer, pieces, shape)
    return observed, batches, observed.step(batches[0])


def _micro_batches(tokenizer: Any, pieces: list[str], shape: tuple[int, int, int]) -> np.ndarray:
    def encode(text: str, special: bool = False) -> list[int]:
        return list(tokenizer(text, add_special_tokens=special)["input_ids"])

    start = [token for token in encode("a", True)[:1] if token == tokenizer.bos_token_id]
    batches = texts.micro_batches(pieces, encode, start, shape)
    if len(batches) < min(shape[0], FEWEST_SAMPLES):
        raise _TooLittleText(
            f"the text fills {len(batches)} micro-batches of {shape[1] * shape[2]:,} tokens, and a "
            f"placement needs {FEWEST_SAMPLES}: give more text, or fewer --tokens"
        )
    return batches


def _write_log(
    out: Path, record: ModelRecord, observed: Observed, first: Any, batches: np.ndarray
) -> float:
    """Returns the mean `rank_peak`. After an interruption, the log holds what has run so far."""
    out.mkdir(parents=True, exist_ok=True)
    peaks = []
    with ExitStack() as at_end:
        claim = Claim(out, "balance-0", at_end.close)
        claim.hold()
        at_end.callback(claim.release)
        set_aside_stage(out, **_ONE_STAGE)
        writer = RunLogWriter(out, "balance-0")
        writer.append(model_record.KIND, 1, **_ONE_STAGE, **record.to_dict())
        stream = BalanceStream(writer, first, every=1, place=_ONE_STAGE)
        at_end.callback(stream.close)
        bar = at_end.enter_context(tqdm(batches, "Observing", unit="micro-batch", disable=None))
        for step, token_ids in enumerate(bar, 1):
            stats = first if step == 1 else observed.step(token_ids)
            stream.add(step, stats, is_log_step=True)
            peaks += [peak for peak in stats.rank_peak if not np.isnan(peak)]
    return float(np.mean(peaks)) if peaks else math.nan
