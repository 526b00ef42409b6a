"""The native end of a step against NumPy, what it costs, and when it falls back."""

import os
import re
import subprocess
import sys

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.balance.bias import BiasRef, Mirrors
from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.update.batch import Batch, LayerInputs, LayerKind
from paddle_qb.balance.update.in_numpy import NumpyPath
from paddle_qb.balance.update.native import NativePath
from paddle_qb.kernels import fallback
from paddle_qb.kernels.abi import Library
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.update_abi import Column, Status
from tests.support import update_cases
from tests.support.balancing import state_bytes, step, train_on
from tests.support.launch import ROOT
from tests.support.margin_branches import BRANCHES
from tests.support.scores import Gate
from tests.support.update_cases import MarginBranches, UpdateCase, assert_same_bits, routing_of

PLACE = paddle.zeros([1]).place
both_methods = pytest.mark.parametrize("method", ["margin", "k3"])


def inputs_of(layer):
    tensors = {k: paddle.to_tensor(v) for k, v in layer.items() if isinstance(v, np.ndarray)}
    return LayerInputs(
        Counts(*map(tensors.get, Counts._fields)),
        layer["micro_batch_rows"],
        BiasRef.to_item(tensors) if "bias" in tensors else None,
        {name: tensors[name] for name in STATE if name in tensors},
        tensors.get("bin_range"),
        Mirrors(*map(tensors.get, ("mirror_counts", "mirror_low", "mirror_high"))),
        layer["frozen"],
        layer["sends_zeros"],
    )


def results(case, is_native):
    kind = LayerKind(case.routing, case.has_estimator, case.shifts_bias)
    layers = [inputs_of(layer)._replace(max_change=case.max_change) for layer in case.inputs()]
    batch = Batch(kind, layers, False, 1, case.max_rerouted, None)
    path = NativePath(kind, ["x"] * len(layers)) if is_native else NumpyPath(PLACE)
    assert not is_native or path.takes(batch, PLACE)
    coarse = path.round_one(batch)
    fine = path.round_two(coarse)
    tensors = {"coarse": coarse, "fine": fine, **path.finish(fine)._asdict()}
    for number, each in enumerate(layers):
        named = {**each.counts._asdict(), **each.state, **each.mirrors._asdict()}
        named["bias"] = each.bias and each.bias.tensor()
        tensors |= {f"{name} of layer {number}": tensor for name, tensor in named.items()}
    return {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}


