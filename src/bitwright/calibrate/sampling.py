"""Calibration text that the model writes itself, steered toward experts that it would otherwise starve."""

import itertools
import random
import tomllib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files

import torch
from torch import Tensor

from bitwright.model.blocks import BlockModel
from bitwright.model.cache import cache_layers
from bitwright.model.chat import Chat, ChatError
from bitwright.model.decoding import Decoder
from bitwright.model.inventory import Inventory
from bitwright.model.tokenizer import Tokenizer
from bitwright.progress import Advance, Reporter

LENGTH = 256
TEMPERATURE = 0.9
STARVED_SHARE = 0.25  # of an even share of the tokens
TOP_UP_SHARE = 0.125  # of the windows
SPAN = 24  # tokens of a prompt that is meant to reach starved experts

_MEMORY_SHARE, _BASE_BYTES = 0.7, 500_000_000
_MIN_BATCH, _MAX_BATCH = 8, 128


def fits_in_memory(inventory: Inventory, memory: int) -> bool:
    return _batch_size(inventory, memory) >= _MIN_BATCH


def _batch_size(inventory: Inventory, memory: int) -> int:
    """How many windows' caches fit beside the float32 model."""
    cached = sum(2 * layer.nbytes(LENGTH) for layer in cache_layers(inventory))
    room = int(_MEMORY_SHARE * memory) - _BASE_BYTES - 4 * inventory.parameters
    return min(_MAX_BATCH, room // (cached + 16 * inventory.vocabulary))


@torch.no_grad()
def write_text(
    model: BlockModel, tokenizer: Tokenizer, shape: tuple[int, int], seed: int, memory: int, reporter: Reporter
) -> Tensor:
    """Token ids of this shape. This is the one step that holds the whole model."""
    count, length = shape
    inventory = model.inventory
    reserve = int(count * TOP_UP_SHARE) if inventory.experts else 0
    with reporter.stage("Writing calibration text", count * length) as advance, model.whole():
        writer = _Writer(model, tokenizer, (_batch_size(inventory, memory), length), seed, advance)
        windows, chosen = writer.write([], count - reserve)
        if not reserve:
            return windows
        spans = starving_spans(windows, chosen, inventory.experts, reserve)
        return torch.cat([windows, writer.write([tokenizer.opening + span for span in spans], reserve)[0]])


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

    def __init__(
        self,
        model: BlockModel,
        tokenizer: Tokenizer,
        batch: tuple[int, int],
        seed: int,
        advance: Advance,
    ) -> None:
        self.model, self.advance = model, advance
        self.rows, self.length = batch
        self.prompts = _prompts(tokenizer, seed)
        self.stops = tokenizer.stops
        self.generator = torch.Generator().manual_seed(seed)

    def write(self, prompts: list[list[int]], count: int) -> tuple[Tensor, Tensor]:
        """Windows that open with these prompts and then with the built-in ones, and the experts that they chose."""
        prompts = [*prompts, *itertools.islice(self.prompts, count - len(prompts))]
        size = max(_MIN_BATCH, self.rows)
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
                chosen[layer, :, position, : latest.shape[1]] = latest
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
