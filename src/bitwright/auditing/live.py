"""Check the routing of a model that is already loaded. A right file is not enough: loaders and kernels cast."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitwright.auditing.biases import Bias, read_biases
from bitwright.auditing.checks.routing import TOLERATED_SHARE
from bitwright.auditing.results import Finding, Result, finding
from bitwright.errors import BitwrightError
from bitwright.model.graph.roles import Role, is_mtp, layer_of, role_of
from bitwright.model.graph.selection import SelectionRule, selection_rule
from bitwright.model.graph.settings import count
from bitwright.store.layout import read_checkpoint
from bitwright.store.locate import Location

_SAME_VALUES = frozenset(
    ("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "clone", "detach", "contiguous")
) | {"view", "reshape", "squeeze", "unsqueeze", "expand", "__getitem__", "__get__"}


class LayerRouting(Result):
    layer: int
    router: str
    #: The selection bias, where there is one: its name, and its dtype in the file and after loading.
    bias: str | None
    stored_dtype: str | None
    loaded_dtype: str | None
    #: The narrowest dtype that it passed through on its way to the choice. Null if torch never saw it used.
    router_dtype: str | None
    #: Whether the loaded values are the file's.
    values_match: bool | None
    tokens: int
    #: The share of tokens whose experts are not those of the float32 reference.
    changed_share: float


class LoadedAudit(Result):
    passed: bool
    rule: str
    layers: list[LayerRouting]
    findings: list[Finding]
    #: The two facts of `audit --evidence` that this check establishes. Null where it could not.
    evidence: dict[str, bool | None]


@dataclass
class _Watched:
    name: str
    router: nn.Module
    bias_name: str | None = None
    bias: Tensor | None = None
    stored: Bias | None = None
    used_as: list[torch.dtype] = field(default_factory=list)
    changed: list[bool] = field(default_factory=list)


def audit_loaded(
    model: nn.Module, tokenizer: Any, prompts: str | Sequence[str], *, checkpoint: Location | None = None
) -> LoadedAudit:
    """Run prompts through a loaded Transformers model, and compare each layer's experts with a float32 reference.

    The reference takes the router's actual input and weights, and the bias from the checkpoint's files.

    Args:
        model: It is left as it was.
        checkpoint: Where the original biases are. By default, where the model was loaded from.
    """
    prompts = [prompts] if isinstance(prompts, str) else [prompt for prompt in prompts if prompt]
    if not any(prompts):
        raise BitwrightError("There are no prompts to route. Give some text like that which the model will serve.")
    config: Any = model.config
    rule, layers = selection_rule(config.to_dict()), _find_routers(model)
    if any(watched.bias is not None for watched in layers.values()):
        _add_stored(layers, checkpoint or config.name_or_path)
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for watched in layers.values():
            stack.enter_context(watched.router.register_forward_hook(partial(_compare, watched, rule)))
        for prompt in prompts:
            ids = tokenizer(prompt, return_tensors="pt").input_ids.to(next(model.parameters()).device)
            with _Tracer(list(layers.values())):
                model(input_ids=ids, use_cache=False)
    return _report(layers, rule)


def _find_routers(model: nn.Module) -> dict[int, _Watched]:
    layers: dict[int, _Watched] = {}
    for name, module in model.named_modules():
        layer = layer_of(name)
        routes = role_of(name) is Role.ROUTER and "shared_expert" not in name and not is_mtp(name, None)
        if layer is not None and routes and isinstance(getattr(module, "weight", None), Tensor):
            layers.setdefault(layer, _Watched(name, module))
    if not layers:
        raise BitwrightError("The model has no router with float weights. Give a mixture-of-experts model.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if role_of(name) is Role.SELECTION_BIAS and (layer := layer_of(name)) in layers:
            layers[layer or 0].bias_name, layers[layer or 0].bias = name, tensor
    return layers


def _add_stored(layers: dict[int, _Watched], location: Location) -> None:
    if not location:
        raise BitwrightError("The model does not say where it was loaded from. Name its files with checkpoint=.")
    checkpoint = read_checkpoint(location)
    depth = count(checkpoint.config, "num_hidden_layers")
    stored = {layer_of(bias.name): bias for bias in read_biases(checkpoint) if not is_mtp(bias.name, depth)}
    for layer, watched in layers.items():
        if watched.bias is None:
            continue
        if layer not in stored or stored[layer].values.size != watched.bias.numel() or watched.bias.is_meta:
            raise BitwrightError(
                f"{watched.bias_name} is offloaded, or is not in {checkpoint.store.name}. "
                "Keep it in memory, and name the model's own files with checkpoint=."
            )
        watched.stored = stored[layer]


def _compare(watched: _Watched, rule: SelectionRule, router: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    results = output if isinstance(output, tuple) else (output,)
    chosen = next((result for result in results if isinstance(result, Tensor) and not result.is_floating_point()), None)
    if chosen is None:
        raise BitwrightError(f"{watched.name} does not return its choice of experts. Load the model in Transformers.")
    logits = inputs[0].flatten(0, -2).cpu().float() @ router.weight.cpu().float().T
    biased = rule.scores(logits.numpy()) + (0 if watched.stored is None else watched.stored.values)
    actual = chosen.flatten(0, -2).cpu().numpy()
    expected = replace(rule, top_k=actual.shape[1]).select(biased)
    watched.changed += [not row.all() for row in np.take_along_axis(expected, actual, -1)]


class _Tracer(TorchFunctionMode):
    """Follows each bias through casts and views, and notes the dtypes in which it is finally used."""

    def __init__(self, layers: list[_Watched]) -> None:
        super().__init__()
        # The tensors are held so that their ids stay theirs.
        self._copies = {id(w.bias): (w.bias, w, [w.bias.dtype]) for w in layers if w.bias is not None}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            copying = getattr(func, "__name__", "") in _SAME_VALUES
            for argument in args[:1] if copying else (*args, *(kwargs or {}).values()):
                if id(argument) in self._copies:
                    _, watched, dtypes = self._copies[id(argument)]
                    if copying:
                        self._copies[id(result)] = result, watched, [*dtypes, result.dtype]
                    else:
                        watched.used_as += [*dtypes, result.dtype]
        return result


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _routing(layer: int, watched: _Watched) -> LayerRouting:
    bias, stored = watched.bias, watched.stored
    narrowest = min(watched.used_as, key=lambda dtype: dtype.itemsize, default=None)
    return LayerRouting(
        layer=layer,
        router=watched.name,
        bias=watched.bias_name,
        stored_dtype=stored.info.dtype if stored else None,
        loaded_dtype=None if bias is None else _name(bias.dtype),
        router_dtype=_name(narrowest) if narrowest else None,
        values_match=None if bias is None or stored is None else bias.flatten().tolist() == stored.values.tolist(),
        tokens=len(watched.changed),
        changed_share=float(np.mean(watched.changed)) if watched.changed else 0.0,
    )


def _report(watched: dict[int, _Watched], rule: SelectionRule) -> LoadedAudit:
    layers = [_routing(layer, one) for layer, one in watched.items()]
    wide, biased = ("float32", "float64"), [layer for layer in layers if layer.bias]
    precise = [layer for layer in biased if layer.stored_dtype in ("F32", "F64")]
    lost = [
        layer for layer in biased if not layer.values_match or (layer in precise and layer.loaded_dtype not in wide)
    ]
    recast = [layer for layer in precise if layer not in lost and layer.router_dtype not in (*wide, None)]
    unseen = [layer for layer in biased if layer.router_dtype is None]
    rerouted = [layer for layer in layers if layer.changed_share > TOLERATED_SHARE]
    keep = "Keep the biases in float32, or serve a checkpoint centred by `audit --fix`."
    findings = [
        *finding("bias-cast-on-load", "error", _biases(lost), "Loading narrowed or changed these biases.", keep),
        *finding("bias-cast-at-router", "error", _biases(recast), "These biases are narrowed when used.", keep),
        *finding(
            "bias-unseen",
            "warning",
            _biases(unseen),
            "No torch operation was seen to use these biases: they are ignored, or a custom kernel takes them.",
            "Check that kernel's dtypes by other means.",
        ),
        *finding(
            "experts-differ",
            "error" if rule.known and any(layer in lost or layer in recast for layer in rerouted) else "warning",
            (layer.router for layer in rerouted),
            f"Up to {max(layer.changed_share for layer in layers):.0%} of tokens go to other experts than in float32.",
            "Compute the routers' logits and the choice in float32.",
        ),
    ]
    loaded = all(layer.loaded_dtype in wide and layer.values_match for layer in biased)
    routed = all(layer.router_dtype in wide for layer in biased if layer not in unseen)
    return LoadedAudit(
        passed=not any(found.severity == "error" for found in findings),
        rule=str(rule),
        layers=layers,
        findings=findings,
        evidence={
            "parameterSiteFp32": loaded if biased else None,
            "aiterBoundaryFp32": None if not biased or (unseen and routed) else routed,
        },
    )


def _biases(layers: list[LayerRouting]) -> list[str]:
    return [layer.bias for layer in layers if layer.bias]
