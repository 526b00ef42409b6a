"""Run each server's own loader on our maps, and its own choice among copies beside our forecast.

    pip download --no-deps sglang vllm-ascend
    python tools/check_maps.py [--sglang WHEEL] [--vllm-ascend WHEEL] [--tensorrt-llm WHEEL]

A folder of source will do for a wheel. It needs PyTorch, einops and pydantic, and no GPU: the few
modules that matter are run as they are, and whatever else they import is a stand-in.
"""

import argparse
import ast
import builtins
import json
import os
import sys
import tempfile
import types
import typing
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.placement import fit, write_map
from paddle_qb.placement.servers import MODELS, dispatch_for
from paddle_qb.placement.sources import Source
from tests.support.expert_loads import simulated_loads

EXPERTS, GROUPS, DENSE, ROUTED = 256, 8, 3, 2
LOADS = simulated_loads(ROUTED, 48, EXPERTS, skew=0.9)
NAMES = [f"model.layers.{DENSE + n}.mlp.gate" for n in range(ROUTED)]
SHAPES = [(8, 0, GROUPS), (8, 4, GROUPS), (16, 2, 1), (32, 1, GROUPS), (72, 1, GROUPS)]


class Package:
    """A server's wheel, or a folder with its source."""

    def __init__(self, path):
        self.root = Path(path) if Path(path).is_dir() else zipfile.Path(path)

    def text(self, name):
        return (self.root / name).read_text(encoding="utf-8")

    def module(self, name, **known):
        """Run one file. `known` are what it imports from the server's other modules."""

        def stand_in(module, *rest):
            if module.partition(".")[0] in (*sys.stdlib_module_names, "einops", "numpy", "torch"):
                return builtins.__import__(module, *rest)
            return mock.MagicMock(**known)

        module = sys.modules[name] = types.ModuleType(name)
        module.__builtins__ = vars(builtins) | {"__import__": stand_in}
        exec(compile(self.text(name), name, "exec"), vars(module))
        return module

    def definition(self, file, name, **known):
        """Run one class or assignment of a file."""
        for node in ast.parse(self.text(file)).body:
            targets = [ast.unparse(each) for each in getattr(node, "targets", [])]
            if name in (getattr(node, "name", None), *targets):
                exec(ast.unparse(node), known)
                return known[name]
        raise LookupError(f"{file} has no {name}")


def each_map(server, folder):
    for ranks, spare, groups in SHAPES:
        placement = fit(LOADS, ranks, spare, groups, layers=NAMES, server=server)
        path = Path(folder, "map.yaml" if server == "tensorrt-llm" else "map.json")
        write_map(placement, server, path)
        yield placement, path


def compare(server, how, placement, shares, tensor_parallel=1):
    """`shares [layers, slots]` are those of the server's own code."""
    shape = placement.shape
    options = (shape.num_groups, shape.ranks_per_node, server, tensor_parallel)
    dispatch = dispatch_for(EXPERTS, shape.ranks, shape.spare, *options)
    ours = np.array([dispatch.shares(row) for row in placement.slots])
    by_slot = np.take_along_axis(LOADS, placement.slots[:, None], axis=2)
    peaks = [
        (by_slot * each[:, None]).reshape(ROUTED, -1, shape.ranks, shape.size).sum(3).max(2).sum()
        * (shape.ranks / LOADS.sum())
        for each in (ours, shares)
    ]
    print(f"{server}, {how}: {placement!r}: forecast {peaks[0]:.3f}, server {peaks[1]:.3f}")
    return np.allclose(ours, shares)


def check_sglang(package, folder):
    moe = mock.MagicMock(is_ep_offset_joiner=False)
    parallel = SimpleNamespace(elastic_ep_initial_size=None)
    model = SimpleNamespace(num_layers=DENSE + ROUTED, num_logical_experts=EXPERTS)
    context = {
        "get_exec": lambda: SimpleNamespace(moe=moe),
        "get_parallel": lambda: parallel,
        "get_device": lambda: SimpleNamespace(device="cpu"),
        "elastic_expanded_world_enabled": lambda: False,
    }
    location = package.module("sglang/srt/eplb/expert_location.py", **context)
    location.ModelConfigForExpertLocation.from_model_config = lambda _: model
    for placement, path in each_map("sglang", folder):
        moe.init_expert_location = str(path)
        moe.ep_num_redundant_experts = placement.shape.slots - EXPERTS
        parallel.ep_size, parallel.nnodes = placement.ranks, placement.shape.nodes
        for moe.moe_a2a_backend, moe.ep_dispatch_algorithm in (
            ("deepep", "dynamic"),
            ("none", "dynamic"),
            ("deepep", "static"),  # what the printed flags avoid
        ):
            shares = np.zeros(placement.slots.shape)
            for rank in range(placement.ranks):
                loaded = location.compute_initial_expert_location_metadata(None, rank)
                assert np.array_equal(loaded.physical_to_logical_map[DENSE:], placement.slots)
                table = loaded.logical_to_all_physical_map[DENSE:].numpy()
                if moe.ep_dispatch_algorithm == "static":
                    table = loaded.logical_to_rank_dispatch_physical_map[DENSE:, :, None].numpy()
                layer, expert, _ = chosen = np.nonzero(table >= 0)
                shares[layer, table[chosen]] += 1 / (table >= 0).sum(axis=2)[layer, expert]
            how = f"{moe.ep_dispatch_algorithm} with {moe.moe_a2a_backend}"
            is_same = compare("sglang", how, placement, shares / placement.ranks)
            assert is_same or moe.ep_dispatch_algorithm == "static"
    check_sglang_dump(package, folder, loaded, context)
    check_sglang_models(package)


