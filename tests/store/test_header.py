import contextlib
import json

import numpy as np
import pytest
import sparse
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

import bitwright
from bitwright.store.header import DamagedError, parse_header

ARRAYS = st.dictionaries(
    st.text(min_size=1, max_size=8),
    st.builds(np.ones, st.lists(st.integers(0, 4), max_size=3), st.sampled_from(["f4", "f2", "u1", "i8"])),
    max_size=6,
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "U8", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "a"]), inner),
)


def split(arrays):
    data = save(arrays)
    return data, data[8 : 8 + int.from_bytes(data[:8], "little")]


def assert_tiles(header, tensors):
    position = 8 + len(header)
    for info in tensors.values():
        assert info.start == position and info.nbytes >= 0
        position += info.nbytes


@given(ARRAYS)
def test_finds_what_safetensors_wrote(arrays):
    data, header = split(arrays)
    tensors = parse_header(header, "f")
    assert {name: (info.shape, data[info.start :][: info.nbytes]) for name, info in tensors.items()} == {
        name: (array.shape, array.tobytes()) for name, array in arrays.items()
    }


@given(ARRAYS.filter(len), st.sampled_from(["dtype", "shape", "data_offsets"]), JUNK)
def test_a_junk_field_is_refused_or_harmless(arrays, key, junk):
    entries = json.loads(split(arrays)[1])
    entries[next(iter(arrays))][key] = junk
    header = json.dumps(entries).encode()
    with contextlib.suppress(DamagedError):
        assert_tiles(header, parse_header(header, "f"))


@given(ARRAYS, st.integers(0, 10_000), st.binary(max_size=3))
def test_changed_bytes_are_refused_or_harmless(arrays, place, junk):
    header = split(arrays)[1]
    header = header[: place % len(header)] + junk + header[place % len(header) + 1 :]
    with contextlib.suppress(DamagedError):
        assert_tiles(header, parse_header(header, "f"))


def shard(*offsets, data=16):
    entries = {f"t{i}": {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for i, (a, b) in enumerate(offsets)}
    return framed(json.dumps(entries).encode()) + bytes(data)


def framed(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((2**62).to_bytes(8, "little") + b"{}", "claims to be"),
        (shard((0, 10), (6, 16)), "overlaps"),
        (shard((0, 8), (10**12, 10**12 + 8)), "starts beyond"),
        (shard((0, 2**70)), "out of range"),
        (shard((-8, 8)), "out of range"),
        (shard((0, 8)), "accounts for"),
        (framed(b"[" * 100_000), "not valid JSON"),
        (framed(b'{"a": 1, "a": 2}'), "twice"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_headers_are_refused(tmp_path, content, message):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(bitwright.BitwrightError, match=message):
        bitwright.audit(tmp_path)


@pytest.mark.parametrize(
    "name", ["../model.safetensors", "/model.safetensors", "a/../../b", "..\\b", "C:b", "a\0b", ""]
)
def test_shard_names_that_leave_the_folder_are_refused(tmp_path, name):
    folder = sparse.write(tmp_path / "model", *sparse.small_moe())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(bitwright.BitwrightError, match="outside its folder"):
        bitwright.inspect(folder)
