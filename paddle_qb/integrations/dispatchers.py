"""The token dispatchers under which an expert's load is the work of one EP rank."""

from collections.abc import Iterable

_SETTING = "moe_token_dispatcher_type"
# Each gives a rank a run of consecutive experts, as `rank_peak` assumes.
_KNOWN = ("alltoall", "deepep", "hybridep")
_SLICES = "every EP rank computes a slice of every expert"
_RANKS_SHARE_EXPERTS = {
    "allgather": _SLICES,
    "ringmoe": _SLICES,
    "moonep": "EP ranks compute copies of each other's busy experts",
}


def why_no_rank_peak(holders: Iterable[object], *, if_unnamed: str | None) -> str | None:
    """None if `rank_peak` is valid. The first of `holders` that names a dispatcher decides."""
    name = next(filter(None, (getattr(each, _SETTING, None) for each in holders)), None)
    if name is None:
        return if_unnamed
    if name in _KNOWN:
        return None
    how = _RANKS_SHARE_EXPERTS.get(name, "paddle_qb does not know which rank computes an expert")
    return f"under the {name} dispatcher {how}"
