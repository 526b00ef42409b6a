"""A checkpoint is one .npz file: named arrays and a JSON header, with checksums and no pickle."""

import dataclasses
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb._writing import write_whole
from paddle_qb.demo.config import Config, checked_settings

FORMAT = 1
_HEADER = "header.json"  # an array of bytes, or in the first release a plain member of the archive


class DamagedCheckpoint(ValueError):
    """The file was cut short or changed after it was written. An older one may still work."""


@dataclass(frozen=True)
class Checkpoint:
    step: int  # steps done
    config: Config
    text_digest: str
    held_out_loss: float
    arrays: dict[str, np.ndarray]

    def array(self, name: str, shape: Sequence[int]) -> np.ndarray:
        if name not in self.arrays or self.arrays[name].shape != tuple(shape):
            raise ValueError(f"the checkpoint of step {self.step} has no {name} of shape {shape}")
        return self.arrays[name]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    header = {
        "format": FORMAT,
        "step": checkpoint.step,
        "config": dataclasses.asdict(checkpoint.config),
        "text_digest": checkpoint.text_digest,
        "held_out_loss": checkpoint.held_out_loss,
        "arrays": len(checkpoint.arrays),  # no checksum covers the zip's table of contents
    }
    arrays: dict[str, Any] = {_HEADER: np.bytes_(json.dumps(header)), **checkpoint.arrays}
    with write_whole(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def read_checkpoint(path: Path) -> Checkpoint:
    content = path.read_bytes()  # an unreadable file is an OSError, not damage
    try:
        with np.load(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > len(content):
                raise ValueError("it claims more bytes than it has")
            if archive.zip.testzip():  # NumPy may stop reading before a member's checksum
                raise ValueError("a checksum is wrong")
            arrays = dict(archive)
        header = json.loads(bytes(arrays.pop(_HEADER)))
        if header["format"] == FORMAT:
            return _parse(header, arrays)
    except Exception as error:  # zipfile, json and NumPy raise many kinds of error
        raise DamagedCheckpoint(f"{path} is cut short or damaged ({error})") from None
    raise ValueError(f"{path} has format {header['format']}, but this paddle-qb reads {FORMAT}")


def _parse(header: dict, arrays: dict[str, np.ndarray]) -> Checkpoint:
    if len(arrays) != header["arrays"]:
        raise ValueError("arrays are missing")
    config = Config(**checked_settings(header["config"]))
    return Checkpoint(
        int(header["step"]), config, header["text_digest"], float(header["held_out_loss"]), arrays
    )
