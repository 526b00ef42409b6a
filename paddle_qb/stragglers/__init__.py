"""Find the ranks that slow a job down, say why, and act on it."""

from paddle_qb._lazy import lazy_exports

_HOMES = {
    "Cause": ".detect.findings",
    "Diagnosis": ".detect.findings",
    "Finding": ".detect.findings",
    "diagnose": ".sources",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
