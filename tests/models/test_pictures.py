"""Classifiers and detectors of pictures, against calling them directly."""

import importlib.util
import io
import json

import numpy as np
import pytest
import torch
import transformers
from models.tiny import served
from PIL import Image

HAS_TIMM = importlib.util.find_spec("timm") is not None
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
GREY = np.asarray(PICTURE.convert("L"))


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def saved_with_processor(folder, model, **settings):
    model.eval().requires_grad_(False).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}}
    processor = saved_with_processor(folder, model, **settings)
    handler = served(folder, "image-classification")
    return handler, lambda image: model(**processor(image.convert("RGB"), return_tensors="pt")).logits[0]


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def black_ink_on_nothing():
    return Image.fromarray(np.dstack([np.zeros((*GREY.shape, 3), np.uint8), 255 - GREY]))


@pytest.mark.parametrize(
    ("image", "format", "options", "is_grey"),
    [
        (PICTURE.transpose(Image.Transpose.ROTATE_90), "PNG", {"exif": sideways()}, False),
        (PICTURE.convert("RGBA"), "PNG", {}, False),
        (PICTURE.convert("CMYK"), "TIFF", {}, False),
        (Image.fromarray(GREY), "BMP", {}, True),
        (Image.fromarray(GREY.astype("uint16") * 257), "PNG", {}, True),
        (Image.fromarray(np.rot90(GREY).astype("uint16") * 257), "PNG", {"exif": sideways()}, True),
        (Image.fromarray(GREY.astype("uint16") * 257), "TIFF", {}, True),
        (Image.fromarray((GREY.astype("uint16") * 257).astype(">u2")), "TIFF", {}, True),
        (Image.fromarray(GREY.astype("float32") / 255), "TIFF", {}, True),
        (Image.fromarray(GREY.astype("int32")), "TIFF", {}, True),
        (black_ink_on_nothing(), "PNG", {}, True),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it(vision, image, format, options, is_grey):
    handler, directly = vision
    found = handler.infer({"image": [encoded(image, format, **options), encoded(PICTURE, "PNG")]})["logits"]
    expected = [directly(Image.fromarray(GREY) if is_grey else PICTURE), directly(PICTURE)]
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"\xff\x00", "element 1 is not an image"),
        (b"aGVsbG8=", "mark base64"),
        (b"https://example.com/cat", "not its name or address"),
        (encoded(PICTURE, "JPEG")[:-200], "element 1 is a damaged image"),
        (encoded(Image.new("1", (1, 500)), "PNG"), "is 1 by 500 pixels"),
        (encoded(Image.new("1", (9000, 9000)), "PNG"), "is 9000 by 9000 pixels"),
        (encoded(Image.new("F", (9, 9), 4000), "TIFF"), "does not say which is white"),
    ],
    ids=["noise", "base64", "address", "cut", "thin", "huge", "floats"],
)
def test_a_bad_picture_is_the_callers_fault(vision, file, cause):
    with pytest.raises(AssertionError, match=f"400.*{cause}"):
        vision[0].infer({"image": [encoded(PICTURE, "JPEG"), file]})


def test_objects_are_the_pipelines_and_may_be_none(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], num_detection_tokens=4, initializer_range=0.3)
    model = transformers.YolosForObjectDetection(config)
    settings = {"image_processor_type": "YolosImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 64}}
    processor = saved_with_processor(tmp_path, model, **settings)
    pipeline = transformers.pipeline("object-detection", model, image_processor=processor)
    handler, images = served(tmp_path, "object-detection"), [PICTURE, PICTURE.resize((50, 90))]
    files = [encoded(image, "PNG") for image in images]
    found = [json.loads(one) for one in handler.infer({"image": files}, {"threshold": 0})["objects"]]
    assert found == [pipeline(image, threshold=0) for image in images]
    assert len(found[0]) == 4
    assert handler.infer({"image": files}, {"threshold": 1})["objects"].tolist() == [b"[]", b"[]"]
    handler.assert_same_in_batch([{"image": files[:1]}, {"image": [b"\xff"]}, {"image": files}])


@pytest.mark.skipif(not HAS_TIMM, reason="needs the timm extra")
@pytest.mark.parametrize(("mode", "labels"), [("RGB", ["cat", "dog", "owl"]), ("L", {0: "cat", 1: "dog", 2: "owl"})])
def test_a_timm_classifier_is_as_in_timm(tmp_path, mode, labels):
    import timm

    model = timm.create_model("test_resnet", num_classes=3, in_chans=len(mode))
    timm.models._hub.save_for_hf(model, tmp_path, model_config={"label_names": labels}, safe_serialization=True)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    found = served(tmp_path, "timm-classification").infer({"image": [encoded(PICTURE, "PNG")] * 2})
    expected = model(transform(PICTURE.convert(mode))[None])[0]
    np.testing.assert_allclose(found["logits"], [expected] * 2, atol=1e-5)
    assert found["label"][0].decode() == labels[int(expected.argmax())]


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
def test_a_timm_model_names_the_extra_that_it_needs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(ValueError, match=r"needs timm; install .* \[timm\] extra"):
        served(tmp_path, "timm-classification")
