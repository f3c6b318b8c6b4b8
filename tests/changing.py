"""Change each setting of a config in turn, and see whether the real runtime follows Transformers.

`python tests/changing.py FORMAT FAMILY...` tries every change, and prints those that it does not follow.
"""

import copy
import json
import re
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx
import tiny
import torch
from loaders import mlx_logits, vlm_logits
from mlx_lm.utils import MODEL_REMAPPING
from transformers import logging
from transformers.core_model_loading import revert_weight_conversion

from bitwright import BitwrightError
from bitwright.formats.float_copy import write_float
from bitwright.formats.gguf.format import GgufTwin
from bitwright.formats.mlx.format import Mlx
from bitwright.formats.options import Options
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.trial import SavedTensors, median_error, run_in

LIMIT = 3e-3
IDS = tiny.IDS[:1]
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = {"rope_type": "longrope", "original_max_position_embeddings": 256}
ROPES = {
    "theta": {"rope_theta": 500.0},
    "partial": {"partial_rotary_factor": 0.75},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "longrope": _LONG,
    "yarn": _YARN,
    "yarn attention_factor": _YARN | {"attention_factor": 0.8},
    "yarn mscale": _YARN | {"mscale": 2.0},
    "yarn mscale_all_dim": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "yarn betas": _YARN | {"beta_fast": 2.0, "beta_slow": 0.25},
    "yarn truncate": _YARN | {"truncate": False},
    "yarn no_factor": _YARN | {"factor": None},
}
#: Settings of training and of the interface, and the sizes that every test changes.
_SKIPPED = r"^_|output_|return_dict|label|problem|architectures|dtype|version|model_type|token_id|use_cache|drop|init"
_SKIPPED += r"|^topk_group|^n_group$|loss|is_encoder|feed_forward$|pretraining|jitter|rope_parameters"
_SKIPPED += r"|^(vocab|hidden)_size|num_hidden_layers"


def changes(config):
    """Return the changes to try on a language model's config: for each label, the settings to replace."""
    found = {"nothing": {}}
    for key, value in config.to_dict().items():
        if not re.search(_SKIPPED, key):
            found |= {f"{key}={other}": {key: other} for other in _other_values(key, value)}
    if hasattr(config, "use_sliding_window"):
        found["window"] = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    return found | _rope_changes(config)


def _rope_changes(config):
    """Return each of ROPES as a change, for each kind of layer that has rotary settings of its own."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not rope:
        return {}
    settings = config.to_dict()
    head_dim = settings.get("head_dim") or config.hidden_size // config.num_attention_heads
    # Transformers scales no rotary embedding whose head_dim is None.
    stated = {} if settings.get("head_dim", 1) else {"head_dim": head_dim}
    layer_kinds = [None] if "rope_type" in rope else [kind for kind in rope if rope[kind]]
    found = {}
    for kind in layer_kinds:
        kept = {key: value for key, value in rope.get(kind, rope).items() if re.search("theta|partial|mrope", key)}
        for label, change in ROPES.items():
            changed = kept | {"rope_type": "default"} | change
            longer = {}
            if label == "longrope":
                pairs = int(head_dim * changed.get("partial_rotary_factor", 1)) // 2
                changed |= {"short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs}
                longer = {"max_position_embeddings": 1024}
            parameters = rope | {kind: changed} if kind else changed
            found[f"{kind or 'rope'} {label}"] = {"rope_parameters": parameters} | stated | longer
    return found


def _other_values(key, value):
    """Return the values to try in place of a setting's."""
    if isinstance(value, bool):
        return [not value]
    if key.endswith("sliding_window"):
        return [4]
    if key == "head_dim":
        return [2 * (value or 16)]
    if isinstance(value, float):
        if "eps" in key:
            return [0.1]
        if "capping" in key:
            return [1.5, None]
        return [1.5] if "limit" in key else [value / 2 or 0.5]
    if isinstance(value, int):
        others = [2 * value or 1]
        if value == 1:
            others.append(0)
        if "lora" in key:
            others.append(None)
        return others
    if isinstance(value, str):
        return ["relu"] if "act" in key else []
    if isinstance(value, list):
        return [value[::-1]] if value != value[::-1] and "limit" not in key else []
    return [1.5, 2, True] if value is None else []


@torch.no_grad()
def outcome(to, configure, settings, folder):
    """Run one changed model in the runtime, and return a verdict and its details.

    The verdict is "invalid" if Transformers does not run the model, "refused" if Bitwright does not write it, and
    "fails" if the runtime does not load it. A runtime that follows Transformers gets "agrees", or "needless" if a
    notice said otherwise. One that departs gets "notice" if a notice said so, and "wrong" if none did.
    """
    try:
        model = tiny.randomized(configure(**copy.deepcopy(settings))).eval()
        model.set_experts_implementation("eager")
        expected = model(IDS, use_cache=False).logits
        assert expected.isfinite().all()
    except Exception as error:  # noqa: BLE001 - whatever Transformers raises
        return "invalid", repr(error)
    ties = model.all_tied_weights_keys
    values = revert_weight_conversion(model, {k: v for k, v in model.state_dict().items() if k not in ties})
    try:
        weights = Weights(SavedTensors(json.loads(model.config.to_json_string()), values))
        target = {"mlx": Mlx, "gguf": GgufTwin}[to](weights.inventory, Options())
        write_float(target, weights, folder)
    except BitwrightError as error:
        return "refused", str(error)
    try:
        if to == "gguf":
            ids, found = run_in(target.runtimes()[0], folder)
            expected = model(ids[None], use_cache=False).logits
        else:
            found = _mlx(target, folder)[0, :-1]
    except Exception as error:  # noqa: BLE001 - whatever the runtime raises
        return "fails", repr(error)
    error = median_error(found[-12:], expected[0, -13:-1])
    told = target.has_mismatch or any(int(n) < IDS.shape[1] for n in re.findall(r"beyond (\d+)", str(target.notices)))
    if error < LIMIT:
        return "needless" if told else "agrees", f"{error:.3f}"
    return "notice" if told else "wrong", f"{error:.3f}"


def _mlx(target, folder):
    mx.disable_compile()
    kind = target.graph.model_type.removesuffix("_text" if "qwen" in target.graph.model_type else "")
    in_lm = find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind)}") and "Load it with" not in str(target.notices)
    return (mlx_logits if in_lm and not target.inventory.has_towers else vlm_logits)(folder, IDS)


def outcomes(to, configure, pattern=""):
    """Yield the label and the `outcome` of each change whose label matches the pattern."""
    for label, change in changes(configure().get_text_config()).items():
        if re.search(pattern, label):
            with tempfile.TemporaryDirectory() as folder:
                yield label, *outcome(to, configure, change, Path(folder))


if __name__ == "__main__":
    logging.set_verbosity(logging.CRITICAL)
    for name in sys.argv[2:]:
        for label, word, details in outcomes(sys.argv[1], partial(tiny.configured, name)):
            if word not in ("agrees", "invalid"):
                print(name, label, word, " ".join(details.split())[:200], sep=" | ", flush=True)
