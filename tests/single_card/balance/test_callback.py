import gc
import io
from types import SimpleNamespace

import numpy as np
import paddle
import psutil
import pytest
from paddle.amp.auto_cast import amp_global_state

import paddle_qb as qb
from tests.support.balancing import bias_bytes, counted, state_bytes, step, train_on
from tests.support.scores import Gate

both_methods = pytest.mark.parametrize("method", ["margin", "k3"])
SCORES = paddle.to_tensor(Gate(8).scores(64))
ON_A_GPU = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))


@pytest.mark.parametrize("name", ["freeze_at_step", "log_every"])
@pytest.mark.parametrize("value", ["10", float("nan"), -1])
def test_a_number_of_steps_is_checked(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a number from . up, not {value!r}"):
        qb.QuantileBalancingCallback(**{name: value})


def test_text_is_no_switch():
    with pytest.raises(ValueError, match="report_layers must be True or False, not 'false'"):
        qb.QuantileBalancingCallback(report_layers="false")
    trainer = SimpleNamespace(
        model=qb.Balancer(4, 1), callback_handler=SimpleNamespace(callbacks=[])
    )
    with pytest.raises(ValueError, match="stragglers must be True or False, not 'false'"):
        qb.install(trainer, stragglers="false")
    assert trainer.callback_handler.callbacks == []


def test_stats_by_hand():
    balancer = qb.Balancer(4, 1)
    balancer(paddle.eye(4).index_select(paddle.to_tensor([0, 0, 0, 1])))
    stats = step(paddle.nn.LayerDict({"moe": balancer}))
    assert stats.names == ["moe"]
    assert stats.load[0].tolist() == [3, 1, 0, 0]
    assert (stats.tokens[0], stats.local_tokens[0], stats.idle_experts[0]) == (4, 4, 2)
    assert (stats.max_vio[0], stats.updated[0], stats.skipped[0]) == (2, True, False)
    assert repr(stats) == "StepStats(names=['moe'], tokens=[4], max_vio=[2.0])"
    assert stats.bias_change[0] == pytest.approx(np.abs(balancer.bias.numpy()).max())


def test_a_step_reads_nothing_from_the_device_and_its_stats_keep(monkeypatch):
    balancers = [qb.Balancer(8, 2), qb.Balancer(8, 2, method="k3")]
    for balancer in balancers:
        train_on(balancer, [SCORES.numpy()])  # first use proves the kernel and uploads constants
    scaler = SimpleNamespace(_cache_found_inf=paddle.zeros([1], "bool"))
    with monkeypatch.context() as patch:
        for read in ("numpy", "item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
            patch.setattr(paddle.Tensor, read, lambda *_, read=read: pytest.fail(read))
        patch.setattr(paddle, "to_tensor", lambda *_, **__: pytest.fail("an upload"))
        for balancer in balancers:
            balancer(SCORES)
        stats = step(balancers, scaler)
    bias = bias_bytes(balancers[0])
    train_on(balancers[0], [SCORES.numpy()[:5]])
    assert stats.tokens.tolist() == [64, 64]
    assert stats.bias[0].tobytes() == bias


def test_layers_of_different_kinds_update_as_each_would_alone():
    kinds = [(8, 2, "margin"), (16, 2, "k3"), (8, 2, "margin"), (8, 3, "margin"), (16, 2, "k3")]
    together, alone = ([qb.Balancer(e, k, method=m) for e, k, m in kinds] for _ in range(2))
    for seed, (joined, single) in enumerate(zip(together, alone, strict=True)):
        scores = Gate(single.routing.num_experts, seed).scores(50 + seed)
        joined(paddle.to_tensor(scores))
        train_on(single, [scores])
    assert step(together).tokens.tolist() == [50, 51, 52, 53, 54]
    assert list(map(state_bytes, together)) == list(map(state_bytes, alone))


@both_methods
def test_a_layer_without_tokens_keeps_its_state(method):
    idle, busy = (qb.Balancer(8, 2, method=method) for _ in range(2))
    train_on(idle, [SCORES.numpy()] * 2)
    before = state_bytes(idle)
    busy(SCORES)
    stats = step([idle, busy])
    assert state_bytes(idle) | {"steps": None} == before | {"steps": None}
    assert (stats.updated.tolist(), stats.max_vio[0]) == ([False, True], 0)
    assert busy.bias.numpy().any()


@both_methods
def test_each_live_router_updates_once_and_a_frozen_one_never(method):
    frozen, shared, head, twin = (qb.Balancer(8, 2, method=method) for _ in range(4))
    frozen.frozen = True
    layers = {"dense": paddle.nn.Linear(2, 2), "frozen": frozen, "a": shared, "b": shared}
    model = paddle.nn.LayerDict(layers | {"mtp": paddle.nn.Sequential(head)})
    for _ in range(3):
        for balancer in (frozen, shared, shared, head):
            balancer(SCORES)
        stats = step(model)
        train_on(twin, [np.tile(SCORES.numpy(), (2, 1))])
    assert dict(zip(stats.names, stats.tokens, strict=True)) == {
        "frozen": 64,
        "a": 128,
        "mtp.0": 64,
    }
    assert state_bytes(shared) == state_bytes(twin)
    assert head.bias.numpy().any()
    assert not frozen.bias.numpy().any()
    assert counted(frozen) == 0


def test_a_skipped_step_drops_the_counts_and_keeps_the_bias(monkeypatch):
    monkeypatch.setattr(amp_global_state(), "amp_dtype", "float16")  # or it scales nothing
    with monkeypatch.context() as patch:  # Paddle turns a GradScaler off on the CPU
        patch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: ON_A_GPU)
        scaler = paddle.amp.GradScaler(init_loss_scaling=2.0)
    router = qb.QuantileRouter(8, 8, 2)
    optimizer = paddle.optimizer.SGD(parameters=router.parameters())
    for overflows in (True, False):
        loss = router(SCORES)[0].sum() * (float("inf") if overflows else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad(set_to_zero=False)
        stats = step(router, scaler)
        assert (stats.skipped[0], stats.updated[0]) == (overflows, not overflows)
        assert router.balancer.bias.numpy().any() == (not overflows)
        assert (stats.tokens[0], counted(router.balancer)) == (64, 0)


def test_a_scaler_that_is_off_skips_nothing():
    balancer = qb.Balancer(8, 2)
    balancer(SCORES)
    assert step(balancer, paddle.amp.GradScaler(enable=False)).updated[0]


def reloaded(balancer, **options):
    file = io.BytesIO()
    paddle.save(balancer.state_dict(), file)
    file.seek(0)
    fresh = qb.Balancer(8, 2, **options)
    assert fresh.set_state_dict(paddle.load(file)) == ([], [])
    return fresh


@both_methods
def test_a_resumed_run_goes_on_bit_for_bit(method):
    gate, options = Gate(8), {"method": method, "jitter": True}
    batches, unbroken = [gate.scores(200) for _ in range(12)], qb.Balancer(8, 2, **options)
    train_on(unbroken, batches[:6])
    resumed = reloaded(unbroken, **options)
    for balancer in (unbroken, resumed):
        train_on(balancer, batches[6:])
    assert state_bytes(resumed) == state_bytes(unbroken)


@both_methods
def test_state_and_counts_change_in_place(method):
    balancer = qb.Balancer(8, 2, method=method)
    held = balancer.state_dict()

    def addresses():
        tensors = *balancer.buffers(), *balancer.counts
        return [each.data_ptr() for each in tensors if each is not None]

    before = addresses()
    (stats,) = train_on(balancer, [SCORES.numpy()])
    assert addresses() == before
    assert held["bias"].numpy().tobytes() == stats.bias[0].tobytes()
    balancer.eval()
    best = (SCORES.numpy() + stats.bias[0]).argmax(1)
    np.testing.assert_array_equal(balancer(SCORES)[:, 0], best)
    assert (best != SCORES.numpy().argmax(1)).any()


def test_freezing_from_a_step_holds_across_a_resume():
    def updates(balancer, steps):
        callback = qb.QuantileBalancingCallback(freeze_at_step=3)
        for _ in range(steps):
            balancer(SCORES)
            yield callback.step(balancer).updated[0]

    balancer = qb.Balancer(8, 2)
    assert list(updates(balancer, 2)) == [True, True]
    assert list(updates(reloaded(balancer), 3)) == [True, False, False]


def test_a_trainer_gives_the_step():
    balancer, callback = qb.Balancer(8, 2), qb.MoEQuantileBalancingCallback(freeze_at_step=5)
    for finished, updated in [(4, True), (5, False)]:
        balancer(SCORES)
        callback.on_optimizer_end(state=SimpleNamespace(global_step=finished), model=balancer)
        assert callback.stats.updated[0] == updated


def test_a_list_of_ranks_is_no_group():
    with pytest.raises(ValueError, match="new_group"):
        qb.QuantileBalancingCallback(group=[0]).step(qb.Balancer(8, 2))


def test_a_model_without_a_balancer_is_refused():
    with pytest.raises(ValueError, match="nothing to balance"):
        step(paddle.nn.Linear(2, 2))


@pytest.mark.slow
def test_ten_thousand_steps_keep_memory_flat_and_the_bias_bounded(tmp_path):
    gate, balancers = Gate(16), [qb.Balancer(16, 2), qb.Balancer(16, 2, method="k3")]
    batches = [paddle.to_tensor(gate.scores(128, turned=turn / 16)) for turn in range(101)]
    callback = qb.QuantileBalancingCallback(log_dir=tmp_path)

    def train(steps):
        for at in range(steps):
            for balancer in balancers:
                balancer(batches[at % 101])
            stats = callback.step(balancers, metrics={"loss": 1.0})
            assert np.abs(stats.bias).max() < 1
        gc.collect()
        return len(gc.get_objects()), psutil.Process().memory_info().rss

    (objects, resident), (objects_later, resident_later) = train(1000), train(9000)
    callback.close()
    assert objects_later - objects < 1000
    assert resident_later - resident < 4 << 20
