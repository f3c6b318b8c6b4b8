"""Calibration text that the model writes itself, steered toward experts that it would otherwise starve."""

import itertools
import random
import tomllib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.matmul import has_integer_matmul
from bitwright.backend.precision import WIDE
from bitwright.backend.resources import Capacity
from bitwright.backend.workers import Progress, Workers
from bitwright.model.blocks import BlockModel
from bitwright.model.cache import cache_layers
from bitwright.model.chat import Chat, ChatError
from bitwright.model.decoding import Decoder
from bitwright.model.inventory import Inventory
from bitwright.model.resident import Form, Holding, resident, resident_bytes
from bitwright.model.tokenizer import Tokenizer
from bitwright.progress import Reporter
from bitwright.store.header import DTYPE_BITS

LENGTH = 256
TEMPERATURE = 0.9
STARVED_SHARE = 0.25  # of an even share of the tokens
TOP_UP_SHARE = 0.125  # of the windows
SPAN = 24  # tokens of a prompt that is meant to reach starved experts

_BASE_BYTES = 1_100_000_000  # Python and torch, and a piece of a matrix while it is rounded
_LEAST_ROWS, _TOKENS_PER_ROW = 8, 16  # a batch has one row for so many of a chunk's tokens
_MOST_REREAD_BYTES = 2 * 10**12


class Order(NamedTuple):
    """What a model is to write, and how it is held meanwhile."""

    windows: int
    length: int
    seed: int
    #: They are used in turn, without end.
    prompts: list[list[int]]
    opening: list[int]
    stops: Collection[int]
    holding: Holding
    rows: int
    progress: Progress


