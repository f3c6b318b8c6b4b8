"""Calibration windows that open with an image."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitwright.calibrate.documents import Pictured
from bitwright.calibrate.windows import Windows
from bitwright.errors import BitwrightError
from bitwright.model.blocks import Images
from bitwright.store.layout import Checkpoint
from bitwright.store.side_files import plain_side_files

#: At most this share of the windows opens with an image, and at most this share of such a window is its record.
WINDOW_SHARE, TOKEN_SHARE = 0.5, 0.75

_SIDES = (448, 224, 112)  # an image is shrunk until its tokens fit
_PER_TOKEN = ("attention_mask", "token_type_ids", "mm_token_type_ids")


def with_images(windows: Windows, records: list[Pictured], checkpoint: Checkpoint) -> Windows:
    """Put each record at the start of a window, whose text follows it."""
    processor, ids = _processor(checkpoint), windows.calibration.clone()
    images: list[Images] = [{} for _ in ids]
    for row, record in zip(range(max(1, int(WINDOW_SHARE * len(ids)))), records, strict=False):
        inputs = _prepare(processor, record, int(TOKEN_SHARE * ids.shape[1]))
        own = inputs.pop("input_ids")[0]
        ids[row] = torch.cat([own, ids[row]])[: ids.shape[1]]
        inputs.pop("attention_mask", None)
        for name in (name for name in _PER_TOKEN if name in inputs):
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, ids.shape[1] - len(own)))
        images[row] = inputs
    return Windows(ids, windows.held_out, tuple(images))


def _processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoProcessor

    try:
        with plain_side_files(checkpoint) as folder:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        processor.image_processor  # noqa: B018 - without processor files, a bare tokenizer comes back
    except (ImportError, OSError, ValueError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise BitwrightError(
            f"The calibration file has images, but the processor of {checkpoint.store.name} does not load: {reason}. "
            "Install pillow, and torchvision for Qwen models; or calibrate on text."
        ) from error
    if not getattr(processor, "chat_template", None):
        raise BitwrightError(
            f"The calibration file has images, but the processor of {checkpoint.store.name} has no chat template to "
            "place them. Restore chat_template.jinja, or calibrate on text."
        )
    if getattr(processor.image_processor, "do_image_splitting", False):
        processor.image_processor.do_image_splitting = False  # one image would fill several windows
    return processor


def _prepare(processor: Any, record: Pictured, most: int) -> dict[str, Tensor]:
    pictures = [_open(path) for path in record.images]
    prompt = processor.apply_chat_template(record.messages, tokenize=False)
    for side in _SIDES:
        for picture in pictures:
            picture.thumbnail((side, side))
        inputs = processor(text=[prompt], images=[pictures], return_tensors="pt", add_special_tokens=False)
        ids, image_token = inputs["input_ids"], processor.image_token_id
        if not (ids[0, most - 1 :] == image_token).any():
            cut = ("input_ids", *_PER_TOKEN)
            return {
                name: value[:, :most] if name in cut else value
                for name, value in inputs.items()
                if isinstance(value, Tensor)
            }
    raise BitwrightError(
        f"The images of {record.place} need more than {most} tokens. Give it fewer, or raise --tokens."
    )


def _open(path: Path) -> Any:
    from PIL import Image

    try:
        with Image.open(path) as picture:
            return picture.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise BitwrightError(
            f"Cannot read the image {path}: {error}. Name a file beside the calibration file."
        ) from error
