"""A config.json with a value that no model has is refused at once, by that value's name."""

import pytest
import tiny

from bitwright.errors import BitwrightError
from bitwright.model.graph.trace import graph_of
from bitwright.model.weights.binding import take_inventory
from bitwright.store.layout import read_checkpoint


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 10**9),
        ("num_hidden_layers", 0),
        ("hidden_size", "64"),
        ("hidden_size", -64),
        ("head_dim", 10**9),
        ("vocab_size", 10**12),
        ("kv_lora_rank", 10**9),
        ("max_position_embeddings", 0),
        ("rms_norm_eps", -1e-5),
        ("rope_parameters", {"rope_theta": 0}),
        ("rope_parameters", {"partial_rotary_factor": 10**9}),
        ("attention_dropout", float("nan")),
        ("architectures", 1),
    ],
)
def test_an_impossible_value_is_named(dense, key, value):
    with pytest.raises(BitwrightError, match=f"config.json sets {key}"):
        graph_of(tiny.config(dense) | {key: value})


def test_more_layers_than_tensors_are_not_traced(dense, monkeypatch):
    monkeypatch.delattr("bitwright.model.weights.binding.graph_of")
    with pytest.raises(BitwrightError, match="declares 900 layers"):
        take_inventory(tiny.config(dense) | {"num_hidden_layers": 900}, read_checkpoint(dense).tensors)


def test_experts_that_no_token_reaches_are_refused(moe):
    with pytest.raises(BitwrightError, match="none of the experts"):
        graph_of(tiny.config(moe) | {"num_experts_per_tok": 0})
