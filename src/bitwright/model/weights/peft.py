"""A LoRA or DoRA adapter as PEFT saves it."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any

import regex
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.weights.binding import Names, bare_name
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.lora import SAVE_AGAIN, Adapter
from bitwright.model.weights.weight import Weight
from bitwright.store.adapter_files import ADAPTER_CONFIG
from bitwright.store.files import Store
from bitwright.textfiles import validate

Alpha = Annotated[float, Field(allow_inf_nan=False, ge=-1e15, le=1e15)]
Rank = Annotated[int, Field(gt=0)]

_MATCH_SECONDS = 1.0  # One pattern takes microseconds on one name, unless it backtracks.
_MOST_REPEATS = 100_000  # `regex` unrolls counted repeats as it compiles them.
_PLAIN_NAME = re.compile(r"[\w.]+", re.ASCII)


class PeftConfig(BaseModel):
    """The fields of adapter_config.json that merging reads, with PEFT's defaults."""

    model_config = ConfigDict(strict=True)

    r: Rank | None = None
    lora_alpha: Alpha = 8
    use_rslora: bool | None = None
    use_dora: bool | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None

    _compiled: dict[str, Any] = PrivateAttr(default_factory=dict)

    def scale(self, names: list[str], rank: int) -> float:
        """Return the multiple of B A that is added to a module, which patterns may know by any of `names`."""
        alpha = self._first_match("alpha_pattern", self.alpha_pattern, names)
        return (self.lora_alpha if alpha is None else alpha) / (rank**0.5 if self.use_rslora else rank)

    def rank(self, names: list[str]) -> float | None:
        """Return the rank that the config states for a module, if it states one."""
        return self._first_match("rank_pattern", self.rank_pattern, names) or self.r

    def targets(self, module: str, layer: int) -> bool:
        """Return whether PEFT would give factors to this module of a block."""
        kept_whole = any(f".{name}." in f".{module}." for name in self.modules_to_save or ())
        if kept_whole or self._names("exclude_modules", self.exclude_modules, module):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        return self._names("target_modules", self.target_modules, module) and (not layers or layer in layers)

    def _names(self, key: str, modules: list[str] | str | None, module: str) -> bool:
        """Return whether a setting names a module. A list gives the ends of names, and a string is a pattern."""
        if isinstance(modules, str):
            return self._matches(key, modules, rf"(?:{modules})", module)
        return any(module == name or module.endswith(f".{name}") for name in modules or ())

    def _first_match(self, key: str, patterns: dict[str, Any] | None, names: list[str]) -> float | None:
        for pattern, value in (patterns or {}).items():
            # A config may list thousands of modules by name, and few of those share a module's last part.
            last_part = pattern.rpartition(".")[2] if _PLAIN_NAME.fullmatch(pattern) else ""
            for name in names:
                if name.endswith(last_part) and self._matches(key, pattern, rf"(.*\.)?({pattern})", name):
                    return float(value)
        return None

    def _matches(self, key: str, stated: str, pattern: str, name: str) -> bool:
        def refusal(fault: str) -> BitwrightError:
            return BitwrightError(
                f"In the adapter's adapter_config.json, {key} has {stated[:100]!r}, which {fault}. "
                "Write a module's name, or a plain regular expression such as '.*q_proj'."
            )

        try:
            if pattern not in self._compiled:
                counts = re.findall(r"\{(\d+)", pattern)
                if math.prod(max(int(count[:9]), 1) for count in counts) > _MOST_REPEATS:
                    raise refusal("repeats more often than any name is long")
                self._compiled[pattern] = regex.compile(pattern)
            return self._compiled[pattern].fullmatch(name, timeout=_MATCH_SECONDS) is not None
        except (regex.error, RecursionError, OverflowError) as error:
            raise refusal(f"is not a regular expression ({error})") from error
        except TimeoutError as error:
            raise refusal("takes too long to match") from error


