"""Settings that the converter reads as the model's makers spell them, and that Transformers does not save."""

from itertools import takewhile

from bitwright.model.inventory import Inventory
from bitwright.model.selection import selection_rule
from bitwright.model.settings import count, setting
from bitwright.model.skeleton import Config

#: Their routers take a sigmoid whatever the config says, as do those of the families whose selection rule is known.
_SIGMOID = ("minimax_m3_vl", "exaone_moe")


def implied_settings(inventory: Inventory) -> Config:
    config, found = inventory.config, dict[str, object]()
    family, rule = inventory.graph.model_type.removesuffix("_text"), selection_rule(config)
    if family in _SIGMOID or (rule.known and rule.scoring == "sigmoid"):
        found["scoring_func"] = "sigmoid"
    share = (setting(config, "rope_parameters") or {}).get("partial_rotary_factor", 1.0)
    if family in ("gpt_neox", "cohere2"):
        found["rotary_pct"] = share
    if family == "minimax_m2":
        found["rotary_dim"] = int(share * (count(config, "head_dim") or 0))
    if kinds := setting(config, "mlp_layer_types"):
        for kind, key in (("dense", "first_k_dense_replace"), ("hash_moe", "num_hash_layers")):
            found |= {key: leading} if (leading := len(list(takewhile(kind.__eq__, kinds)))) else {}
    return found
