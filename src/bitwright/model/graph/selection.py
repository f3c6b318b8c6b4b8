"""How each architecture picks a token's experts, in numpy."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bitwright.model.graph.settings import TOP_K, count
from bitwright.store.floats import Floats

Scoring = Literal["logits", "sigmoid", "softmax"]

_GROUPED = ("deepseek_v3", "deepseek_v32", "dots1", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "solar_open")
#: What the bias is added to. In all of these, a constant added to every bias changes neither the choice nor the gates.
_SCORING: dict[str, Scoring] = {
    **dict.fromkeys((*_GROUPED, "lfm2_moe", "minimax_m2"), "sigmoid"),
    "ernie4_5_moe": "softmax",
    "gpt_oss": "logits",
}
#: These have no bias, and take the largest logits.
_UNBIASED = ("granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "qwen3_5_moe")
_ALIASES = {"kimi_k2": "deepseek_v3", "glm4v_moe": "glm4_moe"}
_ASSUMED_TOP_K = 8


@dataclass(frozen=True)
class SelectionRule:
    scoring: Scoring
    top_k: int
    groups: int
    groups_kept: int
    #: False where the architecture is unfamiliar, and the rule is a guess from its config.
    known: bool

    def __str__(self) -> str:
        within = f" within the best {self.groups_kept} of {self.groups} groups" if self.groups > 1 else ""
        score = "logits" if self.scoring == "logits" else f"{self.scoring}(logits)"
        return f"top {self.top_k} of {score} + bias{within}{'' if self.known else ' (assumed)'}"

    def scores(self, logits: Floats) -> Floats:
        scores: Floats = logits
        if self.scoring == "sigmoid":
            scores = 1 / (1 + np.exp(-np.maximum(logits, -80)))
        elif self.scoring == "softmax":
            scores = np.exp(logits - logits.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        return scores

    def select(self, biased: Floats) -> NDArray[np.bool_]:
        """Which experts each token takes, given scores plus bias [tokens, experts]. A tie for last marks them all."""
        tokens, experts = biased.shape
        if self.groups_kept < self.groups <= experts and experts % self.groups == 0:
            grouped = biased.reshape(tokens, self.groups, -1).copy()
            losers = np.sort(grouped, -1)[..., -2:].sum(-1).argsort(-1)[:, : -self.groups_kept]
            grouped[np.arange(tokens)[:, None], losers] = -np.inf
            biased = grouped.reshape(tokens, experts)
        taken: NDArray[np.bool_] = biased >= np.sort(biased, -1)[:, -min(self.top_k, experts), None]
        return taken

    def centre(self, bias: Floats) -> float:
        """The constant to subtract so that the biases survive a narrow dtype.

        The median leaves the smallest values. With groups it must be the minimum: mlx-lm masks losing groups with
        zero, which would beat a negative score.
        """
        return float(bias.min() if self.groups > 1 else np.sort(bias, axis=None)[bias.size // 2])


def selection_rule(config: dict[str, Any]) -> SelectionRule:
    text = config.get("text_config")
    names = [str(place.get("model_type")).removesuffix("_text") for place in (text, config) if isinstance(place, dict)]
    name = next((n for n in (_ALIASES.get(n, n) for n in names) if n in _SCORING or n in _UNBIASED), None)
    top_k = count(config, *TOP_K)
    groups = (count(config, "n_group") or 1) if name is None or name in _GROUPED else 1
    scoring: Scoring = "logits" if name in _UNBIASED else _SCORING.get(name or "", "sigmoid")
    kept = min(groups, count(config, "topk_group") or groups)
    return SelectionRule(scoring, top_k or _ASSUMED_TOP_K, groups, kept, known=name is not None)
