"""What released builds of llama.cpp load."""

from collections.abc import Mapping

from bitwright.formats.gguf.container import Field


def least_build(architecture: str, mtp: bool) -> list[str]:
    return []


def for_released(architecture: str, fields: Mapping[str, Field]) -> dict[str, Field]:
    return dict(fields)
