"""Weights pass through their transforms in order, and only through those that apply to them."""

import pickle

import pytest
import tiny
from running import Listener

from bitwright.backend.resources import Resources
from bitwright.formats.read.model import open_model
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.rotation import ResidualRotation
from bitwright.pipeline.source import Source

UP = "model.layers.0.mlp.up_proj.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"


class Affine(Transform):
    name = "affine"

    def __init__(self, scale, shift):
        self.scale = scale
        self.shift = shift

    def changes(self, weight):
        return weight.name == UP

    def apply(self, weight, part, before):
        return before.load(weight, part) * self.scale + self.shift


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    folder = tiny.make(tmp_path_factory.mktemp("models") / "untied", tie_word_embeddings=False)
    return Source(folder, Listener(), Resources(), rotate=True).weights


def test_transforms_apply_in_order_and_leave_other_weights_alone(dense):
    plain = Weights(open_model(dense))
    changed = plain.then(Affine(1, 1)).then(Affine(2, 0))
    up = plain.inventory.weights[UP]
    down = plain.inventory.weights[DOWN]
    assert changed.load(up, slice(2, 5)).equal((plain.load(up)[2:5] + 1) * 2)
    assert changed.load(down).equal(plain.load(down))
    assert changed.untransformed().load(up).equal(plain.load(up))


def test_rotated_weights_are_pickled_without_the_matrix_that_they_keep(rotated):
    down = rotated.inventory.weights[DOWN]
    empty = pickle.dumps(rotated.transforms)
    rows = rotated.load(down, slice(2, 5))
    assert pickle.dumps(rotated.transforms) == empty
    assert pickle.loads(pickle.dumps(rotated)).load(down)[2:5].equal(rows)
    assert not rotated.untransformed().load(down)[2:5].equal(rows)


def test_a_rotation_does_not_skip_an_earlier_transform(rotated):
    misordered = rotated.untransformed().then(Affine(2, 0)).then(rotated.find(ResidualRotation))
    with pytest.raises(AssertionError, match="earlier transform"):
        misordered.load(rotated.inventory.weights[UP])
