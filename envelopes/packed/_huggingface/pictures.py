"""The tasks on pictures, and reading the elements of a BYTES input as such."""

from __future__ import annotations

import io
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from envelopes._tensors.datatypes import Array
from envelopes._tensors.errors import RequestError
from envelopes._tensors.results import json_tensor
from envelopes.packed._huggingface.classification import classified
from envelopes.packed._huggingface.parameters import TaskParameters, advice_for
from envelopes.packed._huggingface.task import OFFLINE, Task

# Pillow knows dozens more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_MAX_PIXELS = 64_000_000
_MAX_ASPECT_RATIO = 100  # processors scale the short side up, and the long one with it
_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0
_THRESHOLD = 0.5
_PICTURES_PER_CPU_PASS = 4  # more would outgrow its cache, and keep small requests waiting
_PICTURES_PER_GPU_PASS = 32
_MOST_DECODERS = 4  # each holds a photograph, which is hundreds of times the size of the model's input


class ImageClassifier(Task):
    auto_class = "AutoModelForImageClassification"
    network_outputs: tuple[str, ...] = ("logits",)
    input_names: tuple[str, ...] = ("image",)
    _most_shared_rows = 8
    _rows_are_independent = True

    def prepare(self, folder: Path) -> None:
        self._processor = load_processor(folder)

    def pixels(self, picture: Any) -> Any:
        """Not as a tensor: torch would wake its threads, which then spin on ONNX Runtime's cores."""
        return self._processor(picture, return_tensors="np")["pixel_values"]

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        return classified(self.run_pictures(inputs["image"], "logits"), self.model.config)

    def run_pictures(self, elements: Array, output: str) -> torch.Tensor:
        def read(index: int) -> Any:
            return self.pixels(decoded("image", index, elements[index]))

        results = []
        count = _PICTURES_PER_CPU_PASS if self.device.type == "cpu" else _PICTURES_PER_GPU_PASS
        must_be_alone = self.rounds_by_pass or (self.graph and "optimize" not in self.recipe)  # another's may round too
        key: Any = id if must_be_alone else np.shape
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_DECODERS)) as decoders:
            for part in self.in_slices(range(len(elements)), count):
                pixels = list(decoders.map(read, part) if len(part) > 1 else map(read, part))
                # A processor that does not crop keeps proportions.
                for _, alike in groupby(pixels, key):
                    joined = np.ascontiguousarray(np.concatenate(list(alike)))
                    batch = torch.from_numpy(joined).to(self.device, self.model.dtype)
                    results.append(self.network({"pixel_values": batch})[output].float().cpu())
        return torch.cat(results)


class TimmClassifier(ImageClassifier):
    def model_config(self, folder: Path) -> Any:
        """Mends what transformers misreads in the files of a fine-tuned model."""
        config = super().model_config(folder)
        (getattr(config, "model_args", None) or {}).pop("num_classes", None)  # it would be passed twice
        names = json.loads((folder / "config.json").read_bytes()).get("label_names")
        if isinstance(names, dict):  # its keys would be taken for the names
            config.id2label = {index: names.get(str(index), f"LABEL_{index}") for index in range(config.num_labels)}
        return config

    def pixels(self, picture: Any) -> Any:
        is_grey = self.model.config.pretrained_cfg.get("input_size", [3])[0] == 1
        return self._processor(picture.convert("L") if is_grey else picture)[
            "pixel_values"
        ].numpy()  # it has only torch's


class ObjectDetector(Task):
    auto_class = "AutoModelForObjectDetection"
    input_names = ("image",)
    _rows_are_independent = True
    parameter_names = ("threshold",)
    gains_from_sharing = False

    def prepare(self, folder: Path) -> None:
        import transformers

        processor = load_processor(folder)
        self._pipeline: Any = transformers.pipeline(
            "object-detection", self.model, image_processor=processor, device=self.device
        )

    def answer(self, inputs: dict[str, Array], parameters: TaskParameters) -> dict[str, Any]:
        threshold = parameters.number("threshold", 0, 1)
        threshold = _THRESHOLD if threshold is None else threshold
        # One at a time: pictures in one pass are padded to one size, which moves their boxes.
        found = [
            self._pipeline(decoded("image", index, element), threshold=threshold)
            for ((index, element),) in self.in_slices(list(enumerate(inputs["image"])), 1)
        ]
        return {"objects": json_tensor("objects", found, (len(found),))}


def load_processor(folder: Path) -> Any:
    import transformers

    # Pillow, so that the answers do not depend on whether torchvision is installed.
    return transformers.AutoImageProcessor.from_pretrained(str(folder), backend="pil", **OFFLINE)


def decoded(name: str, index: int, element: bytes) -> Any:
    """The picture as a viewer shows it: upright, in 8-bit RGB, on white. Its size is checked before it is read."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    where = f"input {name!r}: element {index}"
    try:
        file = Image.open(io.BytesIO(element), formats=_FORMATS)
        _check_size(*file.size, where)
        image = ImageOps.exif_transpose(file)
        return _on_white(_in_eight_bits(image, file, where) if image.mode[0] in "IF" else image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"{where} is not an image in {', '.join(_FORMATS)}{advice_for(element)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"{where} has more than {_MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise RequestError(f"{where} is a damaged image: {error}") from None


def _check_size(width: int, height: int, where: str) -> None:
    if width * height > _MAX_PIXELS or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"{where} is {width} by {height} pixels; an image may have {_MAX_PIXELS:,}, "
            f"and be {_MAX_ASPECT_RATIO} times as long as wide"
        )


def _in_eight_bits(image: Any, file: Any, where: str) -> Any:
    """Scales a grey picture of more than 8 bits, which Pillow's own conversion would clip at 255.

    Unsigned samples of 12 or 16 bits span their whole range. Floats and 32-bit or signed samples have no agreed white,
    so they are taken only within the two ranges that pictures are commonly saved in: 0 to 1 for floats, and 0 to 255.
    """
    from PIL import Image

    samples, tags = np.asarray(image), getattr(file, "tag_v2", {})
    if image.mode.startswith("I;16") or file.format == "PNG":
        white = 2 ** tags.get(_TIFF_BITS, (16,))[0] - 1
    elif samples.min() >= 0 and samples.max() <= 255:
        white = 1 if image.mode == "F" and samples.max() <= 1 else 255
    else:
        raise RequestError(
            f"{where} has samples from {samples.min():g} to {samples.max():g}, and does not say which is white; "
            "save it with 8 or 16 unsigned bits"
        )
    levels = np.multiply(samples, 255 / white, dtype=np.float32).round().astype(np.uint8)
    if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[samples == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _on_white(image: Any) -> Any:
    """Merely dropping the alpha channel would show what it hides: a black drawing on nothing would be all black."""
    from PIL import Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
