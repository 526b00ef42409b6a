"""Act on a straggler, with one function for each remedy. All are opt-in and keep the gradient."""

from paddle_qb._lazy import lazy_exports

_HOMES = {
    "all_reduce_around": ".all_reduce",
    "evict": ".eviction.runner",
    "replan": ".replanning",
    "reshape_schedule": ".scheduling",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
