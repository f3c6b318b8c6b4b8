"""Inspect an AutoRound quantization_config, without the tensors that it describes."""

import re
from typing import Any

from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.read.config import WHOLE_ROW, Rule, declaration_in
from bitwright.formats.read.patterns import BadPatternError, ModuleNames
from bitwright.inspecting.summary import Inspection, Item, problem, summarize
from bitwright.model.graph.roles import Role, layer_of, role_of

_PACKINGS = (
    "auto_round",
    "auto_round:auto_gptq",
    "auto_round:auto_awq",
    "auto_round:gptqmodel",
    "auto_round:llm_compressor",
)


def inspect_autoround(block: dict[str, Any], name: str) -> Inspection:
    """Summarize a config's patterns by role, and check them and its schemes."""
    declaration = declaration_in(block)
    default = declaration.default
    rules = declaration.rules
    modules = {rule: _example(rule) for rule in rules}
    items = (Item(role_of(modules[rule]), _label(rule.scheme)) for rule in rules)
    result = summarize("AutoRound config", name, None, items)
    routers = [rule for rule in rules if role_of(modules[rule]) is Role.ROUTER and rule.scheme == FLOAT]
    result.counts = {"patterns": len(rules), "router_patterns": len(routers)}

    # A router's pattern is unanchored if it also matches a router's name with `_proj` after it.
    neighbours = ModuleNames(f"{modules[rule]}_proj" for rule in routers)
    invalid = []
    unanchored = []
    for rule in rules:
        try:
            if neighbours.matching(rule.pattern) and rule in routers:
                unanchored.append(modules[rule])
        except BadPatternError:
            invalid.append(rule.pattern.text)
    schemes = {"the default": default} | {rule.pattern.text: rule.scheme for rule in rules}
    illegal = [key for key, scheme in schemes.items() if not _legal(scheme)]
    result.problems = problem("Not a regular expression", invalid)
    result.problems += problem("Its bits or group are not AutoRound's", illegal)
    packing = block.get("packing_format", _PACKINGS[0])
    if packing not in _PACKINGS:
        result.problems += problem("An unknown packing_format", [str(packing)])

    if default:
        scope = ", ".join(declaration.scope) or "the blocks"
        result.notes.append(f"Linears under {scope} are {_label(default)} unless a pattern says otherwise.")
    if unanchored:
        result.notes.append(_unanchored_note(unanchored))
    if block.get("sym") is False or any(scheme and scheme.bits not in (0, 4, 8) for scheme in schemes.values()):
        result.notes.append("In this packing SGLang runs only symmetric 4 and 8 bits, and vLLM symmetric 2 to 8.")
    result.notes.append(
        "A config holds no shapes, so it gives no parameters or bytes. Inspect the checkpoint for those."
    )
    return result


def _unanchored_note(routers: list[str]) -> str:
    layers = [layer for layer in map(layer_of, routers) if layer is not None]
    span = f" (layers {min(layers)} to {max(layers)})" if layers else ""
    return (
        f"{len(routers)} router patterns are not anchored{span}. On a dense layer such a pattern also catches "
        "gate_proj, which then loads with made-up weights. `audit` checks them against the tensors."
    )


def _example(rule: Rule) -> str:
    """Return the name of a module that a pattern was evidently written for."""
    text = re.sub(r"\\d\+?|\[0-9\]\+?", "0", rule.pattern.text)
    return re.sub(r"^(?:\.\*|\^)+|(?:\.\*|\$)$", "", text).replace("\\", "")


def _label(scheme: Scheme) -> str:
    return "float" if scheme == FLOAT else f"{scheme.bits}-bit/{'row' if scheme.group == WHOLE_ROW else scheme.group}"


def _legal(scheme: Scheme | None) -> bool:
    if scheme is None:
        return False
    if scheme == FLOAT:
        return True
    return 2 <= scheme.bits <= 8 and (scheme.group == WHOLE_ROW or scheme.group % 8 == 0)
