"""The linears that vLLM and SGLang join into one, which therefore need one scheme."""

import re

_SETS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_MEMBERS = {member: name for name, members in _SETS.items() for member in members}
#: What one of the two calls the set that a linear is in.
_ALIASES = {"w1": "w13", "q_a_proj": "fused_qkv_a_proj_with_mqa"}
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def fused_set(module: str) -> str | None:
    """The name of the set that a module belongs to. All of a layer's routed experts are one."""
    if found := _EXPERTS.match(module):
        return found[0]
    parent, _, part = module.rpartition(".")
    return f"{parent}.{_MEMBERS[part]}" if part in _MEMBERS else None


def served_names(module: str) -> list[str]:
    """The other names under which a server looks up a dense linear's scheme."""
    parent, _, part = module.rpartition(".")
    renamed = [f"{parent.removesuffix('.mamba')}.mixer.{part}"] if parent.endswith(".mamba") else []  # as vLLM does
    return [*renamed, *(f"{parent}.{names[part]}" for names in (_MEMBERS, _ALIASES) if part in names)]
