"""Process groups, collectives, and packing of sequences for context parallelism (CP)."""

from paddle_qb._lazy import lazy_exports

_HOMES = {
    "pack": ".packing",
    "Packed": ".packing",
    "PackingPlan": ".packing",
    "unpack": ".unpacking",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
