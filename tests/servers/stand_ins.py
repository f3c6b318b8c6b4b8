"""Decode and multiply, where vLLM has no kernel for a CPU. This runs in vLLM's environment, and uses nothing of ours.

vLLM still reads the config, picks each layer's scheme, makes its parameters and loads them. Activations are rounded
by the compressed-tensors library.
"""

import importlib
import re
from types import SimpleNamespace

import torch
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from vllm import _custom_ops as ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, apply_moe_activation
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as served
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding as embedding
from vllm.model_executor.layers.quantization.inc.schemes import inc_wna16_linear, inc_wna16_scheme
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.platforms import PlatformEnum

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PACKAGE = served.__package__
_SCHEMES = ("w8a8_fp8", "w8a8_int8", "w8a16_fp8", "w4a4_mxfp4", "w4a4_nvfp4", "wNa16")
_EXPERTS = ("wna16", "w8a8_fp8", "w8a8_int8", "w8a8_mxfp8", "w4a4_nvfp4")


class Absent:
    """Stands where a kernel would be."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: None

    @staticmethod
    def is_monolithic():
        return False


def unpack(words, bits):
    stream = words.contiguous().view(torch.uint8)[..., None] >> torch.arange(8) & 1
    return (stream.flatten(-2).unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def decode(layer, prefix, stated):
    """The loaded parameters of a linear, or of experts, as floats [..., rows, columns]."""
    loaded = {
        name.removeprefix(prefix): value.data for name, value in layer.named_parameters() if name.startswith(prefix)
    }
    if "qweight" in loaded:
        codes, scales = unpack(loaded["qweight"].mT, stated.num_bits) - 2 ** (stated.num_bits - 1), loaded["scales"].mT
        return codes * scales.float().repeat_interleave(stated.group_size, -1)
    if "weight_packed" not in loaded:
        values = loaded["weight"].float()
    elif stated.type == "float":
        values = E2M1[unpack(loaded["weight_packed"], 4)]
    else:
        values = unpack(loaded["weight_packed"], stated.num_bits) - 2 ** (stated.num_bits - 1)
    scales = loaded["weight_scale"]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if (g := loaded.get("weight_global_scale")) is not None:
        scales = scales / shared(g, values.dim() == 3)[..., None, None]
    high, wide = stated.block_structure or (1, values.shape[-1] // scales.shape[-1])
    return values * scales.repeat_interleave(high, -2).repeat_interleave(wide, -1)[..., : values.shape[-2], :]


def shared(scales, stacked):
    """vLLM takes one scale for a fused set, and for an expert's gate and up."""
    scales = scales.view(len(scales), -1) if stacked else scales.flatten()
    assert (scales == scales[..., :1]).all(), "the parts of a fused linear have different global scales"
    return scales[..., 0]


def rounded(x, stated, g):
    if stated is None:
        return x
    if stated.type == "int":  # the library's scale is not quite that of vLLM's kernels
        codes, scales, _ = ops.scaled_int8_quant(x.contiguous())
        return codes * scales
    x = x.float()[None]
    scale, zero = compute_dynamic_scales_and_zp(x, stated, None, g)
    return fake_quantize(x, scale, zero, stated, global_scale=g)[0]


def _or_absent(choose, absent):
    def attempt(*args, **kwargs):
        try:
            return choose(*args, **kwargs)
        except (ValueError, NotImplementedError, KeyError):
            return absent

    return attempt


def _linear(method, layer, weights, inputs):
    def process(layer):
        layer.decoded = decode(layer, "", weights)

    def apply(layer, x, bias=None):
        g = shared(layer.input_global_scale.data, False) if hasattr(layer, "input_global_scale") else None
        y = rounded(x.flatten(0, -2), inputs, g).float() @ layer.decoded.T
        return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], -1)

    method.process_weights_after_loading, method.apply, layer.stood_in = process, apply, True


