"""What released builds of llama.cpp load."""

from collections.abc import Mapping

from bitwright.formats.gguf.container import Field


def least_build(architecture: str, mtp: bool) -> list[str]:
    return []


def for_released(architecture: str, fields: Mapping[str, Field]) -> dict[str, Field]:
    """With the keys that they read, and the converter no longer writes."""
    epsilon = fields.get(f"{architecture}.attention.layer_norm_epsilon") if "nemotron_h" in architecture else None
    return ({f"{architecture}.attention.layer_norm_rms_epsilon": epsilon} if epsilon else {}) | dict(fields)
