"""The linears that vLLM and SGLang join into one, which therefore need one scheme."""

import re

_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_MEMBERS = {member: name for name, members in _SETS.items() for member in members}
#: A second name, which one of the two servers uses, for the set that a linear is in.
_ALIASES = {"w1": "w13", "q_a_proj": "fused_qkv_a_proj_with_mqa"}
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def fused_set(module: str) -> str | None:
    """Return the name of the fused set that a module belongs to, if any. All of a layer's routed experts are one."""
    if found := _EXPERTS.match(module):
        return found[0]
    parent, _, part = module.rpartition(".")
    return f"{parent}.{_MEMBERS[part]}" if part in _MEMBERS else None


def served_names(module: str) -> list[str]:
    """List the other names under which a server looks up a dense linear's scheme."""
    parent, _, part = module.rpartition(".")
    names = []
    if parent.endswith(".mamba"):  # vLLM renames this module.
        names.append(f"{parent.removesuffix('.mamba')}.mixer.{part}")
    if part in _MEMBERS:
        names.append(f"{parent}.{_MEMBERS[part]}")
    if parent.endswith(".attention.self") and part in _MEMBERS:  # vLLM gives BERT's the prefix of its neighbour.
        names.append(f"{parent.removesuffix('.self')}.output.{_MEMBERS[part]}")
    if part in _ALIASES:
        names.append(f"{parent}.{_ALIASES[part]}")
    return names
