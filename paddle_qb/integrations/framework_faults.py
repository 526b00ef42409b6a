"""Faults of PaddleFormers 1.2.0 under which the experts do not compute what the router chose.

Each is detected by its faulty source line, so a release or fork that fixes it is not refused.
"""

import inspect

import paddle


def mixes_up_weights_in_eval(block: paddle.nn.Layer) -> bool:
    """GPT-OSS means to swap two axes, but in Paddle this call leaves them as they are."""
    return _forward_contains(getattr(block, "experts", None), "routing_weights.transpose([0, 1])")


def misroutes_batches(block: paddle.nn.Layer) -> bool:
    """The alltoall layer sorts its rows by a key that only has room for one sequence."""
    has_ranks = getattr(block, "expert_model_parallel_size", 1) > 1
    dispatcher = getattr(block, "communication", None)
    return has_ranks and _forward_contains(dispatcher, "expert_indices * seq_len + token_indices")


def _forward_contains(layer: object, line: str) -> bool:
    try:
        return line in inspect.getsource(inspect.getattr_static(layer, "forward"))
    except (AttributeError, OSError, TypeError):
        return False
