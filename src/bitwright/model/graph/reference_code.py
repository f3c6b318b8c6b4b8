"""Keep our models on Transformers' PyTorch code, whatever packages of kernels are installed.

Where `fla`, `causal_conv1d` or `mamba_ssm` can be imported, Transformers sends a hybrid's scans and convolutions to it.
Those kernels may have no CPU path or no working backward pass, choose their own precision, hide their products from
our tracing, and are not covered by the device's self-test. Transformers has no setting against them.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

Function = Callable[..., Any]

_DISPATCHING_DECORATOR = "use_kernel_func_from_hub_with_fallback"
#: The config settings that select a package's kernels, each with the value that selects PyTorch code.
_REFERENCE_SETTINGS = {
    "use_mambapy": False,
    "chunkwise_kernel": "chunkwise--native_autograd",
    "sequence_kernel": "native_sequence__native",
    "step_kernel": "native",
}
_TORCH_ATTENTION = (None, "eager", "sdpa")

_lock = threading.RLock()


def drop_kernel_settings(config: Any) -> None:
    """Edit a Transformers config, and those within it, so that it asks for no optional kernel.

    A config may name FlashAttention, or a repository of the Hub from which Transformers would load attention code.
    """
    if config._attn_implementation not in _TORCH_ATTENTION:
        config._attn_implementation = None
    for name, value in _REFERENCE_SETTINGS.items():
        if hasattr(config, name):
            setattr(config, name, value)
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            drop_kernel_settings(inner)


def use_reference_functions(model: nn.Module) -> None:
    """Make this model call the reference functions where its modeling file would call an installed package.

    The file's functions are replaced only while one of this model's modules is running, so a Python caller's other
    models keep their kernels.
    """
    for module in model.modules():
        with _lock:
            replacement = _replacement_for(type(module).__module__)
        if replacement.references:
            module.forward = update_wrapper(partial(replacement.call, module.forward), module.forward)


class _Replacement:
    """The reference functions of one modeling file, which stand in its namespace while any thread is within `call`."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        found = {name: _reference_behind(value) for name, value in namespace.items()}
        self.references = {name: reference for name, reference in found.items() if reference}
        self._namespace = namespace
        self._displaced: dict[str, Any] = {}
        self._running = 0

    def call(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            if not self._running:
                self._displaced = {name: self._namespace[name] for name in self.references}
                self._namespace.update(self.references)
            self._running += 1
        try:
            return forward(*args, **kwargs)
        finally:
            with _lock:
                self._running -= 1
                if not self._running:
                    self._namespace.update(self._displaced)


@cache
def _replacement_for(module_name: str) -> _Replacement:
    is_modeling_file = module_name.startswith("transformers.models.")
    return _Replacement(vars(sys.modules[module_name]) if is_modeling_file else {})


def _reference_behind(value: Any) -> Function | None:
    """Return the PyTorch function behind `value`, if that is a dispatcher that has found an installed package."""
    if isinstance(value, nn.Module):  # the `kernels` package wraps each dispatcher in a module
        value = _closure(type(value).forward).get("func")
    if not inspect.isfunction(value) or not value.__code__.co_qualname.startswith(_DISPATCHING_DECORATOR + "."):
        return None
    reference = vars(value)["__wrapped__"]
    if _closure(value).get("implementation") is reference:
        return None
    accepted = inspect.signature(reference).parameters

    def call_reference(*args: Any, **kwargs: Any) -> Any:
        # Models pass keywords that are meant for a kernel, and the dispatcher drops them likewise.
        return reference(*args, **{name: argument for name, argument in kwargs.items() if name in accepted})

    return call_reference


def _closure(function: Function) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)
