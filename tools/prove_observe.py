"""Observe, place, renumber and observe again a tiny model of each MoE class in `transformers`.

    python tools/prove_observe.py [MODEL_TYPE...]

The second run's loads must be the first's in the placement's order. It needs PyTorch.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.checkpoints.layouts import LAYOUTS
from paddle_qb.observing.run import observe
from paddle_qb.placement import Placement
from paddle_qb.placement.renumber import renumber
from paddle_qb.placement.run_loads import read_loads
from tools.prove_layouts import BUILT_AS, GROUPS, IN_PADDLE_ONLY, tiny_config, tiny_model

TOKENIZER = Path(__file__).resolve().parents[1] / "examples" / "from_yaml" / "model"


def loads_of(model, text):
    observe(str(model), [text], model.with_suffix(".run"), (6, 2, 32), library="transformers")
    return read_loads(model.with_suffix(".run"))


def prove(model_type, folder):
    source, placed, text = folder / "source", folder / "placed", folder / "text.txt"
    tiny_model(tiny_config(model_type, GROUPS) or tiny_config(model_type, 1)).save_pretrained(
        source
    )
    for file in TOKENIZER.glob("tokenizer*"):
        shutil.copy(file, source)
    words = [*json.loads((TOKENIZER / "tokenizer.json").read_text())["model"]["vocab"]][4:]
    text.write_text(" ".join(np.random.default_rng(0).choice(words, 1000)))

    before = loads_of(source, text)
    groups, experts = before.layers[0].num_groups, before.layers[0].loads.shape[1]
    order = np.roll(np.arange(experts).reshape(groups, -1), 1, axis=1).ravel()
    names = [layer.name for layer in before.layers]
    renumber(source, placed, Placement([order] * len(names), 2, groups, names, model=before.model))
    for old, new in zip(before.layers, loads_of(placed, text).layers, strict=True):
        assert np.array_equal(old.loads[:, order], new.loads), f"{old.name} has other loads"
        assert not np.array_equal(old.loads, new.loads), f"{old.name} shows no order"
    return f"{len(names)} layers of {experts} experts in {groups} groups"


def main():
    transformers.logging.set_verbosity_error()
    types = sys.argv[1:] or [each for each in LAYOUTS if each not in (*BUILT_AS, *IN_PADDLE_ONLY)]
    types = [each for each in types if each in transformers.CONFIG_MAPPING]
    failed = []
    for model_type in types:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            try:
                result = prove(model_type, Path(folder))
            except Exception as error:
                result = f"FAILED: {' '.join(str(error).split()):.300}"
                failed.append(model_type)
        print(f"{model_type}: {result}", flush=True)
    version = transformers.__version__
    print(f"{len(types) - len(failed)} of {len(types)} were observed in transformers {version}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
