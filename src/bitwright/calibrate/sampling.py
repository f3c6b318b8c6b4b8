"""Calibration text that the model writes itself, steered toward experts that it would otherwise starve."""

import hashlib
import itertools
import random
import tomllib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.backend.matmul import has_integer_matmul
from bitwright.backend.memory import release_memory
from bitwright.backend.precision import WIDE
from bitwright.backend.resources import PROCESS_BYTES, Capacity
from bitwright.backend.workers import Progress, Workers
from bitwright.calibrate.unfinished import UnfinishedText
from bitwright.model.graph.cache import cache_layers
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.generate import Decoder
from bitwright.model.run.resident import Form, Holding, loading_bytes, resident, resident_bytes
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Reporter
from bitwright.store.header import DTYPE_BITS
from bitwright.store.scratch import Saved
from bitwright.text.chat import Chat, ChatError
from bitwright.text.tokenizer import Tokenizer

LENGTH = 256
TEMPERATURE = 0.9
STARVED_SHARE = 0.25  # of an even share of the tokens
TOP_UP_SHARE = 0.125  # of the windows
SPAN = 24  # tokens of a prompt that is meant to reach starved experts

_BASE_BYTES = 1_100_000_000  # Python and torch, and a piece of a matrix while it is rounded
_LEAST_ROWS, _TOKENS_PER_ROW = 8, 16  # a batch has one row for so many of a chunk's tokens
_LAYER_COPIES = 2  # of one layer's cache, while it is extended, attended to or saved
_TOKEN_BYTES = 64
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
    unfinished: UnfinishedText | None


