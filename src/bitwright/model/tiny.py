"""Models with random weights: tiny ones that stand in for a user's model in checks, and full-size ones for timing.

A tiny model has the user's config with its widths shrunk and every layer kept.
"""

import json
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import (
    MODEL_ERRORS,
    Config,
    architecture_json,
    build_meta_model,
    first_line,
    resolve_config,
    result_of,
    set_tensor,
    unsupported,
)
from bitwright.model.graph.provenance import leaves, mapped
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import graph_of
from bitwright.model.run.blocks import BlockModel, Stream
from bitwright.model.weights.binding import bare_name
from bitwright.model.weights.loader import Weights
from bitwright.store.header import TensorInfo
from bitwright.store.layout import CONFIG
from bitwright.store.tensors import DTYPE_NAMES
from bitwright.store.writer import ShardWriter
from bitwright.textfiles import write_json

#: The limit on the median token's relative error. Another order of summation gives 1e-6.
TOLERANCE = 1e-3

_VOCABULARY = 512
_WIDTH = 64
_SPAN = 8
#: The shape of the token ids that a tiny model is run on.
_WINDOWS = 2, 19
_WIDTHS = r"intermediate_size|ffn_dim|ffn_hidden|n_inner|expert_dim"
_SPANS = r"sliding_window$|chunk_size|index_topk$"

#: Given a setting's name, its value and its config, returns a value that is no greater.
Shrink = Callable[[str, int, Config], int]


def check_tiny_model(config: Config) -> None:
    """Refuse a model whose tiny version gives other logits block by block than whole."""
    _check(architecture_json(config))


@torch.no_grad()
def same_function(config: Config, change: Callable[[Config, Callable[[str], Tensor]], dict[str, Tensor]]) -> bool:
    """Return whether a tiny model keeps its logits, and so its routing, with the parameters of `change`."""
    source, _, expected = _run_smallest(config)
    try:
        _compare(_run_whole(source.config, change(source.config, source.load))[2][None], expected[None])
    except MODEL_ERRORS:
        return False
    return True


@torch.no_grad()
def same_logits(config: Config, derive: Callable[[Config], Config]) -> bool:
    """Return whether a tiny model gives the same logits under a derived config, on the same weights."""
    source, _, expected = _run_smallest(config)
    values = {bare_name(name): source.load(name) for name in source.tensors}
    try:
        other = derive(source.config)
        graph = graph_of(other)
        weights = {name: values[bare_name(graph.ties.get(name, name))] for name in graph.shapes}
        _compare(_run_whole(other, weights)[2][None], expected[None])
    except (BitwrightError, KeyError, *MODEL_ERRORS):
        return False
    return True


def shrunken_configs(config: Config, wanted: tuple[Shrink, ...]) -> list[Config]:
    """Return configs from the smallest to the model's own, each shrunk in one way fewer than the last.

    Callers need them all, because a setting may depend on another in ways that only the model knows.
    """
    full = resolve_config(config).to_dict() | config
    configs = [config]
    accepted: tuple[Shrink, ...] = ()
    for shrink in wanted:
        with suppress(BitwrightError):
            smaller = _shrunk(full, (*accepted, shrink))
            resolve_config(smaller)
            accepted += (shrink,)
            configs.insert(0, smaller)
    return configs


def tiny_configs(config: Config, tokens: int) -> list[Config]:
    """Return tiny configs that are to be written out: their towers are shrunk too, and `tokens` fit every window."""
    configs = shrunken_configs(config, (*_SHRINKS, _ranks))
    for tiny in configs:
        text = tiny.get("text_config") or tiny
        for key in text:
            if re.search(_SPANS, key) and (span := count(text, key)):
                text[key] = max(tokens, span)
        for key in ("vision_config", "audio_config"):
            if tower := tiny.get(key):
                # A width that another key repeats must stay, since a runtime may read either.
                repeated = [*tiny.values(), *tower.values()].count(tower.get("hidden_size")) > 1
                smaller = tiny | {key: _shrunk(tower, (_depth,) if repeated else (_depth, _heads, _widths))}
                with suppress(BitwrightError):
                    resolve_config(smaller)
                    tiny |= smaller
    return configs


