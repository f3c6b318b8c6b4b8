"""Check the routing of a model that is already loaded. A right file is not enough: loaders and kernels cast."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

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

_WIDE_DTYPES = ("float32", "float64")
#: These functions only cast, copy or view a tensor, so their result is still the bias.
_SAME_VALUES = frozenset(
    ("to", "type", "type_as", "float", "half", "bfloat16", "double", "cpu", "cuda", "clone", "detach", "contiguous")
) | {"view", "reshape", "squeeze", "unsqueeze", "expand", "__getitem__", "__get__"}


class LayerRouting(Result):
    """This reports how one layer of a loaded model routed the prompts."""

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
    """This is the result of `audit_loaded`. It has passed if no finding is an error."""

    passed: bool
    rule: str
    layers: list[LayerRouting]
    findings: list[Finding]
    #: The two facts of `audit --evidence` that this check establishes. Null where it could not.
    evidence: dict[str, bool | None]


@dataclass
class _Router:
    """This holds one layer's router and its bias, and what is observed of them while the prompts run."""

    name: str
    module: nn.Module
    bias_name: str | None = None
    bias: Tensor | None = None
    #: The bias as the checkpoint's files have it.
    stored: Bias | None = None
    #: Every dtype that the bias passed through before it was used.
    used_as: list[torch.dtype] = field(default_factory=list)
    #: For each token, whether its experts are not those of the float32 reference.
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
    rule = selection_rule(config.to_dict())
    routers = _find_routers(model)
    if any(router.bias is not None for router in routers.values()):
        _add_stored_biases(routers, checkpoint or config.name_or_path)
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for router in routers.values():
            stack.enter_context(router.module.register_forward_hook(partial(_compare_choice, router, rule)))
        for prompt in prompts:
            ids = tokenizer(prompt, return_tensors="pt").input_ids.to(next(model.parameters()).device)
            with _BiasTracker(list(routers.values())):
                model(input_ids=ids, use_cache=False)
    return _report(routers, rule)


