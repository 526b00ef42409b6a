"""The one generator of shapes and scores, for tests, the CUDA emulator and benchmarks."""

import itertools
import zlib
from dataclasses import dataclass, replace

import numpy as np

from paddle_qb.kernels.routing import DEFAULT_BINS, SCORES, Routing, Weighting
from tests.support import reference

F32 = np.float32
METHODS = ("margin", "k3")
DTYPES = ("float32", "bfloat16", "float16")
# (steps, gain): two control steps, with no bias and with a candidate, and two steps without.
CONTROLS = (None, (7, 0.5), (2**40, -0.5), (8, 1.0), (15, -1.0))

# (experts, top_k, groups, top_groups)
BENCHMARK_SHAPES = [(64, 8, 1, 1), (256, 8, 1, 1), (256, 8, 8, 4), (896, 16, 1, 1)]
SHAPES = [
    *BENCHMARK_SHAPES,
    *[(2, 1, 1, 1), (3, 2, 1, 1), (8, 2, 1, 1), (33, 32, 1, 1), (65, 64, 1, 1)],  # few to spare
    *[(17, 4, 1, 1), (100, 15, 1, 1), (257, 31, 1, 1), (1025, 33, 1, 1)],  # off a vector's width
    *[(6, 2, 6, 3), (12, 2, 4, 1), (64, 6, 8, 3), (160, 6, 8, 3), (60, 5, 3, 3), (390, 9, 130, 40)],
    *[(4096, 64, 1, 1), (4096, 8, 4096, 9), (4096, 64, 2, 1)],  # the limits
]


def routing_of(shape, method="margin", num_bins=None):
    experts, top_k, groups, top_groups = shape
    return Routing(experts, top_k, method, num_bins or DEFAULT_BINS[method], groups, top_groups)


def label_of(routing):
    groups = f", {routing.top_groups} of {routing.num_groups} groups" * (routing.num_groups > 1)
    return f"{routing.num_experts}, {routing.top_k}{groups}"


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def _balanced(rng, size):
    return _sigmoid(rng.standard_normal(size, F32)), rng.normal(0, 0.001, size[1])


def _skewed(rng, size):
    """A few experts win most tokens, and the bias has hardly begun to answer."""
    popularity = rng.normal(0, 1.5, size[1]).astype(F32)
    return _sigmoid(rng.standard_normal(size, F32) + popularity), rng.normal(0, 0.01, size[1])


def _logits(rng, size):
    """Rows from flat to peaked, and so far from zero that scores saturate or underflow."""
    spread, middle = (
        rng.choice([0.1, 1, 1, 3, 30], (size[0], 1)),
        [0, 0, 0, 20, -19, -50, -78, -200],
    )
    logits = rng.standard_normal(size) * spread + rng.choice(middle, (size[0], 1))
    return logits, rng.normal(0, 0.001, size[1]) * rng.integers(2)


def _ties(rng, size):
    levels = rng.choice([1, 2, 5, 64], (size[0], 1))
    return rng.integers(0, levels, size) / 8, rng.integers(0, 2, size[1]) / 8 * rng.integers(2)


def _signed_zeros(rng, size):
    return rng.choice([0.0, -0.0, -1.0], size), rng.choice([0.0, -0.0], size[1])


def _denormals(rng, size):
    """The smallest steps of float32, bfloat16 and float16."""
    step = rng.choice([2.0**-149, 2.0**-133, 2.0**-24], (size[0], 1))
    return rng.integers(-40, 40, size) * step, rng.integers(-2, 3, size[1]) * 2.0**-149


def _negative(rng, size):
    return -rng.random(size), -1 - rng.random(size[1])


def _wide(rng, size):
    """Every margin bin, and sums that overflow."""
    scores = rng.standard_normal(size) * 2.0 ** rng.integers(-46, 28, (size[0], 1))
    scores[::5] = rng.uniform(-3.4e38, 3.4e38, scores[::5].shape)
    return scores, np.zeros(size[1])


def _sorted(rng, size):
    """The winners sit side by side, or every 16th or 32nd, so that they share a lane."""
    experts = np.arange(size[1])
    period = rng.choice([16, 32, size[1]], (size[0], 1))
    ramp = (experts % period + experts / size[1]) / period
    return ramp * rng.choice([-1, 1], (size[0], 1)), np.zeros(size[1])


def _not_finite(rng, size):
    scores, bias = _skewed(rng, size)
    scores[rng.random(size) < rng.choice([0, 0.1, 0.5, 0.9, 0.97, 1], (size[0], 1))] = -np.inf
    rows = np.flatnonzero(rng.random(size[0]) < 0.3)
    poison = rng.choice([np.nan, -np.nan, np.inf], len(rows))
    scores[rows, rng.integers(size[1], size=len(rows))] = poison
    scores[3::17] = np.nan
    return scores, bias


