"""TensorRT-LLM's statistics: a folder with a file for each rank, and keys `<iteration>_<layer>`."""

import re
from pathlib import Path

import numpy as np

from paddle_qb.checkpoints.tensor_files import safetensors_in

_RANK_FILE = re.compile(r"rank(\d+)\.safetensors")
_KEY = re.compile(r"(\d{1,9})_(\d{1,3})")
_META_INFO = "meta_info.json"


def statistics_folder(path: Path) -> Path | None:
    """The statistics folder, if `path` is that folder or one of its files. Otherwise None."""
    if path.is_file() and (path.name == _META_INFO or _RANK_FILE.fullmatch(path.name)):
        return path.parent
    return path if path.is_dir() and _rank_files(path) else None


def read_statistics(folder: Path) -> tuple[dict[int, np.ndarray], int]:
    """Each layer's `[iterations, experts]`, summed over the ranks, and the number of ranks."""
    from safetensors.numpy import load_file

    files = _rank_files(folder)
    if missing := [rank for rank in range(max(len(files), 1)) if rank not in files]:
        raise ValueError(
            f"{folder} lacks rank{missing[0]}.safetensors: copy every node's files into it"
        )
    totals: dict[tuple[int, int], np.ndarray] = {}
    width = None
    for file in files.values():
        for tensor in safetensors_in(file):  # This explains a damaged file clearly.
            width = width or tensor.shape
            is_counts = tensor.stored_as in ("I32", "I64") and tensor.shape == width[-1:]
            if not (is_counts and _KEY.fullmatch(tensor.name)):
                raise ValueError(f"{file}: {tensor.name!r:.80} is not one count for each expert")
        for key, counts in load_file(file).items():
            iteration, layer = map(int, key.split("_"))
            totals[layer, iteration] = totals.get((layer, iteration), 0) + counts.astype(np.int64)
    by_layer: dict[int, list[np.ndarray]] = {}
    for layer, iteration in sorted(totals):
        by_layer.setdefault(layer, []).append(totals[layer, iteration])
    return {layer: np.array(rows) for layer, rows in by_layer.items()}, len(files)


def _rank_files(folder: Path) -> dict[int, Path]:
    matches = ((_RANK_FILE.fullmatch(path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}
