"""Generate a token at a time. This is the one thing that needs the whole model in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from bitwright.model.graph.cache import CACHE, observed_cache
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.blocks import BlockModel, Images

_SPAN = 256
#: The attributes of a cache layer that may change from token to token have these types.
_STATE_TYPES = Tensor, dict, list, int, type(None)


def probabilities(logits: Tensor) -> Tensor:
    """Return a softmax in which no value is so small as to be subnormal when it is squared.

    A CPU multiplies subnormal numbers a hundred times slower.
    """
    return (logits - logits.amax(-1, keepdim=True)).clamp_min_(-28.0).softmax(-1)


def draw(p: Tensor, uniform: Tensor) -> Tensor:
    """Sample a token [n] from each row of p [n, vocabulary], which need not sum to one, given uniform numbers [n].

    A span of tokens is drawn first, and then a token in it. The running sums are the host's, since a GPU's differ from
    run to run.
    """
    spans = nn.functional.pad(p, (0, -p.shape[1] % _SPAN)) if p.shape[1] % _SPAN else p
    spans = spans.unflatten(1, (-1, _SPAN))
    sums = spans.sum(-1).cpu()
    ends = sums.cumsum(-1)
    point = uniform[:, None] * ends[:, -1:]
    span = torch.searchsorted(ends, point).clamp_max_(ends.shape[1] - 1)
    ends_in_span = spans[torch.arange(len(p)), span[:, 0]].cpu().cumsum(-1)
    within = torch.searchsorted(ends_in_span, point - (ends - sums).gather(1, span))
    return (span * _SPAN + within.clamp_max_(_SPAN - 1))[:, 0].clamp_max_(p.shape[1] - 1)


class Decoder:
    """Generates rows of at most `length` tokens, in lockstep. The model must be `resident`."""

    def __init__(self, model: BlockModel, length: int, temperature: float, generator: torch.Generator) -> None:
        self._model = model
        self._temperature = temperature
        self._generator = generator
        self._cache_class, _ = observed_cache(model.inventory)
        #: The tokens that the model reads in a step.
        self._seen: list[Tensor] = []
        self._cache = DynamicCache(config=model.module.config) if self._cache_class == DynamicCache else None
        if self._cache is not None:
            layers = self._cache.layers
            layers[:] = [_ReservedLayer(length) if type(layer) is DynamicLayer else layer for layer in layers]

    def step(self, ids: Tensor, images: Images | None = None) -> list[int]:
        """Take in ids [rows, new tokens], and sample each row's next. A model without a cache reads them all again."""
        options: dict[str, Any] = {"use_cache": False}
        if self._cache_class:
            options = {CACHE: self._cache, "use_cache": True}
            self._seen = []
        self._seen.append(ids.to(self._model.device))
        options |= {name: value.to(self._model.device) for name, value in (images or {}).items()}
        with MatmulAttention():
            output = self._model.module(input_ids=torch.cat(self._seen, 1), logits_to_keep=1, **options)
        logits = output.logits[:, -1]
        self._cache = output.get(CACHE)
        if not self._temperature:
            return list(logits.argmax(-1).tolist())
        p = logits.sub_(logits.amax(-1, keepdim=True)).div_(self._temperature).clamp_min_(-60.0).exp_()
        return list(draw(p, torch.rand(len(ids), generator=self._generator)).tolist())

    def snapshot(self) -> tuple[dict[str, Tensor], Any] | None:
        """Return the cache's tensors, uncopied, and a description of the rest of it that JSON can hold.

        Returns None for a model that has no cache, or a cache class of its own.
        """
        if self._cache is None or type(self._cache) is not DynamicCache:
            return None
        tensors: dict[str, Tensor] = {}
        layers = [
            {
                name: _described(value, f"cache.{index}.{name}", tensors)
                for name, value in vars(layer).items()
                if name != "buffers" and isinstance(value, _STATE_TYPES)
            }
            for index, layer in enumerate(self._cache.layers)
        ]
        return tensors, layers

    def restore(self, layers: Any, load: Callable[[str], Tensor]) -> None:
        """Bring the cache to the state of a `snapshot`. One step must have been taken, since that sets it up."""
        assert self._cache is not None
        for layer, described in zip(self._cache.layers, layers, strict=True):
            for name, description in described.items():
                setattr(layer, name, _rebuilt(description, getattr(layer, name, None), load, self._model.device))
            if isinstance(layer, _ReservedLayer) and layer.is_initialized:
                layer.move_into_buffers()


def _described(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Describe nested state for JSON. Its tensors are put in `tensors`, under names that begin with `name`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"items": [[key, _described(item, f"{name}.{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_described(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    return value


def _rebuilt(description: Any, current: Any, load: Callable[[str], Tensor], device: torch.device) -> Any:
    """Undo `_described`. The `current` value lends its device, its memory layout or its class of dictionary."""
    if isinstance(description, list):
        return [_rebuilt(item, None, load, device) for item in description]
    if not isinstance(description, dict):
        return description
    if "items" in description:
        items = current if isinstance(current, dict) else {}
        items.update({key: _rebuilt(item, items.get(key), load, device) for key, item in description["items"]})
        return items
    tensor = load(description["tensor"])
    if not isinstance(current, Tensor):
        return tensor.to(device)
    return torch.empty_like(current).copy_(tensor) if current.shape == tensor.shape else tensor.to(current.device)


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """A cache that grows within a buffer. The ordinary one copies all of itself for every token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        states = key_states, value_states
        if not start:
            self.lazy_initialization(*states)
            self.buffers = [new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in states]
        end = start + key_states.shape[2]
        for buffer, new in zip(self.buffers, states, strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self.buffers)
        return self.keys, self.values

    def move_into_buffers(self) -> None:
        """Take over keys and values that were assigned from outside."""
        length = self.keys.shape[2]
        self.keys = self.buffers[0][:, :, :length].copy_(self.keys)
        self.values = self.buffers[1][:, :, :length].copy_(self.values)
