"""See or change what a model's matrices read, and what its attention caches."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from bitwright.errors import BitwrightError
from bitwright.model.graph.cache import CACHE
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Hook

#: For keys and for values [windows, heads, length, width].
CacheHooks = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def hooked(model: BlockModel, inputs: Mapping[str, Hook], caches: Mapping[str, CacheHooks]) -> ExitStack:
    """Until the result is closed. Both are by parameter; a cache is that of the attention which holds its parameter."""
    stack, routed = ExitStack(), {name: own for own in model.experts.values() for name in own.traced.parameters}
    for name, tap in inputs.items():
        if name in routed:
            routed[name].taps[name] = tap
            stack.callback(routed[name].taps.pop, name)
        elif name not in model.graph.tables:
            linear = model.module.get_submodule(name.rpartition(".")[0])
            stack.enter_context(linear.register_forward_pre_hook(partial(_read, tap)))
    for name, taps in caches.items():
        if attention := _attention(model, name):
            hook = partial(_give_cache, taps, inspect.signature(attention.forward))
            stack.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
    return stack


def _read(tap: Hook, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (tap(args[0], None), *args[1:]) if args else args


def _attention(model: BlockModel, name: str) -> nn.Module | None:
    """None in a block that text never reaches."""
    if model.graph.layer_of(name) not in model.graph.returns:
        return None
    path = name.rpartition(".")[0]
    while model.graph.layer_of(path := path.rpartition(".")[0]) is not None:
        module: nn.Module = model.module.get_submodule(path)
        if CACHE in inspect.signature(module.forward).parameters:
            return module
    raise BitwrightError(f"The cache beside {name} cannot be reached in Transformers. Leave the cache in 16 bits.")


def _give_cache(
    taps: CacheHooks, signature: inspect.Signature, module: Any, args: Any, kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    bound = signature.bind(*args, **kwargs)
    cache = bound.arguments[CACHE] = DynamicCache(config=getattr(module, "config", None))
    update = cache.update
    cache.update = lambda keys, values, *more, **named: update(taps[0](keys), taps[1](values), *more, **named)
    return bound.args, bound.kwargs
