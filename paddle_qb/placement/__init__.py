"""Which expert-parallel (EP) rank holds which expert. NumPy only."""

from paddle_qb._lazy import lazy_exports

_HOMES = {
    "fit": ".fitting",
    "Placement": ".slots",
    "write_map": ".maps",
    "Numbering": "..checkpoints.numbering",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
