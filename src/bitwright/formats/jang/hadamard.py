"""Read the Hadamard rotation that a bundle or one of Prism's packs declares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.formats.jang.schema import CONTRACT, JANG_CONFIG, SIDECAR, SIDECAR_PREFIX, Hadamard
from bitwright.formats.read.config import mapping
from bitwright.formats.read.lazy import LazyTensor, LazyTensors
from bitwright.model.weights.binding import bare_name
from bitwright.solver.basis import Basis, hadamard_basis
from bitwright.store.layout import Checkpoint
from bitwright.store.tensors import StoredTensors
from bitwright.textfiles import validate


class _Signs(BaseModel):
    """The signs that a pack may keep in its sidecar: one vector for each width, all concatenated."""

    sign_widths: list[int] = []
    sign_values: list[float] = []

    def of_width(self, width: int) -> Tensor:
        starts = dict(zip(self.sign_widths, accumulate([0, *self.sign_widths]), strict=False))
        return torch.tensor(self.sign_values[starts[width] : starts[width] + width] if width in starts else [])


def with_rotation(entries: LazyTensors, checkpoint: Checkpoint) -> LazyTensors:
    """Return entries that undo the declared rotation as they load. One that cannot be undone is refused."""
    name = checkpoint.store.name
    contract, shared = _declared(checkpoint)
    listed = {_key(module) for module in contract.modules} if contract else set()
    rotated = {}
    for stored, entry in entries.items():
        signs = next((origin for origin in entry.origins if origin.endswith(".signs")), None)
        if contract and _key(stored) in listed:
            listed.remove(_key(stored))
            if len(entry.info.shape) != 2 or entry.info.shape[1] % contract.block_size:
                raise _refusal(name, f"its block size does not divide the width of {stored}")
            width = entry.info.shape[1]
            load = partial(StoredTensors(checkpoint).load, signs) if signs else partial(shared.of_width, width)
            rotated[stored] = _unrotated(entry, partial(_basis, name, stored, width, contract.block_size, load))
        elif signs:
            raise _refusal(name, f"{stored} has signs, but is not declared as rotated")
    if listed:
        raise _refusal(name, f"it lists {min(listed)}, which the model does not have")
    return entries | rotated


def _key(module: str) -> str:
    """Return a name for a module or its weight that does not depend on the checkpoint's prefixes."""
    return bare_name(f"{module.removesuffix('.weight')}.weight")


def _declared(checkpoint: Checkpoint) -> tuple[Hadamard | None, _Signs]:
    """Return the checked contract of a checkpoint's rotation, if it has one, and the signs in its sidecar."""
    name = checkpoint.store.name
    jang = checkpoint.side_object(JANG_CONFIG) or {}
    quantization = mapping(checkpoint.config.get("quantization_config"))
    if mapping(jang.get("quantization")).get("hadamard_rotation") or _has_online_transform(quantization):
        raise _refusal(name, f"it is not of the kind {CONTRACT}")
    stated = [config["hadamard"] for config in (checkpoint.config, jang) if config.get("hadamard")]
    if len(stated) == 2 and stated[0] != stated[1]:
        raise _refusal(name, f"config.json and {JANG_CONFIG} describe it differently")
    sidecar = {
        key.removeprefix(SIDECAR_PREFIX): value for key, value in (checkpoint.side_object(SIDECAR) or {}).items()
    }
    if sidecar and not any("contract" in mapping(block) for block in stated):
        modules = {
            "forward_modules": sidecar.get("weight_names", []),
            "inverse_modules": sidecar.get("inverse_weight_names", []),
        }
        stated = [sidecar | modules | {"contract": CONTRACT if sidecar.get("version", 1) == 1 else "unknown"}]
    if not stated:
        is_required = mapping(jang.get("runtime")).get("requires_hadamard_activation_transform")
        if is_required or "hadamard" in str(checkpoint.config.get("model_type")):
            raise _refusal(name, "the model needs one, and nothing describes it")
        return None, _Signs()
    contract = validate(Hadamard, stated[0], f"The rotation of {name}")
    if breaches := contract.breaches():
        raise _refusal(name, breaches[0].removesuffix("."))
    if stated[0].get("gdn_v_grouped") is False:
        raise _refusal(name, "its value heads are in GGUF's order")
    return contract, validate(_Signs, sidecar, SIDECAR)


def _has_online_transform(quantization: dict[str, Any]) -> bool:
    """Say whether a compressed-tensors config has a transform that runs on activations."""
    groups = map(mapping, mapping(mapping(quantization.get("transform_config")).get("config_groups")).values())
    uses = (mapping(use) for group in groups for use in group.get("apply") or ())
    return any(not str(use.get("location")).startswith("weight_") for use in uses)


def _unrotated(entry: LazyTensor, basis: Callable[[], Basis]) -> LazyTensor:
    return replace(entry, load=lambda part: basis().backward(entry.load(part).float()), basis=basis, upload=None)


def _basis(model: str, stored: str, width: int, block: int, load: Callable[[], Tensor]) -> Basis:
    signs = load().float()
    if signs.shape != (width,) or (signs.abs() != 1).any():
        raise _refusal(model, f"the signs of {stored} are missing or are not all ±1")
    return hadamard_basis(signs, block)


def _refusal(model: str, reason: str) -> BitwrightError:
    return BitwrightError(f"The rotation of {model} cannot be applied: {reason}. Fetch or export it again.")
