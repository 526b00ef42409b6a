import paddle
import pytest
from paddle.distributed import fleet

from paddle_qb.parallel import pack, unpack


def test_sep_is_never_guessed_but_can_be_named():
    sep, sequences = (
        fleet.get_hybrid_communicate_group().get_sep_parallel_group(),
        [paddle.arange(5)],
    )
    with pytest.raises(ValueError, match="pass cp_size, cp_rank and layout"):
        pack(sequences)
    packed = pack(sequences, cp_size=2, cp_rank=sep.rank, layout="contiguous")
    assert unpack(packed.values, packed.plan, group=sep)[0].tolist() == [0, 1, 2, 3, 4]
