"""SGLang's own code for choosing a layer's scheme, with a blank in place of every module that needs a GPU."""

import importlib
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

ROOT = Path(os.environ.get("SGLANG_SOURCE") or Path(sys.prefix, "sglang"))
_QUANTIZATION = "sglang.srt.layers.quantization"
_REAL = ("auto_round", "base_config", "utils", "compressed_tensors.compressed_tensors", "compressed_tensors.utils")
#: This one checks the config as it is made.
_INTEGER_EXPERTS = "compressed_tensors.schemes.compressed_tensors_wNa16_moe"


class _Kernel:
    def __init__(self, *args, **kwargs):
        pass

    @classmethod
    def get_min_capability(cls):
        return 0


class _Blank(ModuleType):
    """Its classes are empty, and its functions say no."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = type(name, (_Kernel,), {}) if name[0].isupper() else MagicMock(return_value=False)
        setattr(self, name, value)
        return value


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name in (f"{_QUANTIZATION}.{real}" for real in (*_REAL, _INTEGER_EXPERTS)):
            return spec_from_file_location(name, ROOT / f"{name.replace('.', '/')}.py")
        return (
            ModuleSpec(name, self, is_package=True)
            if name.startswith(("sglang.", "sgl_")) or name == "sglang"
            else None
        )

    def create_module(self, spec):
        return _Blank(spec.name)

    def exec_module(self, module):
        pass


@cache
def _configs():
    sys.meta_path.insert(0, _Finder())
    schemes = importlib.import_module(f"{_QUANTIZATION}.compressed_tensors.schemes")
    schemes.WNA16_SUPPORTED_BITS = [4, 8]
    experts = importlib.import_module(f"{_QUANTIZATION}.{_INTEGER_EXPERTS}")
    schemes.CompressedTensorsWNA16MoE = experts.CompressedTensorsWNA16MoE
    for name in ("moe", "quantization.fp4_utils"):
        module = importlib.import_module(f"sglang.srt.layers.{name}")
        backend = MagicMock(**{f"is_{kind}.return_value": False for kind in ("marlin", "triton", "flashinfer_trtllm")})
        module.get_moe_runner_backend = module.get_fp4_gemm_runner_backend = lambda backend=backend: backend
    compressed = importlib.import_module(f"{_QUANTIZATION}.compressed_tensors.compressed_tensors")
    compressed.get_platform = lambda: MagicMock(is_sm100=False)
    compressed.CompressedTensorsConfig._check_scheme_supported = lambda *args, **kwargs: True
    return compressed.CompressedTensorsConfig, importlib.import_module(f"{_QUANTIZATION}.auto_round").AutoRoundConfig


def config_of(block):
    """With no mapping of fused names, as for its Llama, which leaves it the least to go by."""
    return _configs()[block["quant_method"] == "auto-round"].from_config(block)


def scheme_of(config, name):
    """Bits, type and group of a linear or a layer's experts, or None for float. Raises where it has no kernel."""
    experts = name.endswith(".experts")
    layer = type("FusedMoE" if experts else "ColumnParallelLinear", (), {})()
    if config.get_name() == "auto-round":
        bits, group, _ = config.get_layer_config(layer, name)
        return (bits, "int", group) if bits < 16 else None
    (config.get_moe_scheme if experts else config.get_linear_scheme)(layer, name)
    found = config._get_moe_scheme_dict(layer, name) if experts else config.get_scheme_dict(layer, name)
    weights = found and found["weights"]
    return weights and (weights.num_bits, weights.type, weights.group_size or (weights.block_structure or [0])[0])