def holding_for(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> tuple[Holding, int]:
    """The fastest form that fits, and how many windows' caches fit beside it.

    If none does, the caches take up to half of the room, so that what is not held is read seldom. The model and its
    caches stay within the spare memory, and with their short-lived copies within all of it.
    """
    count = shape[0]
    room = capacity.spare - _BASE_BYTES
    ceiling = max(capacity.memory, capacity.spare) - _fixed_bytes(inventory, shape)
    row, row_at_peak = _row_bytes(inventory, shape[1])
    most = min(count, capacity.batches.tokens // _TOKENS_PER_ROW)
    wide, on_cpu = inventory.hidden >= WIDE, capacity.device == "cpu"
    if wide and on_cpu and has_integer_matmul():
        forms = [Form.INTEGERS, Form.CODES4]
    else:
        forms = [Form.BFLOAT16 if wide and capacity.bfloat16 else Form.FLOAT32, Form.CODES8, Form.CODES4]
    for form in forms:
        held = sum(resident_bytes(inventory, form))
        rows = min((room - held) // row, (ceiling - held) // row_at_peak)
        if rows >= min(count, _LEAST_ROWS) and held + loading_bytes(inventory, form) <= ceiling:
            return Holding(form), min(most, rows)
    in_float = resident_bytes(inventory, Form.CODES4)[1]
    room -= in_float
    ceiling -= in_float
    rows = max(1, min(count, room // 2 // row, ceiling // 2 // row_at_peak))
    room = min(room - rows * row, ceiling - max(rows * row_at_peak, loading_bytes(inventory, Form.CODES4)))
    return Holding(Form.CODES4, max(0, room), max(0, capacity.host_spare - _BASE_BYTES)), rows


def writing_bytes(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> int:
    """Return the peak of the device's memory while windows of this shape are written."""
    holding, rows = holding_for(inventory, shape, capacity)
    caches = rows * _row_bytes(inventory, shape[1])[1]
    loading = loading_bytes(inventory, holding.form)
    return _fixed_bytes(inventory, shape) + _held_bytes(inventory, holding) + max(caches, loading)


def _held_bytes(inventory: Inventory, holding: Holding) -> int:
    """Return the bytes of the model's weights on the device."""
    matrices, in_float = resident_bytes(inventory, holding.form)
    return in_float + int(min(matrices, holding.room))


def _fixed_bytes(inventory: Inventory, shape: tuple[int, int]) -> int:
    """Return the memory of the process, and of the windows' tokens with the experts that they chose."""
    choices = len(inventory.graph.experts) * inventory.top_k
    return PROCESS_BYTES + shape[0] * shape[1] * (_TOKEN_BYTES + 2 * choices)


def _row_bytes(inventory: Inventory, length: int) -> tuple[int, int]:
    """Return the bytes of one window's cache and logits: as they are held, and with the copies that a step makes."""
    layers = [2 * layer.nbytes(length) for layer in cache_layers(inventory)]
    held = sum(layers) + 16 * inventory.vocabulary
    return held, held + _LAYER_COPIES * max(layers)


def reread_bytes(inventory: Inventory, shape: tuple[int, int], capacity: Capacity) -> int:
    """About how much of the source is read again and again while windows of this shape are written."""
    holding, rows = holding_for(inventory, shape, capacity)
    unheld = max(0.0, resident_bytes(inventory, holding.form)[0] - holding.room - holding.host_room)
    return int(unheld / holding.form.value * DTYPE_BITS[inventory.dtype] / 8) * shape[1] * -(-shape[0] // rows)


def is_practical(inventory: Inventory, shape: tuple[int, int], capacity: Capacity, *, streamed: bool) -> bool:
    return reread_bytes(inventory, shape, capacity) <= (0 if streamed else _MOST_REREAD_BYTES)


def write_text(
    model: BlockModel,
    tokenizer: Tokenizer,
    shape: tuple[int, int],
    seed: int,
    workers: Workers,
    reporter: Reporter,
    unfinished: UnfinishedText | None = None,
) -> Tensor:
    """Return token ids of this shape. The progress is kept in `unfinished`, and taken up from there."""
    capacity = workers.capacity()._replace(batches=model.backend.batches)
    holding, rows = holding_for(model.inventory, shape, capacity)
    prompts = list(itertools.islice(_prompts(tokenizer, seed), 4 * shape[0]))
    with reporter.stage("Writing calibration text", shape[0] * shape[1]) as advance:
        order = Order(
            *shape, seed, prompts, tokenizer.opening, tokenizer.stops, holding, rows, Progress(advance), unfinished
        )
        return workers.call(_write, model, order)


@torch.no_grad()
def _write(model: BlockModel, order: Order) -> Tensor:
    experts, writer = model.inventory.experts, _Writer(model, order)
    reserve = int(order.windows * TOP_UP_SHARE) if experts else 0
    with resident(model, order.holding, abreast=model.backend.slow_to_launch):
        unsteered = order.windows - reserve
        writer.write([], 0, unsteered)
        if reserve:
            spans = starving_spans(writer.windows[:unsteered], writer.chosen[:, :unsteered], experts, reserve)
            writer.write([order.opening + span for span in spans], unsteered, order.windows)
    return writer.windows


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
    """Samples many windows in lockstep. A prompt is fed as forced tokens, so there is no padding and no mask.

    All that decides the next token is saved now and then, the model's cache included, so a later run gives the same.
    """

    def __init__(self, model: BlockModel, order: Order) -> None:
        self._model = model
        self._order = order
        self._generator = torch.Generator().manual_seed(order.seed)
        self.windows = torch.zeros(order.windows, order.length, dtype=torch.long)
        #: The experts that each token chose [layers, windows, length, k].
        self.chosen = torch.zeros(len(model.experts), *self.windows.shape, model.inventory.top_k, dtype=torch.int16)
        #: For each window that has been given a prompt, the tokens of it that are still to be fed.
        self._forced: list[deque[int]] = []
        self._prompts_used = 0
        self._finished_windows = 0
        self._settings = _fingerprint(model, order)
        self._saved = order.unfinished.load(self._settings) if order.unfinished else None
        if self._saved:
            self._restore(self._saved)

    def write(self, prompts: list[list[int]], first: int, stop: int) -> None:
        """Write the windows from `first` to `stop`, which open with these prompts and then with the built-in ones."""
        if len(self._forced) == first:
            self._forced += map(deque, prompts)
            self._forced += [deque(self._next_prompt()) for _ in range(first + len(prompts), stop)]
        batches = -(-(stop - first) // self._order.rows)
        size = -(-(stop - first) // batches)
        for start in range(first, stop, size):
            if start >= self._finished_windows:
                self._write_batch(slice(start, min(stop, start + size)))

    def _write_batch(self, rows: slice) -> None:
        order, windows, forced = self._order, self.windows[rows], self._forced[rows]
        decoder = Decoder(self._model, order.length, TEMPERATURE, self._generator)
        inventory = self._model.inventory
        besides_caches = _fixed_bytes(inventory, (order.windows, order.length)) + _held_bytes(inventory, order.holding)
        caches = len(windows) * _row_bytes(inventory, order.length)[0]
        release_memory(besides_caches)  # what loading the model or the last batch has freed
        start, sampled = self._resume_batch(decoder, windows)
        for position in range(start, order.length):
            # Attention's temporaries grow with every token, so they never fit the holes that earlier ones left.
            release_memory(besides_caches + caches * position // order.length)
            for row, queue in enumerate(forced):
                if queue:
                    sampled[row] = queue.popleft()
                elif sampled[row] in order.stops:
                    queue.extend(self._next_prompt())
            windows[:, position] = torch.tensor(sampled)
            sampled = decoder.step(windows[:, position, None])
            for layer, experts in enumerate(self._model.experts.values()):
                latest = experts.noted.route.chosen.unflatten(0, (len(windows), -1))[:, -1]
                self.chosen[layer, rows, position, : latest.shape[1]] = latest.cpu()
            if position + 1 == order.length:
                self._finished_windows = rows.stop
                self._save({}, None)
            elif order.unfinished and order.unfinished.is_due() and (snapshot := decoder.snapshot()):
                self._save(snapshot[0], {"position": position + 1, "sampled": sampled, "cache": snapshot[1]})
            order.progress.advance(len(windows))

    def _next_prompt(self) -> list[int]:
        prompts = self._order.prompts
        self._prompts_used += 1
        return prompts[(self._prompts_used - 1) % len(prompts)]

    def _save(self, cache: dict[str, Tensor], batch: dict[str, Any] | None) -> None:
        """`batch` says how far the batch under way has come, and `cache` holds the model's memory of it."""
        if not self._order.unfinished:
            return
        tensors = {"windows": self.windows, "chosen": self.chosen, "generator": self._generator.get_state()}
        notes = {
            "forced": [list(queue) for queue in self._forced],
            "prompts_used": self._prompts_used,
            "finished_windows": self._finished_windows,
            "batch": batch,
        }
        self._order.unfinished.save(self._settings, tensors | cache, notes)

    def _restore(self, saved: Saved) -> None:
        notes = saved.notes()
        self.windows = saved.load("windows")
        self.chosen = saved.load("chosen")
        self._generator.set_state(saved.load("generator"))
        self._forced = [deque(tokens) for tokens in notes["forced"]]
        self._prompts_used = notes["prompts_used"]
        self._finished_windows = notes["finished_windows"]
        self._order.progress.advance(self._finished_windows * self._order.length)

    def _resume_batch(self, decoder: Decoder, windows: Tensor) -> tuple[int, list[int]]:
        """Return the position at which a batch goes on, and the tokens that were sampled for it."""
        saved, self._saved = self._saved, None
        if not saved or not (batch := saved.notes()["batch"]):
            return 0, [0] * len(windows)
        decoder.step(windows[:, :1])
        decoder.restore(batch["cache"], saved.load)
        self._generator.set_state(saved.load("generator"))  # that step drew from it
        self._order.progress.advance(batch["position"] * len(windows))
        return batch["position"], batch["sampled"]


def _fingerprint(model: BlockModel, order: Order) -> str:
    """Hash all that decides the tokens and the layout of the cache, other than the model's weights."""
    text = order.windows, order.length, order.seed, order.prompts, order.opening, sorted(order.stops)
    means = order.holding, order.rows, model.device.type, version("torch"), version("transformers")
    return hashlib.sha256(repr((text, means)).encode()).hexdigest()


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
