"""Tensors of other libraries, which come through DLPack."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import halftile as ht
from calls import NAMES, contents, make_call, tensors_in
from reference import TYPES


class Foreign:
    """No more than the protocol."""

    def __init__(self, tensor, device=1):
        self.tensor, self.device = tensor, device

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


class Copying(Foreign):
    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options, copy=True)


class Edited(Foreign):
    """Sets fields of the exported struct, each given as its offset, its C type and its value."""

    def __init__(self, tensor, *edits):
        super().__init__(tensor)
        self.edits = edits

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        start = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor_versioned"
        )
        for offset, kind, value in self.edits:
            kind.from_address(start + offset).value = value
        return capsule


MAJOR, DEVICE, LANES = (0, ctypes.c_uint32), (40, ctypes.c_int32), (54, ctypes.c_uint16)
DATA, STRIDES, BYTE_OFFSET = ((offset, ctypes.c_uint64) for offset in (32, 64, 72))


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_as_numpy(name):
    result = make_call(name, convert=Foreign)()
    result = result.tensor if isinstance(result, Foreign) else result  # written in place
    assert {type(tensor) for tensor in tensors_in(result)} == {np.ndarray}
    assert contents(result) == contents(make_call(name)())


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("kind", [Foreign, Unversioned, Copying])
def test_every_type(name, kind):
    x = torch.arange(8.0).view(2, 4).to(getattr(torch, name)).T[1:]
    out = torch.zeros(3, 4, dtype=x.dtype)[:, 1::2]
    ht.cast(kind(x), out=Foreign(out))
    assert out.float().tolist() == [[1, 5], [2, 6], [3, 7]]


def test_layouts():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for view in x[::-1, ::-2], x[1, 2, ...], x[:0], np.broadcast_to(x[0], (2, 4)):
        assert np.array_equal(ht.cast(Foreign(view), "float32"), view)
    moved = Edited(x[:2], (*STRIDES, 0), (*BYTE_OFFSET, 16))
    assert np.array_equal(ht.cast(moved, "float32"), x[1:])
    assert ht.cast(Foreign(torch.ones(0, 2)), "float32").shape == (0, 2)


def test_masks_integers_and_numbers():
    q, k, v = np.zeros((1, 1), np.float32), np.zeros((2, 1), np.float32), np.float32([[4], [2]])
    assert ht.attention(q, k, v, mask=Foreign(np.array([False, True]))) == 2
    for dtype in np.int64, np.int32, np.uint8:
        assert ht.attention(q, k, v, kv_lengths=Foreign(np.ones((), dtype))) == 4
    assert ht.scaled_add(q, v[:1], b=Foreign(np.array(3.0))) == 12


def test_a_scaled_keeps_its_parts_alive_and_no_longer():
    data, scale = np.zeros((2, 2), np.float16), np.zeros((2, 1), np.float32)
    scaled, watched = ht.Scaled(Foreign(data), Foreign(scale)), weakref.ref(data)
    ht.quantize(np.float32([[1, 2], [4, 8]]), out=scaled, power_of_two=True)
    assert (data * scale).tolist() == [[1, 2], [4, 8]]
    assert ht.cast(Unversioned(data), "float16").any()
    del data
    gc.collect()
    assert watched() is not None and ht.cast(scaled[1], "float32").tolist() == [4, 8]
    del scaled
    assert watched() is None


def test_scales_and_the_ipus_codes():
    scale = Foreign(torch.tensor([4.0]).to(torch.float8_e8m0fnu))
    quantized = ht.quantize(np.float32([8, 16]), "float8_e5m2", scale=scale)
    assert ht.cast(quantized[1:], "float32") == 16
    assert ht.cast(ht.Scaled.from_ipu(Foreign(np.uint8([0x40])), 0x83), "float32") == 8


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda x: Foreign(np.broadcast_to(x, x.shape)), "is read-only"),
        (Unversioned, "counts as read-only"),
        (Copying, "exports a copy"),
    ],
)
def test_what_may_not_be_written(wrap, words):
    x = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match=f"out {words}"):
        ht.cast(x + 1, out=wrap(x))
    with pytest.raises(ValueError, match="out is read-only"):
        ht.quantize(x + 1, out=ht.Scaled(wrap(x), 1.0))
    assert not x.any()


UNREADABLE = {
    "a GPU's": (lambda x: Foreign(None, device=2), ValueError, "x is on DLPack's device type 2"),
    "secretly so": (lambda x: Edited(x, (*DEVICE, 2)), ValueError, "must be on the CPU"),
    "a later version": (lambda x: Edited(x, (*MAJOR, 2)), TypeError, "DLPack 0 or 1"),
    "no memory": (lambda x: Edited(x, (*DATA, 0)), ValueError, "no memory"),
    "vectors": (lambda x: Edited(x, (*LANES, 4)), TypeError, "4 lanes"),
    "complex": (lambda x: Foreign(x + 1j), TypeError, "x has DLPack's type 5"),
    "float64": (lambda x: Foreign(np.float64(x)), TypeError, "x has type float64"),
    "rank 9": (lambda x: Foreign(x.reshape([4] + [1] * 8)), ValueError, "rank 9"),
    "gradient": (lambda x: Foreign(torch.ones(4, requires_grad=True)), TypeError, "gradient"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read(name):
    make, error, words = UNREADABLE[name]
    with pytest.raises(error, match=words):
        ht.cast(make(np.ones(4, np.float32)), "float16")
