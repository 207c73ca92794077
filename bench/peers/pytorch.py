"""PyTorch in eager mode, in place where it can be."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import halftile as ht

from .. import low_bit
from .. import problems as p
from ..data import LOW_BIT, Array, channels_last, convert, to_numpy, to_torch, torch_type
from . import ungrouped
from .call import Call, Recipe

VERSION = torch.__version__.split("+")[0]
Run = Callable[[], Tensor]

torch.set_num_threads(ht.get_num_threads())
torch.set_grad_enabled(False)


def _round_stochastically(x: Tensor, out: Tensor) -> Tensor:
    """The usual recipe: add random low bits to the f32, and mask them off."""
    dropped = int(torch.finfo(out.dtype).eps * 2**23)
    bits = torch.randint(0, dropped, x.shape, dtype=torch.int32)
    bits.add_(x.float().view(torch.int32)).bitwise_and_(-dropped)
    return out.copy_(bits.view(torch.float32))


def _cast(problem: p.Cast, x: Tensor) -> Run:
    out = torch.empty_like(x, dtype=torch_type(problem.target))
    return partial(_round_stochastically, x, out) if problem.stochastic else partial(out.copy_, x)


def _scaled_add(problem: p.ScaledAdd, x: Tensor, y: Tensor) -> Run:
    a, b = problem.a, problem.b
    if problem.stochastic:
        return lambda: _round_stochastically(x.to(torch.float32, copy=True).add_(y, alpha=b), x)
    return partial(x.add_, y, alpha=b) if a == 1 else lambda: x.mul_(a).add_(y, alpha=b)


def _reduce(problem: p.Reduce, first: Tensor, second: Tensor, *others: Tensor) -> Run:
    total = torch.empty_like(first)

    def run() -> Tensor:
        torch.add(first, second, out=total)
        for other in others:
            total.add_(other)
        return p.activate(total, problem.activation)

    return run


def _residual_norm(x: Tensor, weight: Tensor, residual: Tensor) -> Run:
    return lambda: F.rms_norm(residual.add_(x), weight.shape, weight, p.RmsNorm.eps)


def _rope(problem: p.Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Run:
    out = torch.empty_like(x)
    (a, b), (first, second) = problem.members(x), problem.members(out)

    def run() -> Tensor:
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
        torch.mul(b, cos, out=second).addcmul_(a, sin)
        return out

    return run


def _softmax_block(problem: p.SoftmaxBlock, scores: Tensor) -> Run:
    weights = torch.empty_like(scores)

    def run() -> Tensor:
        top = scores.amax(-1, keepdim=True).mul_(-problem.scale)
        torch.add(top, scores, alpha=problem.scale, out=weights).exp_().sum(-1)
        return weights

    return run


def _merge_block(*operands: Tensor) -> Run:
    """Only the values may be narrow: the state is f32."""
    values, *state = operands
    row_max, row_sum, acc, acc_max, acc_sum = (x.float().view(len(x), -1) for x in state)

    def run() -> Tensor:
        top = torch.maximum(acc_max, row_max)
        old, new = (acc_max - top).exp_(), (row_max - top).exp_()
        acc_max.copy_(top)
        acc_sum.mul_(old).addcmul_(row_sum, new)
        return acc.mul_(old).addcmul_(values, new)

    return run


def _merge_attention(first: Tensor, second: Tensor, first_lse: Tensor, second_lse: Tensor) -> Run:
    out = torch.empty_like(first)

    def run() -> Tensor:
        share = torch.logaddexp(first_lse, second_lse).neg_().add_(second_lse).exp_()
        return torch.lerp(first, second, share.unsqueeze_(1), out=out)

    return run


def _has_onednn(dtype: torch.dtype) -> bool:
    supported: dict[torch.dtype, Callable[[], bool]] = {
        torch.float32: torch.backends.mkldnn.is_available,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
    }
    return bool(supported[dtype]())


def _epilogue(bias: Tensor | None) -> tuple[object, ...]:
    return "none" if bias is None else "relu", [], ""


def _packed_linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Run:
    """As torch.compile calls oneDNN once it has frozen the weights."""
    packed = torch.ops.mkldnn._reorder_linear_weight(w, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, packed, bias, *_epilogue(bias))


def _int8_linear(problem: p.Projection, x: Array) -> Call:
    """As torch.compile calls oneDNN after static quantization."""
    codes, scales, values = low_bit.integers("int8", problem.k)
    rows, scale = low_bit.activations(x)
    packed = torch.ops.onednn.qlinear_prepack(to_torch(problem.repeat(codes)), rows.shape)
    w = packed, to_torch(problem.repeat(scales).ravel()), torch.zeros(problem.n, dtype=torch.int64)
    result = None, 1.0, 0, torch.float32, *_epilogue(None)  # its bias, scale, zero and type
    run = partial(
        torch.ops.onednn.qlinear_pointwise.default, to_torch(rows), scale, 128, *w, *result
    )
    return Call(run, to_numpy, (values,))


def _packed_conv(problem: p.Conv, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Call:
    x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    geometry = problem.padding, [problem.stride] * 2, [problem.dilation] * 2, problem.groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(w, *geometry, x.shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    run = partial(convolve, x, packed, bias, *geometry, *_epilogue(bias))
    return Call(run, to_numpy).then(channels_last)


def _plain(problem: p.Problem, *operands: Tensor) -> Run:
    match problem:
        case p.Cast():
            return _cast(problem, *operands)
        case p.ScaledAdd():
            return _scaled_add(problem, *operands)
        case p.Reduce():
            return _reduce(problem, *operands)
        case p.ResidualNorm():
            return _residual_norm(*operands)
        case p.Rope():
            return _rope(problem, *operands)
        case p.SoftmaxBlock():
            return _softmax_block(problem, *operands)
        case p.MergeBlock():
            return _merge_block(*operands)
        case p.MergeAttention():
            return _merge_attention(*operands)
        case p.LatentAttention():
            pass
        case p.Attention():
            attend: Callable[..., Tensor] = F.scaled_dot_product_attention
            return partial(attend, *operands, is_causal=problem.is_triangular)
        case p.Linear(fused=False):
            return partial(F.linear, *operands)
    return partial(problem.formula, *operands)


def _fused_latent(problem: p.LatentAttention, q: Tensor, k: Tensor) -> Call:
    """The fused kernel needs values as wide as the keys, and gets a group's queries as rows."""
    rows = q.view(problem.batch, problem.key_heads, -1, problem.size)
    run = partial(F.scaled_dot_product_attention, rows, k, k)
    return Call(run, lambda out: to_numpy(out)[..., : problem.value_size])


