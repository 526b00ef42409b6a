import itertools

import numpy as np
import paddle
import pytest

from paddle_qb.parallel import PackingPlan, pack, unpack
from paddle_qb.parallel.layouts import LAYOUTS

PAD = -7


@pytest.fixture(params=[True, False], ids=["strides", "no strides"])
def with_and_without_stride_kernels(request):
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": request.param})
    yield
    paddle.set_flags(before)


def numbered(lengths):
    """Sequences whose tokens count up from 1."""
    parts = np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])
    return [paddle.to_tensor(part) for part in parts]


def on_every_rank(sequences, cp_size, **options):
    return [pack(sequences, cp_size=cp_size, cp_rank=rank, **options) for rank in range(cp_size)]


def by_the_definition(sequences, cp, rank, tp, layout):
    """With lists, and none of the plan's arithmetic."""

    def share(tokens):
        count = cp if cp == 1 or layout == "contiguous" else 2 * cp
        tokens = tokens + [PAD] * (-len(tokens) % (count * tp))
        size = len(tokens) // count
        chunks = [tokens[n * size : (n + 1) * size] for n in range(count)]
        return chunks[rank] + (chunks[-1 - rank] if count > cp else [])

    if layout == "zigzag":
        return [token for tokens in sequences for token in share(tokens)]
    return share([token for tokens in sequences for token in tokens])


def check_batch(lengths, cp, tp, layout):
    sequences = numbered(lengths)
    tokens = [each.tolist() for each in sequences]
    place_of = {PAD: 0} | {token: n for each in tokens for n, token in enumerate(each)}
    options = {"tp_size": tp, "layout": layout, "pad_value": PAD}
    shares = on_every_rank(sequences, cp, **options)
    joined = on_every_rank(numbered([sum(lengths)])[0], cp, lengths=lengths, **options)
    for rank, packed in enumerate(shares):
        expected = by_the_definition(tokens, cp, rank, tp, layout)
        assert packed.values.tolist() == joined[rank].values.tolist() == expected
        assert packed.mask.tolist() == [token != PAD for token in expected]
        assert packed.position_ids.tolist() == [place_of[token] for token in expected]
        assert packed.cu_seqlens.tolist() == [0, *itertools.accumulate(lengths)]
        assert packed.cu_seqlens_padded.tolist()[-1] == len(expected) * cp
    assert real_tokens(shares) == list(range(1, sum(lengths) + 1))
    restored = unpack([packed.values for packed in shares], shares[0].plan)
    assert [each.tolist() for each in restored] == tokens


