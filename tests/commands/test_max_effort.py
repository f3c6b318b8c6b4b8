"""Blocks that make up for the errors before them."""

import pytest
import tiny

import bitwright


def kl(result):
    return result.comparison.artifacts[0].kl


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3_text"])
def test_every_family_ends_closer_than_at_standard_effort(source_of, family, text, tmp_path):
    settings = {"bits": 3, "calibration": text, "tokens": 4096}
    standard, best = (
        bitwright.quantize(source_of(family), tmp_path / effort, effort=effort, **settings)
        for effort in ("standard", "max")
    )
    print(family, kl(standard), kl(best))
    assert kl(best) < kl(standard)