def _wild_bias(rng, size):
    """A bias that leaves `k3` no finite range, or spoils every row."""
    scores, bias = _skewed(rng, size)
    bias += rng.choice([7, 1e10])
    bias[rng.integers(size[1])] += rng.choice([0, 0, -np.inf, -np.inf, np.nan])
    return scores, bias


# Each makes scores [tokens, experts] and a bias [experts].
KINDS = {
    "balanced": _balanced,
    "skewed": _skewed,
    "logits": _logits,
    "ties": _ties,
    "signed_zeros": _signed_zeros,
    "denormals": _denormals,
    "negative": _negative,
    "wide": _wide,
    "sorted": _sorted,
    "not_finite": _not_finite,
    "wild_bias": _wild_bias,
}


@np.errstate(all="ignore")
def narrow(scores, dtype):
    """Contiguous scores in `dtype`; bfloat16 is cut short, and held as its bits in uint16."""
    if dtype == "bfloat16":
        return (np.ascontiguousarray(scores, F32).view(np.uint32) >> 16).astype(np.uint16)
    return np.ascontiguousarray(scores, dtype)


@dataclass(frozen=True)
class Inputs:
    scores: np.ndarray  # [tokens, experts]
    bias: np.ndarray  # float32 [experts]
    mask: np.ndarray | None  # bool [tokens]
    jitter_step: np.ndarray | None  # int64 [1]
    steps: np.ndarray | None = None  # int64 [1]; these three are for the control
    gain: np.ndarray | None = None  # float32 [1]
    drift: np.ndarray | None = None  # float32 [experts]


@dataclass(frozen=True)
class Case:
    """A recipe: listing cases is free, and the same case always has the same inputs."""

    routing: Routing
    kind: str = "balanced"
    tokens: int = 67
    dtype: str = "float32"
    masked: bool = False
    jitter_step: int | None = None
    seed: int = 0
    weighting: Weighting | None = None
    spread_masked: bool = True
    is_given: bool = False
    control: tuple[int, float] | None = None  # the estimator's steps and gain

    def __str__(self):
        r = self.routing
        shape = f"{self.tokens}x{r.num_experts}-k{r.top_k}-g{r.top_groups}of{r.num_groups}"
        options = "-masked" * self.masked + "-jitter" * (self.jitter_step is not None)
        return f"{shape}-{r.method}{r.num_bins}-{self.kind}-{self.dtype}{options}"

    def inputs(self):
        rng = np.random.default_rng([self.seed, zlib.crc32(str(self).encode())])
        scores, bias = KINDS[self.kind](rng, (self.tokens, self.routing.num_experts))
        inputs = Inputs(
            narrow(scores, self.dtype),
            bias.astype(F32),
            rng.random(self.tokens) < 0.7 if self.masked else None,
            None if self.jitter_step is None else np.array([self.jitter_step], np.int64),
        )
        if self.control is None:
            return inputs
        steps, gain = np.array(self.control[:1], np.int64), np.array(self.control[1:], F32)
        return replace(inputs, steps=steps, gain=gain, drift=rng.permutation(bias).astype(F32))

    def with_inputs(self, inputs):
        """The same case on these inputs, in place of drawn ones."""
        return type("Made", (Case,), {"inputs": lambda _: inputs})(**vars(self))

    def expected(self):
        given = self.inputs()
        routed = self._routed(given, given.bias)
        if self.is_given:
            return reference.Routed(self.given(), *(0 * counts for counts in routed[1:]))
        return routed

    def expected_control(self):
        given = self.inputs()
        bias = reference.control_bias(*self.control, given.drift)
        return np.zeros(len(given.bias), int) if bias is None else self._routed(given, bias).load

    def _routed(self, given, bias):
        options = {
            name: getattr(self, name) for name in ("jitter_step", "weighting", "spread_masked")
        }
        return reference.route(given.scores, bias, self.routing, mask=given.mask, **options)

    def given(self):
        """Indices to weigh: some come twice, and some name no expert."""
        return some_indices(self.tokens, self.routing.top_k, self.routing.num_experts, self.seed)

    def weights_grad(self):
        """NaN for padding, as the experts' outputs may be."""
        gradient = np.random.default_rng(self.seed).normal(size=(self.tokens, self.routing.top_k))
        if self.masked and self.spread_masked:
            gradient[~self.inputs().mask] = np.nan
        return gradient.astype(F32)

    @np.errstate(all="ignore")
    def assert_weighed(self, indices, weights, gradient):
        given, weighting = self.inputs(), self.weighting
        mask = given.mask if self.spread_masked else None
        wanted, slopes = reference.weigh(
            given.scores, indices, weighting, self.weights_grad(), mask
        )
        rows, size = np.ones(self.tokens, bool), abs(weighting.scale)
        if weighting.score is None:  # float32 cannot follow sums that cancel, overflow or vanish
            logits = abs(reference.widen(given.scores))
            rows = ~((logits > 1e30) | ((logits > 0) & (logits < 1e-30))).any(1)
            rows &= ~(abs(wanted).sum(1) > 5 * size) | (not weighting.renormalize)
        is_finite = np.isfinite(wanted).all(1)
        np.testing.assert_array_equal(np.isfinite(weights).all(1)[rows], is_finite[rows])
        rows &= is_finite
        np.testing.assert_allclose(weights[rows], wanted[rows], rtol=2e-5, atol=1e-12 * size)
        if gradient is None:
            return
        # A gradient is a difference of terms of about this size.
        terms = np.maximum(abs(slopes).max(1, keepdims=True), size)
        if weighting.score is None and weighting.renormalize:
            least = np.where(logits > 0, logits, np.inf).min(1, keepdims=True)
            terms = np.maximum(terms, size / least)
        np.testing.assert_allclose((gradient / terms)[rows], (slopes / terms)[rows], atol=5e-6)


