"""What the tests of renumbering share."""

import numpy as np

from paddle_qb.placement import Placement


def shuffled(layers, experts=8, num_groups=1, seed=0):
    """A random placement on two ranks. `layers` is their number or their names."""
    rng = np.random.default_rng(seed)
    names = None if isinstance(layers, int) else list(layers)
    groups = np.arange(experts).reshape(num_groups, -1)
    slots = [rng.permuted(rng.permutation(groups), axis=1).ravel() for _ in names or range(layers)]
    return Placement(slots, ranks=2, num_groups=num_groups, layers=names)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
