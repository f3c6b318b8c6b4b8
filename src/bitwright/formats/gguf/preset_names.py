"""The names of llama.cpp's presets. This module needs no torch."""

from bitwright.errors import BitwrightError

FLOATS = ("BF16", "F16", "F32")
#: The presets that people choose a size by, each with its main type.
USUAL = {
    **{name: name for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS")},
    **{"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "Q2_K": "Q2_K", "Q2_K_S": "Q2_K", "IQ3_XXS": "IQ3_XXS"},
    **dict.fromkeys(("IQ3_XS", "IQ3_S", "IQ3_M"), "IQ3_S"),
    **dict.fromkeys(("Q3_K_S", "Q3_K_M", "Q3_K_L"), "Q3_K"),
    **{"IQ4_XS": "IQ4_XS", "Q4_K_S": "Q4_K", "Q4_K_M": "Q4_K", "Q5_K_S": "Q5_K", "Q5_K_M": "Q5_K"},
    **{"Q6_K": "Q6_K", "Q8_0": "Q8_0"},
}
#: All presets, each with its main type.
PRESETS = {
    **USUAL,
    **{name: name for name in ("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *FLOATS)},
    "MXFP4_MOE": "Q8_0",
}

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def is_preset(name: str) -> bool:
    """Return whether a name is that of a preset, in any letter case."""
    return name.upper() in PRESETS or name.upper() in _ALIASES


def check_preset(preset: str) -> str:
    """Return a preset's name as llama.cpp spells it, or refuse an unknown one."""
    name = _ALIASES.get(str(preset).upper(), str(preset).upper())
    if name not in PRESETS:
        raise BitwrightError(
            f"{preset!r} is not one of llama.cpp's presets. Use --like with one of: {', '.join(PRESETS)}."
        )
    return name
