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
    """How a router's logits and selection biases decide a token's experts."""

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
        """Return the scores [tokens, experts] that the bias is added to."""
        scores: Floats = logits
        if self.scoring == "sigmoid":
            scores = 1 / (1 + np.exp(-np.maximum(logits, -80)))
        elif self.scoring == "softmax":
            scores = np.exp(logits - logits.max(-1, keepdims=True))
            scores /= scores.sum(-1, keepdims=True)
        return scores

    def select(self, biased: Floats) -> NDArray[np.bool_]:
        """Return which experts each token takes, given scores plus bias [tokens, experts].

        Experts that tie for the last place are all taken.
        """
        tokens, experts = biased.shape
        if self.groups_kept < self.groups <= experts and experts % self.groups == 0:
            grouped = biased.reshape(tokens, self.groups, -1).copy()
            group_scores = np.sort(grouped, -1)[..., -2:].sum(-1)  # A group's score is that of its best two experts.
            losers = group_scores.argsort(-1)[:, : -self.groups_kept]
            grouped[np.arange(tokens)[:, None], losers] = -np.inf
            biased = grouped.reshape(tokens, experts)
        taken: NDArray[np.bool_] = biased >= np.sort(biased, -1)[:, -min(self.top_k, experts), None]
        return taken

    def centre(self, bias: Floats) -> float:
        """Return the constant to subtract so that the biases survive a narrow dtype.

        The median leaves the smallest values. With groups it must be the minimum: mlx-lm masks losing groups with
        zero, which would beat a negative score.
        """
        return float(bias.min() if self.groups > 1 else np.sort(bias, axis=None)[bias.size // 2])


def selection_rule(config: dict[str, Any]) -> SelectionRule:
    """Return the rule of a config's architecture. An unfamiliar one is assumed to route as DeepSeek-V3 does."""
    family = _known_family(config)
    scoring: Scoring = "logits" if family in _UNBIASED else _SCORING.get(family or "", "sigmoid")
    top_k = count(config, *TOP_K) or _ASSUMED_TOP_K
    groups = (count(config, "n_group") or 1) if family is None or family in _GROUPED else 1
    groups_kept = min(groups, count(config, "topk_group") or groups)
    return SelectionRule(scoring, top_k, groups, groups_kept, known=family is not None)


def _known_family(config: dict[str, Any]) -> str | None:
    """Return the type of the language model, or else of the whole model, if its rule is listed here."""
    for place in (config.get("text_config"), config):
        if isinstance(place, dict):
            model_type = str(place.get("model_type")).removesuffix("_text")
            family = _ALIASES.get(model_type, model_type)
            if family in _SCORING or family in _UNBIASED:
                return family
    return None
