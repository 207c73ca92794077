"""examples/vit against transformers in f32: the real model, and a tiny one for odd files."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
from PIL import ExifTags, Image, ImageOps
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil
from transformers.image_utils import load_image

DATA = Path(skimage.__file__).parent / "data"
NAMES = ["chelsea.png", "coffee.png", "astronaut.png", "motorcycle_left.png", "rocket.jpg"]
PHOTOS = [DATA / name for name in NAMES]
CAT = PHOTOS[0]


def reference(folder, photos):
    model = ViTForImageClassification.from_pretrained(folder)
    images = [load_image(str(photo)) for photo in photos]
    inputs = ViTImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits.numpy()


def logits(vit, *arguments):
    result = vit("--logits", *arguments)
    assert result.returncode == 0, result.stderr
    return np.loadtxt(result.stdout.splitlines(), ndmin=2)


def assert_refused(result, *words):
    assert result.returncode == 1
    assert result.stdout == ""
    [line] = result.stderr.splitlines()
    assert all(str(word) in line for word in words), line


@pytest.fixture(scope="module")
def expected(vit_base):
    return reference(vit_base, PHOTOS)


@pytest.mark.parametrize(
    ("weights", "math", "tolerance"),
    [
        ("f16", "default", 0.05),
        ("f16", "fast", 0.05),
        ("bf16", "default", 0.1),
        ("fp8", "fast", 0.4),
    ],
)
def test_five_photographs_match_transformers(vit, vit_base, expected, weights, math, tolerance):
    got = logits(vit, "--weights", weights, "--math", math, vit_base, *PHOTOS)
    assert got.argmax(1).tolist() == expected.argmax(1).tolist()
    assert np.abs(got - expected).max() <= tolerance


def test_make_vit_brings_its_own_photograph(make):
    result = make("vit")
    assert result.returncode == 0, result.stderr
    assert "Egyptian cat" in result.stdout


def test_make_vit_prints_the_top_five_and_a_time(make, vit_base, expected, tmp_path):
    photo = shutil.copy(CAT, tmp_path / "Chelsea's $5 photo.png")
    result = make("vit", f"IMAGE={photo}")
    assert result.returncode == 0, result.stderr
    *top, time = result.stdout.splitlines()[-6:]
    labels = json.loads((vit_base / "config.json").read_text())["id2label"]
    chances, classes = torch.tensor(expected[0]).softmax(0).topk(5)
    assert [line.split("%  ")[1] for line in top] == [labels[str(i)] for i in classes.tolist()]
    assert [float(line.split("%")[0]) for line in top] == pytest.approx(100 * chances, abs=0.5)
    assert "ms warm" in time


@pytest.mark.parametrize("served", [None, b"{"])
def test_a_broken_download_is_not_kept(make, tmp_path, served):
    if served:
        (tmp_path / "config.json").write_bytes(served)
    downloads = tmp_path / "downloads"
    result = make("vit-files", f"DOWNLOADS={downloads}", f"VIT_URL={tmp_path.as_uri()}")
    assert result.returncode != 0
    assert "config.json" in result.stderr.splitlines()[0]
    assert [path for path in downloads.rglob("*") if path.is_file()] == []


def write_tiny(folder, labels):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 40, "image_size": 48, "patch_size": 8}
    config = ViTConfig(
        num_hidden_layers=2,
        num_attention_heads=3,
        num_labels=labels,
        initializer_range=0.2,
        **sizes,
    )
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessorPil(
        size=48, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25]
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), labels=7)


def assert_prepared_as_by_pillow(vit, tiny, photos):
    """Each photo gives the very logits of a copy that Pillow has decoded, turned, laid on white
    and resized."""
    prepared = [photo.with_name(f"{photo.name}-prepared.png") for photo in photos]
    for photo, copy in zip(photos, prepared):
        upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGBA")
        shown = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
        load_image(shown).resize((48, 48), Image.BILINEAR).save(copy)
    np.testing.assert_array_equal(logits(vit, tiny, *photos), logits(vit, tiny, *prepared))


def test_another_architecture_matches_transformers(vit, tiny):
    np.testing.assert_allclose(logits(vit, tiny, *PHOTOS), reference(tiny, PHOTOS), atol=0.01)


def test_two_classes_whose_labels_the_config_leaves_out(vit, tmp_path):
    assert "id2label" not in (write_tiny(tmp_path, labels=2) / CONFIG).read_text()
    expected = reference(tmp_path, [CAT])
    np.testing.assert_allclose(logits(vit, tmp_path, CAT), expected, atol=0.01)
    assert vit(tmp_path, CAT).stdout.splitlines()[1].endswith(f"LABEL_{expected.argmax()}")


@pytest.mark.parametrize("keys", [{"rescale_factor": 0.002}, {"do_rescale": False}])
def test_pixels_are_scaled_as_the_preprocessor_says(vit, tiny, tmp_path, keys):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / PREPROCESSOR).write_bytes(with_keys(**keys)((tiny / PREPROCESSOR).read_bytes()))
    np.testing.assert_allclose(logits(vit, folder, CAT), reference(folder, [CAT]), atol=0.01)


def test_pictures_of_any_size(vit, tiny, tmp_path):
    sizes = [(1, 1), (20, 31), (48, 500), (1500, 9)]
    photos = [tmp_path / f"{width}.png" for width, _ in sizes]
    for size, photo in zip(sizes, photos):
        Image.open(CAT).resize(size).save(photo)
    assert_prepared_as_by_pillow(vit, tiny, photos)


def cat_in(mode):
    cat = Image.open(CAT).resize((150, 100))
    grey = cat.convert("L")
    if mode == "CMYK":
        return Image.merge(mode, [*cat.convert(mode).split()[:3], grey.point(lambda v: v // 3)])
    if mode == "keyed":
        cat = cat.convert("P")
        cat.info["transparency"] = cat.getpixel((5, 5))
        return cat
    cat = cat.convert(mode)
    if mode.endswith("A"):
        cat.putalpha(grey.point(lambda value: 3 * value - 200))
    return cat


MODES = {
    "png": ["RGB", "RGBA", "L", "LA", "P", "keyed", "1"],
    "jpg": ["RGB", "L", "CMYK"],
    "webp": ["RGB", "RGBA"],
    "bmp": ["RGB", "L", "P", "1"],
    "gif": ["L", "P", "keyed"],
    "tiff": ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK"],
}


@pytest.mark.parametrize("suffix", MODES)
def test_pictures_of_any_mode(vit, tiny, tmp_path, suffix):
    photos = [tmp_path / f"{mode} [1].{suffix}" for mode in MODES[suffix]]
    for mode, photo in zip(MODES[suffix], photos):
        cat_in(mode).save(photo)
    assert_prepared_as_by_pillow(vit, tiny, photos)


def test_the_first_of_several_frames_is_read(vit, tiny, tmp_path):
    photos = [tmp_path / f"frames.{suffix}" for suffix in ["png", "webp", "gif", "tiff"]]
    for photo in photos:
        cat_in("RGB").save(photo, save_all=True, append_images=[cat_in("RGB").rotate(90)])
    assert_prepared_as_by_pillow(vit, tiny, photos)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bit_grey_is_scaled_not_clipped(vit, tiny, tmp_path, suffix):
    grey, deep = cat_in("L"), tmp_path / f"16.{suffix}"
    grey.save(tmp_path / "8.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(deep)
    np.testing.assert_array_equal(*logits(vit, tiny, tmp_path / "8.png", deep))


@pytest.mark.parametrize(("mode", "samples"), [("F", "float"), ("I", "int")])
def test_samples_with_no_agreed_white_are_refused(vit, tiny, tmp_path, mode, samples):
    cat_in(mode).save(photo := tmp_path / "deep.tiff")
    assert_refused(vit(tiny, photo), photo, f"samples of type {samples}")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_pictures_of_any_orientation(vit, tiny, tmp_path, suffix):
    photos = [tmp_path / f"{orientation}.{suffix}" for orientation in range(1, 9)]
    for orientation, photo in enumerate(photos, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        cat_in("L" if orientation == 2 else "RGB").save(
            photo, exif=exif, progressive=orientation == 8, subsampling=2 - orientation % 3
        )
    assert_prepared_as_by_pillow(vit, tiny, photos)


@pytest.mark.parametrize("suffix", MODES)
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_cut_picture_is_refused(vit, tiny, tmp_path, suffix, kept):
    photo = tmp_path / f"cut.{suffix}"
    cat_in("RGB").save(photo)
    whole = photo.read_bytes()
    photo.write_bytes(whole[: int(len(whole) * kept)])
    assert_refused(vit(tiny, photo), photo, "is not a whole picture")


def test_a_jpeg_is_refused_for_a_gap_but_not_for_spare_bytes(vit, tiny, tmp_path):
    whole, photo = (DATA / "rocket.jpg").read_bytes(), tmp_path / "rocket.jpg"
    photo.write_bytes(whole[: len(whole) // 2] + whole[-1000:])
    assert_refused(vit(tiny, photo), photo, "Corrupt JPEG data")
    photo.write_bytes(whole[:-2] + bytes(50) + whole[-2:])
    np.testing.assert_array_equal(*logits(vit, tiny, photo, DATA / "rocket.jpg"))


def test_wrong_arguments_are_refused(vit, tiny, tmp_path):
    assert_refused(vit(tiny, tmp_path / "none.jpg"), "none.jpg", "No such file")
    assert_refused(vit(tiny, tiny / "config.json"), "config.json", "known format")
    assert_refused(vit(tiny, tmp_path), tmp_path, "Is a directory")
    assert_refused(vit(tmp_path, CAT), "config.json", "No such file")
    assert_refused(vit("--weights", "int4", tiny, CAT), "f16, bf16 or fp8", "int4")
    assert_refused(vit("--colour", tiny, CAT), "usage")
    assert_refused(vit(tiny), "usage")


def with_bias(**fields):
    """Changes the header's entry for the classifier's bias; None removes a field."""

    def change(whole):
        (length,) = struct.unpack_from("<Q", whole)
        header = json.loads(whole[8 : 8 + length])
        entry = header["classifier.bias"] | fields
        header["classifier.bias"] = {key: entry[key] for key in entry if entry[key] is not None}
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + whole[8 + length :]

    return change


def with_keys(**keys):
    return lambda whole: json.dumps(json.loads(whole) | keys).encode()


WEIGHTS, CONFIG, PREPROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
DAMAGE = [
    (WEIGHTS, None, "No such file"),
    (WEIGHTS, lambda whole: b"", "cut short"),
    (WEIGHTS, lambda whole: whole[:100], "ends inside its header"),
    (WEIGHTS, lambda whole: whole[:-1], "cut short"),
    (WEIGHTS, lambda whole: whole + b"\0", "1 bytes after its last tensor"),
    (WEIGHTS, lambda whole: b"version https://git-lfs.github.com", "not a safetensors file"),
    (WEIGHTS, lambda whole: whole[:9] + b"}" + whole[10:], "damaged header"),
    (WEIGHTS, lambda whole: whole.replace(b"classifier.bias", b"classifier.bia_"), "no tensor"),
    (WEIGHTS, lambda whole: whole[:-96] + b"\xff" * 96, "not finite"),
    (WEIGHTS, with_bias(dtype=None), "lacks a dtype"),
    (WEIGHTS, with_bias(dtype="F\n33"), "unknown type F?33"),
    (WEIGHTS, with_bias(dtype="U32"), "is U32"),
    (WEIGHTS, with_bias(dtype="I32"), "is int32"),
    (WEIGHTS, with_bias(shape=[8]), "32 bytes by its shape"),
    (WEIGHTS, with_bias(shape=[-7]), "bad shape"),
    (WEIGHTS, with_bias(shape=[2**62, 2**62]), "bad shape"),
    (WEIGHTS, with_bias(shape=[7] + [1] * 8), "bad shape"),
    (WEIGHTS, with_bias(shape=[7, 1]), "lacks the shape"),
    (WEIGHTS, with_bias(data_offsets=[-4, 24]), "lies at -4"),
    (WEIGHTS, with_bias(data_offsets=[2**62, 2**62 + 28]), "past the end"),
    (WEIGHTS, with_bias(data_offsets=[4, 32]), "follows a gap"),
    (WEIGHTS, with_bias(shape=[8], data_offsets=[0, 32]), "overlaps another"),
    (CONFIG, lambda whole: whole[:50], CONFIG),
    (CONFIG, lambda whole: b"[]", "does not describe a ViT"),
    (CONFIG, with_keys(model_type="bert"), "describes a bert"),
    (CONFIG, with_keys(patch_size=0), "patch_size must be"),
    (CONFIG, with_keys(num_attention_heads=5), "5 heads do not divide"),
    (CONFIG, with_keys(hidden_size=48), "lacks the shape"),
    (CONFIG, with_keys(num_hidden_layers=3), "no tensor named vit.encoder.layer.2"),
    (CONFIG, with_keys(id2label={}), "no label 0"),
    (PREPROCESSOR, None, "No such file"),
    (PREPROCESSOR, with_keys(resample=3), "other than bilinear"),
]


@pytest.mark.parametrize(("name", "damage", "words"), DAMAGE, ids=[case[2] for case in DAMAGE])
def test_a_damaged_model_is_refused(vit, tiny, tmp_path, name, damage, words):
    file = shutil.copytree(tiny, tmp_path / "model") / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert_refused(vit(file.parent, CAT), words)
