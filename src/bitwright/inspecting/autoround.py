"""An AutoRound quantization_config, without the tensors that it describes."""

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
    declaration = declaration_in(block)
    default, rules = declaration.default, declaration.rules
    modules = {rule: _example(rule) for rule in rules}
    result = summarize("AutoRound config", name, None, (Item(role_of(modules[r]), _label(r.scheme)) for r in rules))
    routers = [rule for rule in rules if role_of(modules[rule]) is Role.ROUTER and rule.scheme == FLOAT]
    result.counts = {"patterns": len(rules), "router_patterns": len(routers)}
    neighbours, invalid, loose = ModuleNames(f"{modules[rule]}_proj" for rule in routers), [], []
    for rule in rules:
        try:
            loose += [rule] if neighbours.matching(rule.pattern) and rule in routers else []
        except BadPatternError:
            invalid.append(rule.pattern.text)
    schemes = {"the default": default} | {rule.pattern.text: rule.scheme for rule in rules}
    packing = block.get("packing_format", _PACKINGS[0])
    result.problems = [
        *problem("Not a regular expression", invalid),
        *problem(
            "Its bits or group are not AutoRound's", (key for key, scheme in schemes.items() if not _legal(scheme))
        ),
        *problem("An unknown packing_format", [] if packing in _PACKINGS else [str(packing)]),
    ]
    if default:
        scope = ", ".join(declaration.scope) or "the blocks"
        result.notes.append(f"Linears under {scope} are {_label(default)} unless a pattern says otherwise.")
    if loose:
        layers = [layer for rule in loose if (layer := layer_of(modules[rule])) is not None]
        span = f" (layers {min(layers)} to {max(layers)})" if layers else ""
        result.notes.append(
            f"{len(loose)} router patterns are not anchored{span}. On a dense layer such a pattern also catches "
            "gate_proj, which then loads with made-up weights. `audit` checks them against the tensors."
        )
    if block.get("sym") is False or any(scheme and scheme.bits not in (0, 4, 8) for scheme in schemes.values()):
        result.notes.append("In this packing SGLang runs only symmetric 4 and 8 bits, and vLLM symmetric 2 to 8.")
    result.notes.append(
        "A config holds no shapes, so it gives no parameters or bytes. Inspect the checkpoint for those."
    )
    return result


def _example(rule: Rule) -> str:
    """The module that a pattern was evidently written for."""
    text = re.sub(r"\\d\+?|\[0-9\]\+?", "0", rule.pattern.text)
    return re.sub(r"^(?:\.\*|\^)+|(?:\.\*|\$)$", "", text).replace("\\", "")


def _label(scheme: Scheme) -> str:
    return "float" if scheme == FLOAT else f"{scheme.bits}-bit/{'row' if scheme.group == WHOLE_ROW else scheme.group}"


def _legal(scheme: Scheme | None) -> bool:
    return scheme is not None and (
        scheme == FLOAT or (2 <= scheme.bits <= 8 and (scheme.group == WHOLE_ROW or scheme.group % 8 == 0))
    )
