"""Find the flags and the limits under which llama.cpp treats positions as a GGUF's source does.

It departs from Transformers in sliding windows, in its choice of LongRoPE's factors, and in YaRN's betas.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.config import CONFIG_KEY
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.rope import YARN_BETAS, global_rope, sliding_window, yarn_betas
from bitwright.model.graph.meta_model import resolve_config
from bitwright.textfiles import parse_json_object

#: The tensor by which llama.cpp knows a model with LongRoPE.
LONG_FACTORS = "rope_factors_long.weight"

#: These architectures take YaRN's betas from the file. The others take them only from the command line.
_READS_BETAS = ("grok", "k2-horizon", "laguna", "mistral3")
#: These have a key for their sliding window, and llama.cpp disregards it.
_DISREGARDS_WINDOW = ("phi3",)
#: llama.cpp rounds the size of a context up to a multiple of this.
_CONTEXT_STEP = 256


class RunSettings(NamedTuple):
    """llama.cpp must be told these settings, or kept within them, to compute the same function as Transformers."""

    #: A sliding window that llama.cpp ignores. It is right only on texts of up to so many tokens.
    window: int | None = None
    #: The largest context in which llama.cpp takes LongRoPE's short factors, as Transformers does for texts that fit.
    short_context: int | None = None
    #: YaRN's `beta_fast` and `beta_slow`, where llama.cpp would use others.
    yarn_betas: tuple[float, float] | None = None

    @property
    def yarn_flags(self) -> tuple[str, ...]:
        """These flags give llama.cpp the model's betas, if it needs them."""
        if self.yarn_betas is None:
            return ()
        fast, slow = self.yarn_betas
        return "--yarn-beta-fast", str(fast), "--yarn-beta-slow", str(slow)

    @property
    def context(self) -> int | None:
        """This is the context to ask for. A window alone needs none, since the file's context length ends there."""
        if self.short_context and self.window:
            return min(self.short_context, self.window)
        return self.short_context

    @property
    def context_flags(self) -> tuple[str, ...]:
        """These flags ask llama.cpp for that context, if there is one."""
        return ("-c", str(self.context)) if self.context else ()


def run_settings(model: GgufModel) -> RunSettings:
    """Return the settings that a file needs, from its metadata and, in Bitwright's files, the config that it keeps."""
    config = None
    kept = model.get(CONFIG_KEY)
    if isinstance(kept, str):
        with suppress(BitwrightError):  # The metadata alone then decides, as for another tool's file.
            config = resolve_config(parse_json_object(kept.encode(), CONFIG_KEY))
    metadata = {key: field.value for key, field in model.fields.items()}
    return settings_for(model.architecture, metadata, config, has_long_factors=LONG_FACTORS in model.tensors)


def settings_for(
    architecture: str, metadata: Mapping[str, Any], config: Any | None, *, has_long_factors: bool
) -> RunSettings:
    """Return the settings for a file with this metadata, whose source has Transformers' `config`."""

    def stated(key: str) -> Any:
        return metadata.get(f"{architecture}.{key}")

    rope = global_rope(config) if config else {}
    follows_window = stated("attention.sliding_window") and architecture not in _DISREGARDS_WINDOW
    window = sliding_window(config) if config and not follows_window else None

    short_context = None
    if has_long_factors and (not rope or rope.get("short_factor") != rope.get("long_factor")):
        short_context = rope.get("original_max_position_embeddings") or stated("rope.scaling.original_context_length")

    betas = None
    if stated("rope.scaling.type") == "yarn" and architecture not in _READS_BETAS:
        in_file = {key: stated(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow")}
        betas = yarn_betas(rope or in_file)
    return RunSettings(window, short_context, None if betas == YARN_BETAS else betas)


def limiting_keys(architecture: str, settings: RunSettings) -> dict[str, int]:
    """Return the metadata that keeps runtimes within the window, and lets `-c` reach LongRoPE's short factors."""
    keys = {}
    if settings.window:
        keys[f"{architecture}.context_length"] = settings.window
    if length := settings.short_context:
        keys[f"{architecture}.rope.scaling.original_context_length"] = length + -length % _CONTEXT_STEP
    return keys
