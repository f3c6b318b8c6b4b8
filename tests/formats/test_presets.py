"""The presets' types, against llama.cpp's own quantizer."""

import re
import subprocess

import pytest
import tiny
from running import open_source

import bitwright
from bitwright.formats.gguf.preset_names import PRESETS, USUAL
from bitwright.formats.gguf.presets import nearest_preset, preset_bytes, preset_types

#: Where an importance matrix makes a preset smaller. A dry run has none.
WITH_IMPORTANCE = ("IQ3_XXS", "IQ4_XS", "IQ4_NL")
SHAPES = {
    "llama": {"num_key_value_heads": 1, "intermediate_size": 256},
    "qwen3": {"intermediate_size": 96, "tie_word_embeddings": True, "head_dim": 64},
    "granitemoe": {"intermediate_size": 256},
}


@pytest.mark.parametrize("family", SHAPES)
def test_each_weight_has_the_type_that_llama_quantize_gives_it(family, llama_cpp_on_path, tmp_path, out):
    layers = 2 if family == "granitemoe" else 9
    source = tiny.make(tmp_path / "source", family, hidden_size=256, num_hidden_layers=layers, **SHAPES[family])
    manifest = bitwright.quantize(source, out, to="gguf", bits="float", effort="quick").manifest
    stored = {part.planned: part.stored_as[0] for tensor in manifest.tensors for part in tensor.parts}
    inventory = open_source(source).inventory
    known = subprocess.run(["llama-quantize", "--help"], capture_output=True, text=True, check=False).stdout.split()
    # Older builds have no fallback for Q1_0.
    for preset in (preset for preset in PRESETS if preset in known and (preset, family) != ("Q1_0", "qwen3")):
        command = ["llama-quantize", "--dry-run", out / "model.gguf", preset]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        theirs = dict(re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", log))
        for name, kind in preset_types(inventory, preset).items():
            if not (preset in WITH_IMPORTANCE and re.search("ffn_down|attn_v", stored[name])):
                assert kind == theirs.get(stored[name], "f32").upper(), (preset, name)


def test_a_size_is_named_for_the_nearest_preset(tmp_path):
    inventory = open_source(tiny.make(tmp_path, hidden_size=256, intermediate_size=256)).inventory
    for preset in USUAL:
        nbytes = preset_bytes(inventory, preset)
        assert preset_bytes(inventory, nearest_preset(inventory, nbytes + 10)) == nbytes
