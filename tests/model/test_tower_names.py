"""A vision-language model is the same model under every name that Transformers loads."""

import re

import pytest
import tiny

from bitwright.formats.mlx.names import mlx_name
from bitwright.model.graph.trace import graph_of
from bitwright.model.weights.binding import take_inventory, with_nested_tower
from bitwright.store.layout import read_checkpoint

SPELLINGS = {
    "wrapped": lambda name: f"model.{name}",
    "as in memory": lambda name: "model." + name.replace("language_model.model.", "language_model."),
    "as its backbone": lambda name: name.replace("language_model.model.", "language_model."),
}


def names_in_outputs(config, tensors):
    inventory = take_inventory(config, tensors)
    assert inventory.has_towers and not inventory.left_out
    return {name: (weight.published, mlx_name(inventory.graph, weight)) for name, weight in inventory.weights.items()}


@pytest.mark.parametrize("tower", ["vision_tower.", "vision_tower.vision_model."])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_outputs_have_the_published_names(source_of, spelling, tower):
    source = read_checkpoint(source_of("gemma3"))
    published = {re.sub(r"^vision_tower\.(vision_model\.)?", tower, name): x for name, x in source.tensors.items()}
    found = names_in_outputs(source.config, {SPELLINGS[spelling](name): x for name, x in published.items()})
    assert found == names_in_outputs(source.config, published)
    assert {name for name, _ in found.values()} == published.keys()


def test_only_a_tower_that_transformers_flattens_is_nested(source_of):
    gemma, idefics = (graph_of(tiny.config(source_of(family))) for family in ("gemma3", "idefics3"))
    nested = "vision_tower.vision_model.post_layernorm.weight"
    assert with_nested_tower(gemma, "vision_tower.post_layernorm.weight") == with_nested_tower(gemma, nested) == nested
    assert with_nested_tower(gemma, "language_model.model.norm.weight") == "language_model.model.norm.weight"
    assert with_nested_tower(idefics, "model.vision_model.norm.bias") == "model.vision_model.norm.bias"
