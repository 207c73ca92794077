"""halftile under PyTorch and transformers.

>>> import torch, halftile.torch as htt
>>> model = htt.accelerate(torch.nn.Sequential(torch.nn.Linear(4, 2)).half())
>>> htt.report(model).replaced
{'0': 'linear'}
"""

from . import _pickles, optim
from ._accelerate import accelerate
from ._freeze import freeze
from ._report import Report, report
from .checkpoints.load import from_pretrained
from .ops.attention import scaled_dot_product_attention

__all__ = [
    "Report",
    "accelerate",
    "freeze",
    "from_pretrained",
    "optim",
    "report",
    "scaled_dot_product_attention",
]

_pickles.register_moved_modules()
