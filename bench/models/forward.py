"""Models that answer in one forward pass, beside OpenVINO."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

import halftile.torch as htt

from ..capture import Inputs
from . import openvino, zoo
from .race import (
    ACCELERATE,
    FREEZE,
    OPENVINO,
    STOCK,
    Contender,
    IsChosen,
    Model,
    Row,
    Target,
    calling,
    race,
)

QUERY = Target("Encoders, one query", 1.7, OPENVINO)
BATCH = Target("Encoders, a batch", 1.3, OPENVINO)
PADDED = Target("Encoders, `skip_padding`", 2.0, OPENVINO)
CONVOLUTIONAL = Target("ResNet-50 and ConvNeXt", 1.2, OPENVINO)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Inputs]
    target: Target | None = None


@dataclass(frozen=True)
class Work:
    name: str
    load: zoo.Load
    cases: list[Case]  # OpenVINO traces the last, which must take no short cut that others cannot
    axes: tuple[int, ...] = ()  # along which the cases' inputs differ


def _text_encoder(title: str, name: str, batch: int) -> Work:
    cases = [
        Case("a query of 16 tokens", partial(zoo.texts, name, [16]), QUERY),
        Case(f"batch of {batch} × 128", partial(zoo.texts, name, [128] * batch), BATCH),
        Case("24 padded texts", partial(zoo.texts, name, zoo.MIXED_LENGTHS), PADDED),
    ]
    return Work(title, zoo.pretrained(name), cases, (0, 1))


def _batches(inputs: Callable[[int], Inputs], targets: dict[int, Target | None]) -> list[Case]:
    return [Case(f"batch of {n}", partial(inputs, n), target) for n, target in targets.items()]


def _gpt2(dtype: torch.dtype) -> Model:
    model = zoo.pretrained(zoo.GPT2, "ForCausalLM")(dtype)
    model.config.use_cache = False
    return model


_classifier = partial(zoo.pretrained, head="ForImageClassification")
_one_and_eight = _batches(zoo.images, {1: CONVOLUTIONAL, 8: CONVOLUTIONAL})
WORKS = [
    _text_encoder("MiniLM", zoo.MINILM, 16),
    _text_encoder("mpnet", zoo.MPNET, 8),
    _text_encoder("BERT", zoo.BERT, 8),
    Work("ViT-B/16", _classifier(zoo.VIT), _batches(zoo.images, {1: QUERY, 4: BATCH}), (0,)),
    Work(
        "Whisper-tiny's encoder",
        zoo.whisper_encoder,
        _batches(zoo.spectrograms, {1: QUERY, 4: BATCH}),
        (0,),
    ),
    Work("ResNet-50", _classifier(zoo.RESNET), _one_and_eight, (0,)),
    Work("ConvNeXt-T", zoo.convnext, _one_and_eight, (0,)),
    Work("DINOv2-small", zoo.pretrained(zoo.DINOV2), _batches(zoo.images, {1: None})),
    Work(
        "wav2vec2-base",
        zoo.pretrained(zoo.WAV2VEC2, "ForCTC"),
        [Case("4 s of speech", partial(zoo.waveform, 4))],
    ),
    Work("GPT-2", _gpt2, [Case("scoring 128 tokens", partial(zoo.texts, zoo.GPT2, [128]))]),
    Work("UNet2DConditionModel", zoo.unet, [Case("a step at 32²", partial(zoo.latents, 32))]),
]


def _pass(model: Model, inputs: Inputs, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    given = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    return lambda: model(**given)[0]


def _unpadded(out: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    mask = inputs.get("attention_mask")
    return out if mask is None or mask.all() else out[mask.bool()]


def exact(model: Model, inputs: Inputs) -> torch.Tensor:
    """A float32 model's answer. Texts go one at a time, as it would be slow over their padding."""
    mask = inputs.get("attention_mask")
    if mask is None or mask.all():
        return _pass(model, inputs, torch.float32)()
    return torch.cat(
        [model(ids[None, :n])[0][0] for ids, n in zip(inputs["input_ids"], mask.sum(1))]
    )


def contender(
    column: str, model: Model, inputs: Inputs, dtype: torch.dtype = torch.bfloat16
) -> Contender:
    run = _pass(model, inputs, dtype)
    return calling(column, run, lambda: _unpadded(run(), inputs))


def _measure(work: Work, cases: dict[str, Case]) -> Iterator[Row]:
    wide, load = work.load(torch.float32), partial(work.load, torch.bfloat16)
    converted = openvino.convert(wide, work.cases[-1].inputs(), work.axes)
    models = {STOCK: load(), ACCELERATE: htt.accelerate(load()), FREEZE: htt.freeze(load())}
    for name, case in cases.items():
        inputs = case.inputs()
        if case.target is PADDED:
            now = models | {FREEZE: htt.freeze(load(), skip_padding=True)}
            peers = list(openvino.in_sorted_buckets(converted, inputs))
        else:
            now, peers = models, [openvino.at_static_shape(converted, inputs)]
        with torch.inference_mode():
            ours = [contender(column, model, inputs) for column, model in now.items()]
            (results,) = race(name, [*ours, *peers], [exact(wide, inputs)])
        yield Row(name, results, case.target)


def rows(is_chosen: IsChosen) -> Iterator[Row]:
    for work in WORKS:
        named = {f"{work.name}, {case.name}": case for case in work.cases}
        if cases := {name: case for name, case in named.items() if is_chosen(name)}:
            yield from _measure(work, cases)
