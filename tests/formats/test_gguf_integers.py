"""Integer weights, such as the multipliers of a hash, come back from a GGUF with every bit."""

from types import SimpleNamespace

import pytest
import torch

from bitwright.formats.gguf.container import open_either
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Leaf, View
from bitwright.formats.gguf.read import GgufTensors
from bitwright.formats.gguf.write import Listed, Spool, write_gguf
from bitwright.model.graph.roles import Role

#: Neither float32 nor float64 can hold these.
MULTIPLIERS = torch.arange(6).view(3, 2) + 2**60 + 1
LEAF = Leaf((3, 2), "multipliers")
#: What the file holds of the weight: its expression and its values.
HELD = {
    "nothing": None,
    "all": (LEAF, MULTIPLIERS),
    "the transpose": (View((2, 3), LEAF, (1, 2), 0), MULTIPLIERS.T),
    "two rows": (View((2, 2), LEAF, (2, 1), 0), MULTIPLIERS[:2]),
}


@pytest.mark.parametrize("held", HELD)
def test_large_integers_keep_their_low_bits(held, tmp_path):
    node, values = HELD[held] or (None, torch.zeros(1, dtype=torch.int64))
    Spool(tmp_path / "spool").add({"stored": [values]})
    listed = [Listed("stored", "I64", tuple(values.shape))]
    (file,) = write_gguf(tmp_path / "model.gguf", "test", lambda _writer: None, listed, tmp_path / "spool")
    layout = Layout("test", {"stored": Stored("stored", node.shape, node)} if node else {})

    weight = SimpleNamespace(name="multipliers", shape=(3, 2), dtype="I64", role=Role.OTHER)
    inventory = SimpleNamespace(weights={weight.name: weight}, config={})
    source = SimpleNamespace(inventory=inventory, load=lambda _weight, part: MULTIPLIERS[part])
    is_whole = values.numel() == MULTIPLIERS.numel()
    tensors = GgufTensors(open_either(file), inventory, layout, None if is_whole else source)

    assert torch.equal(tensors.load("multipliers"), MULTIPLIERS)
    assert torch.equal(tensors.load("multipliers", slice(1, 3)), MULTIPLIERS[1:])
