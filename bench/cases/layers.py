"""Layers of real models, with the shapes in their configs.

Each is timed as PyTorch holds it, and as a program would that packs its weights.
"""

from ..case import Group, Peers, case
from ..data import Form
from ..problems import Conv, Linear, Matmul
from .linear import BLOCKS, packed


def line(
    length: int, inputs: int, outputs: int, taps: int, stride: int = 1, groups: int = 1
) -> Conv:
    """A convolution along one axis, without padding."""
    return Conv(1, 1, inputs, outputs, (1, taps), stride, groups, width=length, padded=False)


PRODUCTS = {
    "ViT-B/16": [Linear(197, 768, 768), Linear(197, 768, 3072), Linear(1, 1000, 768)],
    "MiniLM, one query": [Linear(12, 384, 384), Linear(12, 1536, 384), Linear(12, 384, 1536)],
    "SmolLM2-135M": [
        *(Linear(1, n, k, cold=True) for n, k in [(192, 576), (1536, 576), (576, 1536)]),
        Linear(4, 1536, 576, cold=True),
        Linear(512, 1536, 576),
    ],
    "routers and experts": [Linear(128, 8, 4096), Linear(1, 128, 2048), Linear(32, 768, 2048)],
    "LoRA of rank 16": [Linear(256, 16, 576), Linear(256, 576, 16)],
    "ConvNeXt-T": [Linear(3136, 384, 96), Linear(3136, 96, 384), Linear(49, 3072, 768)],
    "wav2vec2": [Linear(249, 768, 512), Linear(249, 32, 768)],
    "Mamba-130M": [Linear(256, 80, 1536), Linear(256, 1536, 48), Linear(1, 80, 1536)],
}
GPT_2 = [Linear(1, 2304, 768, cold=True), Linear(1, 768, 3072, cold=True), Linear(8, 3072, 768)]
EAGER_ATTENTION = [Matmul(12, 197, 64, 197), Matmul(9, 1, 64, 1000), Matmul(9, 512, 512, 64)]

CONVOLUTIONS = {
    "ResNet-50": [
        Conv(1, 224, 3, 64, (7, 7), stride=2),
        Conv(1, 56, 64, 64, (3, 3)),
        Conv(1, 56, 256, 64, (1, 1)),
        Conv(1, 28, 128, 512, (1, 1)),
        Conv(1, 14, 256, 256, (3, 3)),
        Conv(1, 7, 512, 512, (3, 3)),
    ],
    "MobileNetV2": [
        Conv(1, 112, 32, 16, (1, 1)),
        Conv(1, 112, 96, 96, (3, 3), stride=2, groups=96),
        Conv(1, 56, 144, 24, (1, 1)),
        Conv(1, 14, 384, 384, (3, 3), groups=384),
    ],
    "ConvNeXt-T": [
        Conv(1, 224, 3, 96, (4, 4), stride=4),
        Conv(1, 56, 96, 96, (7, 7), groups=96),
        Conv(1, 56, 96, 192, (2, 2), stride=2),
        Conv(1, 14, 384, 384, (7, 7), groups=384),
    ],
    "wav2vec2, five seconds": [
        line(80000, 1, 512, 10, stride=5),
        line(3999, 512, 512, 3, stride=2),
        line(376, 768, 768, 128, groups=16),
    ],
    "Whisper-tiny": [line(3002, 80, 384, 3)],
    "Mamba-130M": [line(259, 1536, 1536, 4, groups=1536)],
}


def _linear(model: str, layers: list[Linear], weights: list[Form]) -> Group:
    cases = [case(layer, "bf16", w) for layer in layers for w in weights]
    if not any(layer.cold for layer in layers):
        return Group(f"Linear, {model}", cases)
    # Small weights need hundreds of copies to leave the cache, and other peers compile each.
    bf16 = Peers(names=("pytorch",), types=("bf16",))
    return Group(f"Linear, {model}, against PyTorch in bf16", cases, against=bf16)


def linear() -> list[Group]:
    weights = [Form("bf16"), packed("bf16"), Form("e4m3", block=BLOCKS)]
    return [
        *(_linear(model, layers, weights) for model, layers in PRODUCTS.items()),
        _linear("GPT-2", GPT_2, [Form("bf16", "transposed")]),
        Group("Matmul, eager attention", [case(product, "bf16") for product in EAGER_ATTENTION]),
    ]


def convolution() -> list[Group]:
    forms = [(Form("bf16", "nchw"),), (Form("bf16"), packed("bf16"))]
    return [
        Group(f"Convolution, {model}", [case(layer, *form) for layer in layers for form in forms])
        for model, layers in CONVOLUTIONS.items()
    ]
