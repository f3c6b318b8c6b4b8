"""Calibration text that the model writes itself, steered toward experts that it would otherwise starve."""

import itertools
import random
import tomllib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from bitwright.families.family import required_count
from bitwright.families.inventory import Inventory
from bitwright.measure.tables import draw, probabilities
from bitwright.progress import Advance, Reporter
from bitwright.runner.memory import total_memory
from bitwright.runner.model import BlockModel
from bitwright.runner.routing import watch_routing
from bitwright.runner.tokenizer import Tokenizer

LENGTH = 256
TEMPERATURE = 0.9
STARVED_SHARE = 0.25  # of an even share of the tokens
TOP_UP_SHARE = 0.125  # of the windows
SPAN = 24  # tokens of a prompt that is meant to reach starved experts

_MEMORY_SHARE = 0.6
_MIN_BATCH, _MAX_BATCH = 8, 128


def fits_in_memory(inventory: Inventory) -> bool:
    return _batch_size(inventory) >= _MIN_BATCH


def _batch_size(inventory: Inventory) -> int:
    """How many windows' caches fit beside the float32 model."""
    cached = sum(weight.shape[0] for weight in inventory.weights.values() if weight.part in ("k_proj", "v_proj"))
    per_window = 4 * (LENGTH * cached + 4 * required_count(inventory.config, "vocab_size"))
    return min(_MAX_BATCH, int(_MEMORY_SHARE * total_memory() - 4 * inventory.parameters) // per_window)


@torch.no_grad()
def write_text(
    model: BlockModel, tokenizer: Tokenizer, shape: tuple[int, int], seed: int, reporter: Reporter
) -> Tensor:
    """Token ids of this shape. This is the one step that holds the whole model."""
    count, length = shape
    inventory = model.inventory
    reserve = int(count * TOP_UP_SHARE) if inventory.experts else 0
    with ExitStack() as stack:
        advance = stack.enter_context(reporter.stage("Writing calibration text", count * length))
        for layer in (None, *range(inventory.layers)):
            stack.enter_context(model.loaded(layer))
        writer = _Writer(model, tokenizer, length, seed, advance)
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

    def __init__(self, model: BlockModel, tokenizer: Tokenizer, length: int, seed: int, advance: Advance) -> None:
        self.model, self.length, self.advance = model, length, advance
        self.prompts = _prompts(tokenizer, seed)
        self.stop = tokenizer.backend.eos_token_id
        self.generator = torch.Generator().manual_seed(seed)

    def write(self, prompts: list[list[int]], count: int) -> tuple[Tensor, Tensor]:
        """Windows that open with these prompts and then with the built-in ones, and the experts that they chose."""
        prompts = [*prompts, *itertools.islice(self.prompts, count - len(prompts))]
        size = max(_MIN_BATCH, _batch_size(self.model.inventory))
        windows, chosen = zip(*(self._batch(prompts[i : i + size]) for i in range(0, count, size)), strict=True)
        return torch.cat(windows), torch.cat(chosen, dim=1)

    def _batch(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        inventory = self.model.inventory
        forced = [deque(prompt) for prompt in prompts]
        cache = Cache(layers=[_ReservedLayer(self.length) for _ in range(inventory.layers)])
        windows = torch.empty(len(prompts), self.length, dtype=torch.long)
        layers = [layer for layer in range(inventory.layers) if self.model.experts_name(layer)]
        chosen = torch.empty(len(layers), *windows.shape, inventory.top_k, dtype=torch.int16)
        sampled = [0] * len(prompts)
        with ExitStack() as stack:
            routes = [stack.enter_context(watch_routing(self.model, layer)) for layer in layers]
            for position in range(self.length):
                for row, queue in enumerate(forced):
                    if queue:
                        sampled[row] = queue.popleft()
                    elif sampled[row] == self.stop:
                        queue.extend(next(self.prompts))
                windows[:, position] = torch.tensor(sampled)
                logits = self.model.module(input_ids=windows[:, position, None], cache=cache, use_cache=True).logits
                for row, route in enumerate(routes):
                    chosen[row, :, position] = route.pop().chosen
                uniform = torch.rand(len(prompts), generator=self.generator)
                sampled = draw(probabilities(logits[:, 0] / TEMPERATURE), uniform)[:, 0].tolist()
                self.advance(len(prompts))
        return windows, chosen


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """A cache that grows within a buffer. The ordinary one copies all of itself for every token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, states = self.get_seq_length(), (key_states, value_states)
        if not start:
            self.lazy_initialization(*states)
            self.buffers = [new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in states]
        end = start + key_states.shape[2]
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self.buffers)
        return self.keys, self.values


def _prompts(tokenizer: Tokenizer, seed: int) -> Iterator[list[int]]:
    """The built-in prompts without end, the kinds taking turns so that even a few windows are varied."""
    kinds = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
    shuffler = random.Random(seed)
    cycles = {kind: itertools.cycle(shuffler.sample(texts, len(texts))) for kind, texts in kinds["prompts"].items()}
    opening = tokenizer.opening
    for kind in itertools.cycle(kinds["turns"]):
        text = next(cycles[kind])
        if kind == "chat" and tokenizer.can_chat:
            yield tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}], prompt=True)).tolist()
        else:
            yield opening + tokenizer.encode(text).tolist()
