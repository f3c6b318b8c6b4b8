import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitwright.codecs.packing import pack_bits, unpack_bits


@st.composite
def codes_and_bits(draw, widths=range(1, 9)):
    bits = draw(st.sampled_from(widths))
    shape = (*draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)), 32 * draw(st.integers(1, 4)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    return torch.randint(1 << bits, shape, generator=generator, dtype=torch.uint8), bits


@given(codes_and_bits())
def test_a_row_is_one_little_endian_number(case):
    codes, bits = case
    packed = pack_bits(codes, bits)
    for row, stream in zip(codes.flatten(0, -2).tolist(), packed.flatten(0, -2).tolist(), strict=True):
        assert int.from_bytes(bytes(stream), "little") == sum(code << (i * bits) for i, code in enumerate(row))
    assert unpack_bits(packed, bits).equal(codes)


@given(codes_and_bits(widths=(2, 3, 4, 5, 6, 8)))
def test_mlx_decodes_our_words(case):
    codes, bits = case
    words = mx.array(pack_bits(codes, bits).numpy().view(np.uint32))
    ones = mx.ones((*codes.shape[:-1], codes.shape[-1] // 32))
    assert np.array_equal(np.array(mx.dequantize(words, ones, 0 * ones, 32, bits)), codes.numpy())


@pytest.mark.parametrize(("bits", "word"), [(2, 0xE4E4E4E4), (3, 0x88FAC688), (5, 0x8A418820), (6, 0x440C2040)])
def test_first_word(bits, word):
    codes = (torch.arange(32) % (1 << bits)).to(torch.uint8)
    assert int.from_bytes(bytes(pack_bits(codes, bits)[:4].tolist()), "little") == word