def _find_routers(model: nn.Module) -> dict[int, _Router]:
    """Return each layer's router, with its selection bias where it has one."""
    routers: dict[int, _Router] = {}
    for name, module in model.named_modules():
        layer = layer_of(name)
        routes = role_of(name) is Role.ROUTER and "shared_expert" not in name and not is_mtp(name, None)
        if layer is not None and routes and isinstance(getattr(module, "weight", None), Tensor):
            routers.setdefault(layer, _Router(name, module))
    if not routers:
        raise BitwrightError("The model has no router with float weights. Give a mixture-of-experts model.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        layer = layer_of(name)
        if role_of(name) is Role.SELECTION_BIAS and layer is not None and layer in routers:
            routers[layer].bias_name = name
            routers[layer].bias = tensor
    return routers


def _add_stored_biases(routers: dict[int, _Router], location: Location) -> None:
    if not location:
        raise BitwrightError("The model does not say where it was loaded from. Name its files with checkpoint=.")
    checkpoint = read_checkpoint(location)
    depth = count(checkpoint.config, "num_hidden_layers")
    stored = {layer_of(bias.name): bias for bias in read_biases(checkpoint) if not is_mtp(bias.name, depth)}
    for layer, router in routers.items():
        if router.bias is None:
            continue
        if layer not in stored or stored[layer].values.size != router.bias.numel() or router.bias.is_meta:
            raise BitwrightError(
                f"{router.bias_name} is offloaded, or is not in {checkpoint.store.name}. "
                "Keep it in memory, and name the model's own files with checkpoint=."
            )
        router.stored = stored[layer]


def _compare_choice(router: _Router, rule: SelectionRule, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    """Note for each token whether the router chose the experts that its input gives in float32. This is a hook."""
    results = output if isinstance(output, tuple) else (output,)
    chosen = next((result for result in results if isinstance(result, Tensor) and not result.is_floating_point()), None)
    if chosen is None:
        raise BitwrightError(f"{router.name} does not return its choice of experts. Load the model in Transformers.")
    logits = inputs[0].flatten(0, -2).cpu().float() @ module.weight.cpu().float().T  # [tokens, experts]
    biased = rule.scores(logits.numpy()) + (0 if router.stored is None else router.stored.values)
    actual = chosen.flatten(0, -2).cpu().numpy()  # [tokens, top_k]
    expected = replace(rule, top_k=actual.shape[1]).select(biased)  # A mask of [tokens, experts].
    router.changed += [not row.all() for row in np.take_along_axis(expected, actual, -1)]


class _BiasCopy(NamedTuple):
    """A tensor is a router's bias, after casts through these dtypes."""

    #: It is kept alive, so that no other tensor gets its id.
    tensor: Tensor
    router: _Router
    dtypes: list[torch.dtype]


class _BiasTracker(TorchFunctionMode):
    """This follows each bias through casts and views, and notes the dtypes in which it is finally used."""

    def __init__(self, routers: list[_Router]) -> None:
        super().__init__()
        self._copies = {
            id(router.bias): _BiasCopy(router.bias, router, [router.bias.dtype])
            for router in routers
            if router.bias is not None
        }

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        only_copies = getattr(func, "__name__", "") in _SAME_VALUES
        arguments = args[:1] if only_copies else (*args, *kwargs.values())
        for argument in arguments:
            copy = self._copies.get(id(argument))
            if copy is None:
                continue
            dtypes = [*copy.dtypes, result.dtype]
            if only_copies:
                self._copies[id(result)] = _BiasCopy(result, copy.router, dtypes)
            else:
                copy.router.used_as.extend(dtypes)
        return result


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _routing(layer: int, router: _Router) -> LayerRouting:
    bias = router.bias
    stored = router.stored
    narrowest = min(router.used_as, key=lambda dtype: dtype.itemsize, default=None)
    return LayerRouting(
        layer=layer,
        router=router.name,
        bias=router.bias_name,
        stored_dtype=stored.info.dtype if stored else None,
        loaded_dtype=None if bias is None else _dtype_name(bias.dtype),
        router_dtype=_dtype_name(narrowest) if narrowest else None,
        values_match=None if bias is None or stored is None else bias.flatten().tolist() == stored.values.tolist(),
        tokens=len(router.changed),
        changed_share=float(np.mean(router.changed)) if router.changed else 0.0,
    )


def _report(routers: dict[int, _Router], rule: SelectionRule) -> LoadedAudit:
    layers = [_routing(layer, router) for layer, router in routers.items()]
    findings = _findings(layers, rule)
    return LoadedAudit(
        passed=not any(found.severity == "error" for found in findings),
        rule=str(rule),
        layers=layers,
        findings=findings,
        evidence=_evidence([layer for layer in layers if layer.bias]),
    )


def _findings(layers: list[LayerRouting], rule: SelectionRule) -> list[Finding]:
    cast_on_load = []
    cast_at_router = []
    for layer in layers:
        if not layer.bias:
            continue
        stored_wide = layer.stored_dtype in ("F32", "F64")
        if not layer.values_match or (stored_wide and layer.loaded_dtype not in _WIDE_DTYPES):
            cast_on_load.append(layer.bias)
        elif stored_wide and layer.router_dtype not in (*_WIDE_DTYPES, None):
            cast_at_router.append(layer.bias)
    unseen = [layer.bias for layer in layers if layer.bias and layer.router_dtype is None]
    rerouted = [layer for layer in layers if layer.changed_share > TOLERATED_SHARE]
    rerouted_by_cast = any(layer.bias in (*cast_on_load, *cast_at_router) for layer in rerouted)

    keep = "Keep the biases in float32, or serve a checkpoint centred by `audit --fix`."
    return [
        *finding("bias-cast-on-load", "error", cast_on_load, "Loading narrowed or changed these biases.", keep),
        *finding("bias-cast-at-router", "error", cast_at_router, "These biases are narrowed when used.", keep),
        *finding(
            "bias-unseen",
            "warning",
            unseen,
            "No torch operation was seen to use these biases: they are ignored, or a custom kernel takes them.",
            "Check that kernel's dtypes by other means.",
        ),
        *finding(
            "experts-differ",
            "error" if rule.known and rerouted_by_cast else "warning",
            (layer.router for layer in rerouted),
            f"Up to {max(layer.changed_share for layer in layers):.0%} of tokens go to other experts than in float32.",
            "Compute the routers' logits and the choice in float32.",
        ),
    ]


def _evidence(biased: list[LayerRouting]) -> dict[str, bool | None]:
    """Return the facts for `audit --evidence`, from the layers that have a bias."""
    if not biased:
        return {"parameterSiteFp32": None, "aiterBoundaryFp32": None}
    loaded_wide = all(layer.loaded_dtype in _WIDE_DTYPES and layer.values_match for layer in biased)
    seen = [layer for layer in biased if layer.router_dtype is not None]
    used_wide: bool | None = all(layer.router_dtype in _WIDE_DTYPES for layer in seen)
    if used_wide and len(seen) < len(biased):
        used_wide = None
    return {"parameterSiteFp32": loaded_wide, "aiterBoundaryFp32": used_wide}
