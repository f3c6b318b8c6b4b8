"""What a config says about its quantization, whichever tool wrote it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.read.patterns import BadPatternError, ModuleNames, Pattern
from bitwright.model.graph.roles import Role, role_of

#: The group of a scheme with one scale for a whole row.
WHOLE_ROW = -1

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")


class DeclaredInputs(NamedTuple):
    """How a linear's inputs are rounded, in the terms of `Activations`."""

    values: str
    scales: Literal["float", "mx", "nvfp4", "static"] = "float"
    group: int = 0
    symmetric: bool = True

    @property
    def is_calibrated(self) -> bool:
        """Whether the checkpoint must store a scale for the inputs."""
        return self.scales in ("nvfp4", "static")

    def __str__(self) -> str:
        per = "one stored scale" if self.scales == "static" else f"a scale for each {self.group or 'token'}"
        return f"{self.values.upper()} with {per}"


#: Each `quant_algo` of NVIDIA's Model Optimizer: its weights and its inputs.
_MODELOPT = {
    "FP8": (Scheme(8, WHOLE_ROW), DeclaredInputs("e4m3", "static")),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme(8, WHOLE_ROW), DeclaredInputs("e4m3")),
    "FP8_PB_WO": (Scheme(8, WHOLE_ROW), DeclaredInputs("e4m3", group=128)),
    "MXFP8": (Scheme(8, 32), DeclaredInputs("e4m3", "mx", 32)),
    "NVFP4": (Scheme(4, 16), DeclaredInputs("e2m1", "nvfp4", 16)),
    "W4A16_NVFP4": (Scheme(4, 16), None),
    "W8A8_SQ_PER_CHANNEL": (Scheme(8, WHOLE_ROW), DeclaredInputs("int8", "static")),
}


@dataclass(frozen=True)
class Rule:
    """The scheme that a config gives to the modules that match a pattern."""

    pattern: Pattern
    #: FLOAT for an ignore pattern.
    scheme: Scheme
    inputs: DeclaredInputs | None = None


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's declared quantization, in one form for all tools."""

    #: `mlx`, or the config's `quant_method`.
    method: str
    #: For the linears that no rule names. None where the config does not say.
    default: Scheme | None
    #: In order of precedence.
    rules: list[Rule] = field(default_factory=list)
    #: The default holds only for names that start with one of these.
    scope: tuple[str, ...] = ("",)
    settings: dict[str, Any] = field(default_factory=dict)
    #: Whether loaders take the bits of a module that no rule names from its shapes, as JANG's do.
    guesses: bool = False
    #: How the inputs are rounded for the quantized linears that no rule names.
    inputs: DeclaredInputs | None = None

    @property
    def fp8_cache(self) -> bool:
        """Whether the KV cache is declared to be in FP8."""
        stated = mapping(self.settings.get("kv_cache_scheme"))
        named = (str(self.settings.get(key)).upper() for key in ("kv_cache_scheme", "kv_cache_quant_algo"))
        return (stated.get("type"), stated.get("num_bits")) == ("float", 8) or "FP8" in named

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that share an FP8 scale, for each size that is declared."""
        stated = [self.settings.get("weight_block_size")]
        for group in mapping(self.settings.get("config_groups")).values():
            stated.append(mapping(mapping(group).get("weights")).get("block_structure"))
        pairs = [size for size in stated if isinstance(size, list) and len(size) == 2]
        return [(high, wide) for high, wide in pairs if type(high) is type(wide) is int and min(high, wide) > 0]

    def matches(self, rule: Rule, names: ModuleNames) -> list[str]:
        """Return the modules that a rule matches.

        To AutoRound's loader, a key that names a linear is exact, and every other key is a regex.
        """
        text = rule.pattern.text
        exact = self.method == "auto-round" and text in names and role_of(text) is not Role.ROUTER
        return [text] if exact else names.matching(rule.pattern)

    def resolve(self, names: ModuleNames) -> dict[str, Rule]:
        """Return the governing rule of each module that has one. A module's own name beats a pattern."""
        governing: dict[str, Rule] = {}
        for rule in sorted(self.rules, key=lambda rule: rule.pattern.text not in names):
            try:
                governing |= {name: rule for name in self.matches(rule, names) if name not in governing}
            except BadPatternError:
                continue
        return governing


