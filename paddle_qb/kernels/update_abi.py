"""The ctypes bindings of csrc/qb_update.h. Nothing here needs Paddle."""

import array
import ctypes
import enum
import math
from collections.abc import Iterable, Sequence

from paddle_qb.kernels.abi import METHODS, routing_fields
from paddle_qb.kernels.routing import Routing

TALLIES = 4  # bad rows, frozen, skipped, and the bias's checksum
VECTORS = 9  # in the workspace
# The fields of QbLayer, named as in the header. All have 64 bits, and zero is a null pointer.
LAYER_FIELDS = (
    *("histogram", "load", "bad_rows", "micro_batches", "control"),
    *("bias", "gain", "last_error", "drift", "steps", "bin_range", "mirror_low", "mirror_high"),
    *("mirror_counts", "mirror_count_words", "micro_batch_rows"),
    *("frozen", "sends_zeros", "max_change"),
)

_POINTERS = (
    "layers coarse fine load bias summary previous_bias previous_summary workspace overflow stream"
)
_INTEGERS = (
    "num_layers experts top_k groups top_groups bins fine_bins method has_estimator shifts_bias "
    "skipped device"
)


class Column(enum.IntEnum):
    """The columns of a layer's summary. The last four accumulate over the steps."""

    LOCAL_CHOICES = 0
    BAD_ROWS = 1
    UPDATED = 2
    SKIPPED = 3
    BIAS_CHANGE = 4
    GAIN = 5
    REROUTED = 6
    STATUS = 7
    MOST_REROUTED = 8
    STEPS_MOSTLY_BAD = 9
    STEPS_APART = 10  # steps in which the ranks held different biases or step counts
    OUTSIDE_MOVES = 11  # how often something else changed the bias between two updates


class Status(enum.IntEnum):
    """Why `margin` cannot balance a layer."""

    FINE = 0
    TIED = 1
    OUT_OF_RANGE = 2


class UpdateArgs(ctypes.Structure):
    """QbUpdateArgs. Pointers are set as integer addresses, and None is null."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        ("max_rerouted", ctypes.c_double),
        ("ranks", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in _INTEGERS.split()),
    )

    @classmethod
    def of(cls, routing: Routing, **fields: float | None) -> "UpdateArgs":
        return cls(**routing_fields(routing), fine_bins=fine_bins(routing.num_bins), **fields)

    def set_layers(self, words: Iterable[int]) -> None:
        """`words` holds each layer's LAYER_FIELDS, one layer after another."""
        self._table = array.array("q", words)  # kept alive with this structure
        self.layers, size = self._table.buffer_info()
        self.num_layers = size // len(LAYER_FIELDS)

    def set_column(self, field: str, values: Sequence[int]) -> None:
        """Sets one of LAYER_FIELDS for every layer."""
        self._table[LAYER_FIELDS.index(field) :: len(LAYER_FIELDS)] = array.array("q", values)

    def set_max_changes(self, values: Sequence[float]) -> None:
        """Sets `max_change` for every layer. It is the only float field."""
        self.set_column("max_change", array.array("q", array.array("d", values).tobytes()))

    def coarse_width(self) -> int:
        """The width of a layer's row in the first message."""
        coarse_bins = self.bins // self.fine_bins if self.has_estimator else 0
        has_control = self.has_estimator and self.method == METHODS["margin"]
        return self.experts * (coarse_bins + has_control + 1) + TALLIES


def fine_bins(num_bins: int) -> int:
    """The number of bins in a coarse bin: the divisor that sends the least, such as 25 for 1000."""
    return max(size for size in range(1, math.isqrt(num_bins) + 1) if num_bins % size == 0)
