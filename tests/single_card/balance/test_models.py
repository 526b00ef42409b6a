"""One callback and the models that it is given: changed, rolled back, spoilt, or more than one."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from paddle_qb.telemetry import read_records
from tests.support.balancing import counted, step
from tests.support.fleet_router import hidden_states, make_router
from tests.support.scores import Gate

SCORES = paddle.to_tensor(Gate(8).scores(64))


def blocks(count=2):
    return paddle.nn.LayerList(
        paddle.nn.LayerDict({"moe": qb.Balancer(8, 2)}) for _ in range(count)
    )


def logged_steps(folder):
    return [record["step"] for record in read_records(folder) if record["kind"] == "balance"]


def test_the_model_is_walked_once(monkeypatch):
    model, callback, stray = blocks(), qb.QuantileBalancingCallback(), qb.Balancer(8, 2)
    stray(SCORES)
    callback.step(model)
    monkeypatch.setattr(paddle.nn.Layer, "named_sublayers", lambda *_, **__: pytest.fail("a walk"))
    for _ in range(3):
        model[0]["moe"](SCORES)
        stray(SCORES)
        assert callback.step(model).tokens.tolist() == [64, 0]


@pytest.mark.parametrize("built", ["before", "after"])
@pytest.mark.parametrize("where", ["beside the others", "inside a dense layer"])
def test_a_router_that_is_added_later_is_balanced(built, where):
    model, callback, early = blocks(1), qb.QuantileBalancingCallback(), qb.Balancer(8, 2)
    model.append(paddle.nn.Sequential(paddle.nn.Identity()))
    callback.step(model)
    added = early if built == "before" else qb.Balancer(8, 2)
    (model if where == "beside the others" else model[1][0]).add_sublayer("2", added)
    added(SCORES)
    assert callback.step(model).tokens.tolist() == [0, 64]
    assert added.bias.numpy().any()


def test_a_router_that_is_removed_is_left_alone():
    model, callback = blocks(), qb.QuantileBalancingCallback()
    callback.step(model)
    removed = model[1].pop("moe")
    removed(SCORES)
    assert callback.step(model).names == ["0.moe"]
    assert counted(removed) == 64


def test_the_callback_keeps_no_model_alive():
    model, callback = blocks(), qb.QuantileBalancingCallback()
    callback.step(model)
    block = weakref.ref(model[0])
    del model
    gc.collect()
    assert block() is None


def test_an_actor_and_a_critic_each_get_their_own_steps():
    callback, models = qb.QuantileBalancingCallback(freeze_at_step=10), [blocks(1), blocks(1)]
    updates = np.zeros(2, int)
    for _ in range(12):
        for number, model in enumerate(models):
            model[0]["moe"](SCORES)
            updates[number] += callback.step(model).updated[0]
    assert updates.tolist() == [10, 10]


def test_a_second_model_may_not_replace_the_first_ones_log(tmp_path):
    callback, actor, critic = qb.QuantileBalancingCallback(log_dir=tmp_path), blocks(), blocks()
    callback.step(actor)
    with pytest.raises(ValueError, match="a log_dir of its own"):
        callback.step(critic)
    callback.step(actor)
    callback.close()
    assert logged_steps(tmp_path) == [1, 2]


def test_a_model_that_is_built_again_may_go_on_with_the_log(tmp_path):
    callback, model = qb.QuantileBalancingCallback(log_dir=tmp_path, log_every=1), blocks()
    callback.step(model)
    saved = copy.deepcopy(model.state_dict())
    callback.step(model)
    model = blocks()
    model.set_state_dict(saved)
    for _ in range(2):
        callback.step(model)
    callback.close()
    assert logged_steps(tmp_path) == [1, 2, 3]


def test_a_rollback_takes_the_step_number_back():
    callback, balancer, updated = (
        qb.QuantileBalancingCallback(freeze_at_step=3),
        qb.Balancer(8, 2),
        [],
    )
    for turn in range(8):
        if turn == 1:
            saved = {key: value.clone() for key, value in balancer.state_dict().items()}
        if turn == 5:
            balancer.set_state_dict(saved)
        balancer(SCORES)
        updated.append(callback.step(balancer).updated[0])
    assert updated == [True] * 3 + [False] * 2 + [True] * 2 + [False]


def test_a_layer_may_come_back_with_more_experts(tmp_path):
    model, callback = blocks(1), qb.QuantileBalancingCallback(log_dir=tmp_path, log_every=1)
    for experts in (8, 8, 16, 16):
        if experts != model[0]["moe"].routing.num_experts:
            model[0]["moe"] = qb.Balancer(experts, 2)
        model[0]["moe"](paddle.rand([5, experts]))
        assert len(callback.step(model).load[0]) == experts
    callback.close()
    assert logged_steps(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(("key", "value"), [("bias", np.nan), ("bias", np.inf), ("drift", np.nan)])
def test_a_loaded_state_that_is_not_finite_names_its_layer_at_once(steps_before, key, value):
    model, callback = blocks(), qb.QuantileBalancingCallback()
    for _ in range(steps_before):
        callback.step(model)
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    state[f"1.moe.{key}"][3] = value
    model.set_state_dict(state)
    with pytest.raises(ValueError, match=rf"{key} of 1\.moe"):
        callback.step(model)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "has become NaN"), (-np.inf, "holds -inf")])
def test_a_bias_that_is_spoilt_later_stops_the_job_although_nobody_reads_the_stats(value, cause):
    model, callback = blocks(), qb.QuantileBalancingCallback()
    callback.step(model)
    model[1]["moe"].bias[3] = value
    callback.step(model, step=99)
    with pytest.raises(ValueError, match=rf"bias of 1\.moe {cause}"):
        callback.step(model)


def test_a_frozen_bias_may_shut_an_expert_out():
    balancer = qb.Balancer(8, 2)
    balancer.bias[3], balancer.frozen = -np.inf, True
    balancer(SCORES)
    assert qb.QuantileBalancingCallback().step(balancer).load[0][3] == 0


def test_tokens_that_cannot_be_routed_in_step_after_step_stop_the_job(tmp_path):
    model, callback = blocks(), qb.QuantileBalancingCallback(log_dir=tmp_path)
    with pytest.raises(ValueError, match=r"for 10 steps, most tokens of 1\.moe"):
        for _ in range(10):
            model[1]["moe"](SCORES * np.nan)
            callback.step(model)
    callback.close()


def test_one_step_of_mostly_bad_rows_is_reported_although_nobody_reads_the_stats(our_warnings):
    model, callback = blocks(), qb.QuantileBalancingCallback()
    for number in range(1, 101):
        if number == 7:
            model[1]["moe"](paddle.concat([SCORES[:10], SCORES * np.nan]))
        callback.step(model, step=number)
    (warning,) = our_warnings()
    assert "Most tokens of 1.moe" in warning


def test_threads_that_share_a_balancer_lose_no_count():
    balancer, scores = qb.Balancer(8, 2), paddle.to_tensor(Gate(8).scores(4096))
    threads = [
        threading.Thread(target=lambda: [balancer(scores) for _ in range(40)]) for _ in "abc"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counted(balancer) == 3 * 40 * 4096


def test_a_forward_pass_counts_while_another_thread_is_in_backward():
    balancer, weight = qb.Balancer(8, 2), paddle.ones([1])
    weight.stop_gradient = False

    def route_on_another_thread(_):
        thread = threading.Thread(target=balancer, args=[SCORES])
        thread.start()
        thread.join()

    weight.register_hook(route_on_another_thread)
    (weight * 2).backward()
    assert step(balancer).tokens.tolist() == [64]


@pytest.mark.parametrize("options", [{"jitter": "false"}, {"jitter": 0.1}])
def test_a_switch_must_be_true_or_false(options):
    with pytest.raises(ValueError, match="jitter must be True or False"):
        qb.Balancer(8, 2, **options)


@pytest.mark.parametrize(("name", "value"), [("top_k", 4), ("num_experts", 16), ("method", "k3")])
def test_a_size_cannot_be_changed_afterwards(name, value):
    with pytest.raises(ValueError, match=f"{name} is fixed"):
        setattr(qb.Balancer(8, 2), name, value)


def test_a_slice_that_is_taken_anew_at_each_step_is_one_model(tmp_path):
    model, callback = blocks(3), qb.QuantileBalancingCallback(log_dir=tmp_path)
    for _ in range(20):
        model[1]["moe"](SCORES)
        callback.step(model[1:])
        gc.collect(0)
    callback.close()
    assert logged_steps(tmp_path) == [1, 10, 20]


def test_load_state_takes_the_step_number_back_for_a_wrapped_model_too(tmp_path):
    router, callback = make_router(), qb.QuantileBalancingCallback(freeze_at_step=2)
    wrapper, updated = paddle.nn.Sequential(router), []
    qb.attach(router)
    for turn in range(5):
        if turn == 1:
            callback.save_state(router, tmp_path)
        if turn == 3:
            callback.load_state(router, tmp_path)
        router(hidden_states(16))
        updated.append(callback.step(wrapper).updated[0])
    assert updated == [True, True, False, True, False]


def test_faults_are_read_at_log_steps_only(our_warnings):
    model, callback = blocks(), qb.QuantileBalancingCallback(log_every=70)
    callback.step(model)
    model[1]["moe"](SCORES * np.nan)
    for _ in range(2, 140):
        callback.step(model)
    assert not our_warnings()
    callback.step(model)
    assert len(our_warnings()) == 1


def test_a_fault_is_still_reported_after_a_rollback(our_warnings):
    model, callback = blocks(), qb.QuantileBalancingCallback()
    callback.step(model)
    model[1]["moe"](SCORES * np.nan)
    callback.step(model)
    model.set_state_dict(blocks().state_dict())
    callback.step(model)
    (warning,) = our_warnings()
    assert "Most tokens of 1.moe" in warning


def test_pickled_stats_hold_their_values_and_no_part_of_the_model():
    router = make_router()
    qb.attach(router)
    router(hidden_states(16))
    stats = qb.QuantileBalancingCallback(log_every=1, expert_parallel=2).step(router)
    pickled = pickle.dumps(stats)
    assert b"RoutedLayer" not in pickled
    restored = pickle.loads(pickled)
    for name in "names", "load", "bias", "rank_peak", "micro_batches", "trained", "expert_parallel":
        np.testing.assert_equal(getattr(restored, name), getattr(stats, name))


def test_paddles_check_for_nan_finds_none_in_the_memory_of_a_step():
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback()
    for _ in range(5):
        balancer(SCORES)
        for size, dtype in (8, "float32"), (12, "float64"), (72, "float64"):
            freed = [paddle.full([size], np.nan, dtype) for _ in range(20)]
            del freed
        paddle.set_flags({"FLAGS_check_nan_inf": True})
        try:
            assert callback.step(balancer).updated[0]
        finally:
            paddle.set_flags({"FLAGS_check_nan_inf": False})


def test_a_step_may_be_taken_inside_to_static():
    balancer, callback = qb.Balancer(8, 2), qb.QuantileBalancingCallback()

    @paddle.jit.to_static
    def train_step(scores):
        chosen = balancer(scores)
        callback.step(balancer)
        return chosen + 1

    for _ in range(3):
        train_step(SCORES)
    assert (balancer.steps.item(), callback.stats.tokens[0]) == (3, 64)


def test_a_router_that_is_renamed_is_reported_by_its_new_name():
    model, callback = blocks(1), qb.QuantileBalancingCallback()
    callback.step(model)
    model[0]["renamed"] = model[0].pop("moe")
    assert callback.step(model).names == ["0.renamed"]
