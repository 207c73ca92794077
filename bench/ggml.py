"""ggml's CPU library: its quantizers, and graphs. make/ggml.mk builds it."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

import numpy as np

import halftile as ht

from .data import Array
from .environment import held_to_avx2

TYPES = {"f32": 0, "f16": 1, "bf16": 30, "i32": 26}
TYPES |= {"Q4_0": 2, "Q5_0": 6, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
TYPES |= {"MXFP4": 39, "NVFP4": 40}


class Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_tensor_data", c_bool))


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


# The result's type, and then the arguments'.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, c_void_p, c_void_p),
    "cpu_has_avx512": (c_int,),
    "cpu_has_avx_vnni": (c_int,),
    "get_type_traits": (POINTER(Traits), c_int),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "init": (c_void_p, Arena),
    "free": (None, c_void_p),
    "new_tensor": (c_void_p, c_void_p, c_int, c_int, POINTER(c_int64)),
    "mul_mat": (c_void_p,) * 4,
    "mul_mat_id": (c_void_p,) * 5,
    "swiglu_split": (c_void_p,) * 4,
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p,) * 3,
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}

if "GGML_LIBRARY" not in os.environ:
    sys.exit("bench: GGML_LIBRARY must name libggml-cpu.so; `make bench` builds it and sets that")
_library = ctypes.CDLL(os.environ["GGML_LIBRARY"])


@cache
def function(name: str) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(*SIGNATURES[name])((f"ggml_{name}", _library))


def call(name: str, *arguments: object) -> Any:
    return function(name)(*arguments)


def _log(level: int, text: bytes, _: int) -> None:
    """Drops all but warnings and errors: ggml reports every tensor that it repacks."""
    if level in (3, 4):
        sys.stderr.write(text.decode())


if held_to_avx2() and (call("cpu_has_avx512") or call("cpu_has_avx_vnni")):
    sys.exit("bench: halftile is held to AVX2, but GGML_LIBRARY was built for more")
_logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log)
call("log_set", _logger, None)
BACKEND = call("backend_cpu_init")
call("backend_cpu_set_n_threads", BACKEND, ht.get_num_threads())
PLAIN = call("backend_cpu_buffer_type")


def buffer_types() -> list[int]:
    """Where weights can lie: as in the file, or in a buffer that repacks them."""
    name = b"ggml_backend_dev_get_extra_bufts"
    address = call("backend_reg_get_proc_address", call("backend_cpu_reg"), name)
    extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
    listed = extras(call("backend_get_device", BACKEND))
    return [PLAIN, *iter(iter(listed).__next__, None)]  # a null ends the list


def traits(dtype: str) -> Traits:
    found: Traits = call("get_type_traits", TYPES[dtype]).contents
    return found


def quantize(rows: Array, dtype: str) -> Array:
    """Bytes, from dense f32 rows of whole blocks."""
    (n, k), kind = rows.shape, traits(dtype)
    blocks = np.empty((n, k // kind.block * kind.block_bytes), np.uint8)
    call("quantize_chunk", TYPES[dtype], rows.ctypes.data, blocks.ctypes.data, 0, n, k, None)
    return blocks


def dequantize(blocks: Array, dtype: str) -> Array:
    kind = traits(dtype)
    rows = np.empty((len(blocks), blocks.shape[1] // kind.block_bytes * kind.block), np.float32)
    kind.to_float(blocks.ctypes.data, rows.ctypes.data, rows.size)
    return rows


class Context:
    """Tensors that share one buffer, and last as long as this does."""

    def __init__(self, tensors: int) -> None:
        self.capacity = tensors
        size = tensors * call("tensor_overhead") + call("graph_overhead_custom", tensors, False)
        self.address = call("init", Arena(size, None, True))
        weakref.finalize(self, call, "free", self.address)

    def tensor(self, dtype: str, shape: tuple[int, ...]) -> int:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return self.node("new_tensor", TYPES[dtype], len(shape), sizes)

    def node(self, operator: str, *arguments: object) -> int:
        return int(call(operator, self.address, *arguments))

    def allocate(self, buffer_type: int) -> None:
        buffer = call("backend_alloc_ctx_tensors_from_buft", self.address, buffer_type)
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        weakref.finalize(self, call, "backend_buffer_free", buffer)

    def computation(self, results: list[int]) -> partial[Any]:
        graph = self.node("new_graph_custom", self.capacity, False)
        for result in results:
            call("build_forward_expand", graph, result)
        return partial(function("backend_graph_compute"), BACKEND, graph)


def write(tensor: int, data: Array) -> None:
    data = np.ascontiguousarray(data)
    call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)


def read(tensor: int, shape: tuple[int, ...]) -> Array:
    values = np.empty(shape, np.float32)
    call("backend_tensor_get", tensor, values.ctypes.data, 0, values.nbytes)
    return values