class RandomTensors:
    """A source of random weights for a model.

    Any matrix is a view of one short run of random numbers, so a model that could not be shrunk still fits in memory.
    """

    def __init__(self, config: Config, model: Any, norms: float = 0.5) -> None:
        self.config = config
        self._norms = norms
        ties = graph_of(config).ties
        self._like = {name: tensor for name, tensor in model.state_dict().items() if name not in ties}
        self.tensors = {
            name: TensorInfo(DTYPE_NAMES[like.dtype], tuple(like.shape)) for name, like in self._like.items()
        }

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        """Return a tensor's values, which are seeded by its name, or a slice of its first axis."""
        like: Tensor = self._like[name]
        if like.is_floating_point():
            strides = [7**axis for axis in reversed(range(like.dim()))]
            length = 1 + sum(size * stride for size, stride in zip(like.shape, strides, strict=True))
            pool = torch.randn(length, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            pool = pool * max(like.shape[-2:]) ** -0.5 if like.dim() > 1 else self._norms + 0.1 * pool
            like = pool.as_strided(like.shape, strides)
        return like[part] if like.dim() else like


@lru_cache(maxsize=16)
@torch.no_grad()
def _check(architecture: str) -> None:
    config = json.loads(architecture)
    model_type = config["model_type"]
    source, ids, expected = _run_smallest(config)
    model = BlockModel(Weights(source))
    where = "its first steps"
    try:
        stream = model.start(model.record(ids))
        for layer in model.graph.returns:
            where = f"block {layer}"
            model.advance(layer, stream)
            stream.results(layer)  # This fails unless there is a state for each token.
            hidden = stream.chunks[0].stages[layer].result or 0
            _compare(stream.states[0][hidden], expected[layer])
            stream.states[0][hidden] = expected[layer]  # A deep random model would amplify the order of summation.
        where = "its outputs"
        _compare(_last_result(model, stream), expected[None])
    except MODEL_ERRORS as error:
        reason = f"run block by block, a shrunken copy departs from Transformers at {where}: {first_line(error)}"
        raise unsupported(model_type, reason) from error


def _last_result(model: BlockModel, stream: Stream) -> Tensor:
    """Return what the whole model would, for a stream of one chunk that has passed every block."""
    last = model.graph.layers
    if not model.graph.head:
        model.advance(last, stream)
        return stream.states[0][stream.chunks[0].stages[last].result or 0]
    features = model.leave(stream)
    with model.loaded("head"):
        return model.head(features.flatten(0, 1)[None])[1]


def _run_smallest(config: Config) -> tuple[RandomTensors, Tensor, dict[int | None, Tensor]]:
    """Return `_run_whole` of the smallest version of a model that runs."""
    *shrunken, whole = shrunken_configs(config, (*_SHRINKS, _spans))
    for tiny in shrunken:
        with suppress(BitwrightError, *MODEL_ERRORS):
            return _run_whole(tiny)
    try:
        return _run_whole(whole)
    except (BitwrightError, *MODEL_ERRORS) as error:
        raise unsupported(config["model_type"], f"Transformers fails to run it: {first_line(error)}") from error


def _run_whole(
    config: Config, changed: Mapping[str, Tensor] = {}
) -> tuple[RandomTensors, Tensor, dict[int | None, Tensor]]:
    """Run a model with random weights. Return those, the tokens, and each block's output with the logits under None."""
    model = build_meta_model(config)
    graph = graph_of(config)
    outputs: dict[int | None, Tensor] = {}
    source = RandomTensors(config, model)
    for name in graph.shapes:
        set_tensor(model, name, changed[name] if name in changed else source.load(graph.ties.get(name, name)))

    def note(layer: int, _module: Any, _inputs: Any, output: Any) -> None:
        outputs[layer] = leaves(output)[0].clone()

    for layer, block in enumerate(model.get_submodule(graph.blocks)):
        block.register_forward_hook(partial(note, layer))
    ids = torch.randint(
        3, min(200, graph.shapes[graph.embedding][0]), _WINDOWS, generator=torch.Generator().manual_seed(0)
    )
    outputs[None] = result_of(model(input_ids=ids.clone(), use_cache=False))
    if not outputs[None].isfinite().all():
        raise ArithmeticError("its logits are not finite")
    return source, ids, outputs


def _compare(found: Tensor, expected: Tensor) -> None:
    """Raise if the median token's error is too large. A near tie may send any single token to other experts."""
    found = found.flatten(0, -2)
    expected = expected.flatten(0, -2)
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)).median())
    if not error <= TOLERANCE:
        raise ArithmeticError(f"the relative error is {error:.2g}")