def random_cases():
    for seed in range(24):
        routing = routing_of(
            12 + seed % 3 * 12, 3, ["margin", "k3"][seed % 2], None, 4, seed % 3 + 2
        )
        yield UpdateCase(routing, layers=4, max_rerouted=[1, 0.1, 0.001][seed // 8], seed=seed)


@pytest.mark.parametrize("case", [*update_cases.all_cases(), *random_cases()], ids=repr)
def test_the_kernels_give_the_bits_of_numpy(case):
    assert_same_bits(results(case, is_native=True), results(case, is_native=False))


def stepped_layers(case):
    """Each layer's gain before and after a step, its status, and whether it has a drift."""
    got = results(case, is_native=False)
    assert_same_bits(results(case, is_native=True), got)
    for number, layer in enumerate(case.inputs()):
        gain, drift = (got[f"{name} of layer {number}"] for name in ("gain", "drift"))
        yield layer["gain"][0], gain[0], got["summary"][number, Column.STATUS], drift.any()


def test_margin_takes_the_expected_branch_on_each_made_up_layer():
    steps = stepped_layers(MarginBranches())
    for (name, branch), (_, *found) in zip(BRANCHES.items(), steps, strict=True):
        assert found == [branch.new_gain, branch.status, branch.drifts], name


def test_no_bias_stays_the_goal_while_a_limit_holds_a_dropped_bias_back():
    free, limited = (results(MarginBranches(max_change=x), True) for x in (np.inf, 0.001))
    number = list(BRANCHES).index("much harm")
    before = MarginBranches().inputs()[number]["bias"]
    assert not free[f"bias of layer {number}"].any()
    assert np.abs(limited[f"bias of layer {number}"] - before).max() == pytest.approx(0.001, 1e-4)
    assert not limited[f"drift of layer {number}"].any()
    assert limited[f"gain of layer {number}"] == -3


def test_both_paths_agree_on_random_layers_of_every_status():
    statuses, gains = set(), set()
    for seed in range(12):
        case = UpdateCase(routing_of([3, 40][seed % 2], 2), layers=4, seed=seed)
        for before, after, status, _ in stepped_layers(case):
            statuses.add(status)
            gains.add(round(float(after / before), 4) if after < 2 else 0)
    assert statuses == set(Status)
    assert {0, 0.5} < gains  # a jump, a retreat, and usual steps


@both_methods
def test_a_run_ends_with_the_same_state_on_either_path(method, monkeypatch):
    gate = Gate(24)
    batches = [gate.scores(300, turned=turn / 20) for turn in range(15)]
    native, plain = (qb.Balancer(24, 3, method=method) for _ in range(2))
    monkeypatch.setenv("PADDLE_QB_KERNEL", "native")
    train_on(native, batches)
    monkeypatch.setenv("PADDLE_QB_KERNEL", "plain")
    train_on(plain, batches)
    assert state_bytes(native) == state_bytes(plain)


def test_a_kernel_that_answers_wrongly_gives_way_to_numpy(monkeypatch, our_warnings):
    scores, call = Gate(8).scores(100), Library.call
    native, fallen_back = qb.Balancer(8, 2), qb.Balancer(8, 2)
    train_on(native, [scores])

    def with_a_wrong_k(library, export, args):
        if export == "qb_finish":
            args.top_k += 1
        call(library, export, args)

    monkeypatch.setattr(Library, "call", with_a_wrong_k)
    monkeypatch.setattr(fallback, "_faults", {})
    train_on(fallen_back, [scores])
    assert state_bytes(fallen_back) == state_bytes(native)
    (warning,) = our_warnings()
    assert "the end of a step failed its check" in warning


def test_a_bias_that_was_rebound_is_the_one_that_is_updated():
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback()
    callback.step(balancer)
    old, balancer.bias = balancer.bias, paddle.zeros([8])
    balancer(paddle.to_tensor(Gate(8).scores(100)))
    callback.step(balancer)
    assert balancer.bias.numpy().any() and not old.numpy().any()


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("bias", lambda: paddle.zeros([4]), r"bias of moe has shape \[4\]"),
        ("bias", lambda: paddle.zeros([8], "float16"), "bias of moe is .*float16"),
        ("drift", lambda: paddle.zeros([2]), r"drift of moe has shape \[2\]"),
    ],
)
def test_a_tensor_that_would_fault_the_kernel_is_refused_by_name(name, tensor, cause):
    model, callback = (
        paddle.nn.LayerDict({"moe": qb.Balancer(8, 2)}),
        qb.QuantileBalancingCallback(),
    )
    callback.step(model)
    setattr(model["moe"], name, tensor())
    with pytest.raises(ValueError, match=cause):
        callback.step(model)


def test_a_bias_that_is_a_strided_view_is_updated_in_numpy():
    scores = Gate(8).scores(100)
    viewed, twin = qb.Balancer(8, 2), qb.Balancer(8, 2)
    viewed.bias = paddle.zeros([8, 2])[:, 0]
    assert not viewed.bias.is_contiguous()
    for balancer in (viewed, twin):
        balancer(paddle.to_tensor(scores))
        step(balancer)
    assert state_bytes(viewed) == state_bytes(twin)


COUNT_OPS = """
import sys, paddle, paddle_qb as qb
from tests.support.fleet_router import hidden_states, make_router
for kind in ("own", "attached"):
    for method in ("margin", "k3"):
        if kind == "own":
            model = [qb.QuantileRouter(16, 8, 2, method=method) for _ in range(92)]
        else:
            model = [make_router(n_group=4, topk_group=2) for _ in range(92)]
            qb.attach(model, method=method)
        callback = qb.QuantileBalancingCallback(expert_parallel=2, log_every=3)
        for step in range(3):
            model[0](hidden_states(4))
            print("STEP", step, file=sys.stderr, flush=True)
            callback.step(model)
            print("END", file=sys.stderr, flush=True)
"""


@pytest.mark.slow
def test_92_layers_take_a_few_paddle_ops_even_at_a_log_step():
    environment = os.environ | {"GLOG_vmodule": "api=6"}
    command = [sys.executable, "-c", COUNT_OPS]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    steps = re.findall(r"STEP [12]\n(.*?)END", done.stderr, re.DOTALL)
    ops = [text.count("API kernel key") for text in steps]
    assert len(ops) == 8 and 0 < min(ops) <= max(ops) <= 15
