"""A vision-language model is the same model under every name that Transformers loads."""

import re

import pytest

from bitwright.formats.mlx.layout import mlx_name
from bitwright.model.binding import take_inventory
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
