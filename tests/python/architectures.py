"""The architectures of transformers, timm and diffusers, as tiny models with random weights.

A rule shrinks every size in a default configuration. Some models are then inconsistent, or need
inputs of their own; for those, the builders raise `Unavailable`.
"""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_WEIGHTS = 2e7
WIDTH, HEADS, VOCABULARY, TOKENS = 32, 2, 96, 7

# The largest value of a setting whose name matches. The first match counts.
LIMITS = {
    r"token_id|token_index|_idx$": 3,
    r"vocab": VOCABULARY,
    r"image_size": 64,
    r"rotary_dim": 8,
    r"head_dim|d_kv|head_size|kv_channels": WIDTH // HEADS,
    r"(heads?|groups?)$": HEADS,
    r"experts?_per_tok|top_?k": 2,
    r"experts": 4,
    r"window": 4,
    r"max_pos|n_positions": 64,
    r"patch|image|kernel|layers|sample": None,
    r"hidden|dims?$|d_model|n_embd|d_ff|intermediate|channels": WIDTH,
    r"rank|width|d_inner|embed|ffn|_size$": WIDTH,
}
# For settings that a default configuration leaves at None.
MISSING = dict(
    head_dim=WIDTH // HEADS, num_experts_per_tok=2, n_routed_experts=4, n_shared_experts=1
)
DEPTH = r"layers?$|depths?$|num_blocks"
MAPPINGS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
TRANSFORMERS = sorted({kind for mapping in MAPPINGS for kind in mapping})


class Unavailable(Exception):
    """The stock model cannot be built, or called, at this size."""


def _first_that_works(attempt, choices):
    errors = []
    for choice in choices:
        try:
            return attempt(choice)
        except Exception as error:
            errors.append(repr(error)[:100])
    raise Unavailable("; ".join(dict.fromkeys(errors)))


def _shrunk(name, value, depth):
    if isinstance(value, list | tuple):
        return type(value)(_shrunk(name, item, depth) for item in value)
    limits = {DEPTH: depth} | LIMITS
    limit = next((limit for pattern, limit in limits.items() if re.search(pattern, name)), None)
    return min(value, limit) if type(value) is int and limit else value


def _shrink_config(config, depth, kept):
    settings = vars(config)
    for name, value in settings.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink_config(value, depth, kept)
        elif value is None:
            settings[name] = MISSING.get(name)
        elif not re.search(kept, name):
            settings[name] = _shrunk(name, value, depth)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        if name.endswith("layer_types") and isinstance(value, list) and isinstance(layers, int):
            settings[name] = value[:layers]


def _built(build):
    with torch.device("meta"):
        outline = build()
        if sum(t.numel() for t in (*outline.parameters(), *outline.buffers())) > MOST_WEIGHTS:
            raise MemoryError("it is still large")
    return build().eval()


def _transformer(kind, depth, kept="^$"):
    name = next(mapping[kind] for mapping in MAPPINGS if kind in mapping)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    config = model_class.config_class()
    _shrink_config(config, depth, kept)
    settings = config.to_dict()
    for part in settings, settings.get("text_config") or {}:
        part.pop("per_layer_config", None)  # it names layers that are gone
    return _built(lambda: model_class(type(config).from_dict(settings)))


def tiny_transformer(kind):
    """One of TRANSFORMERS, with its language-modelling head if it has one."""
    return _first_that_works(lambda depth: _transformer(kind, depth), (2, 4, None))


def callable_transformer(kind):
    """The same, at sizes at which it also runs, and its arguments."""

    def attempt(choice):
        model = _transformer(kind, *choice)
        return model, transformer_inputs(model)

    return _first_that_works(attempt, ((2,), (4, "head_dim|window|num_mel_bins|feature_size")))


def _inputs_that_work(model, choices):
    @torch.no_grad()
    def attempt(inputs):
        model(**inputs)
        return inputs

    return _first_that_works(attempt, choices)