def block_of(shape: Sequence[int], grid: Sequence[int], blocks: Iterable[tuple[int, int]]) -> tuple[int, int] | None:
    """Return the first block size that cuts a matrix into this grid of scales. Blocks at the edges may be smaller."""
    for block in blocks:
        counts = [-(-length // size) for length, size in zip(shape[-2:], block, strict=False)]
        if counts == list(grid[-2:]):
            return block
    return None


def declaration_of(
    config: dict[str, Any], jang: dict[str, Any] | None, modelopt: Any = None
) -> QuantizationConfig | None:
    """Return a config's quantization, if any. `jang` and `modelopt` are those tools' files beside it."""
    text = mapping(config.get("text_config"))
    mlx = mapping(config.get("quantization"))
    block = mapping(
        config.get("quantization_config") or config.get("compression_config") or text.get("quantization_config")
    )
    if jang:
        stated = mapping(jang.get("quantization"))
        group = {"group_size": stated["block_size"]} if "block_size" in stated else {}
        return replace(_mlx(mapping(stated.get("tensor_quantization_manifest")) | mlx | group), guesses=True)
    if "bits" in mlx or ("bits" in block and "quant_method" not in block):
        return _mlx(mlx or block)
    if not block and mapping(modelopt):
        return _modelopt(modelopt)
    return declaration_in(block) if block else None


def declaration_in(block: dict[str, Any]) -> QuantizationConfig:
    """Read a `quantization_config` object."""
    method = str(block.get("quant_method", "unknown")).lower().replace("auto_round", "auto-round")
    method = method.removeprefix("intel/")
    if method == "auto-round":
        return _auto_round(block)
    if method == "compressed-tensors":
        return _compressed_tensors(block)
    if method.startswith("modelopt") or (method == "unknown" and "quant_algo" in block):
        return _modelopt(block)
    default = _scheme(block, None) if method in ("gptq", "awq") else None
    rules = [
        Rule(Pattern(text, "within" if method == "awq" else "parts"), FLOAT)
        for key in _SKIP_LISTS
        for text in _strings(block.get(key))
    ]
    rules += [
        Rule(Pattern(text, "glob"), FLOAT) for key in ("exclude_modules", "ignore") for text in _strings(block.get(key))
    ]
    for key, entry in mapping(block.get("dynamic")).items():
        scheme = FLOAT if key.startswith("-:") else _scheme(mapping(entry), default)
        if scheme:
            rules.append(Rule(Pattern(key.removeprefix("-:").removeprefix("+:"), "start"), scheme))
    declared = QuantizationConfig(method, default, rules, settings=block)
    by_blocks = DeclaredInputs("e4m3", group=declared.blocks[0][1] if declared.blocks else 0)
    fp8 = DeclaredInputs("e4m3", "static") if block.get("activation_scheme") == "static" else by_blocks
    return replace(declared, inputs={"fp8": fp8, "fbgemm_fp8": fp8, "mxfp8": _MODELOPT["MXFP8"][1]}.get(method))


def mapping(value: Any) -> dict[str, Any]:
    """Return a part of a stranger's JSON if it is an object, as it should be, and an empty one otherwise."""
    return value if isinstance(value, dict) else {}


def _strings(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _scheme(entry: dict[str, Any], inherited: Scheme | None, bits_key: str = "bits") -> Scheme | None:
    bits = entry.get(bits_key, inherited.bits if inherited else None)
    group = entry.get("group_size", inherited.group if inherited else None)
    if type(bits) is not int or bits < 1:
        return None
    return FLOAT if bits >= 16 else Scheme(bits, group if type(group) is int and group > 0 else WHOLE_ROW)


def _mlx(block: dict[str, Any]) -> QuantizationConfig:
    """Read MLX's `quantization`, in which a module's entry inherits only MLX's own defaults, and not the top level."""
    defaults = Scheme(4, 64)
    rules = []
    for name, entry in block.items():
        scheme = FLOAT if entry is False else None
        if isinstance(entry, dict):
            scheme = _scheme(entry, defaults)
        if scheme:
            rules.append(Rule(Pattern(name, "exact"), scheme))
    return QuantizationConfig("mlx", _scheme(block, defaults), rules, settings=block)


def _auto_round(block: dict[str, Any]) -> QuantizationConfig:
    default = _scheme(block, None)
    rules = []
    for key, entry in mapping(block.get("extra_config")).items():
        if scheme := _scheme(mapping(entry), default):
            rules.append(Rule(Pattern(key, "search"), scheme))
    blocks = block.get("block_name_to_quantize")
    names = blocks.split(",") if isinstance(blocks, str) else _strings(blocks)
    scope = tuple(name.strip() for name in names)
    return QuantizationConfig("auto-round", default, rules, scope or ("",), block)


def _compressed_tensors(block: dict[str, Any]) -> QuantizationConfig:
    def named(targets: Any, scheme: Scheme, inputs: DeclaredInputs | None = None) -> list[Rule]:
        """Return a rule for each target that is not the name of a class, such as `Linear`."""
        return [
            Rule(Pattern(text[3:], "start") if text.startswith("re:") else Pattern(text, "exact"), scheme, inputs)
            for text in _strings(targets)
            if not (text[:1].isupper() and "." not in text)
        ]

    default = None
    default_inputs = None
    rules = named(block.get("ignore"), FLOAT)
    for group in map(mapping, mapping(block.get("config_groups")).values()):
        if scheme := _scheme(mapping(group.get("weights")), None, "num_bits"):
            targets = _strings(group.get("targets"))
            inputs = _inputs(mapping(group.get("input_activations")))
            if "Embedding" in targets:
                targets.append(r"re:.*embed_tokens$")
            rules += named(targets, scheme, inputs)
            if "Linear" in targets:
                default = scheme
                default_inputs = inputs
    return QuantizationConfig("compressed-tensors", default, rules, settings=block, inputs=default_inputs)


def _inputs(stated: dict[str, Any]) -> DeclaredInputs | None:
    """Read the `input_activations` of a group in compressed-tensors."""
    scheme = _scheme(stated, None, "num_bits")
    if not scheme or scheme == FLOAT:
        return None
    group = max(0, scheme.group)
    floats = stated.get("type") == "float"
    values = {4: "e2m1", 8: "e4m3"}.get(scheme.bits, f"fp{scheme.bits}") if floats else f"int{scheme.bits}"
    if stated.get("strategy") == "tensor_group":
        return DeclaredInputs(values, "nvfp4", group)
    if floats and (group == 32 or "uint8" in str(stated.get("scale_dtype"))):
        return DeclaredInputs(values, "mx", group)
    return DeclaredInputs(
        values, "float" if stated.get("dynamic") else "static", group, stated.get("symmetric") is not False
    )


def _modelopt(block: dict[str, Any]) -> QuantizationConfig:
    block = mapping(block.get("quantization")) or block
    excluded = (text for key in ("exclude_modules", "ignore") for text in _strings(block.get(key)))
    rules = [Rule(Pattern(text, "glob"), FLOAT) for text in excluded]
    for module, entry in mapping(block.get("quantized_layers")).items():
        if known := _MODELOPT.get(str(mapping(entry).get("quant_algo")).upper()):
            rules.append(Rule(Pattern(module, "parts"), *known))
    default, inputs = _MODELOPT.get(str(block.get("quant_algo")).upper(), (None, None))
    return QuantizationConfig("modelopt", default, rules, settings=block, inputs=inputs)
