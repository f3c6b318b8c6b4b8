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

#: The longest answer.
TOKENS = 192

_REPEATS, _LEAST_LOOP = 3, 24  # an answer loops if it ends in so many repeats, which make at least so many tokens


class Question(NamedTuple):
    text: str
    ids: list[int]
    wants_json: bool


class Answer(NamedTuple):
    ids: list[int]
    stopped: bool


def questions(tokenizer: Tokenizer) -> list[Question]:
    def ids(text: str) -> list[int]:
        with suppress(ChatError):
            if tokenizer.can_chat:
                return list(tokenizer.encode(Chat(tokenizer.backend).ask(text)).tolist())
        return [*tokenizer.opening, *tokenizer.encode(f"Question: {text}\nAnswer:").tolist()]

    kinds = tomllib.loads(files(__package__).joinpath("sample", "questions.toml").read_text(encoding="utf-8"))
    return [Question(text, ids(text), kind == "json") for kind, texts in kinds.items() for text in texts]


@torch.no_grad()
def greedy(model: BlockModel, asked: Sequence[Question], stops: Collection[int], advance: Advance) -> list[Answer]:
    """All in lockstep, each prompt's end being fed as forced tokens. The model must be `resident`."""
    shortest, longest = (extreme(len(question.ids) for question in asked) for extreme in (min, max))
    length = longest + TOKENS
    decoder, rows = Decoder(model, length, 0.0, torch.Generator()), [list(question.ids) for question in asked]
    new = torch.tensor([row[:shortest] for row in rows])
    for position in range(shortest, length):
        for row, token in zip(rows, decoder.step(new), strict=True):
            row.extend([token] * (len(row) == position))
        advance(1 / (length - shortest))
        given = [row[len(question.ids) :][:TOKENS] for row, question in zip(rows, asked, strict=True)]
        if all(any(token in stops for token in own) for own in given):
            break
        new = torch.tensor([[row[position]] for row in rows])
    ended = [list(takewhile(lambda token: token not in stops, own)) for own in given]
    return [Answer(own, len(own) < len(whole)) for own, whole in zip(ended, given, strict=True)]


def judged(asked: Sequence[Question], source: list[Answer], own: list[Answer], tokenizer: Tokenizer) -> Answers:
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
        for q, a, b in zip(asked, source, own, strict=True)
    ]
    parted = [pair.parts_at for pair in pairs if pair.parts_at is not None]
    return Answers(
        identical=len(pairs) - len(parted),
        median_parting=median(parted) if parted else None,
        json_questions=sum(question.wants_json for question in asked),
        artifact=conduct(own),
        source=conduct(source),
        pairs=pairs,
    )


def parting(a: Answer, b: Answer) -> int | None:
    """How many tokens two answers share before they differ."""
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a.ids, b.ids, strict=False)))
    return None if a == b else shared


def loops(ids: list[int]) -> bool:
    spans = ((period, max(_LEAST_LOOP, _REPEATS * period)) for period in range(1, len(ids) // _REPEATS + 1))
    return any(span <= len(ids) and ids[period - span :] == ids[-span:-period] for period, span in spans)


def is_json(text: str) -> bool:
    """An object or an array, alone or in a code fence, after any reasoning."""
    text = text.rpartition("</think>")[2]
    fenced = re.search(r"```(?:json)?(.*?)```", text, re.DOTALL)
    try:
        return isinstance(json.loads(fenced[1] if fenced else text), dict | list)
    except (ValueError, RecursionError):
        return False
