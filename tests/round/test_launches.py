"""What is rounded together."""

from collections import Counter

import pytest
import tiny
from shapes import SHAPES, inventory_of, launches

import bitwright
from bitwright.backend.device import Cuda
from bitwright.codecs.scalar import Scalar
from bitwright.measure import measurements
from bitwright.pipeline.duration import launched_columns
from bitwright.recipe import varied_recipe


@pytest.mark.families
@pytest.mark.parametrize("name", SHAPES)
def test_nine_tenths_of_the_rounding_gives_an_h100_a_warp_for_each_multiprocessor(name):
    calls = list(launches(SHAPES[name], 78 * 2**30))
    assert sum(r * c for r, c in calls if r >= 132 * 32) >= 0.9 * sum(r * c for r, c in calls)


@pytest.mark.families
@pytest.mark.parametrize("name", SHAPES)
def test_the_preview_expects_up_to_three_times_the_launches_of_one_width(name):
    counted = sum(columns for _, columns in launches(SHAPES[name], 78 * 2**30))
    assert counted <= launched_columns(inventory_of(SHAPES[name]), Cuda().largest_batches(78 * 2**30)) <= 3 * counted


@varied_recipe(tile_rows=32)
def test_layers_and_tiles_share_launches_as_counted_and_round_as_they_would_alone(
    tmp_path, calibrated, batches, monkeypatch
):
    source, search, calls = tiny.make(tmp_path / "source", num_hidden_layers=3), Scalar.search, Counter()

    def counted(codec, W, *rest, **named):
        calls[W.shape[0] * W.shape[1], W.shape[2]] += 1
        return search(codec, W, *rest, **named)

    settings = {"bits": 4, "group_size": 64, "work_dir": tmp_path / "work", **calibrated}
    batches(elements=1)
    alone = bitwright.quantize(source, tmp_path / "alone", **settings)
    batches(room=10**9)
    monkeypatch.setattr(Scalar, "search", counted)
    together = bitwright.quantize(source, tmp_path / "together", **settings)
    expected = Counter(launches(tiny.config(source), 78 * 2**30))
    assert {shape: calls[shape] for shape in expected} == expected and expected[3 * 2 * 128, 64] == 1
    ours, theirs = tiny.tensors(together.output), tiny.tensors(alone.output)
    assert all((ours[name] == theirs[name]).float().mean() > 0.97 for name in ours)


def test_an_experts_hessians_are_rebuilt_once_for_pricing_and_once_for_rounding(
    moe, out, calibrated, batches, monkeypatch
):
    sums, runs = measurements.expert_sums, Counter()

    def counted(experts, route, gradient, part, *more):
        runs.update((experts.name, expert) for expert in range(part.start, part.stop))
        return sums(experts, route, gradient, part, *more)

    monkeypatch.setattr(measurements, "KEPT_HESSIAN_BYTES", 0)
    monkeypatch.setattr(measurements, "expert_sums", counted)
    batches(elements=3 * 96 * 96)
    bitwright.quantize(moe, out, bpw=5, **calibrated)
    assert len(runs) == 16 and set(runs.values()) == {2}
