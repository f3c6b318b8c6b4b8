"""A format does not change after it is made. A step that learns something returns another."""

import pickle
from dataclasses import FrozenInstanceError

import pytest
import torch
from running import open_source

from bitwright.codecs.scheme import FP8
from bitwright.formats.options import Options
from bitwright.formats.registry import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_no_attribute_can_be_set_or_deleted(dense, name):
    made = FORMATS[name](open_source(dense).inventory, Options())
    for target in (made, made.with_scale_dtype(torch.float32), pickle.loads(pickle.dumps(made))):
        for attribute in ("scale_dtype", "notices", "unheard_of"):
            with pytest.raises(FrozenInstanceError, match=attribute):
                setattr(target, attribute, None)
        with pytest.raises(FrozenInstanceError):
            del target.options
        assert isinstance(target.notices, tuple)


def test_schemes_and_their_notices_go_only_to_the_returned_format(dense):
    target = FORMATS["compressed-tensors"](open_source(dense).inventory, Options(hardware="ampere"))
    (notice,) = target.for_schemes({FP8}).request_notices()
    assert "16-bit activations" in notice
    assert not target.expected and not target.request_notices() and not target.notices


def test_checking_the_source_leaves_a_gguf_and_its_template_as_they_were(dense):
    source = open_source(dense)
    target = FORMATS["gguf"](source.inventory, Options())
    before = [dict(vars(target)), dict(vars(target.description))]
    checked, _ = target.check_source(source.weights, lambda: source.tokenizer)
    assert checked is not target and checked.description is not target.description
    assert [vars(target), vars(target.description)] == before
