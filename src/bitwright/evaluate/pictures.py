"""KL on answers about pictures, with each model's own tower."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.calibrate.documents import Pictured, Reader
from bitwright.calibrate.images import load_processor, padded, prepare
from bitwright.calibrate.layouts import OddRecordError
from bitwright.calibrate.passages import spread
from bitwright.errors import BitwrightError
from bitwright.evaluate.divergence import trace
from bitwright.measure.objective import token_kl
from bitwright.model.run.blocks import BlockModel, Images
from bitwright.model.run.generate import Decoder
from bitwright.progress import Advance, Reporter
from bitwright.store.layout import Checkpoint
from bitwright.text.chat import Conversation
from bitwright.text.tokenizer import Tokenizer

PICTURES = 16
ANSWER_TOKENS = 64
PROMPT_TOKENS = 1024
QUESTION = "Describe this picture."

_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


class Shown(NamedTuple):
    """A prompt with its pictures, and the answer if there is one yet."""

    prompt: Tensor
    images: Images
    answer: list[int]


def read_pictures(
    path: Path, checkpoint: Checkpoint, tokenizer: Tokenizer, count: int, memory: int, reporter: Reporter
) -> list[Shown]:
    """Return up to `count` prompts from a picture, a folder of them, or chats with pictures.

    Records that cannot be used are skipped with a notice, unless most are so.
    """
    records = _records(path, tokenizer, count, memory, reporter)
    if not records:
        raise BitwrightError(f"{path} has no picture. Give --images a picture, a folder of them, or chats with some.")
    processor = load_processor(checkpoint)
    shown = []
    odd = []
    for record in records:
        messages = record.conversation.messages
        answer = ""
        if messages[-1]["role"] == "assistant":
            answer = messages[-1]["content"] or ""
            messages = messages[:-1]
        question = replace(record, conversation=replace(record.conversation, messages=messages))
        try:
            inputs = prepare(processor, question, PROMPT_TOKENS, prompt=True)
        except OddRecordError as error:
            odd.append(f"{record.place} {error}")
            continue
        shown.append(Shown(inputs.pop("input_ids")[0], inputs, tokenizer.encode(answer)[:PROMPT_TOKENS].tolist()))
    if len(odd) > len(shown):
        raise BitwrightError(f"{len(odd)} of {len(records)} pictures cannot be used: {odd[0]}. Mend or remove those.")
    if odd:
        reporter.notice(f"Skipped {len(odd)} of {len(records)} pictures: {odd[0]}.")
    return shown


def _records(path: Path, tokenizer: Tokenizer, count: int, memory: int, reporter: Reporter) -> list[Pictured]:
    """Ask a fixed question of each picture file or, if there are none, read chats as calibration does."""
    found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in found if file.suffix.lower() in _SUFFIXES]
    if files:
        asked = Conversation([{"role": "user", "content": QUESTION}])
        chosen = [files[index] for index in spread(len(files), min(count, len(files)))]
        return [Pictured(str(file), asked, [file.name], file.parent) for file in chosen]
    reader = Reader(tokenizer, reporter, memory, pictures=count)
    for _ in reader.read(path):
        if len(reader.pictured) == count:
            break
    return reader.pictured


@torch.no_grad()
def answered(
    shown: Sequence[Shown],
    source: BlockModel,
    fully_loaded: Callable[[], AbstractContextManager[object]],
    stops: Sequence[int],
    advance: Advance,
) -> list[Shown]:
    """Have the source answer the prompts that have no answer. It runs within `fully_loaded`."""
    if all(item.answer for item in shown):
        return list(shown)
    with fully_loaded(), source.loaded("towers"):
        return [item if item.answer else item._replace(answer=_answer(item, source, stops, advance)) for item in shown]


def _answer(shown: Shown, model: BlockModel, stops: Sequence[int], advance: Advance) -> list[int]:
    decoder = Decoder(model, len(shown.prompt) + ANSWER_TOKENS, 0.0, torch.Generator())
    answer = decoder.step(shown.prompt[None], shown.images)
    while len(answer) < ANSWER_TOKENS and answer[-1] not in stops:
        answer += decoder.step(torch.tensor([answer[-1:]]))
    advance(1)
    return answer


@torch.no_grad()
def answer_features(model: BlockModel, shown: Sequence[Shown], advance: Advance) -> Tensor:
    """Return the head's input wherever a token of an answer is predicted, [tokens, width]."""
    rows = [torch.cat([item.prompt, torch.tensor(item.answer)]) for item in shown]
    length = max(map(len, rows))
    windows = torch.stack([torch.cat([row, row[-1:].expand(length - len(row))]) for row in rows])
    (run,) = trace(model, windows, advance, images=[padded(item.images, length) for item in shown])
    pairs = zip(run.features, shown, strict=True)
    return torch.cat([features[len(item.prompt) - 1 :][: len(item.answer)] for features, item in pairs])


@torch.no_grad()
def mean_kl(source: BlockModel, source_features: Tensor, artifact: BlockModel, artifact_features: Tensor) -> float:
    """Return the mean KL between two models' predictions, from the inputs of their heads, [tokens, width]."""
    step = max(1, source.backend.batches.logits // source.inventory.vocabulary)
    total = 0.0
    with source.loaded("head"), artifact.loaded("head"):
        for source_chunk, artifact_chunk in zip(
            source_features.split(step), artifact_features.split(step), strict=True
        ):
            p = source.head(source_chunk[None])[1][0].log_softmax(-1)
            q = artifact.head(artifact_chunk[None])[1][0].log_softmax(-1)
            total += float(token_kl(p, q).sum())
    return total / len(source_features)