def _shrunk(config: Config, shrinks: tuple[Shrink, ...]) -> Config:
    """Return a smaller config. Every layer is kept, since each may be of its own kind, and so are the towers."""

    def least(key: str, value: int) -> int:
        return min(shrink(key, value, config) for shrink in shrinks) if value > 1 else value

    small = dict(config)
    for key, value in config.items():
        if key == "text_config" and value:
            small[key] = _shrunk(value, shrinks)
        elif isinstance(value, int | list):
            small[key] = mapped(partial(least, key), value, int)
    return small


def _vocabulary(key: str, value: int, _config: Config) -> int:
    if key.endswith(("token_id", "token_index")) and value >= _VOCABULARY:
        return _VOCABULARY - 1 - value % 256
    return min(value, _VOCABULARY) if "vocab_size" in key else value


def _widths(key: str, value: int, config: Config) -> int:
    """Shrink the MLPs' widths. Those that differ still do, since a runtime may take one for the other."""
    if not re.search(_WIDTHS, key):
        return value
    widths = {count(config, other) for other in config if re.search(_WIDTHS, other)}
    return min(value, _WIDTH + _WIDTH // 2 * sum(0 < (other or 0) < value for other in widths))


def _spans(key: str, value: int, _config: Config) -> int:
    """Shrink sliding windows and the like, so that a window of a few tokens outgrows them."""
    return min(value, _SPAN) if re.search(_SPANS, key) else value


def _experts(key: str, value: int, config: Config) -> int:
    most = max(16, 4 * (config.get("n_group") or 1))
    return min(value, most) if re.fullmatch(r"(n|num)_(\w+_)?experts", key) else value


def _ranks(key: str, value: int, _config: Config) -> int:
    return min(value, _WIDTH) if key.endswith("lora_rank") else value


def _depth(key: str, value: int, _config: Config) -> int:
    return 1 if key in ("depth", "num_hidden_layers") else value


def _heads(key: str, value: int, config: Config) -> int:
    """Keep fewer heads of the same size, and narrow the residual stream by the same factor."""
    heads = count(config, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    factor = heads // next(kept for kept in (*range(2, heads), heads) if heads % kept == 0)
    return (
        max(1, value // factor)
        if re.search(r"^(hidden_size|n_embd|d_model|n_head|[no]_groups|mamba_d_ssm)$|heads$", key)
        else value
    )


_SHRINKS: tuple[Shrink, ...] = (_vocabulary, _widths, _experts, _heads)


_POOL = 1 << 24


def generate_checkpoint(folder: Path, config: Config) -> Path:
    """Write a checkpoint of random bfloat16 weights, for trying and timing a device without a download.

    Its tokens are bytes, so the vocabulary must be 256 or more.
    """
    folder.mkdir(parents=True)
    graph = graph_of(config)
    writer = ShardWriter(folder, {"format": "pt"})
    generator = torch.Generator().manual_seed(0)
    for name, shape in graph.shapes.items():
        if name not in graph.ties:
            count = torch.Size(shape).numel()
            pool = torch.randn(min(count, _POOL + 1), generator=generator)  # The length is odd, so no rows repeat.
            pool = pool * shape[-1] ** -0.5 if len(shape) > 1 else 1 + 0.1 * pool
            writer.add({name: [pool.bfloat16().repeat(-(-count // len(pool)))[:count].view(shape)]})
    writer.finish()
    write_json(folder / CONFIG, config | {"dtype": "bfloat16"})
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder
