"""The ctypes bindings of csrc/qb.h. Nothing here needs Paddle."""

import ctypes
from pathlib import Path

from paddle_qb.kernels.routing import Routing, Weighting

ABI_VERSION = 5
METHODS = {"margin": 0, "k3": 1}
DTYPES = {"float32": 0, "bfloat16": 1, "float16": 2}
SCORES = {None: 0, "sigmoid": 1, "softmax": 2, "sqrt-softplus": 3}
INSTRUCTION_SETS = {"portable": 1, "AVX2": 2, "AVX-512": 3}


class KernelError(RuntimeError):
    """A native kernel is missing, refused its arguments, could not launch or answered wrongly."""


def _fields(pointers: str, integers: str) -> list[tuple[str, type]]:
    """Pointers are set as integer addresses, and None is null."""
    return [
        *((name, ctypes.c_void_p) for name in pointers.split()),
        ("tokens", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in integers.split()),
    ]


def routing_fields(routing: Routing) -> dict[str, int]:
    """The routing fields that QbRouteArgs and QbUpdateArgs share."""
    return {
        "experts": routing.num_experts,
        "top_k": routing.top_k,
        "groups": routing.num_groups,
        "top_groups": routing.top_groups,
        "bins": routing.num_bins,
        "method": METHODS[routing.method],
    }


class RouteArgs(ctypes.Structure):
    _fields_ = (
        *_fields(
            "scores bias mask jitter_step indices weights saved "
            "load bad_rows histogram micro_batch control steps gain drift workspace stream",
            "experts top_k groups top_groups bins method dtype score "
            "select_on_logits renormalize routes_masked is_given device threads instruction_set",
        ),
        ("scale", ctypes.c_float),
    )

    @classmethod
    def of(
        cls, routing: Routing, dtype: str, weighting: Weighting | None = None, **fields: int | None
    ) -> "RouteArgs":
        weighting = weighting or Weighting(None)
        return cls(
            **routing_fields(routing),
            dtype=DTYPES[dtype],
            score=SCORES[weighting.score],
            select_on_logits=weighting.select_on == "logits",
            renormalize=weighting.renormalize,
            scale=weighting.scale,
            **fields,
        )


class BackwardArgs(ctypes.Structure):
    _fields_ = _fields(
        "logits saved weights_grad logits_grad stream",
        "experts top_k dtype device threads instruction_set",
    )


class CountArgs(ctypes.Structure):
    _fields_ = _fields(
        "indices mask load micro_batch stream", "experts top_k index_bytes counts_masked device"
    )


def saved_words(top_k: int) -> int:
    """The size of a token's QbSoftmax and QbChoices, in int32."""
    return 2 + 3 * top_k


class Library:
    """One shared library that exports the ABI."""

    def __init__(self, path: str | Path) -> None:
        try:
            self._exports = ctypes.CDLL(str(path))
            version = self._exports.qb_abi_version()
        except (OSError, AttributeError) as error:
            raise KernelError(f"cannot load {error}") from None
        if version != ABI_VERSION:
            raise KernelError(
                f"{path} has ABI version {version}, not {ABI_VERSION}: reinstall paddle-qb"
            )
        self._exports.qb_workspace_bytes.argtypes = [ctypes.POINTER(RouteArgs)]
        self._exports.qb_workspace_bytes.restype = ctypes.c_int64
        self._exports.qb_error_text.restype = ctypes.c_char_p

    def workspace_bytes(self, args: RouteArgs) -> int:
        return self._exports.qb_workspace_bytes(args)

    def call(self, export: str, args: ctypes.Structure) -> None:
        """Runs an `int32_t export(const Args*)` whose result is 0, or a code for qb_error_text."""
        if code := getattr(self._exports, export)(ctypes.byref(args)):
            raise KernelError(self._exports.qb_error_text(code).decode())

    def value(self, export: str, args: ctypes.Structure) -> int:
        """What an `int32_t export(const Args*)` returns."""
        if not hasattr(self._exports, export):
            raise KernelError(f"the library was built before it had {export}: reinstall paddle-qb")
        return getattr(self._exports, export)(ctypes.byref(args))

    def instruction_sets(self) -> list[str]:
        """The instruction sets that the CPU library can use on this machine, with the best last."""
        has = self._exports.qb_has_instruction_set
        return [name for name, code in INSTRUCTION_SETS.items() if has(code)]
