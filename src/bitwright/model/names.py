"""From the name of a stored tensor to the parameter that it fills, by Transformers' own rules."""

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from bitwright.model.graph import Graph

_WRAPPERS = re.compile(r"(?:(?:model|language_model|text_model|backbone|transformer)\.)*")
_TOWER = re.compile(r"(?:(?:visual|vision_tower|vision_model)\.)+")
_STACKED = re.compile(r"\.(?:switch_mlp|experts\.switch_glu)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def bare_name(name: str) -> str:
    """A name, less what tools and releases spell differently: the modules that wrap a model, and MLX's experts."""
    name = _STACKED.sub(".experts.", _WRAPPERS.sub("", name, count=1))
    return _TOWER.sub("vision.", name, count=1) if _TOWER.match(name) else name


class Target(NamedTuple):
    parameter: str
    #: The stored name in the spelling that Transformers' rules know.
    spelling: str
    #: The rule that rearranges it, if one does, and the pattern of that rule that it matches.
    converter: Any = None
    pattern: str | None = None


class Names:
    def __init__(self, graph: Graph) -> None:
        self._graph, rules = graph, graph.conversions
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # Transformers accepts these other spellings, but does not save under them.
        legacy = [rule.source_patterns for rule in get_checkpoint_conversion_mapping("legacy")]
        saved = [r for r in self._renamings if not isinstance(r, PrefixChange) and r.source_patterns not in legacy]
        self._reversed = [rule.reverse_transform() for rule in saved[::-1]]
        self._experts = tuple(f"{experts.module}." for experts in graph.experts.values())
        self._found: dict[str, Target | None] = {}
        self._bare = {bare_name(s): name for name in graph.shapes for s in (self.published(name), name)}
        blocks = (f"{graph.blocks}.0.x", self.published(f"{graph.blocks}.0.x"))
        self._starts = [*dict.fromkeys(name.removesuffix(bare_name(name)) for name in blocks), ""]
        #: Whether its makers publish the language model under other prefixes than those of the graph.
        self.moved = any(self.published(name) != name for name in (graph.embedding, graph.head, f"{graph.blocks}.0.x"))

    @property
    def numbered_experts(self) -> bool:
        """Whether this model's checkpoints call an expert's projections w1, w3 and w2."""
        return any(".w1." in pattern for rule in self._converters for pattern in rule.source_patterns)

    def published(self, parameter: str) -> str:
        """The name under which Transformers would save a parameter that no rule rearranges."""
        return str(rename_source_key(parameter, self._reversed, [])[0])

    def rewrapped(self, spelling: str, parameter: str) -> str:
        """A stored name with the prefixes under which the model's makers publish its parameter.

        Transformers loads a model with or without `model.` and the like, but other runtimes know only these prefixes.
        """
        published = self.published(parameter)
        published_rest, rest = (_WRAPPERS.sub("", name, count=1) for name in (published, spelling))
        is_same_module = rest.partition(".")[0] == published_rest.partition(".")[0]
        return published.removesuffix(published_rest) + rest if is_same_module else spelling

    def target(self, stored: str) -> Target | None:
        """All of a layer's experts have the same."""
        name = _EXPERT.sub("0", stored, count=1)
        if name not in self._found:
            self._found[name] = self._find(name)
        found = self._found[name]
        return found if name == stored or (found and found.parameter.startswith(self._experts)) else self._find(stored)

    def _find(self, stored: str) -> Target | None:
        shapes, bare = self._graph.shapes, bare_name(stored)
        for name in (stored, *(start + bare for start in self._starts)):
            key, pattern = rename_source_key(name, self._renamings, self._converters, self._graph.base_prefix, shapes)
            if key in shapes:
                rule = next((rule for rule in self._converters[::-1] if pattern in rule.source_patterns), None)
                return Target(key, name, rule, pattern)
            if name in shapes or key.startswith(self._experts):
                return Target(name if name in shapes else key, name)
        return Target(self._bare[bare], self._bare[bare]) if bare in self._bare else None


def with_nested_tower(graph: Graph, name: str) -> str:
    """A published name, with the `vision_model.` that CLIP's and SigLIP's towers have in their makers' checkpoints.

    Transformers 5 loads both spellings and saves the shorter one, but vLLM loads only the longer.
    """
    for rule in graph.conversions:
        if isinstance(rule, PrefixChange) and rule.prefix_to_remove == "vision_model" and rule.scope_prefix:
            tower = re.escape(_WRAPPERS.sub("", rule.scope_prefix, count=1))
            name = re.sub(rf"^({_WRAPPERS.pattern}{tower}\.)(?!vision_model\.)", r"\1vision_model.", name)
    return name
