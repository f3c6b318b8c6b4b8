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
    """Install hooks on matrices' inputs and on attention caches, until the result is closed.

    Both are given by the name of a parameter. A cache is that of the attention module which holds the parameter.
    """
    stack = ExitStack()
    routed = {name: experts for experts in model.experts.values() for name in experts.traced.parameters}
    for name, hook in inputs.items():
        if name in routed:
            routed[name].taps[name] = hook
            stack.callback(routed[name].taps.pop, name)
        elif name not in model.graph.tables:
            linear = model.module.get_submodule(name.rpartition(".")[0])
            stack.enter_context(linear.register_forward_pre_hook(partial(_hook_input, hook)))
    for name, hooks in caches.items():
        if attention := _attention(model, name):
            give_cache = partial(_give_cache, hooks, inspect.signature(attention.forward))
            stack.enter_context(attention.register_forward_pre_hook(give_cache, with_kwargs=True))
    return stack


def _hook_input(hook: Hook, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (hook(args[0], None), *args[1:]) if args else args


def _attention(model: BlockModel, name: str) -> nn.Module | None:
    """Return the nearest module around a parameter that takes a cache. A block that text skips has none."""
    if model.graph.layer_of(name) not in model.graph.returns:
        return None
    linear = name.rpartition(".")[0]
    path = linear.rpartition(".")[0]
    while model.graph.layer_of(path) is not None:
        module: nn.Module = model.module.get_submodule(path)
        if CACHE in inspect.signature(module.forward).parameters:
            return module
        path = path.rpartition(".")[0]
    raise BitwrightError(f"The cache beside {name} cannot be reached in Transformers. Leave the cache in 16 bits.")


def _give_cache(
    hooks: CacheHooks, signature: inspect.Signature, module: Any, args: Any, kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """Give an attention module a fresh cache that passes keys and values through the hooks."""
    key_hook, value_hook = hooks
    cache = DynamicCache(config=getattr(module, "config", None))
    update = cache.update
    cache.update = lambda keys, values, *more, **named: update(key_hook(keys), value_hook(values), *more, **named)
    bound = signature.bind(*args, **kwargs)
    bound.arguments[CACHE] = cache
    return bound.args, bound.kwargs
