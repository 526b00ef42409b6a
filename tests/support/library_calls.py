"""Runs a case through a library's C ABI: in CPU memory, or on a GPU for tools/gpu_check.py."""

import numpy as np

from paddle_qb.kernels.abi import BackwardArgs, CountArgs, RouteArgs, saved_words
from tests.support import reference
from tests.support.reference import Routed


class CpuMemory:
    """For the CPU library, and the emulated CUDA one. A GPU's framework has the same methods."""

    upload = download = staticmethod(np.copy)
    stream = synchronize = staticmethod(lambda: None)


def address_of(tensor):
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


class Call:
    """One case's tensors, ready to be routed again and again. `fields` override the arguments."""

    def __init__(self, library, case, memory=CpuMemory, **fields):
        self.library, self.case, self.memory = library, case, memory
        r, tokens = case.routing, case.tokens
        arrays = vars(case.inputs()) | {
            "indices": np.full((tokens, r.top_k), -1, np.int64),
            "histogram": np.zeros((r.num_experts, r.num_bins), np.int32),
            "load": np.zeros(r.num_experts, np.int32),
            "micro_batch": np.zeros(r.num_experts, np.int32),
            "bad_rows": np.zeros(1, np.int32),
        }
        if case.control:
            arrays["control"] = np.zeros(r.num_experts, np.int32)
        if case.weighting:
            arrays["weights"] = np.full((tokens, r.top_k), 7, np.float32)
            arrays["saved"] = np.full((tokens, saved_words(r.top_k)), 7, np.int32)
            arrays["weights_grad"] = case.weights_grad()
            arrays["logits_grad"] = np.full((tokens, r.num_experts), 7, np.float32)
        if case.is_given:
            arrays["indices"] = case.given()
            fields = dict.fromkeys(["histogram", "load", "micro_batch", "bad_rows"]) | fields
        self.tensors = {name: memory.upload(a) for name, a in arrays.items() if a is not None}
        options = {"routes_masked": not case.spread_masked, "is_given": case.is_given}
        self.args = RouteArgs.of(r, case.dtype, case.weighting, tokens=tokens, threads=1, **options)
        self._point(self.args, fields)
        if "workspace" not in fields:
            scratch = np.full(max(library.workspace_bytes(self.args), 1), 0xA5, np.uint8)
            self.tensors["workspace"] = memory.upload(scratch)
            self._point(self.args, fields)
        shared = (name for name, _ in BackwardArgs._fields_ if hasattr(self.args, name))
        self.backward_args = BackwardArgs(**{name: getattr(self.args, name) for name in shared})
        self._point(self.backward_args, {})
        if case.weighting and case.weighting.uses_whole_row:
            self.backward_args.logits = self.args.scores
        self._stream = fields.get("stream")

    def _point(self, args, fields):
        for name, _ in args._fields_:
            if name in fields:
                setattr(args, name, fields[name])
            elif name in self.tensors:
                setattr(args, name, address_of(self.tensors[name]))

    def forward(self):
        self.args.stream = self._stream or self.memory.stream()
        self.library.call("qb_route", self.args)
        return self

    def backward(self):
        self.backward_args.stream = self._stream or self.memory.stream()
        self.library.call("qb_route_backward", self.backward_args)
        return self

    def count(self):
        """Counts the indices once more, with the kernel that only counts."""
        shared = ("indices", "mask", "load", "micro_batch", "tokens", "experts", "top_k", "device")
        args = CountArgs(index_bytes=8, **{name: getattr(self.args, name) for name in shared})
        args.stream = self._stream or self.memory.stream()
        self.library.call("qb_count", args)
        return self

    def read(self, name):
        self.memory.synchronize()
        return self.memory.download(self.tensors[name])

    def routed(self):
        return Routed(*map(self.read, Routed._fields))


def route_case(library, case, **fields):
    return Call(library, case, **fields).forward().routed()


def check_case(library, case, memory=CpuMemory, *, wanted=None, **fields):
    """Asserts that all that the kernels write for `case` is as the reference has it."""
    call = Call(library, case, memory, **fields).forward()
    try:
        reference.assert_same(call.routed(), wanted or case.expected())
        np.testing.assert_array_equal(call.read("micro_batch"), call.read("load"))
        if case.control:
            np.testing.assert_array_equal(call.read("control"), case.expected_control(), "control")
        if case.weighting:
            call.backward()
            case.assert_weighed(*map(call.read, ("indices", "weights", "logits_grad")))
    except AssertionError as error:
        raise AssertionError(f"{case!r} {fields}: {error}") from None


def check_count(library, indices, mask, experts, memory=CpuMemory, **fields):
    """Asserts that qb_count adds the load of `indices [tokens, k]` to both of its counters."""
    ones = np.ones(experts, np.int32)
    arrays = {"indices": indices, "mask": mask, "load": ones, "micro_batch": 2 * ones}
    tensors = {name: memory.upload(a) for name, a in arrays.items() if a is not None}
    sizes = {"tokens": len(indices), "top_k": indices.shape[1], "index_bytes": indices.itemsize}
    addresses = {name: address_of(tensor) for name, tensor in tensors.items()}
    given = addresses | sizes | {"experts": experts, "stream": memory.stream()}
    library.call("qb_count", CountArgs(**given | fields))
    memory.synchronize()
    wanted = reference.count(indices, mask, experts)
    np.testing.assert_array_equal(memory.download(tensors["load"]), wanted + 1)
    np.testing.assert_array_equal(memory.download(tensors["micro_batch"]), wanted + 2)
    if mask is not None:  # With the masked rows too, all are counted.
        library.call("qb_count", CountArgs(**given | fields, counts_masked=True))
        memory.synchronize()
        of_all = reference.count(indices, None, experts)
        np.testing.assert_array_equal(memory.download(tensors["load"]), of_all + 1)