_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.*?)(?:\.lora_(?P<part>\w+?)(?:\.weight)?)?", re.DOTALL)
_MERGED_OTHERWISE = (
    *("alora_invocation_tokens", "layer_replication", "use_qalora"),
    *("arrow_config", "use_bdlora", "kasa_config"),
)
#: These ways to initialize the factors also change the base's weights.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class PeftAdapter(Adapter):
    """Checks a PEFT adapter against its base, and turns its tensors into updates of the base's tensors."""

    remedy = "Merge it with PEFT's merge_and_unload, and quantize the result."

    def __init__(self, store: Store, settings: dict[str, Any], base: Inventory) -> None:
        super().__init__(store, base)
        if str(settings.get("peft_type")).upper() != "LORA" or any(settings.get(key) for key in _MERGED_OTHERWISE):
            raise self.refusal("is not a plain LoRA or DoRA")
        initialization = str(settings.get("init_lora_weights")).lower()
        if initialization.startswith(_CHANGING_THE_BASE):
            raise self.refusal(f"was trained on a base that {initialization} had changed")
        self._config = validate(PeftConfig, settings, store.locate(ADAPTER_CONFIG))
        self._names = Names(base.graph)
        #: For each module, the key of each of its factors. A tensor that was saved whole has its key under None.
        modules: dict[str, dict[str | None, str]] = defaultdict(dict)
        for key in self.saved.tensors:
            found = _KEY.fullmatch(key)
            assert found
            modules[found["module"]][found["part"]] = key
        factored = []
        for wrapped, parts in sorted(modules.items(), key=lambda pair: None not in pair[1]):
            module = wrapped.replace(".base_layer", "")
            if None in parts:
                for weight, first in self._weights(module, self.saved.tensors[parts[None]].shape):
                    self.replace_rows(weight, parts[None], first)
            else:
                self._add_factors(module, parts)
                factored.append(module)
        self._check_targets(factored)
        self._check_whole_modules()

    def _add_factors(self, module: str, parts: dict[str | None, str]) -> None:
        keys = [parts.get(side) or parts.get(f"embedding_{side}") for side in "AB"]
        if not keys[0] or not keys[1]:
            raise self.refusal(f"lacks the factor {'B' if keys[0] else 'A'} for {module}", SAVE_AGAIN)
        if len(parts.keys() - {"magnitude_vector"}) > 2:
            raise self.refusal(f"has other tensors than A and B for {module}")
        A = self.load(keys[0])
        B = self.load(keys[1])
        if A.dim() != 2 or B.dim() != 2 or len(A) != B.shape[1]:
            raise self.refusal(f"has an A and a B for {module} that are not factors of a matrix")
        if "embedding_A" in parts:
            A, B = B.T, A.T
        if stacks := self._stacks(module, len(B), A.shape[1]):
            self._add_to_experts(module, stacks, A, B)
            return
        weights = self._weights(f"{module}.weight", (len(B), A.shape[1]))
        magnitudes = self._magnitudes(module, parts, len(B))
        names = [module, f"{module}.weight"] if self._config.target_parameters else [module]
        rank = self._config.rank(names)
        if rank not in (None, len(A)):
            raise self.refusal(
                f"has factors of rank {len(A)} for {module}, and its config says {rank:.0f}, so its scale is unknown",
                "Restore the adapter_config.json that was saved with it.",
            )
        scale = self._config.scale(names, len(A))
        for weight, first in weights:
            rows = slice(first, first + weight.shape[0])
            self.add_to_rows(weight, A, B[rows], scale, None if magnitudes is None else magnitudes[rows], 0)

    def _magnitudes(self, module: str, parts: dict[str | None, str], rows: int) -> Tensor | None:
        key = parts.get("magnitude_vector")
        if bool(key) != bool(self._config.use_dora):
            fault = "has DoRA's magnitudes without use_dora" if key else "sets use_dora without DoRA's magnitudes"
            raise self.refusal(f"{fault} for {module}", SAVE_AGAIN)
        if key and "embedding_A" in parts:
            raise self.refusal(f"has DoRA on the table {module}")
        if key and self.saved.tensors[key].shape != (rows,):
            raise self.misfit(key, (rows,), self.saved.tensors[key].shape)
        return self.load(key) if key else None

    def _add_to_experts(self, module: str, stacks: list[Weight], A: Tensor, B: Tensor) -> None:
        """Split A [experts · rank, columns] and B [rows, rank · experts] among the stacks' experts."""
        count = stacks[0].matrices
        if len(A) % count:
            raise self.refusal(f"has factors for {module} that are not those of {count} experts")
        A = A.unflatten(0, (count, -1))
        B = B.unflatten(1, (-1, count)).permute(2, 0, 1)
        parameter = f"{module}.{stacks[0].fills[0].rpartition('.')[2]}"
        scale = self._config.scale([parameter, module], A.shape[1])
        alternate = self.base.graph.experts[stacks[0].layer or 0].interleaved and len(stacks) > 1
        for index, weight in enumerate(stacks):
            self.add_to_stack(weight, A, B[:, index::2] if alternate else B.chunk(len(stacks), 1)[index], scale)

    def _weights(self, name: str, shape: tuple[int, ...]) -> list[tuple[Weight, int]]:
        """Return the weights that hold a parameter's rows, each with the parameter's row at which it starts."""
        target = self._names.target(name)
        weights = self.base.filling.get(target.parameter, []) if target else []
        stack = next((weight for weight in weights if weight.stacked and name in weight.sources), None)
        if stack:  # The name is that of one expert's matrix.
            weights = [replace(stack, shape=stack.shape[1:], sources=(name,), published=None)]
        if target and target.converter:  # The name may be that of one of several tensors that Transformers joins.
            named = [weight for weight in weights if bare_name(weight.published or "") == bare_name(target.spelling)]
            weights = named or weights
        joined = weights[0].shape if weights else None
        if len(weights) > 1:
            joined = (sum(weight.shape[0] for weight in weights), *weights[0].shape[1:])
        if joined != shape:
            raise self.misfit(name, joined, shape)
        return [(weight, sum(above.shape[0] for above in weights[:index])) for index, weight in enumerate(weights)]

    def _stacks(self, module: str, rows: int, columns: int) -> list[Weight]:
        """Return the stacks of experts that a module's factors belong to, if any.

        PEFT names the factors of a layer's experts for their module, so only the shape tells the projection.
        """
        target = self._names.target(f"{module}.down_proj")
        routed = [
            experts for experts in self.base.graph.experts.values() if target and experts.down == target.parameter
        ]
        groups = [self.base.filling[name] for experts in routed for name in (experts.up, experts.down)]
        fits = [group for group in groups if (len(group) * group[0].shape[1], group[0].shape[2]) == (rows, columns)]
        if routed and len(fits) != 1 and not module[-1].isdecimal():
            raise self.refusal(f"has factors for {module} in a layout that is not known")
        return fits[0] if fits else []

    def _check_targets(self, factored: list[str]) -> None:
        """Check that the linears which the config targets have factors.

        Only the language model's are looked for: an adapter may have been trained without the towers.
        """
        graph = self.base.graph
        blocks = graph.blocks  # This becomes the adapter's name for them, which its patterns were written for.
        adapted = set()
        for module in factored:
            target = self._names.target(f"{module}.weight")
            if target and target.parameter in graph.linears:
                adapted.add(target.parameter)
                blocks = module.partition(f".{graph.layer_of(target.parameter)}.")[0]

        def module_of(parameter: str) -> str:
            return blocks + parameter.removeprefix(graph.blocks).removesuffix(".weight")

        targeted = [name for name in graph.linears if self._config.targets(module_of(name), graph.layer_of(name) or 0)]
        self.check_complete([module_of(name) for name in targeted], {module_of(name) for name in adapted})

    def _check_whole_modules(self) -> None:
        """Refuse an adapter that lacks an embedding or a head that was trained in full.

        Those are often left out of a save, and the adapter is of no use without them.
        """
        for table in (self.base.graph.embedding, self.base.graph.head):
            module = table.removesuffix(".weight").rpartition(".")[2]
            is_saved = any(weight.sources[0] in self.updates for weight in self.base.filling.get(table, ()))
            if module in (self._config.modules_to_save or ()) and not is_saved:
                raise self.refusal(f"lacks {module}, which its config lists under modules_to_save", SAVE_AGAIN)
