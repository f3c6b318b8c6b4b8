"""The runtime is the judge: files that are close to the source in it pass, even if our own decoding of them is off."""

from dataclasses import replace

import pytest

import bitwright
from bitwright.codecs.scheme import Scheme
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.plain import RoundToNearest
from bitwright.evaluate.verdict import is_far_above
from bitwright.model.run.blocks import BlockModel

pytestmark = pytest.mark.job_steps("runtime", "plain_rounding")


def test_files_that_are_good_in_the_runtime_pass_though_we_decode_them_wrongly(
    dense, out, llama_cpp_on_path, monkeypatch
):
    open_soundly = Compared.of

    def open_wrongly(*arguments, **options):
        compared = open_soundly(*arguments, **options)
        weights = compared.model.weights
        one_bit = {name: Scheme(1, 32) for name, weight in weights.inventory.weights.items() if weight.quantizable}
        return replace(compared, model=BlockModel(weights.then(RoundToNearest(one_bit))))

    monkeypatch.setattr(Compared, "of", open_wrongly)
    result = bitwright.quantize(dense, out, to="gguf", bits=4, effort="quick")
    (score,) = result.comparison.artifacts
    assert score.runtime == "llama.cpp"
    assert is_far_above(score.kl_decoded, score.plain_rounding.kl)
    assert not is_far_above(score.kl, score.plain_rounding.kl)
    assert result.passed
