"""Low-bit weights have exactly the values that the packages behind their formats give them."""

import gfloat
import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import (
    MXFP4PackedCompressor,
    NVFP4PackedCompressor,
    PackedQuantizationCompressor,
)
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from gfloat.formats import format_info_ocp_e2m1, format_info_ocp_e4m3, format_info_ocp_e8m0

import halftile as ht
from reference import assert_same_bits

BYTES = np.arange(256, dtype=np.uint8)
KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
# Where a block has its float16 factors.
GGUF = {
    **{"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "MXFP4": []},
    **{"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]},
}


def values(w):
    return np.asarray(ht.cast(w, "float32"))


def assert_decodes(w, expected):
    """By `cast`, and by products with the identity, which are exact."""
    np.testing.assert_array_equal(values(w), expected, strict=True)
    finite = np.isfinite(expected).all(-1)
    identity = np.eye(w.shape[1], dtype=np.float32)
    for weights in w, ht.pack(w):
        product = ht.linear(identity, weights, math="strict")
        np.testing.assert_array_equal(product.T[finite], expected[finite])


def every_byte(rng, *shape):
    """256 rows, so that each place has each value."""
    rows = np.broadcast_to(BYTES.reshape(-1, *[1] * len(shape)), (256, *shape))
    return np.ascontiguousarray(rng.permuted(rows, axis=0))


def gguf_blocks(rng, name, blocks):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    data = every_byte(rng, blocks, size)
    for place in GGUF[name]:
        top = data[..., place + 1]
        top[top & 0x7C == 0x7C] ^= 0x40  # no infinity or NaN
    return data.reshape(256, -1), block * blocks


def decode_gguf(data, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", GGUF)
def test_gguf_on_every_byte(rng, name):
    data, columns = gguf_blocks(rng, name, 3)
    assert_decodes(ht.Quantized.from_gguf(data, name, (256, columns)), decode_gguf(data, name))


def test_gguf_on_every_scale():
    data = np.empty((2**16, 18), np.uint8)
    data[:, :2], data[:, 2:] = np.arange(2**16, dtype="<u2")[:, None].view(np.uint8), BYTES[::17]
    w = ht.Quantized.from_gguf(data, "Q4_0", (2**16, 32))
    np.testing.assert_array_equal(values(w), decode_gguf(data, "Q4_0"))


@KINDS
def test_a_gguf_stack_may_be_flat(rng, kind):
    data, columns = gguf_blocks(rng, "Q6_K", 1)
    w = ht.Quantized.from_gguf(kind(data.ravel()), "Q6_K", (4, 64, columns))
    assert np.shares_memory(np.asarray(w.codes), data)
    np.testing.assert_array_equal(values(w), decode_gguf(data, "Q6_K").reshape(4, 64, -1))


def test_a_gguf_file_is_read_where_it_is_mapped(rng, tmp_path):
    data, _ = gguf_blocks(rng, "Q4_K", 2)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("w", data, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tensor,) = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    w = ht.Quantized.from_gguf(tensor.data, tensor.tensor_type.name, tensor.shape[::-1])
    assert np.shares_memory(w.codes, tensor.data)
    assert_decodes(w, decode_gguf(data, "Q4_K"))


@pytest.mark.parametrize(
    ("name", "group", "scale_format", "factor"),
    [("mxfp4", 32, format_info_ocp_e8m0, None), ("nvfp4", 16, format_info_ocp_e4m3, 0.37)],
)
def test_fp4_on_every_code_and_scale(name, group, scale_format, factor):
    codes, scale = np.tile(BYTES, (256, 1)), np.tile(BYTES[:, None], 512 // group)
    nibbles = np.stack([BYTES & 15, BYTES >> 4], -1).ravel()
    with np.errstate(all="ignore"):
        steps = np.float32(gfloat.decode_ndarray(scale_format, BYTES.astype(int)))
        elements = np.float32(gfloat.decode_ndarray(format_info_ocp_e2m1, nibbles.astype(int)))
        expected = np.outer(steps * np.float32(factor or 1), elements)
    assert_decodes(ht.Quantized(name, codes, scale, tensor_scale=factor), expected)


@KINDS
def test_fp4_in_the_shapes_and_types_of_other_makers(rng, kind):
    blocks = every_byte(rng, 3, 16).reshape(4, 64, 3, 16)
    scale = rng.integers(120, 130, (4, 64, 3), np.uint8)
    rows = blocks.reshape(4, 64, 48)
    expected = values(ht.Quantized("mxfp4", rows, scale.view("float8_e8m0fnu")))
    forms = [kind(blocks), kind(rows.view(np.int8))]
    for codes in *forms, torch.from_numpy(rows).view(torch.float4_e2m1fn_x2):
        w = ht.Quantized("mxfp4", codes, kind(scale))
        assert np.shares_memory(np.asarray(w.codes), blocks)
        assert_same_bits(values(w), expected)


def decompress(compressor, tensors, **options):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    return compressor.decompress(tensors, scheme)["weight"].float().numpy()


def decompress_integers(tensors, bits, group):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    is_symmetric = "weight_zero_point" not in tensors
    compressor = PackedQuantizationCompressor
    return decompress(compressor, tensors, num_bits=bits, symmetric=is_symmetric, **strategy)


def decompress_fp4(tensors):
    is_nvfp4 = "weight_global_scale" in tensors
    return decompress(
        NVFP4PackedCompressor if is_nvfp4 else MXFP4PackedCompressor,
        tensors,
        num_bits=4,
        type="float",
        strategy="tensor_group" if is_nvfp4 else "group",
        group_size=16 if is_nvfp4 else 32,
    )


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("columns", "group"), [(256, 32), (384, 128), (269, None)])
@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_integers(rng, bits, columns, group, has_zero_points):
    """Each row has every code, and each column of groups every zero point."""
    rows, groups = 261, columns // (group or columns)

    def packed(counts, axis):
        signed = rng.permuted(counts % 2**bits - 2 ** (bits - 1), axis=axis)
        return pack_to_int32(torch.from_numpy(signed.astype(np.int8)), bits, packed_dim=axis)

    tensors = {
        "weight_packed": packed(np.tile(np.arange(columns), (rows, 1)), 1),
        "weight_scale": torch.from_numpy(rng.standard_normal((rows, groups), np.float32)),
        "weight_shape": torch.tensor([rows, columns]),
    }
    if has_zero_points:
        tensors["weight_zero_point"] = packed(np.tile(np.arange(rows)[:, None], groups), 0)
    expected = decompress_integers(tensors, bits, group)
    w = ht.Quantized.from_compressed_tensors(**tensors, num_bits=bits)
    assert w.codes.data_ptr() == tensors["weight_packed"].data_ptr()
    assert_decodes(w, expected)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    assert_same_bits(
        values(ht.Quantized.from_compressed_tensors(**arrays, num_bits=bits)), values(w)
    )


def test_compressed_tensors_mxfp4(rng):
    scale = every_byte(rng, 2).clip(2, 250)  # it decodes through bfloat16
    tensors = {"weight_packed": every_byte(rng, 32), "weight_scale": scale}
    tensors = {name: torch.from_numpy(array) for name, array in tensors.items()}
    assert_decodes(ht.Quantized.from_compressed_tensors(**tensors), decompress_fp4(tensors))


@pytest.mark.parametrize(("divisor", "tolerance"), [(512.0, 0), (2688 / 0.7, 2**-8 + 2**-22)])
def test_compressed_tensors_nvfp4(rng, divisor, tolerance):
    """It rounds its results to bfloat16."""
    tensors = {
        "weight_packed": torch.from_numpy(every_byte(rng, 32)),
        "weight_scale": torch.from_numpy(every_byte(rng, 4)).view(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([divisor]),
    }
    w = ht.Quantized.from_compressed_tensors(**tensors)
    np.testing.assert_allclose(decompress_fp4(tensors), values(w), rtol=tolerance)


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4"])
def test_compressed_tensors_reads_what_quantize_writes(rng, name):
    w = ht.quantize(torch.from_numpy(rng.standard_normal((9, 128), np.float32)), name)
    tensors = {"weight_packed": w.codes, "weight_scale": w.scale}
    if name == "int4":
        tensors = {"weight_packed": w.codes.view(torch.int32), "weight_scale": w.scale.float()}
        read = decompress_integers(tensors | {"weight_shape": torch.tensor(w.shape)}, 4, 32)
    elif name == "mxfp4":
        read = decompress_fp4(tensors | {"weight_scale": w.scale.view(torch.uint8)})
    else:
        read = decompress_fp4(tensors | {"weight_global_scale": 1 / w.tensor_scale[None]})
    np.testing.assert_array_equal(read, values(w))


def words(fields, bits, order=None):
    """Packs the last axis from bit 0 on, each word's fields in this order."""
    fields = fields.reshape(len(fields), -1, 32 // bits)[..., order or slice(None)]
    return (fields << bits * np.arange(32 // bits)).sum(-1).astype(np.uint32).view(np.int32)


def integer_layer(rng, bits, columns, group, least_zero=0):
    """Codes `[K, N]`, zero points and scales `[groups, N]`, and the weights `[N, K]`."""
    groups = np.arange(columns) // group
    codes = rng.integers(0, 2**bits, (columns, 24))
    zeros = rng.integers(least_zero, 2**bits, (groups[-1] + 1, 24))
    scales = rng.uniform(0.01, 0.1, zeros.shape).astype(np.float16)
    return codes, zeros, scales, np.float32((codes - zeros[groups]) * scales[groups]).T


@KINDS
@pytest.mark.parametrize(("version", "offset"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize(("columns", "group"), [(256, 32), (96, 64), (40, 128)])
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq(rng, kind, bits, columns, group, version, offset):
    codes, zeros, scales, expected = integer_layer(rng, bits, columns, group, offset)
    tensors = [*map(kind, (words(codes.T, bits).T.copy(), words(zeros - offset, bits), scales))]
    g_idx = kind(np.arange(columns, dtype=np.int32) // group)
    for said in {"g_idx": g_idx}, {"group_size": group}, {"g_idx": g_idx, "group_size": group}:
        w = ht.Quantized.from_gptq(*tensors, **said, checkpoint_format=version)
        assert type(w.codes) is type(w.zero) is type(g_idx)
        assert_decodes(w, expected)


def test_symmetric_gptq_has_no_zero_points():
    qweight, qzeros = np.full((2, 8), 0x76543210, np.int32), np.full((1, 1), 0x77777777, np.int32)
    w = ht.Quantized.from_gptq(qweight, qzeros, np.ones((1, 8), np.float16))
    assert w.zero is None
    assert_decodes(w, np.tile(np.arange(-8, 0, dtype=np.float32), (8, 2)))


@KINDS
@pytest.mark.parametrize(("columns", "group"), [(640, 128), (33, 33)])
def test_awq(rng, kind, columns, group):
    codes, zeros, scales, expected = integer_layer(rng, 4, columns, group)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = map(kind, (words(codes, 4, order), words(zeros, 4, order), scales))
    assert_decodes(ht.Quantized.from_awq(*tensors), expected)