def check_sglang_dump(package, folder, loaded, context):
    """Its recorder counts by slot, in a ring that is longer than the recording."""
    directory = {"envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get.return_value": folder}
    module = package.module("sglang/srt/eplb/expert_distribution.py", **context, **directory)
    slots = loaded.physical_to_logical_map
    ring = module._Buffer.init_new(slots.shape, 1000, torch.int32, "cpu")
    by_slot = np.random.default_rng(0).integers(1, 100, (20, *slots.shape))
    by_slot[:, :DENSE] = 0
    for step in by_slot:
        ring.append(torch.tensor(step))
    recorder = mock.MagicMock(
        _global_physical_count_of_buffered_step=ring,
        _expert_location_metadata=loaded,
        _first_dump=False,
        _rank=0,
        _get_global_average_utilization_rate=lambda: None,
    )
    with mock.patch.object(torch.distributed, "all_reduce"):  # There is one process.
        module._StatAccumulator.dump(recorder, "file")
    (path,) = Path(folder).glob("*.pt")
    layers = Source(path, None, across_resumes=False, tokens=None).run.layers
    for number, layer in enumerate(layers, DENSE):
        expected = by_slot[:, number] @ (slots[number, :, None].numpy() == np.arange(EXPERTS))
        assert layer.name == f"layers.{number}.moe" and np.array_equal(layer.loads, expected)
    print(f"sglang: read {len(layers)} layers of its recorder's dump")


def check_sglang_models(package):
    bases, with_map = {}, set()
    for file in (package.root / "sglang/srt/models").iterdir():
        nodes = ast.parse(file.read_text(encoding="utf-8")).body if file.suffix == ".py" else []
        for node in (each for each in nodes if isinstance(each, ast.ClassDef)):
            bases[node.name] = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
            if "get_model_config_for_expert_location" in (getattr(x, "name", 0) for x in node.body):
                with_map.add(node.name)

    def takes_map(name):
        return name in with_map or any(map(takes_map, set(bases.get(name, ())) - {name}))

    require_models("sglang", set(filter(takes_map, bases)))


def check_vllm_ascend(package, folder):
    utils = package.module("vllm_ascend/eplb/core/eplb_utils.py")
    config = package.definition(
        "vllm_ascend/ascend_config.py", "EplbConfig", os=os, logger=mock.MagicMock()
    )
    torch.Tensor.npu = lambda tensor: tensor
    for placement, path in each_map("vllm-ascend", folder):
        settings = config({"expert_map_path": str(path)})
        for tensor_parallel in (1, 4):
            shares = np.zeros(placement.slots.shape)
            for layer, rank in np.ndindex(ROUTED, placement.ranks):
                moe = SimpleNamespace(num_experts=EXPERTS, ep_size=placement.ranks, ep_rank=rank)
                *_, chosen, copies = utils.init_eplb_config(
                    settings, layer, moe, tp_size=tensor_parallel
                )
                assert copies == placement.shape.slots - EXPERTS
                assert np.array_equal(placement.slots[layer, chosen], np.arange(EXPERTS))
                shares[layer, chosen] += 1 / placement.ranks
            how = f"TP {tensor_parallel}"
            assert compare("vllm-ascend", how, placement, shares, tensor_parallel)


def check_tensorrt_llm(package, folder):
    """Its choice among copies is a CUDA kernel, in which they take turns."""
    import pydantic

    class Strict(pydantic.BaseModel, extra="forbid"):
        pass

    known = vars(typing) | {"Field": pydantic.Field, "PrivateAttr": pydantic.PrivateAttr}
    config = package.definition(
        "tensorrt_llm/llmapi/llm_args.py",
        "MoeLoadBalancerConfig",
        **known | {"__name__": __name__, "StrictBaseModel": Strict},
    )
    for placement, path in each_map("tensorrt-llm", folder):
        loaded = config(**yaml.safe_load(path.read_text()))
        loaded.setup(ep_rank=1, ep_size=placement.ranks)
        for number, row in enumerate(placement.slots.reshape(ROUTED, placement.ranks, -1), DENSE):
            held = loaded.get_layer_initial_global_assignments(number)
            assert held[loaded.slot_start : loaded.slot_end] == row[1].tolist()
        print(f"tensorrt-llm: loaded {placement!r}")
    file = "tensorrt_llm/_torch/modules/fused_moe/moe_load_balancer.py"
    require_models("tensorrt-llm", set(package.definition(file, "moe_model_arch_list")))


def require_models(server, classes):
    missing = {kind: name for kind, name in MODELS[server].items() if name not in classes}
    assert not missing, f"{server} takes no map for {json.dumps(missing)}"
    print(f"{server}: takes a map for all {len(MODELS[server])} types that we list")


def main():
    checks = {
        "sglang": check_sglang,
        "vllm-ascend": check_vllm_ascend,
        "tensorrt-llm": check_tensorrt_llm,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    for server in checks:
        parser.add_argument(f"--{server}", dest=server, type=Package, metavar="WHEEL")
    given = {server: each for server, each in vars(parser.parse_args()).items() if each}
    if not given:
        parser.error("name at least one server's wheel")
    for server, package in given.items():
        with tempfile.TemporaryDirectory() as folder:
            checks[server](package, folder)


if __name__ == "__main__":
    main()
