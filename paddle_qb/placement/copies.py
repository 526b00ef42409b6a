"""What the spare slots of a running job hold, given that each micro-batch is split exactly."""

import numpy as np

from paddle_qb.kernels.split_network import EMPTY


def choose_copies(
    loads: np.ndarray, owners: np.ndarray, spare: int, node_size: int | None = None
) -> np.ndarray:
    """From `loads [micro-batches, E]` and `owners [ranks, own]` to `[ranks, spare]`.

    With `node_size`, a copy stays on its owner's node.
    """
    ranks, experts = len(owners), loads.shape[1]
    home, nodes = np.argsort(owners.ravel()) // owners.shape[1], np.arange(ranks)
    nodes //= node_size or ranks
    holds, is_near = home[:, None] == np.arange(ranks), nodes[home, None] == nodes
    share = holds * loads.mean(axis=0)[:, None]
    copies = np.full((ranks, spare), EMPTY)
    for _ in range(ranks * spare):
        total = share.sum(axis=0)
        high = (total * holds).max(axis=1, keepdims=True)
        gain = (high - total + 1) * share.max(axis=1, keepdims=True)
        gain = np.where(~holds & is_near & (copies[:, -1] == EMPTY), gain, -np.inf)
        expert, rank = divmod(gain.argmax(), ranks)
        if gain[expert, rank] == -np.inf:
            break
        copies[rank, (copies[rank] != EMPTY).sum()], holds[expert, rank] = expert, True
        share[expert] = holds[expert] * share[expert].sum() / holds[expert].sum()
    assert holds.shape == (experts, ranks)
    return copies
