import io
import sys

import numpy as np
import pydicom
import pytest
import transformers
from PIL import Image

from cfr_ray import DataError
from cfr_ray.data.image_files import picture_of
from cfr_ray.data.images import Picture
from cfr_ray.models.prompts.image_cropping import without_unseen_ends


def loaded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Picture("x", file.getvalue()).load()


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (4, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 6
    upright = loaded(image, exif=exif)
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 0, 0))


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("L", (2, 2), 90), "PNG", {}, (90, 90, 90)),
        (Image.new("RGB", (2, 2), "red").convert("P"), "GIF", {}, (255, 0, 0)),
        (Image.new("P", (2, 2), 0), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", {}, (255, 0, 0)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), "PNG", {}, (204, 204, 204)),
    ],
)
def test_every_mode_becomes_rgb_on_white(image, kind, options, colour):
    assert loaded(image, kind, **options).getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    ("kind", "dtype"), [("PNG", "uint16"), ("TIFF", "uint16"), ("TIFF", "float32")]
)
@pytest.mark.parametrize("top", [4095, 65535])
def test_deep_images_are_scaled_and_not_clipped(kind, dtype, top):
    image = Image.fromarray(np.array([[0, top // 3, top]], dtype))
    assert np.asarray(loaded(image, kind))[0, :, 0].tolist() == [0, 85, 255]
    assert np.asarray(picture_of(image).load())[0, :, 0].tolist() == [0, 85, 255]


def test_too_many_pixels_are_refused():
    with pytest.raises(DataError, match="image too large"):
        loaded(Image.new("1", (9000, 9000)))


@pytest.mark.parametrize("size", [(1_000_000, 1), (10, 2001)])
def test_a_thin_image_is_refused_from_its_header_wherever_it_is_read(size, save, check):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    with pytest.raises(DataError, match=r"image too thin: x is .* at most 200 times"):
        Picture("x", file.getvalue()[:60]).load()
    rows = save({"question": "q", "answer": "a", "image": "thin.png"})
    (rows.parent / "thin.png").write_bytes(file.getvalue())
    assert "row 1: image too thin: thin.png" in check(rows).problems[0]


@pytest.mark.parametrize("size", [(4032, 3024), (10, 2000)])
def test_a_photo_and_the_thinnest_image_keep_their_size(size):
    assert loaded(Image.new("1", size)).size == size


@pytest.mark.parametrize(
    ("mode", "kind", "corner", "options"),
    [
        ("L", "JPEG", 255, {}),
        ("1", "TIFF", 1, {}),
        ("P", "PNG", 1, {"transparency": 1}),
        ("I;16", "TIFF", 4095, {}),
    ],
)
def test_a_large_image_is_shrunk_and_still_upright_and_on_white(mode, kind, corner, options):
    image, exif = Image.new(mode, (8200, 2050)), Image.Exif()
    if mode == "P":
        image.putpalette([0, 0, 0, 9, 9, 9])
    image.paste(Image.new(mode, (400, 400), corner))
    exif[0x0112] = 6
    upright = loaded(image, kind, exif=exif, **options)
    assert (upright.size, upright.mode) == ((1024, 4096), "RGB")
    assert [upright.getpixel((x, 100))[0] for x in (810, 840)] == [0, 255]


@pytest.mark.parametrize("size", [(2000, 10), (11, 2001)])
def test_cutting_off_a_thin_images_ends_changes_nothing_that_clip_sees(size):
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
    image = Image.effect_noise((200, 200), 40).resize(size).convert("RGB")
    cut = without_unseen_ends(image, processor)
    assert max(cut.size) < 200
    whole, part = processor([image, cut]).pixel_values
    assert np.abs(whole - part).mean() < 0.03


def dicom_file(values, kind="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.set_pixel_data(values, kind, values.itemsize * 8)
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.update(tags)
    scan.save_as(file := io.BytesIO(), enforce_file_format=True)
    return Picture("a.dcm", file.getvalue())


@pytest.mark.parametrize(
    ("kind", "tags", "expected"),
    [
        ("MONOCHROME2", {}, [0, 64, 128, 255]),
        ("MONOCHROME1", {}, [255, 191, 128, 0]),
        (
            "MONOCHROME2",
            {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 0, "WindowWidth": 400},
            [0, 128, 255, 255],
        ),
    ],
)
def test_dicom_is_shown_as_a_viewer_shows_it(kind, tags, expected):
    image = dicom_file(np.array([[0, 1000, 2000, 4000]], np.uint16), kind, **tags).load()
    assert np.asarray(image)[0, :, 0] == pytest.approx(expected, abs=1)


def test_dicom_with_several_frames_or_without_pydicom_says_so(monkeypatch):
    frames = dicom_file(np.zeros((3, 2, 2), np.uint8))
    with pytest.raises(DataError, match=r"several frames: a\.dcm has 3"):
        frames.load()
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(DataError, match=r"\[dicom\]"):
        frames.load()
