"""Ignore patterns that catch too much, or nothing."""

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


def check_ignores(survey: StoredLayout) -> list[Finding]:
    declaration = survey.declaration
    if declaration is None:
        return []
    packed = {weight.module for weight in survey.weights.values() if weight.quantized}
    caught = {module: rule for module, rule in survey.rules.items() if rule.scheme == FLOAT and module in packed}
    everything, idle, invalid = None, [], []
    neighbours: dict[str, Rule] = {}
    for rule in (rule for rule in declaration.rules if rule.scheme == FLOAT):
        try:
            matched = declaration.matches(rule, survey.matrices)
            if not matched:
                everything = everything or _all_names(survey)
                idle += [] if everything.matching(rule.pattern) else [rule.pattern.text]
        except BadPatternError:
            invalid.append(rule.pattern.text)
            continue
        spared = [module for module in matched if role_of(module) is not Role.ROUTER]
        if len(spared) < len(matched) and all(module.endswith(("gate_proj", "gate_up_proj")) for module in spared):
            neighbours |= {module: rule for module in spared if module not in packed}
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
            [] if survey.checkpoint.missing_shards else idle,
            "These ignore patterns match no module, so what they were meant to protect may have been quantized.",
            "Correct or remove them.",
        ),
    ]


def _all_names(survey: StoredLayout) -> ModuleNames:
    """Every tensor, module and parent of one. A tied head is a module too, though it stores nothing."""
    names = {"lm_head", "language_model.lm_head"}
    served = (other for weight in survey.weights.values() for other in served_names(weight.module))
    for name in (*survey.weights, *served):
        while name and name not in names:
            names.add(name)
            name = name.rpartition(".")[0]
    return ModuleNames([*names, *(name.replace(old, new) for old, new in _SPELLINGS for name in names if old in name)])