def real_tokens(shares):
    return sorted(np.concatenate([each.values.numpy()[each.mask.numpy()] for each in shares]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("cp", "tp"), list(itertools.product([1, 2, 4], repeat=2)))
def test_each_token_appears_once_and_is_restored(layout, cp, tp):
    check_batch(np.random.default_rng(cp * tp).permutation(65).tolist(), cp, tp, layout)
    check_batch([0, 0], cp, tp, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_length_by_itself(layout):
    for length, cp, tp in itertools.product(range(65), [1, 2, 4], [1, 2, 4]):
        check_batch([length], cp, tp, layout)


def test_a_batch_to_check_by_eye():
    first, second = on_every_rank(numbered([7, 3]), 2)
    assert first.values.tolist() == [1, 2, 7, 0, 8, 0]
    assert second.values.tolist() == [3, 4, 5, 6, 9, 10]
    assert first.position_ids.tolist() == [0, 1, 6, 0, 0, 0]
    assert first.cu_seqlens_padded.tolist() == [0, 8, 12]
    assert first.cu_seqlens.dtype == first.cu_seqlens_padded.dtype == paddle.int32


def test_one_token_is_padded_along_its_first_axis():
    first, second = on_every_rank([paddle.ones([1, 48, 8], "int16")], 2, axis=0)
    assert first.values.shape == second.values.shape == [2, 48, 8]
    assert (first.mask.tolist(), second.mask.tolist()) == ([True, False], [False, False])
    assert first.values.numpy()[0].all() and first.values.numpy().sum() == 48 * 8
    assert first.cu_seqlens_padded.tolist() == [0, 4]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("length", "cp"), [(5, 2), (5, 4), (129, 2), (129, 4)])
def test_a_large_multiple_loses_no_token(layout, length, cp):
    shares = on_every_rank(numbered([length]), cp, layout=layout, multiple=1024, pad_value=PAD)
    assert real_tokens(shares) == list(range(1, length + 1))
    for packed in shares:
        assert len(packed.values) == 1024 // cp
        assert (packed.values.numpy()[~packed.mask.numpy()] == PAD).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_multiple_that_the_chunks_do_not_divide(layout):
    shares = on_every_rank(numbered([8]), 2, layout=layout, multiple=10)
    assert real_tokens(shares) == list(range(1, 9))
    assert [len(each.values) for each in shares] == [5 if layout == "contiguous" else 10] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cp", [1, 2, 4])
def test_no_label_crosses_a_sequence(layout, cp):
    shares = on_every_rank(numbered([4, 0, 4]), cp, layout=layout, shift=True, pad_value=-100)

    def restored(field):
        return unpack([getattr(each, field) for each in shares], shares[0].plan, flat=True).tolist()

    assert restored("values") == [2, 3, 4, -100, 6, 7, 8, -100]
    assert restored("mask") == [True, True, True, False] * 2
    assert restored("position_ids") == [0, 1, 2, 3] * 2


def test_sequences_may_lack_their_last_row():
    plan = PackingPlan([3, 0, 1, 2])
    options = {"pad_value": -1, "allow_short": True}
    assert plan.pack(numbered([2, 0, 0, 2]), **options).values.tolist() == [1, 2, -1, -1, 3, 4]
    assert plan.pack(numbered([3])[0], **options).values.tolist() == [1, 2, -1, -1, 3, -1]
    with pytest.raises(ValueError, match="sequence 0 has 1 rows, but length 3"):
        plan.pack(numbered([1, 0, 1, 2]), **options)


@pytest.mark.parametrize("trailing", [[], [3], [2, 4], [0]])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int64", "float16", "bfloat16", "complex64"]
)
def test_any_dtype_and_trailing_axes(dtype, trailing):
    data = np.random.default_rng(0).integers(0, 100, [12, *trailing]).astype("float32")
    whole = paddle.to_tensor(data).astype(dtype)
    rows = np.concatenate([whole.numpy(), paddle.ones([1, *trailing]).astype(dtype).numpy()])
    views = [whole[1:8], whole[8:11]]  # whose addresses are not aligned
    for given in (views, whole[1:11]):
        shares = on_every_rank(given, 2, lengths=[7, 3], pad_value=1)
        assert shares[0].values.dtype == whole.dtype
        np.testing.assert_array_equal(shares[0].values.numpy(), rows[[1, 2, 7, -1, 8, -1]])
        restored = unpack([each.values for each in shares], shares[0].plan)
        np.testing.assert_array_equal(restored[1].numpy(), rows[8:11])


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "bfloat16"])
@pytest.mark.usefixtures("with_and_without_stride_kernels")
def test_the_tokens_may_lie_on_another_axis_as_in_m_rope_position_ids(axis, dtype):
    ids = [paddle.arange(3.0 * length).reshape([3, length]).astype(dtype) for length in (7, 3)]
    shares = on_every_rank(ids, 2, axis=axis)
    by_row = [pack([each[row] for each in ids], cp_size=2, cp_rank=0) for row in range(3)]
    assert shares[0].values.tolist() == [each.values.tolist() for each in by_row]
    assert shares[0].mask.tolist() == by_row[0].mask.tolist()
    restored = unpack([each.values for each in shares], shares[0].plan, axis=axis)
    assert [each.tolist() for each in restored] == [each.tolist() for each in ids]


