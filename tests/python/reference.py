"""Every operation in float64, written from its definition, and ways to compare with it.

An operation gives its exact answer and a slack: the error that float32 arithmetic may make.
"""

import math

import ml_dtypes
import numpy as np

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
NARROW = ["float16", "bfloat16", *FP8]
TYPES = ["float32", *NARROW]
ACTIVATIONS = [None, "gelu_tanh", "gelu", "silu", "relu"]
UNIT = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
U = UNIT["float32"]


def wide(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def bits(x):
    return x.view(f"uint{8 * x.itemsize}")


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def step_at(x, dtype):
    """The distance between the type's values around x."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(x == 0, info.minexp, np.frexp(x)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)


def nearest(x, dtype):
    """Rounded once, with the default saturation, as float64."""
    step = step_at(x, dtype)
    x = np.rint(x / step) * step
    limit = largest(dtype) if np.dtype(dtype).itemsize == 1 else np.inf
    return np.where(abs(x) > largest(dtype), np.copysign(limit, x), x)


def assert_rounded(result, exact, slack=0.0):
    """Each element is the rounding of some value within `slack` of the exact one."""
    assert result.shape == np.shape(exact)
    low, high = nearest(exact - slack, result.dtype), nearest(exact + slack, result.dtype)
    got = wide(result)
    right = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(exact))
    assert right.all(), (
        f"{(~right).sum()} of {right.size} wrong; at {np.argwhere(~right)[0]}, "
        f"{got[~right][0]} for {np.asarray(exact)[~right][0]}"
    )


def assert_same_bits(got, expected):
    """Every NaN counts as the same."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.tobytes() != expected.tobytes():
        wrong = bits(got) != bits(expected)
        got, expected = wide(got[wrong]), wide(expected[wrong])
        wrong = ~(np.isnan(got) & np.isnan(expected))
        assert not wrong.any(), f"{wrong.sum()} wrong: {got[wrong][:4]} for {expected[wrong][:4]}"


def rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x), axis=axis))


