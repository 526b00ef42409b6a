"""What the tests of renumbering share."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_qb.checkpoints.numbering import FILE_NAME, Numbering
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from paddle_qb.telemetry.model_record import ModelRecord, RouterRecord

EXPERTS, HIDDEN = 8, 12
ORDER = np.array([5, 2, 7, 0, 3, 6, 1, 4])
ONE_LAYER = Placement([ORDER], ranks=2)
BLOCK = "model.layers.0.mlp"
QWEN = {"model_type": "qwen3_moe"}
RNG = np.random.default_rng(0)


def shuffled(layers, experts=8, num_groups=1, seed=0, model=None):
    """A random placement on two ranks. `layers` is their number or their names."""
    rng = np.random.default_rng(seed)
    names = None if isinstance(layers, int) else list(layers)
    groups = np.arange(experts).reshape(num_groups, -1)
    slots = [rng.permuted(rng.permutation(groups), axis=1).ravel() for _ in names or range(layers)]
    return Placement(slots, ranks=2, num_groups=num_groups, layers=names, model=model)


def recorded(numbering=None, num_groups=1, **others):
    """What a run of the model with one `BLOCK` would record."""
    gate = f"{BLOCK}.gate"
    routers = {gate: RouterRecord(gate, num_groups)}
    return ModelRecord(routers, **QWEN | others, numbering=numbering)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def restored(folder):
    """Its contents but for the note of original numbers, which a folder without a config gets."""
    files = contents(folder)
    assert not Numbering.load(folder)
    files.pop(FILE_NAME, None)
    return files


def values(*shape, dtype="f4"):
    return RNG.standard_normal(shape).astype(dtype)


def block(prefix=BLOCK, experts=EXPERTS, gate=(EXPERTS, HIDDEN)):
    tensors = {f"{prefix}.experts.{n}.w1.weight": values(4, HIDDEN) for n in range(experts)}
    return tensors | {f"{prefix}.gate.weight": values(*gate)}


def configured(folder, config=QWEN):
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def saved(folder, tensors, config=QWEN, metadata=None):
    save_file(tensors, configured(folder, config) / "model.safetensors", metadata)
    return folder


def renumbered(tmp_path, tensors, placement=ONE_LAYER, config=QWEN, metadata=None, **options):
    """The copy's tensors. It must turn back into the source, which must stay as it was."""
    source = saved(tmp_path / "source", tensors, config, metadata)
    before = contents(source)
    renumber(source, tmp_path / "placed", placement, **options)
    renumber(tmp_path / "placed", tmp_path / "back", Numbering())
    assert contents(source) == before == restored(tmp_path / "back")
    return load_file(tmp_path / "placed" / "model.safetensors")


def refusal(tmp_path, tensors, placement=ONE_LAYER, config=QWEN, metadata=None, **options):
    source = saved(tmp_path / "source", tensors, config, metadata)
    with pytest.raises(ValueError) as caught:
        renumber(source, tmp_path / "placed", placement, **options)
    assert list(tmp_path.iterdir()) == [source]
    return str(caught.value)