@pytest.mark.parametrize(
    "shape", [[3, 8], [4, 8], [1, 8], [3, 1, 8], [3, 2, 8], [3, 1], [3, 3]], ids=str
)
@pytest.mark.parametrize("dtype", ["int64", "float32", "bool"])
@pytest.mark.parametrize("count", [1, 2])
def test_sequences_that_may_have_their_tokens_last_need_an_axis(shape, dtype, count):
    ids = [np.ones(shape, dtype)] * count
    with pytest.raises(ValueError, match="axis=, or give lengths="):
        pack(ids, cp_size=2, cp_rank=0)
    with pytest.raises(ValueError, match="name it with axis="):
        PackingPlan([7] * count).pack(ids)
    assert pack(ids, axis=-1).values.shape == [*shape[:-1], shape[-1] * count]
    for confirmed in {"axis": 0}, {"lengths": [shape[0]] * count}:
        assert pack(ids, **confirmed).values.shape == [shape[0] * count, *shape[1:]]


@pytest.mark.parametrize("shapes", [[[3], [3]], [[3, 8], [5, 8]], [[20, 32], [20, 32]]], ids=str)
def test_other_sequences_need_no_axis(shapes):
    packed = pack([paddle.ones(shape, "int64") for shape in shapes])
    assert len(packed.values) == sum(shape[0] for shape in shapes)


def test_gradients_flow_along_another_axis():
    source = paddle.to_tensor(np.ones([2, 5], "float32"), stop_gradient=False)
    packed, weights = pack([source], axis=1, multiple=4), paddle.arange(10.0).reshape([2, 5])
    (unpack(packed.values, packed.plan, flat=True, axis=1) * weights).sum().backward()
    assert source.grad.tolist() == weights.tolist()


@pytest.mark.parametrize("dtype", ["uint16", ">u2", "uint32", "int32", "float32"])
def test_numpy_arrays_keep_their_values(dtype):
    array = np.array([65535, 0, 40000, 0, 3, 0], dtype)[::2]
    assert pack([array, array[:1]]).values.tolist() == [65535, 40000, 3, 65535]


def test_transposed_views():
    base = paddle.arange(12).reshape([3, 4])
    matrix = base.T
    assert pack([matrix, matrix], axis=0).values.tolist() == matrix.tolist() * 2
    assert pack([matrix], axis=0).values.tolist() == matrix.tolist()
    base[0, 0] = 99
    assert matrix[0, 0].item() == 99, "it must still be a view"


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "bfloat16", "float32"])
@pytest.mark.usefixtures("with_and_without_stride_kernels")
def test_the_gather_that_devices_use_equals_the_copy_in_cpu_memory(dtype, monkeypatch):
    whole = paddle.arange(2.0, 53).reshape([17, 3]).astype(dtype)

    def shares():
        return [
            (each.values.dtype, each.values.numpy().tobytes())
            for given in (whole[1:], [whole[1:6], whole[:0], whole[6:15], whole[15:]])
            for each in on_every_rank(given, 2, lengths=[5, 0, 9, 2], pad_value=dtype != "bool")
        ]

    copied = shares()
    monkeypatch.setattr(paddle.base.core.Place, "is_cpu_place", lambda _: False)
    assert shares() == copied


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shift", [False, True])
def test_gradients_flow_through_pack_and_unpack(layout, shift):
    sequences = [each.astype("float32") for each in numbered([5, 0, 9, 2, 3])]
    for each in sequences[:-1]:
        each.stop_gradient = False
    shares = on_every_rank(sequences, 2, layout=layout, shift=shift, pad_value=5)
    restored = unpack([each.values**2 for each in shares], shares[0].plan)
    (restored[0].sum() + 10 * restored[2].sum()).backward()
    for n, weight in [(0, 1), (2, 10), (3, 0)]:
        expected = 2 * weight * sequences[n].numpy()
        expected[0] *= not shift
        assert sequences[n].grad.tolist() == expected.tolist()
    assert sequences[-1].grad is None


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_rank_has_gradients_for_its_own_tokens_only(dtype):
    tokens = paddle.ones([5], dtype)
    tokens.stop_gradient = False
    pack(tokens, lengths=[5], cp_size=2, cp_rank=1).values.astype("float32").sum().backward()
    assert tokens.grad.astype("float32").tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("lengths", [[3], [0, 3, 0]])