def some_indices(tokens, top_k, experts, seed=0):
    rng = np.random.default_rng(seed)
    indices = rng.integers(experts, size=(tokens, top_k))
    strays = rng.choice([-1, experts, 2**32, -(2**63)], indices.shape)
    return np.where(rng.random(indices.shape) < 0.1, strays, indices)


def counting_cases():
    """Indices, a mask and a number of experts, for the kernel that only counts."""
    for tokens, top_k, experts in [(1, 1, 1), (67, 3, 8), (5, 700, 33), (2051, 8, 4096)]:
        indices = some_indices(tokens, top_k, experts)
        yield indices, None, experts
        yield indices.astype(np.int32), np.arange(tokens) % 3 != 1, experts


def sweep(*, shapes=SHAPES, kinds=KINDS, max_scores=40_000, seed=0):
    """Every shape with every kind of scores and both methods; the other options are drawn."""
    rng = np.random.default_rng(seed)
    for shape, kind, method in itertools.product(shapes, kinds, METHODS):
        yield _draw(rng, shape, kind, method, max_scores)


def random_cases(count, *, max_scores=40_000, seed=0):
    """Cases of shapes that nobody thought of."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        groups = int(rng.choice([1, 1, rng.integers(2, 10), rng.integers(2, 70)]))
        size = int(np.exp(rng.uniform(0, np.log(min(1200, 4096 // groups))))) + (groups == 1)
        top_groups = int(rng.integers(1 + (size == 1), groups + 1))
        top_k = int(rng.integers(1, min(top_groups * size, rng.choice([9, 17, 65]))))
        shape = groups * size, top_k, groups, top_groups
        yield _draw(rng, shape, str(rng.choice(list(KINDS))), str(rng.choice(METHODS)), max_scores)


def _draw(rng, shape, kind, method, max_scores):
    num_bins = None
    if method == "k3":
        num_bins = int(rng.choice([1000, 1000, 1000, 1, 37, 65536 if shape[0] < 20 else 256]))
    case = Case(
        routing_of(shape, method, num_bins),
        kind,
        tokens=max(1, min(int(rng.choice([7, 33, 67, 130, 300])), max_scores // shape[0])),
        dtype=str(rng.choice(("float32", *DTYPES))),
        masked=bool(rng.random() < 0.4),
        jitter_step=int(rng.choice([0, 5, 2**40 + 3])) if rng.random() < 0.25 else None,
        seed=int(rng.integers(2**31)),
        spread_masked=bool(rng.random() < 0.7),
    )
    if method == "margin":
        case = replace(case, control=CONTROLS[case.seed % len(CONTROLS)])
    if kind != "logits" and rng.random() < 0.5:
        return case
    weighting = Weighting(
        (None, *SCORES)[rng.integers(kind == "logits", 4)],
        renormalize=bool(rng.integers(2)),
        scale=float(rng.choice([1, 2.5])),
        select_on="logits" if rng.random() < 0.2 else "scores",
    )
    if rng.random() < 0.15:
        case = replace(case, is_given=True, control=None)
    return replace(case, weighting=weighting)
