"""Build calibration windows that open with an image."""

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

#: At most this share of the windows opens with an image.
WINDOW_SHARE = 0.5
#: The record with the image takes at most this share of its window.
TOKEN_SHARE = 0.75

#: An image is shrunk to each of these sizes in turn, until its tokens fit.
_SIDES = (448, 224, 112)
#: These inputs of a processor have one value for each token.
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


def with_images(windows: Windows, records: list[Pictured], checkpoint: Checkpoint, reporter: Reporter) -> Windows:
    """Put each record at the start of a window, whose text follows it."""
    processor = load_processor(checkpoint)
    ids = windows.calibration.clone()
    images: list[Images] = [{} for _ in ids]
    row = 0
    faults = []
    for record in records:
        if row == max(1, int(WINDOW_SHARE * len(ids))):
            break
        try:
            inputs = prepare(processor, record, int(TOKEN_SHARE * ids.shape[1]))
        except OddRecordError as error:
            faults.append(f"{record.place} {error}")
            continue
        record_ids = inputs.pop("input_ids")[0]
        ids[row] = torch.cat([record_ids, ids[row]])[: ids.shape[1]]
        images[row] = padded(inputs, ids.shape[1])
        row += 1
    if faults:
        tried = len(faults) + row
        failed = f"Cannot read the images of {len(faults):,} of the first {tried:,} records with any: {faults[0]}."
        if len(faults) > row:
            raise BitwrightError(f"{failed} Name a few files beside the calibration file, or calibrate on text.")
        reporter.notice(f"{failed} Only their text is used.")
    return Windows(ids, windows.held_out, tuple(images))


def padded(inputs: Images, length: int) -> Images:
    """Pad a record's per-token inputs with zeros to `length`, for the text that follows it in its window."""
    result = dict(inputs)
    for name, values in inputs.items():
        if name in _PER_TOKEN:
            result[name] = torch.nn.functional.pad(values, (0, length - values.shape[1]))
    return result


def load_processor(checkpoint: Checkpoint) -> Any:
    """Load a checkpoint's Transformers processor, which must have an image processor and a chat template."""
    from transformers import AutoProcessor

    try:
        with plain_side_files(checkpoint) as folder:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            file = Path(folder, "tokenizer.json")
            if file.exists():  # The tokenizer's class may drop steps that this file has.
                stored = tokenizers.Tokenizer.from_file(str(file))
                loaded = processor.tokenizer.backend_tokenizer
                loaded.normalizer = stored.normalizer
                loaded.pre_tokenizer = stored.pre_tokenizer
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
        processor.image_processor.do_image_splitting = False  # One split image would fill several windows.
    return processor


def prepare(processor: Any, record: Pictured, most: int, *, prompt: bool = False) -> dict[str, Tensor]:
    """Return the model's inputs for a record, cut to `most` tokens. Its images are shrunk until they fit."""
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
        overflow = inputs["input_ids"][0, most - 1 :]
        if not (overflow == processor.image_token_id).any():
            cut = ("input_ids", *_PER_TOKEN)
            return {
                name: value[:, :most] if name in cut else value
                for name, value in inputs.items()
                if isinstance(value, Tensor) and name != "attention_mask"
            }
    raise OddRecordError(f"has images that need more than {most} tokens, which is all that a window leaves them")


def _open(image: Any, folder: Path) -> Any:
    """Return an RGB picture from a picture, encoded bytes, a data URL or the name of a file in `folder`."""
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