def transformer_inputs(model):
    """The arguments for as many of text, pictures and sound as it takes in their plain forms."""
    config = model.config
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else side[-2:]
    ids, mask = torch.randint(4, 20, (2, TOKENS)), torch.ones(2, TOKENS, dtype=torch.long)
    mask[1, -2:] = 0
    text = dict(input_ids=ids, attention_mask=mask, decoder_input_ids=ids[:, :5])
    picture = dict(pixel_values=torch.randn(2, getattr(vision, "num_channels", 3), *sides))
    bins, frames = getattr(config, "num_mel_bins", 80), getattr(config, "max_source_positions", 16)
    sounds = (
        dict(input_values=torch.randn(2, 2000)),
        dict(input_values=torch.randn(2, 1, 2000)),
        dict(input_features=torch.randn(2, bins, 2 * frames), decoder_input_ids=ids),
        dict(input_features=torch.randn(2, 2 * frames, bins), decoder_input_ids=ids),
    )
    taken = inspect.signature(model.forward).parameters
    choices = (text | picture, text, picture, *sounds)
    return _inputs_that_work(model, [{k: v for k, v in c.items() if k in taken} for c in choices])


def timm_families():
    import timm

    return [family for family in timm.list_modules() if timm.list_models(module=family)]


def tiny_timm(family):
    """A small member of one of `timm_families`, and its arguments."""
    import timm

    def size_rank(name):
        words = "test", "zepto", "atto", "xxs", "pico", "nano", "tiny", "_ti", "xs", "small", "_s"
        return next((rank for rank, word in enumerate(words) if word in name), len(words))

    def attempt(choice):
        name, options = choice
        model = _built(lambda: timm.create_model(name, num_classes=10, **options))
        sides = options.get("img_size", 64), model.default_cfg["input_size"][-1]
        argument = next(iter(inspect.signature(model.forward).parameters))
        pictures = ({argument: torch.randn(1, 3, side, side)} for side in sides)
        return model, _inputs_that_work(model, pictures)

    names = sorted(timm.list_models(module=family), key=size_rank)[:3]
    options = dict(img_size=64, depth=2), dict(img_size=64), {}
    return _first_that_works(attempt, [(name, each) for name in names for each in options])


def diffusers_models():
    import diffusers.models

    pattern = r"Autoencoder|VQModel|UNet.*Model|Transformer.*Model"
    return sorted(name for name in dir(diffusers.models) if re.search(pattern, name))


def _diffusion_inputs(model):
    taken = inspect.signature(model.forward).parameters
    channels = getattr(model.config, "in_channels", None) or 3
    others = dict(
        timestep=torch.tensor([3.0]),
        encoder_hidden_states=torch.randn(1, TOKENS, WIDTH),
        encoder_attention_mask=torch.ones(1, TOKENS),
        pooled_projections=torch.randn(1, WIDTH),
        class_labels=torch.tensor([1]),
        img_ids=torch.zeros(16, 3),
        txt_ids=torch.zeros(TOKENS, 3),
    )
    others = {name: value for name, value in others.items() if name in taken}
    shapes = (channels, 32, 32), (channels, 5, 16, 16), (5, channels, 16, 16), (16, channels)
    for shape in (*shapes, (channels, 2048)):
        for left_out in (), ("class_labels", "encoder_attention_mask"):
            chosen = {name: value for name, value in others.items() if name not in left_out}
            yield {next(iter(taken)): torch.randn(1, *shape)} | chosen


def tiny_diffuser(name):
    """One of `diffusers_models`, and its arguments."""
    import diffusers.models

    def attempt(kept):
        model_class = getattr(diffusers.models, name)
        defaults = inspect.signature(model_class.__init__).parameters.values()
        settings = {
            p.name: p.default if re.search(kept, p.name) else _shrunk(p.name, p.default, 1)
            for p in defaults
            if p.default is not p.empty
        }
        model = _built(lambda: model_class(**settings))
        return model, _inputs_that_work(model, _diffusion_inputs(model))

    return _first_that_works(attempt, ("^$", "head_dim|axes|rope"))
