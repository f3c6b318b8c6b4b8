"""Only a runtime that works can find fault with the files."""

from types import SimpleNamespace

import pytest

from bitwright.evaluate.diagnosis import RuntimeFaultError, diagnose
from bitwright.evaluate.stream_logits import STARTED, gpu_share

REJECTED = "llama_model_load: error loading model: check_tensor_dims: tensor 'output.weight' has wrong shape"


@pytest.mark.parametrize(
    ("status", "log", "said"),
    [
        (1, "OSError: libggml.so: cannot open shared object file", "does not run on this machine"),
        (-11, "", "does not run on this machine"),
        (-4, STARTED, "does not run on this machine"),
        (-15, STARTED, "does not run on this machine"),
        (-6, f"{STARTED}\nCUDA error: no kernel image is available", "does not run on this machine"),
        (-9, STARTED, "ran out of memory"),
        (1, f"{STARTED}\nerror loading model: unable to allocate CUDA0 buffer", "ran out of memory"),
        (-6, f"{STARTED}\nterminate called after throwing an instance of 'std::bad_alloc'", "ran out of memory"),
        (1, f"{STARTED}\nRuntimeError: [METAL] Command buffer failed: Insufficient Memory", "ran out of memory"),
        (1, f"{STARTED}\nerror loading model: unknown model architecture: 'new'", "too old"),
        (1, f"{STARTED}\nerror loading model vocabulary: unknown pre-tokenizer type: 'new'", "too old"),
        (1, f"{STARTED}\nAttributeError: libllama.so: undefined symbol: llama_get_memory", "too old"),
        (1, f"{STARTED}\nValueError: Model type new not supported.", "too old"),
    ],
)
def test_a_runtime_that_is_broken_old_or_short_of_memory_says_nothing_of_the_files(status, log, said):
    error = diagnose("it", status, log)
    assert not isinstance(error, RuntimeFaultError) and said in str(error)


@pytest.mark.parametrize(
    ("status", "log", "cause"),
    [
        (1, REJECTED, "wrong shape"),
        (-6, "/build/ggml.c:12: GGML_ASSERT(ggml_can_mul_mat(a, b)) failed", "GGML_ASSERT"),
        (-8, "", "signal 8"),
        (1, "ValueError: Missing 1 parameters: \nlm_head.weight.", "parameters: lm_head.weight"),
        (1, "ValueError: Missing 2 parameters in /home/me/private/out/model.safetensors", "in model.safetensors"),
    ],
)
def test_a_working_runtime_that_stops_finds_fault_unless_it_is_old(status, log, cause):
    error = diagnose("it", status, f"{STARTED}\n{log}")
    assert isinstance(error, RuntimeFaultError) and cause in str(error) and "private" not in str(error)
    assert not isinstance(diagnose("it", status, f"{STARTED}\n{log}", is_old=True), RuntimeFaultError)


def test_vllm_is_given_a_share_of_the_gpu_that_is_free():
    busy = SimpleNamespace(is_available=lambda: True, mem_get_info=lambda: (40, 80))
    assert gpu_share(busy) == {"gpu_memory_utilization": pytest.approx(0.45)}
    assert gpu_share(SimpleNamespace(is_available=lambda: False)) == {}