def holding_for(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> tuple[Holding, int]:
    """The fastest form that fits, and how many windows' caches fit beside it.

    If none does, the caches take up to half of the room, so that what is not held is read seldom.
    """
    (count, length), room = shape, capacity.spare - _BASE_BYTES
    row = sum(2 * layer.nbytes(length) for layer in cache_layers(inventory)) + 16 * inventory.vocabulary
    most = min(count, capacity.batches.tokens // _TOKENS_PER_ROW)
    wide, on_cpu = inventory.hidden >= WIDE, capacity.device == "cpu"
    if wide and on_cpu and has_integer_matmul():
        forms = [Form.INTEGERS, Form.CODES4]
    else:
        forms = [Form.BFLOAT16 if wide and capacity.bfloat16 else Form.FLOAT32, Form.CODES8, Form.CODES4]
    for form in forms:
        if (rows := (room - sum(resident_bytes(inventory, form))) // row) >= min(count, _LEAST_ROWS):
            return Holding(form), min(most, rows)
    room -= resident_bytes(inventory, Form.CODES4)[1]
    rows = max(1, min(count, room // 2 // row))
    return Holding(Form.CODES4, max(0, room - rows * row), max(0, capacity.host_spare - _BASE_BYTES)), rows


def reread_bytes(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> int:
    """About how much of the source is read again and again while windows of this shape are written."""
    holding, rows = holding_for(inventory, shape, capacity)
    unheld = max(0.0, resident_bytes(inventory, holding.form)[0] - holding.room - holding.host_room)
    return int(unheld / holding.form.value * DTYPE_BITS[inventory.dtype] / 8) * shape[1] * -(-shape[0] // rows)


def is_practical(inventory: Inventory, shape: tuple[int, int], capacity: Capacity, *, streamed: bool) -> bool:
    return reread_bytes(inventory, shape, capacity) <= (0 if streamed else _MOST_REREAD_BYTES)


def write_text(
    model: BlockModel, tokenizer: Tokenizer, shape: tuple[int, int], seed: int, workers: Workers, reporter: Reporter
) -> Tensor:
    """Token ids of this shape."""
    capacity = workers.capacity()._replace(batches=model.backend.batches)
    holding, rows = holding_for(model.inventory, shape, capacity)
    prompts = list(itertools.islice(_prompts(tokenizer, seed), 4 * shape[0]))
    with reporter.stage("Writing calibration text", shape[0] * shape[1]) as advance:
        order = Order(*shape, seed, prompts, tokenizer.opening, tokenizer.stops, holding, rows, Progress(advance))
        return workers.call(_write, model, order)


@torch.no_grad()
def _write(model: BlockModel, order: Order) -> Tensor:
    experts, writer = model.inventory.experts, _Writer(model, order)
    reserve = int(order.windows * TOP_UP_SHARE) if experts else 0
    with resident(model, order.holding, abreast=model.backend.slow_to_launch):
        windows, chosen = writer.write([], order.windows - reserve)
        if not reserve:
            return windows
        spans = starving_spans(windows, chosen, experts, reserve)
        return torch.cat([windows, writer.write([order.opening + span for span in spans], reserve)[0]])


def starving_spans(windows: Tensor, chosen: Tensor, experts: int, count: int) -> list[list[int]]:
    """Up to `count` passages that most often reached starved experts, given choices [layers, windows, length, k]."""
    score = torch.zeros(windows.shape)
    for layer in chosen:
        seen = torch.bincount(layer.flatten().long(), minlength=experts)
        need = (1 - seen / (STARVED_SHARE * seen.float().mean())).clamp_min(0)
        score += need[layer.long()].sum(-1)
    span = min(SPAN, windows.shape[1] // 2)
    best, starts = score.unfold(1, span, 1).sum(-1).max(-1)
    ranked = best.argsort(descending=True, stable=True)[:count].tolist()
    return [windows[row, starts[row] : starts[row] + span].tolist() for row in ranked if best[row] > 0]


class _Writer:
    """Samples many windows in lockstep. A prompt is fed as forced tokens, so there is no padding and no mask."""

    def __init__(self, model: BlockModel, order: Order) -> None:
        self.model, self.advance, self.rows, self.length = model, order.progress.advance, order.rows, order.length
        self.prompts, self.stops = itertools.cycle(order.prompts), order.stops
        self.generator = torch.Generator().manual_seed(order.seed)

    def write(self, prompts: list[list[int]], count: int) -> tuple[Tensor, Tensor]:
        """Windows that open with these prompts and then with the built-in ones, and the experts that they chose."""
        prompts = [*prompts, *itertools.islice(self.prompts, count - len(prompts))]
        size = -(-count // -(-count // self.rows))
        windows, chosen = zip(*(self._batch(prompts[i : i + size]) for i in range(0, count, size)), strict=True)
        return torch.cat(windows), torch.cat(chosen, dim=1)

    def _batch(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        forced = [deque(prompt) for prompt in prompts]
        decoder = Decoder(self.model, self.length, TEMPERATURE, self.generator)
        windows = torch.empty(len(prompts), self.length, dtype=torch.long)
        chosen = torch.zeros(len(self.model.experts), *windows.shape, self.model.inventory.top_k, dtype=torch.int16)
        sampled = [0] * len(prompts)
        for position in range(self.length):
            for row, queue in enumerate(forced):
                if queue:
                    sampled[row] = queue.popleft()
                elif sampled[row] in self.stops:
                    queue.extend(next(self.prompts))
            windows[:, position] = torch.tensor(sampled)
            sampled = decoder.step(windows[:, position, None])
            for layer, experts in enumerate(self.model.experts.values()):
                latest = experts.noted.route.chosen.unflatten(0, (len(prompts), -1))[:, -1]
                chosen[layer, :, position, : latest.shape[1]] = latest.cpu()
            self.advance(len(prompts))
        return windows, chosen


def _prompts(tokenizer: Tokenizer, seed: int) -> Iterator[list[int]]:
    """The built-in prompts without end, the kinds taking turns so that even a few windows are varied."""
    kinds = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
    shuffler = random.Random(seed)
    cycles = {kind: itertools.cycle(shuffler.sample(texts, len(texts))) for kind, texts in kinds["prompts"].items()}
    opening = tokenizer.opening
    for kind in itertools.cycle(kinds["turns"]):
        text = next(cycles[kind])
        prompt = opening + tokenizer.encode(text).tolist()
        if kind == "chat" and tokenizer.can_chat:
            with suppress(ChatError):  # a template that wants more than one question must not stop the job
                prompt = tokenizer.encode(Chat(tokenizer.backend).ask(text)).tolist()
        yield prompt
