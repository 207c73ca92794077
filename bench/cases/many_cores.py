"""What one request asks of a large server. bench/many_cores.py simulates it."""

from ..case import Case, Group, case
from ..data import Form
from ..problems import Attention, Conv, Linear
from .linear import BLOCKS, packed

VIT = [Linear(197, n, k) for n, k in [(768, 768), (2304, 768), (3072, 768), (768, 3072)]]
LLAMAS = {
    "Llama-3.2-1B": [(512, 2048), (2048, 2048), (8192, 2048), (2048, 8192)],
    "Llama-3.1-8B": [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)],
}


def _resnet_50() -> list[Conv]:
    """Its 23 distinct convolutions."""
    layers = [Conv(1, 224, 3, 64, (7, 7), stride=2)]
    for side, narrow in [(56, 64), (28, 128), (14, 256), (7, 512)]:
        stride, inputs = (1, 64) if side == 56 else (2, 2 * narrow)
        layers += [
            Conv(1, side * stride, inputs, narrow, (1, 1)),
            Conv(1, side * stride, narrow, narrow, (3, 3), stride),
            Conv(1, side * stride, inputs, 4 * narrow, (1, 1), stride),
            Conv(1, side, narrow, 4 * narrow, (1, 1)),
            Conv(1, side, 4 * narrow, narrow, (1, 1)),
            Conv(1, side, narrow, narrow, (3, 3)),
        ]
    return list(dict.fromkeys(layers))


def _convolutions(layer: Conv) -> list[Case]:
    """As PyTorch holds them, and packed."""
    return [
        case(layer, *forms)
        for dtype in (("bf16", "f16") if layer.kernel == (3, 3) else ("bf16",))
        for forms in [(Form(dtype, "nchw"),), (Form(dtype), packed(dtype))]
    ]


def batch_of_one() -> list[Group]:
    dense = [Form("bf16"), packed("bf16")]
    decoding = [
        Attention(heads, 1, size, keys=keys, key_heads=key_heads)
        for heads, key_heads, size in [(14, 2, 64), (32, 8, 128)]
        for keys in (1024, 4096, 32768)
    ]
    prompts = [Attention(32, length, 64, causal=True, key_heads=8) for length in (128, 1024)]
    return [
        Group("Linear, ViT-B/16", [case(layer, "bf16", w) for layer in VIT for w in dense]),
        Group("Attention, ViT-B/16", [case(Attention(12, 197, 64), t) for t in ("bf16", "f16")]),
        Group(
            "Convolution, ResNet-50",
            [row for layer in _resnet_50() for row in _convolutions(layer)],
        ),
        *(
            Group(
                f"Linear, decoding, {model}",
                [
                    case(Linear(1, n, k), "bf16", w)
                    for n, k in shapes
                    for w in (*dense, Form("e4m3", block=BLOCKS))
                ],
            )
            for model, shapes in LLAMAS.items()
        ),
        Group("Attention, decoding", [case(problem, "bf16") for problem in decoding]),
        Group("Attention, a prompt", [case(problem, "bf16") for problem in prompts]),
    ]


def uneven_counts() -> list[Group]:
    """Shapes that 12 threads divide more neatly than 16."""
    cases = [
        case(VIT[0], "bf16", packed("bf16")),
        case(Conv(1, 14, 256, 256, (3, 3)), "bf16", packed("bf16")),
        case(Attention(12, 197, 64), "bf16"),
    ]
    return [Group("16 threads against 12", cases)]
