"""Find a model's routed experts: the modules behind Transformers' common interface for them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class RoutedExperts:
    """One block's."""

    module: str
    count: int
    hidden: int
    width: int
    #: Whether `up` holds a gate too, and whether the rows of the two alternate.
    gated: bool
    interleaved: bool
    transposed: bool
    biased: bool
    #: Whether each one's output is normalized, and whether the router's weights scale the input, not the output.
    normed: bool = False
    scales_input: bool = False
    top_k: int = 0
    #: The multiple of their output that the block adds to its own. None if it does more with it.
    gain: float | None = None
    #: The router's matrix, where it reads what the experts read.
    router: str | None = None

    @property
    def up(self) -> str:
        return f"{self.module}.{'gate_up_proj' if self.gated else 'up_proj'}"

    @property
    def down(self) -> str:
        return f"{self.module}.down_proj"

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.up, self.down, *((f"{self.up}_bias", f"{self.down}_bias") if self.biased else ())


def find_experts(model: Any, blocks: str) -> dict[int, RoutedExperts]:
    """By layer. From here on, each is called with its tokens, their choices and their weights."""
    found = {}
    for layer, block in enumerate(model.get_submodule(blocks)):
        for name, module in block.named_modules(prefix=f"{blocks}.{layer}"):
            if type(module).__name__ == "Llama4TextMoe":  # the one current family outside the interface
                module.forward, own = partial(_llama4, module), module.experts
                own._apply_gate = partial(_gate, own.act_fn)
                count, width, hidden = own.down_proj.shape
                kind = {"gated": True, "interleaved": False, "transposed": True, "biased": False, "scales_input": True}
                found[layer] = RoutedExperts(f"{name}.experts", count, hidden, width, **kind)  # type: ignore[arg-type]
            elif hasattr(module, "is_concatenated") and layer not in found:
                count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
                kinds = module.has_gate, not module.is_concatenated, module.is_transposed, module.has_bias
                normed = getattr(module, "has_post_expert_norm", False)
                found[layer] = RoutedExperts(name, count, hidden, width, *kinds, normed)
    return found


def _llama4(moe: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = moe.router(x)
    chosen = logits.topk(moe.top_k).indices
    return moe.shared_expert(x) + moe.experts(x, chosen, scores.gather(1, chosen)), logits


def _gate(activation: Any, inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, -1)
    gated: Tensor = activation(gate) * up
    return gated
