"""Calibration windows that open with an image."""

import base64
import io
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from bitwright.calibrate.documents import Pictured
from bitwright.calibrate.layouts import OddRecordError
from bitwright.calibrate.windows import Windows
from bitwright.errors import BitwrightError
from bitwright.model.run.blocks import Images
from bitwright.progress import Reporter
from bitwright.store.layout import Checkpoint
from bitwright.store.locate import is_url
from bitwright.store.side_files import plain_side_files
from bitwright.text.chat import Chat, ChatError
from bitwright.textfiles import well_formed

#: At most this share of the windows opens with an image, and at most this share of such a window is its record.
WINDOW_SHARE, TOKEN_SHARE = 0.5, 0.75

_SIDES = (448, 224, 112)  # an image is shrunk until its tokens fit
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


def with_images(windows: Windows, records: list[Pictured], checkpoint: Checkpoint, reporter: Reporter) -> Windows:
    """Put each record at the start of a window, whose text follows it."""
    processor, ids = load_processor(checkpoint), windows.calibration.clone()
    images: list[Images] = [{} for _ in ids]
    row, odd = 0, []
    for record in records:
        if row == max(1, int(WINDOW_SHARE * len(ids))):
            break
        try:
            inputs = prepare(processor, record, int(TOKEN_SHARE * ids.shape[1]))
        except OddRecordError as error:
            odd.append(f"{record.place} {error}")
            continue
        own = inputs.pop("input_ids")[0]
        ids[row] = torch.cat([own, ids[row]])[: ids.shape[1]]
        images[row] = padded(inputs, ids.shape[1])
        row += 1
    if odd:
        failed = f"Cannot read the images of {len(odd):,} of the first {len(odd) + row:,} records with any: {odd[0]}."
        if len(odd) > row:
            raise BitwrightError(f"{failed} Name a few files beside the calibration file, or calibrate on text.")
        reporter.notice(f"{failed} Only their text is used.")
    return Windows(ids, windows.held_out, tuple(images))


def padded(inputs: Images, length: int) -> Images:
    """For a window in which text follows the record."""
    pad = torch.nn.functional.pad
    return {name: pad(x, (0, length - x.shape[1])) if name in _PER_TOKEN else x for name, x in inputs.items()}


def load_processor(checkpoint: Checkpoint) -> Any:
    from transformers import AutoProcessor

    try:
        with plain_side_files(checkpoint) as folder:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            if (file := Path(folder, "tokenizer.json")).exists():  # the tokenizer's class may drop steps of it
                true, own = tokenizers.Tokenizer.from_file(str(file)), processor.tokenizer.backend_tokenizer
                own.normalizer, own.pre_tokenizer = true.normalizer, true.pre_tokenizer
        processor.image_processor  # noqa: B018 - without processor files, a bare tokenizer comes back
    except (ImportError, OSError, ValueError, AttributeError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise BitwrightError(
            f"There are images, but the processor of {checkpoint.store.name} does not load: {reason}. "
            "Install pillow, and torchvision for Qwen models; or use only text."
        ) from error
    if not getattr(processor, "chat_template", None):
        raise BitwrightError(
            f"There are images, but the processor of {checkpoint.store.name} has no chat template to "
            "place them. Restore chat_template.jinja, or use only text."
        )
    if getattr(processor.image_processor, "do_image_splitting", False):
        processor.image_processor.do_image_splitting = False  # one image would fill several windows
    return processor


def prepare(processor: Any, record: Pictured, most: int, *, prompt: bool = False) -> dict[str, Tensor]:
    pictures = [_open(image, record.folder) for image in record.images]
    template = processor.chat_template
    chat = Chat(processor.tokenizer, template["default"] if isinstance(template, dict) else template)
    try:
        text = well_formed(chat.render(record.conversation, prompt=prompt, images=len(pictures)))
    except ChatError as error:
        raise OddRecordError(f"has images, and the processor's chat template {error}") from error
    for side in _SIDES:
        for picture in pictures:
            picture.thumbnail((side, side))
        inputs = processor(text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False)
        ids, image_token = inputs["input_ids"], processor.image_token_id
        if not (ids[0, most - 1 :] == image_token).any():
            cut = ("input_ids", *_PER_TOKEN)
            return {
                name: value[:, :most] if name in cut else value
                for name, value in inputs.items()
                if isinstance(value, Tensor) and name != "attention_mask"
            }
    raise OddRecordError(f"has images that need more than {most} tokens, which is all that a window leaves them")


def _open(image: Any, folder: Path) -> Any:
    from PIL import Image

    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if not isinstance(image, str | bytes) or (isinstance(image, str) and is_url(image)):
        raise OddRecordError("has an image that is no file here")
    try:
        if isinstance(image, str) and image.startswith("data:"):
            image = base64.b64decode(image.partition(",")[2])
        with Image.open(folder / image if isinstance(image, str) else io.BytesIO(image)) as picture:
            return picture.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise OddRecordError(f"has an image that cannot be read ({error})") from error
