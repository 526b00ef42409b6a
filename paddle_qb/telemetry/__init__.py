"""Metrics reduced across ranks, and the run log."""

from paddle_qb._lazy import lazy_exports

_HOMES = {
    "reduce_gathered": ".reduce",
    "reduce_metrics": ".across_ranks",
    "read_records": ".run_log",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
