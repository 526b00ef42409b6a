"""Trainer hooks. They connect the packages below and compute nothing."""

from paddle_qb._lazy import lazy_exports

_HOMES = {"install_from_yaml": ".install"}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