def _experts(method, layer, weights, inputs):
    def process(layer):
        layer.decoded = {prefix: decode(layer, prefix, weights) for prefix in ("w13_", "w2_")}

    def product(prefix, expert, x):
        g, bias = (getattr(layer, prefix + name, None) for name in ("input_global_scale", "bias"))
        g = shared(g.data, True)[expert] if inputs and g is not None else None
        y = rounded(x, inputs, g).float() @ layer.decoded[prefix][expert].T
        return (y if bias is None else y + bias[expert]).to(x.dtype)

    def apply(layer, x, topk_weights, topk_ids, **_):
        result, early = torch.zeros(x.shape), layer.apply_router_weight_on_input
        settings = ApplyMoEActivationConfig(clamp_limit=layer.swiglu_limit)
        for expert in topk_ids.unique().tolist():
            tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
            share, inner = topk_weights[tokens, slots, None], x.new_empty(len(tokens), layer.decoded["w2_"].shape[-1])
            wide = product("w13_", expert, (x[tokens] * share).to(x.dtype) if early else x[tokens])
            apply_moe_activation(layer.activation, inner, wide, activation_config=settings)
            result.index_add_(0, tokens, product("w2_", expert, inner).float() * (1 if early else share))
        return result.to(x.dtype)

    method.process_weights_after_loading, method.apply, layer.stood_in = process, apply, True
    method.experts_cls, method.get_fused_moe_quant_config = Absent, lambda layer: None


def _after_creating(kind, stated_of):
    """Only then has a method chosen its kernel."""
    create = kind.create_weights

    def create_weights(self, layer, *args, **kwargs):
        create(self, layer, *args, **kwargs)
        chosen = vars(getattr(layer, "scheme", self)).values()
        if hasattr(layer, "w2_weight_scale") or hasattr(layer, "w2_scales"):
            _experts(self, layer, *stated_of(self, layer))
        elif any(isinstance(kernel, Absent) for kernel in chosen):
            _linear(self, layer, *stated_of(self, layer))

    kind.create_weights = create_weights


def _choosers(module, pattern, absent):
    for name in filter(re.compile(pattern).fullmatch, dir(module)):
        setattr(module, name, _or_absent(getattr(module, name), absent))


def install():
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
    if not torch.cpu.get_capabilities().get("avx512_vnni"):  # one kernel is not built for AVX2, and the other overflows
        linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = linear._POSSIBLE_INT8_KERNELS[PlatformEnum.CPU] = []
    look_up = served.CompressedTensorsConfig.get_scheme_dict

    def get_scheme_dict(self, layer, layer_name=None):
        found = look_up(self, layer, layer_name)
        if layer is not None:
            layer.stated = found and (found["weights"], found["input_activations"])
        return found

    served.CompressedTensorsConfig.get_scheme_dict = get_scheme_dict
    for name in (*_SCHEMES, "w8a8_mxfp8"):
        module = importlib.import_module(f"{_PACKAGE}.schemes.compressed_tensors_{name}")
        _choosers(module, r"init_\w+_kernel", Absent())
        _choosers(module, "choose_mp_linear_kernel", Absent)
    _after_creating(served.CompressedTensorsLinearMethod, lambda _, layer: layer.stated)
    for name in (*_EXPERTS, "w4a4_mxfp4"):
        module = importlib.import_module(f"{_PACKAGE}.compressed_tensors_moe.compressed_tensors_moe_{name}")
        for chooser in filter(re.compile(r"select_\w+_backend").fullmatch, dir(module)):
            setattr(module, chooser, lambda *args, **kwargs: (None, Absent))
        for kind in (value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__):
            if isinstance(kind, type):
                _after_creating(kind, lambda _, layer: layer.stated)

    def gather(ids, words, scales, hidden, bits):
        return (unpack(words[ids], bits) - 2 ** (bits - 1)) * scales[ids].repeat_interleave(hidden // len(scales.T), 1)

    embedding._dequant_gather_triton = gather
    _install_for_autoround()


def _install_for_autoround():
    """As on a GPU that takes the Marlin path."""

    def stated_of(method, _):
        config = method.quant_config
        return SimpleNamespace(num_bits=config.weight_bits, group_size=config.group_size), None

    inc_wna16_scheme.current_platform = SimpleNamespace(is_xpu=bool, is_cpu=bool, is_cuda=bool)
    inc_wna16_linear.check_marlin_supported = marlin_utils.check_moe_marlin_supports_layer = lambda *_, **__: True
    auto_gptq.verify_marlin_supported = lambda *args, **kwargs: None
    auto_gptq.select_wna16_moe_backend = lambda *args, **kwargs: (None, Absent)
    _choosers(auto_gptq, "choose_mp_linear_kernel", Absent)
    for kind in (auto_gptq.AutoGPTQLinearMethod, auto_gptq.AutoGPTQMoEMethod):
        _after_creating(kind, stated_of)
