"""The interval of the mean KL covers as often as it claims, and is withheld where it would not."""

import numpy as np
import pytest
import torch
from running import cli, cli_json

import bitwright
from bitwright.evaluate.interval import MIN_WINDOWS, mean_interval
from bitwright.evaluate.text import spread_windows

pytestmark = pytest.mark.job_steps("plain_rounding")

#: The mean KL of each window of a long text. Plain resampling of seven windows covers the last two about half the time.
TEXTS = {
    "even": lambda draw, n: draw.lognormal(0, 0.2, n),
    "skewed": lambda draw, n: draw.lognormal(0, 1, n),
    "a tenth is four times worse": lambda draw, n: draw.lognormal(0, 0.2, n) * draw.choice([1, 4], n, p=[0.9, 0.1]),
    "a fiftieth is ten times worse": lambda draw, n: (
        draw.lognormal(0, 0.2, n) * draw.choice([1, 10], n, p=[0.98, 0.02])
    ),
}


def apart(count, length=32):
    return np.arange(count * length).reshape(count, length)


@pytest.mark.families
@pytest.mark.parametrize("count", [MIN_WINDOWS, 16, 64])
@pytest.mark.parametrize("text", TEXTS)
def test_it_holds_the_true_mean_in_95_of_100_samples(text, count):
    draw = np.random.default_rng(0)
    means = TEXTS[text](draw, 100_000)
    samples = (draw.choice(means, (count, 1)) * draw.exponential(size=(count, 32)) for _ in range(300))
    low, high = np.array([mean_interval(kl, apart(count)) for kl in samples]).T
    assert np.mean((low <= means.mean()) & (means.mean() <= high)) >= 0.95


def test_it_narrows_as_windows_are_added():
    means = TEXTS["even"](np.random.default_rng(0), (256, 1))
    widths = [np.ptp(mean_interval(means[:count], apart(count))) for count in (16, 64, 256)]
    assert 1 > widths[0] > 2.5 * widths[1] > 6 * widths[2]


@pytest.mark.parametrize(
    ("tokens", "count", "given"), [(4096, 2, False), (4096, 6, False), (448, 7, True), (300, 7, False), (64, 50, False)]
)
def test_few_or_overlapping_windows_give_none(tokens, count, given):
    windows = spread_windows(torch.arange(tokens), count, 64, "text").numpy()
    assert (mean_interval(np.ones(windows.shape), windows) is not None) == given


def test_the_reports_say_why_there_is_none(dense, out):
    bitwright.quantize(dense, out, to="autoround", bits=4, effort="quick")
    few, enough = (cli("compare", dense, out, "--windows", count).stdout for count in (2, 7))
    for shown in (few, (out / "README.md").read_text(), (out / "bitwright_report.html").read_text()):
        assert "95%" not in shown and "an interval needs 7 or more windows" in " ".join(shown.split())
    assert "95% interval" in enough and "an interval needs" not in " ".join(enough.split())
    assert cli_json("compare", dense, out, "--windows", 2)["artifacts"][0]["kl_interval"] is None