def _quantize(problem: p.Quantize, x: Tensor) -> Call:
    rows, columns = (size if size > 0 else whole for size, whole in zip(problem.block, x.shape))
    blocks = x.view(problem.rows // rows, rows, problem.columns // columns, columns)
    work = torch.empty_like(blocks)
    codes = torch.empty_like(blocks, dtype=torch_type(problem.target))
    largest = torch.finfo(codes.dtype).max * (1 - torch.finfo(x.dtype).eps)

    def run() -> Tensor:
        scales = torch.abs(blocks, out=work).amax((1, 3), keepdim=True).div_(largest)
        codes.copy_(torch.div(blocks, scales, out=work))
        return scales

    return Call(run, lambda scales: (scales.float() * codes.float()).numpy())


def recipes(problem: p.Problem, operands: list[Array], dtype: str) -> Iterator[Recipe]:
    if dtype in LOW_BIT:
        if dtype == "int8" and isinstance(problem, p.Projection):
            yield partial(_int8_linear, problem, operands[0])
        return
    if isinstance(problem, p.Attention) and not isinstance(problem, p.LatentAttention):
        operands = ungrouped(problem, operands)

    def tensors() -> list[Tensor]:
        return [to_torch(convert(operand, dtype)) for operand in operands]

    if isinstance(problem, p.Quantize):
        yield lambda: _quantize(problem, *tensors())
    elif isinstance(problem, p.Conv) and _has_onednn(torch_type(dtype)):
        yield lambda: _packed_conv(problem, *tensors())
    else:
        yield lambda: Call(_plain(problem, *tensors()), to_numpy)
    if isinstance(problem, p.LatentAttention):
        yield lambda: _fused_latent(problem, *tensors())
    if isinstance(problem, p.Linear) and _has_onednn(torch_type(dtype)):
        yield lambda: Call(_packed_linear(*tensors()), to_numpy)
