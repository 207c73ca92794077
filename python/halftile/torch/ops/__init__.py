"""halftile's operators, and which of PyTorch's each stands for.

A replacement takes `math` and then the arguments of PyTorch's operator. Its result has the type and
the strides of PyTorch's. It gives None for a call that PyTorch is to answer, or to refuse.
"""
