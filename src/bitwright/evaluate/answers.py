"""Greedy answers beside the source's: how soon they part, and whether they stop, loop or break their JSON."""

import json
import re
import tomllib
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import takewhile
from statistics import median
from typing import NamedTuple

import torch

from bitwright.evaluate.results import AnswerPair, Answers, Conduct
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.generate import Decoder
from bitwright.progress import Advance
from bitwright.text.chat import Chat, ChatError
from bitwright.text.tokenizer import Tokenizer

#: The longest answer, and that for a card where a GPU makes it.
TOKENS = 192
TOKENS_ON_GPU = 1024
#: Answers are counted whose first so many tokens agree.
START = 32

#: An answer loops if it ends in so many repeats, which make at least so many tokens.
_REPEATS = 3
_LEAST_LOOP = 24


class Question(NamedTuple):
    """A built-in question, with its prompt's tokens and whether it asks for JSON."""

    text: str
    ids: list[int]
    wants_json: bool


class Answer(NamedTuple):
    """An answer's tokens before any stop token, and whether one came."""

    ids: list[int]
    stopped: bool


def questions(tokenizer: Tokenizer, *, more: bool = False) -> list[Question]:
    """Return the built-in questions, each within the model's chat template if that takes it. A card has `more`."""

    def ids(text: str) -> list[int]:
        with suppress(ChatError):
            if tokenizer.can_chat:
                return list(tokenizer.encode(Chat(tokenizer.backend).ask(text)).tolist())
        return [*tokenizer.opening, *tokenizer.encode(f"Question: {text}\nAnswer:").tolist()]

    asked = []
    for folder in ("sample", "sample/more") if more else ("sample",):
        kinds = tomllib.loads(files(__package__).joinpath(f"{folder}/questions.toml").read_text(encoding="utf-8"))
        asked += [Question(text, ids(text), kind == "json") for kind, texts in kinds.items() for text in texts]
    return asked


@torch.no_grad()
def greedy(
    model: BlockModel, asked: Sequence[Question], stops: Collection[int], advance: Advance, limit: int
) -> list[Answer]:
    """Return a model's greedy answer to each question. The model must be fully loaded.

    All the questions run as one batch, starting where the shortest prompt ends. Until a longer prompt ends, its own
    tokens are fed in place of the model's.
    """
    shortest = min(len(question.ids) for question in asked)
    length = max(len(question.ids) for question in asked) + limit
    decoder = Decoder(model, length, 0.0, torch.Generator())
    rows = [list(question.ids) for question in asked]
    new = torch.tensor([row[:shortest] for row in rows])
    for position in range(shortest, length):
        for row, token in zip(rows, decoder.step(new), strict=True):
            if len(row) == position:
                row.append(token)
        advance(1 / (length - shortest))
        generated = [row[len(question.ids) :][:limit] for row, question in zip(rows, asked, strict=True)]
        if all(any(token in stops for token in ids) for ids in generated):
            break
        new = torch.tensor([[row[position]] for row in rows])
    return [until_stop(ids, stops) for ids in generated]


def until_stop(ids: list[int], stops: Collection[int]) -> Answer:
    """Return generated tokens as an answer, which ends before the first stop token."""
    kept = list(takewhile(lambda token: token not in stops, ids))
    return Answer(kept, stopped=len(kept) < len(ids))


def judged(
    asked: Sequence[Question], source: list[Answer], artifact: list[Answer], tokenizer: Tokenizer, limit: int
) -> Answers:
    """Pair an artifact's answers with the source's, and count how each model behaved."""

    def text(answer: Answer) -> str:
        return str(tokenizer.backend.decode(answer.ids, skip_special_tokens=True))

    def conduct(answers: list[Answer]) -> Conduct:
        return Conduct(
            stopped=sum(answer.stopped for answer in answers),
            looped=sum(not answer.stopped and loops(answer.ids) for answer in answers),
            valid_json=sum(q.wants_json and is_json(text(answer)) for q, answer in zip(asked, answers, strict=True)),
        )

    pairs = [
        AnswerPair(question=q.text, source=text(a), artifact=text(b), parts_at=parting(a, b))
        for q, a, b in zip(asked, source, artifact, strict=True)
    ]
    parted = [pair.parts_at for pair in pairs if pair.parts_at is not None]
    return Answers(
        identical=len(pairs) - len(parted),
        same_start=len(pairs) - sum(shared < START for shared in parted),
        limit=limit,
        median_parting=median(parted) if parted else None,
        json_questions=sum(question.wants_json for question in asked),
        artifact=conduct(artifact),
        source=conduct(source),
        pairs=pairs,
    )


def parting(a: Answer, b: Answer) -> int | None:
    """Return how many tokens two answers share before they differ, or None if they are the same."""
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a.ids, b.ids, strict=False)))
    return None if a == b else shared


def loops(ids: list[int]) -> bool:
    """Return whether an answer ends in repeats of one passage."""
    for period in range(1, len(ids) // _REPEATS + 1):
        span = max(_LEAST_LOOP, _REPEATS * period)
        if span <= len(ids) and ids[period - span :] == ids[-span:-period]:
            return True
    return False


def is_json(text: str) -> bool:
    """Return whether an answer is a JSON object or array, alone or in a code fence, after any reasoning."""
    text = text.rpartition("</think>")[2]
    fenced = re.search(r"```(?:json)?(.*?)```", text, re.DOTALL)
    try:
        return isinstance(json.loads(fenced[1] if fenced else text), dict | list)
    except (ValueError, RecursionError):
        return False