def test_gradients_flow_through_a_batch_of_one_sequence(lengths):
    tokens = paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    shares = on_every_rank(tokens, 2, lengths=lengths)
    restored = unpack([each.values for each in shares], shares[0].plan)
    restored[lengths.index(3)].square().sum().backward()
    assert tokens.grad.tolist() == [2, 4, 6]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_gradients_flow_through_lists_of_any_float_dtype(dtype):
    sequences = [paddle.ones([length, 2]).astype(dtype) for length in (5, 0, 3)]
    for each in sequences:
        each.stop_gradient = False
    shares = on_every_rank(sequences, 1)
    restored = unpack([each.values for each in shares], shares[0].plan)
    assert not any(each.stop_gradient for each in restored)
    restored[2].astype("float32").sum().backward()
    gradients = [sequences[n].grad.astype("float32").tolist() for n in (0, 2)]
    assert gradients == [[[0, 0]] * 5, [[1, 1]] * 3]


def test_a_retained_graph_gives_its_gradient_again():
    tokens = paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    shares = on_every_rank(tokens, 2, lengths=[2, 1])
    loss = unpack([each.values for each in shares], shares[0].plan)[0].square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert tokens.grad.tolist() == [4, 8, 0]


def test_second_derivatives_flow_through_pack():
    tokens = paddle.to_tensor([1.0, 2.0, 3.0], stop_gradient=False)
    share = pack(tokens, lengths=[3], cp_size=2, cp_rank=1).values
    (gradient,) = paddle.grad((share * share * share).sum(), tokens, create_graph=True)
    assert paddle.grad(gradient.sum(), tokens)[0].tolist() == [0, 12, 18]


def test_a_rank_with_only_padding_has_zero_gradients():
    token = paddle.to_tensor([[1.0, 2.0]], stop_gradient=False)
    pack([token], cp_size=2, cp_rank=1, axis=0).values.sum().backward()
    assert token.grad.tolist() == [[0, 0]]


FOUR = paddle.arange(4)


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "at least one tensor"),
        (FOUR, {}, "lengths="),
        ([[1, 2]], {}, r"sequences\[0\] must be a paddle.Tensor"),
        ([np.array(["a"])], {}, "not an array of <U1"),
        ([FOUR], {"axis": 1}, "has 1 axes, so axis 1"),
        ([FOUR], {"axis": 1.0}, "axis must be an integer"),
        ([paddle.ones([3, 4]), paddle.ones([3, 5])], {}, "axis="),
        (paddle.ones([3, 4]), {"lengths": [4]}, "axis="),
        ([FOUR, FOUR.sum()], {}, r"sequences\[1\] has no axes"),
        ([FOUR, FOUR.astype("int32")], {}, r"sequences\[1\] is paddle.int32"),
        ([FOUR, FOUR.reshape([2, 2])], {}, "only the token axis"),
        (FOUR, {"lengths": [2, 1]}, "4 rows, but lengths sum to 3"),
        (FOUR, {"lengths": [5, -1]}, "lengths must be from 0"),
        (FOUR, {"lengths": [2.0, 2.0]}, "lengths must be a list"),
        (FOUR, {"lengths": [2**30] * 2}, "int32"),
        ([FOUR, FOUR], {"lengths": [4, 2, 2]}, "2 sequences, but 3 lengths"),
        ([FOUR], {"layout": "striped"}, "layout"),
        ([FOUR], {"cp_size": 0}, "cp_size"),
        ([FOUR], {"cp_size": 2}, "pass cp_rank"),
        ([FOUR], {"cp_size": 2, "cp_rank": 2}, "cp_rank must be from 0 to 1"),
        ([FOUR], {"tp_size": 1.5}, "tp_size"),
        ([FOUR], {"multiple": 0}, "multiple"),
        ([FOUR], {"pad_value": 0.5}, "pad_value"),
        ([FOUR], {"pad_value": float("nan")}, "pad_value"),
        ([FOUR], {"pad_value": None}, "pad_value"),
        ([FOUR.astype("uint8")], {"pad_value": -100}, "does not fit in paddle.uint8"),
    ],
)
def test_pack_refuses_by_name(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        pack(sequences, **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [([FOUR], "1 ranks' shares"), ([FOUR, FOUR[:3]], "3 rows"), (FOUR, "pass group=")],
)
def test_unpack_refuses_by_name(values, message):
    with pytest.raises(ValueError, match=message):
        unpack(values, PackingPlan([8], cp_size=2, cp_rank=0))
