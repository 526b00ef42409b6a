"""Loads from routes: the experts that each token chose in each layer."""

import numpy as np

_TOKENS_A_MICRO_BATCH = (256, 4096)
_MICRO_BATCHES_WANTED = 48
_MOST_EXPERTS = 4096
_MOST_LOADS = 1 << 28


def count_routes(
    sequences: list[np.ndarray], experts: int | None, tokens: int | None
) -> tuple[np.ndarray, int]:
    """Count routes `[..., layers, k]` into loads `[layers, micro-batches, experts]`.

    Also returns the tokens in one micro-batch. Padding and dense layers are not counted. They hold
    one value k times, or values that are not expert numbers.
    """
    if len({each.shape[-2:] for each in sequences}) > 1:
        raise ValueError("its routes differ in their layers or in k")
    flat = [each.reshape(-1, *each.shape[-2:]) for each in sequences]
    routes = flat[0] if len(flat) == 1 else np.concatenate(flat)
    is_route = np.stack([_is_route(routes[:, layer]) for layer in range(routes.shape[1])], axis=1)
    real = np.flatnonzero(is_route.any(axis=1))
    highest = int(routes.max(where=is_route[..., None], initial=0))
    if highest >= (experts or _MOST_EXPERTS):
        raise ValueError(f"it names expert {highest}, of {experts or 'at most 4,096'} experts")
    experts = experts or highest + 1
    tokens = tokens or int(np.clip(len(real) // _MICRO_BATCHES_WANTED, *_TOKENS_A_MICRO_BATCH))
    count = max(len(real) // tokens, 1)
    if routes.shape[1] * count * experts > _MOST_LOADS:
        raise ValueError(
            f"{count:,} micro-batches of {experts:,} experts are more than a fit needs or memory "
            "may hold: give more --tokens, or fewer routes"
        )
    real = real[: count * tokens]
    starts = (np.arange(len(real)) // tokens * experts)[:, None]
    loads = np.empty((routes.shape[1], count, experts), np.int32)
    for layer, table in enumerate(loads):
        places = (starts + routes[real, layer].astype(np.int64))[is_route[real, layer]]
        table[:] = np.bincount(places.ravel(), minlength=table.size).reshape(table.shape)
    return loads, min(tokens, len(real))


def _is_route(ids: np.ndarray) -> np.ndarray:
    """bool `[tokens]` from `[tokens, k]`."""
    if ids.dtype.kind == "f" and not (ids % 1 == 0).all():
        raise ValueError("its routes are not whole numbers")
    if ids.shape[1] > 1:
        return (ids >= 0).all(axis=1) & (ids != ids[:, :1]).any(axis=1)
    # With k = 1, we can only detect an unrouted layer, in which all tokens have the same value.
    return (ids[:, 0] >= 0) & (ids != ids[0]).any()
