"""Run logs as one HTML page."""

from paddle_qb._lazy import lazy_exports

_HOMES = {"write_report": ".build"}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
