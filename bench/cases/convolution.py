"""Shapes are batch, side, input channels, output channels and kernel."""

from ..case import Case, Group, Peers, by_isa, case
from ..problems import Conv
from .linear import packed

RESNET_50 = [
    Conv(1, 224, 3, 64, (7, 7), stride=2),
    Conv(1, 56, 64, 256, (1, 1)),
    Conv(8, 56, 256, 64, (1, 1)),
    Conv(1, 56, 128, 128, (3, 3), stride=2),
    Conv(8, 28, 512, 1024, (1, 1), stride=2),
    Conv(1, 14, 1024, 256, (1, 1)),
    Conv(8, 7, 512, 2048, (1, 1)),
]
MOBILENET = [
    Conv(1, 224, 3, 32, (3, 3), stride=2),
    Conv(1, 112, 32, 32, (3, 3), groups=32),
    Conv(8, 56, 144, 144, (3, 3), stride=2, groups=144),
    Conv(8, 14, 576, 576, (3, 3), groups=576),
    Conv(1, 56, 24, 144, (1, 1)),
    Conv(1, 14, 576, 96, (1, 1)),
]
OTHERS = [
    Conv(8, 17, 192, 192, (7, 1)),
    Conv(1, 56, 64, 64, (3, 1)),
    Conv(1, 28, 256, 256, (3, 3), groups=32),
    Conv(1, 224, 3, 768, (16, 16), stride=16),
]


def _cases(problems: list[Conv], *dtypes: str) -> list[Case]:
    return [case(problem, dtype, packed(dtype)) for problem in problems for dtype in dtypes]


def three_by_three() -> list[Group]:
    problems = [
        Conv(batch, side, channels, channels, (3, 3))
        for batch in (8, 1)
        for side, channels in [(56, 64), (14, 256)]
    ]
    cases = _cases(problems, "f16", "e4m3")
    direct = Peers(names=("pytorch", "onnxruntime", "openvino"))
    return [
        Group("Convolution, 3×3", cases, ratio=by_isa(1.0, 1.2), charted=True),
        *by_isa([Group("Convolution, 3×3, without ncnn", cases, ratio=2.0, against=direct)], []),
    ]


def layers() -> list[Group]:
    models = {
        "ResNet-50's layers": RESNET_50,
        "MobileNet's layers": MOBILENET,
        "n×1, grouped, patches": OTHERS,
    }
    return [
        *(
            Group(
                f"Convolution, {name}",
                _cases(problems, "bf16", "e4m3"),
                ratio=1.0,
                charted=problems is not OTHERS,
            )
            for name, problems in models.items()
        ),
        Group(
            "Convolution, other layers, f16",
            _cases(RESNET_50[1:4] + MOBILENET[1:3], "f16"),
            ratio=by_isa(1.0, None),
        ),
    ]