def _logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def activated(name, x, slack, dtype):
    """The promise is 1e-5 in float32, and else 1 ulp, of which the rounding takes half."""
    if name in (None, "relu"):
        return np.maximum(x, 0) if name else x, slack
    if name == "gelu":
        gate = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
    else:
        gate = _logistic(x if name == "silu" else math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    steepest, relative = 1.13, 1e-5 if dtype == np.float32 else UNIT["float16"] / 2
    return x * gate, steepest * slack + relative * abs(x * gate) + 2.0**-126


def assert_activated(result, name, x, slack):
    assert_rounded(result, *activated(name, x, slack, result.dtype))


def gated(name, gates, sums):
    """Each is an exact answer and its slack."""
    (gate, gate_slack), (exact, slack) = activated(name, *gates, np.float32), sums
    slack = slack * abs(gate) + (abs(exact) + slack) * gate_slack
    return exact * gate, slack + step_at(exact * gate, np.float32)


def total(terms):
    return sum(terms), (len(terms) + 2) * U * sum(abs(term) for term in terms)


def matmul(a, b, extra=()):
    size = abs(a) @ abs(b) + sum(abs(term) for term in extra)
    return a @ b + sum(extra), (a.shape[-1] + 8) * U * size


def norm(x, weight, bias, eps, centres):
    width = max(x.shape[-1], 1)
    centred = x - x.sum(-1, keepdims=True) / width * centres
    deviation = np.sqrt(np.square(centred).sum(-1, keepdims=True) / width + eps)
    peak = abs(x).max(-1, keepdims=True, initial=0) * centres
    size = (abs(centred) + peak) / deviation * abs(weight) + abs(bias)
    return centred / deviation * weight + bias, (width + 8) * U * size


def rope(x, cos, sin, interleaved):
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    exact, sizes = x.copy(), np.abs(x)
    for own, partner, sine in (first, second, -sin), (second, first, sin):
        terms = x[..., own] * cos, x[..., partner] * sine
        exact[..., own], sizes[..., own] = sum(terms), sum(map(np.abs, terms))
    return exact, 4 * 2.0**-24 * sizes


def padding_for(padding, sizes, spans, stride):
    if padding != "same":
        return padding
    totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, span, s in zip(sizes, spans, stride)]
    return [(total // 2, total - total // 2) for total in totals]


def correlate(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    spans = [(size - 1) * step + 1 for size, step in zip(w.shape[1:3], dilation)]
    x = np.pad(x, [(0, 0), *padding_for(padding, x.shape[1:3], spans, stride), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(1, 2))
    patches = patches[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    patches = patches.reshape(*patches.shape[:3], groups, w.shape[3], *w.shape[1:3])
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])
    out = np.einsum("nijgcyx,goyxc->nijgo", patches, filters, optimize=True)
    return out.reshape(*out.shape[:3], len(w))


def conv2d(x, w, extra=(), strict=True, **geometry):
    depth = math.prod(w.shape[1:])
    size = correlate(abs(x), abs(w), **geometry) + sum(abs(term) for term in extra)
    slack = (depth + 8) * U * size
    if not strict:
        patch_rms = np.sqrt(correlate(x * x, np.ones_like(w), **geometry) / depth)
        slack = slack + 2.0**-12 * patch_rms * np.sqrt(np.square(w).sum((1, 2, 3)))
    return correlate(x, w, **geometry) + sum(extra), slack


def softmax(scores):
    """Weights that are not yet divided, the maximum, and their sum."""
    top = scores.max(-1, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isneginf(top), 0, top)[..., None])
    return weights, top, weights.sum(-1)


def visible_keys(queries, keys, causal=False, q_offset=None, kv_lengths=None, window=None):
    """[batch..., 1, L, S]"""
    lengths = np.asarray(keys if kv_lengths is None else kv_lengths)
    offsets = lengths - queries if isinstance(q_offset, str) else q_offset
    position = (
        np.arange(queries)[:, None]
        + np.asarray(0 if offsets is None else offsets)[..., None, None, None]
    )
    ahead = np.arange(keys) - position
    before, after = (np.inf if side is None else side for side in window or (None, None))
    within = (-before <= ahead) & (ahead <= (0 if causal else after))
    return within & (np.arange(keys) < lengths[..., None, None, None])


class Attention:
    """`out` and `lse`; `envelope` is the same attention over abs(v)."""

    def __init__(self, q, k, v, *, scale=None, mask=None, softcap=None, sinks=None, **positions):
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        scores = scale * q @ k.mT
        size = abs(scale) * abs(q) @ abs(k.mT)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if mask is not None:
            bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else wide(mask)
            scores, size = scores + bias, size + np.nan_to_num(abs(bias), posinf=0)
        scores = np.where(visible_keys(*scores.shape[-2:], **positions), scores, -np.inf)
        sink = -np.inf if sinks is None else wide(sinks)[:, None, None]
        weights, top, denominator = softmax(
            np.concatenate([scores, np.broadcast_to(sink, (*scores.shape[:-1], 1))], axis=-1)
        )
        weights = weights[..., :-1] / np.maximum(denominator, 1)[..., None]
        self.out, self.envelope = weights @ v, weights @ abs(v)
        self.lse = np.broadcast_to(top + np.log(np.maximum(denominator, 1)), self.out.shape[:-1])
        self.score_error = U * ((q.shape[-1] + 8) * size.max(-1, initial=0) + k.shape[-2] + 16)

    def check(self, out, lse=None, math="default"):
        """Holds a result to the promise for its type and math."""
        strict = math == "strict" or (math == "default" and out.dtype == np.float32)
        unit = 0 if strict else UNIT["bfloat16" if out.dtype == "bfloat16" else "float16"]
        slack = 2 * self.score_error[..., None] * self.envelope + 2.0**-100
        if strict:
            assert_rounded(out, self.out, slack)
        elif out.size:
            assert out.shape == self.out.shape
            subnormal = step_at(0.0, out.dtype) / 2
            for axis in (-1, -2):
                bound = rms(8 * unit * self.envelope + slack, axis) + subnormal
                error = rms(wide(out) - self.out, axis)
                assert (error <= bound).all(), f"{np.max(error / bound)} times the bound"
        if lse is not None:
            assert lse.dtype == np.float32
            assert_rounded(lse, self.lse, 8 * unit + self.score_error)


def to_panels(x, padding=0):
    rows, columns = x.shape
    padded = np.full((rows, -(-columns // 16) * 16), padding, x.dtype)
    padded[:, :columns] = x
    return np.ascontiguousarray(padded.reshape(rows, padded.shape[1] // 16, 16).swapaxes(0, 1))
