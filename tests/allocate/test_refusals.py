"""A size that cannot be met names the options that would allow a smaller one, and what they say is true."""

import re

import pytest
import tiny

import bitwright


def with_mtp(source_of, folder):
    def add(stored):
        stored |= {name.replace(".1.", ".2.", 1): stored[name].clone() for name in stored if ".layers.1." in name}

    return tiny.edited(source_of("glm4_moe"), folder, add, num_nextn_predict_layers=1)


@pytest.mark.parametrize(
    ("family", "given", "advice", "change"),
    [
        ("idefics3", {}, "With --towers 4", {"towers": 4}),
        ("llama", {"to": "autoround"}, "With --low-bits", {"low_bits": True}),
        ("wide_vl", {"to": "jang"}, "With --low-bits", {"low_bits": True}),
        ("llama", {"pins": ["*down_proj=8"]}, "Without --set", {"pins": []}),
        ("llama", {"policy": "axquant"}, "Without --policy", {"policy": None}),
        ("mtp", {"to": "compressed-tensors"}, "With --drop-mtp", {"drop_mtp": True}),
    ],
)
def test_the_option_that_helps(source_of, tmp_path, family, given, advice, change):
    source = with_mtp(source_of, tmp_path / "mtp") if family == "mtp" else source_of(family)

    def refusal(**options):
        with pytest.raises(bitwright.BitwrightError, match="cannot be met") as caught:
            bitwright.plan(source, bpw=0.5, effort="quick", **options)
        return str(caught.value)

    promised, followed = re.search(rf"{advice} it has .*?\((\S+) bpw", refusal(**given))[1], refusal(**given | change)
    assert f"--bpw {promised} or more" in followed and advice not in followed


def test_no_option_is_named_that_would_not_help(dense):
    with pytest.raises(bitwright.BitwrightError, match=r"or more\.$"):
        bitwright.plan(dense, bpw=0.5, effort="quick")
