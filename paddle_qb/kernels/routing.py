"""The shape of one routing problem, and how its weights are made. Both are checked once."""

import math
import numbers
from dataclasses import dataclass

from paddle_qb._arguments import as_switch, is_integer

MAX_EXPERTS = 4096
MAX_TOP_K = 64
MAX_BINS = 65536
MARGIN_BINS = 256
# A margin bin's key is a float's exponent and first mantissa bit. That gives two bins for each
# power of two, starting at 2^-40.
MARGIN_KEY_SHIFT = 22
MARGIN_FIRST_KEY = (127 - 40) << 1
CONTROL_PERIOD = 8  # `margin` checks its bias once in this many steps
DEFAULT_BINS = {"margin": MARGIN_BINS, "k3": 1000}
SCORES = ("sigmoid", "softmax", "sqrt-softplus")
FLOAT32_MAX = math.ldexp(2 - 2**-23, 127)


@dataclass(frozen=True)
class Routing:
    num_experts: int
    top_k: int
    method: str = "margin"
    num_bins: int = MARGIN_BINS
    num_groups: int = 1
    top_groups: int = 1

    def __post_init__(self) -> None:
        if self.method not in DEFAULT_BINS:
            raise ValueError(f"method must be 'margin' or 'k3', not {self.method!r}")
        self._require_within("num_experts", 2, MAX_EXPERTS)
        self._require_within("top_k", 1, MAX_TOP_K)
        self._require_within("num_bins", 1, MAX_BINS)
        self._require_within("num_groups", 1, self.num_experts)
        self._require_within("top_groups", 1, self.num_groups)
        if self.top_k >= self.num_experts:
            raise ValueError(f"top_k={self.top_k} must be below num_experts={self.num_experts}")
        if self.num_experts % self.num_groups:
            raise ValueError(
                f"num_groups={self.num_groups} must divide num_experts={self.num_experts}"
            )
        allowed = self.top_groups * self.group_size
        if allowed <= self.top_k:
            raise ValueError(
                f"top_groups={self.top_groups} of num_groups={self.num_groups} allows {allowed} "
                f"experts, but top_k={self.top_k} needs {self.top_k + 1} to find a cutoff"
            )
        assert self.method != "margin" or self.num_bins == MARGIN_BINS

    @property
    def group_size(self) -> int:
        return self.num_experts // self.num_groups

    def _require_within(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not is_integer(value) or not least <= value <= most:
            raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
        object.__setattr__(self, name, int(value))


@dataclass(frozen=True)
class Weighting:
    """How a gate's logits become the weights of the chosen experts."""

    score: str | None = "sigmoid"  # None: the input already holds scores
    renormalize: bool = False
    scale: float = 1.0
    select_on: str = "scores"  # or "logits": what the bias is added to

    def __post_init__(self) -> None:
        if self.score is not None and self.score not in SCORES:
            raise ValueError(f"score must be one of {', '.join(SCORES)}, not {self.score!r}")
        if not (isinstance(self.scale, numbers.Real) and abs(float(self.scale)) <= FLOAT32_MAX):
            raise ValueError(f"scale must be a number that is finite, not {self.scale!r}")
        if self.select_on not in ("scores", "logits"):
            raise ValueError(f"select_on must be 'scores' or 'logits', not {self.select_on!r}")
        object.__setattr__(self, "renormalize", as_switch("renormalize", self.renormalize))
        object.__setattr__(self, "scale", float(self.scale))

    @property
    def uses_whole_row(self) -> bool:
        """Whether a weight depends on the logits of experts that were not chosen."""
        return self.score == "softmax" and not self.renormalize
