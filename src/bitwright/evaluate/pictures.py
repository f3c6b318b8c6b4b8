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
from bitwright.evaluate.divergence import token_kl, trace
from bitwright.model.run.blocks import BlockModel, Images
from bitwright.model.run.generate import Decoder
from bitwright.progress import Advance, Reporter
from bitwright.store.layout import Checkpoint
from bitwright.text.chat import Conversation
from bitwright.text.tokenizer import Tokenizer

PICTURES, ANSWER_TOKENS, PROMPT_TOKENS = 16, 64, 1024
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
    """From a picture, a folder of them, or records with pictures as calibration reads them."""
    found = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    if files := [file for file in found if file.suffix.lower() in _SUFFIXES]:
        asked = Conversation([{"role": "user", "content": QUESTION}])
        chosen = [files[index] for index in spread(len(files), min(count, len(files)))]
        records = [Pictured(str(file), asked, [file.name], file.parent) for file in chosen]
    else:
        reader = Reader(tokenizer, reporter, memory, pictures=count)
        next((None for _ in reader.read(path) if len(reader.pictured) == count), None)
        records = reader.pictured
    if not records:
        raise BitwrightError(f"{path} has no picture. Give --images a picture, a folder of them, or chats with some.")
    processor, shown, odd = load_processor(checkpoint), [], []
    for record in records:
        messages, answer = record.conversation.messages, ""
        if messages[-1]["role"] == "assistant":
            messages, answer = messages[:-1], messages[-1]["content"] or ""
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


@torch.no_grad()
def answered(
    shown: Sequence[Shown],
    source: BlockModel,
    whole: Callable[[], AbstractContextManager[object]],
    stops: Sequence[int],
    advance: Advance,
) -> list[Shown]:
    """The source gives the answers that are lacking, within `whole`."""
    if all(own.answer for own in shown):
        return list(shown)
    with whole(), source.loaded("towers"):
        return [own if own.answer else own._replace(answer=_answer(own, source, stops, advance)) for own in shown]


def _answer(shown: Shown, model: BlockModel, stops: Sequence[int], advance: Advance) -> list[int]:
    decoder = Decoder(model, len(shown.prompt) + ANSWER_TOKENS, 0.0, torch.Generator())
    answer = decoder.step(shown.prompt[None], shown.images)
    while len(answer) < ANSWER_TOKENS and answer[-1] not in stops:
        answer += decoder.step(torch.tensor([answer[-1:]]))
    advance(1)
    return answer


@torch.no_grad()
def answer_features(model: BlockModel, shown: Sequence[Shown], advance: Advance) -> Tensor:
    """The head's input wherever a token of an answer is predicted [tokens, width]."""
    rows = [torch.cat([own.prompt, torch.tensor(own.answer)]) for own in shown]
    length = max(map(len, rows))
    windows = torch.stack([torch.cat([row, row[-1:].expand(length - len(row))]) for row in rows])
    (run,) = trace(model, windows, advance, images=[padded(own.images, length) for own in shown])
    pairs = zip(run.features, shown, strict=True)
    return torch.cat([features[len(own.prompt) - 1 :][: len(own.answer)] for features, own in pairs])


@torch.no_grad()
def mean_kl(source: BlockModel, theirs: Tensor, artifact: BlockModel, ours: Tensor) -> float:
    step, total = max(1, source.backend.batches.logits // source.inventory.vocabulary), 0.0
    with source.loaded("head"), artifact.loaded("head"):
        for a, b in zip(theirs.split(step), ours.split(step), strict=True):
            p, q = (model.head(x[None])[1][0].log_softmax(-1) for model, x in ((source, a), (artifact, b)))
            total += float(token_kl(p, q).sum())
    return total / len(theirs)
