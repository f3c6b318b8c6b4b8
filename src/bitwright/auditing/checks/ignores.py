"""Find ignore patterns, which name the modules that stay in float, that catch too much or nothing."""

from bitwright.auditing.results import Finding, finding
from bitwright.codecs.scheme import FLOAT
from bitwright.formats.hf.fusion import served_names
from bitwright.formats.read.config import Rule
from bitwright.formats.read.layout import StoredLayout
from bitwright.formats.read.patterns import BadPatternError, ModuleNames
from bitwright.model.graph.roles import Role, role_of

# Configs name modules as they are in memory, which is not always as they are on disk.
_SPELLINGS = (
    ("model.language_model.", "language_model.model."),
    ("language_model.model.", "model.language_model."),
    ("model.language_model.", "model."),
    ("model.visual.", "visual."),
    (".block_sparse_moe.", ".mlp."),
    ("backbone.", "model."),
)


def check_ignores(layout: StoredLayout) -> list[Finding]:
    """Return the findings on the ignore patterns of a checkpoint's quantization config."""
    declaration = layout.declaration
    if declaration is None:
        return []
    packed = {weight.module for weight in layout.weights.values() if weight.quantized}
    caught = {module: rule for module, rule in layout.rules.items() if rule.scheme == FLOAT and module in packed}
    all_names = None  # They are listed only if they are needed, since a large model has very many.
    idle = []
    invalid = []
    # A pattern for a router, `mlp.gate`, may also catch `mlp.gate_proj`.
    neighbours: dict[str, Rule] = {}
    for rule in (rule for rule in declaration.rules if rule.scheme == FLOAT):
        try:
            matched = declaration.matches(rule, layout.matrices)
            if not matched:
                all_names = all_names or _all_names(layout)
                if not all_names.matching(rule.pattern):
                    idle.append(rule.pattern.text)
        except BadPatternError:
            invalid.append(rule.pattern.text)
            continue
        non_routers = [module for module in matched if role_of(module) is not Role.ROUTER]
        matches_a_router = len(non_routers) < len(matched)
        if matches_a_router and all(module.endswith(("gate_proj", "gate_up_proj")) for module in non_routers):
            neighbours |= {module: rule for module in non_routers if module not in packed}
    anchor = r"Anchor it, as in ^model\.layers\.\d+\.mlp\.gate$."
    return [
        *finding(
            "ignore-too-broad",
            "error",
            caught,
            f"The pattern {next((rule.pattern for rule in caught.values()), '')} tells loaders that these modules are "
            "in float, but they are quantized. Transformers then runs with freshly initialized weights.",
            f"Narrow or remove the pattern. {anchor}",
        ),
        *finding(
            "ignore-too-broad",
            "warning",
            neighbours,
            f"The router pattern {next((rule.pattern for rule in neighbours.values()), '')} also left these in float.",
            f"Quantize again with a narrower pattern. {anchor}",
        ),
        *finding("ignore-invalid", "error", invalid, "These patterns are not regular expressions.", "Correct them."),
        *finding(
            "ignore-matches-nothing",
            "warning",
            [] if layout.checkpoint.missing_shards else idle,
            "These ignore patterns match no module, so what they were meant to protect may have been quantized.",
            "Correct or remove them.",
        ),
    ]


def _all_names(layout: StoredLayout) -> ModuleNames:
    """Return the name of every tensor, module and parent of one, in each spelling. A tied head is a module too."""
    names = {"lm_head", "language_model.lm_head"}
    served = (other for weight in layout.weights.values() for other in served_names(weight.module))
    for name in (*layout.weights, *served):
        while name and name not in names:
            names.add(name)
            name = name.rpartition(".")[0]
    respelled = (name.replace(old, new) for old, new in _SPELLINGS for name in names if old in name)
    return ModuleNames([*names, *respelled])
