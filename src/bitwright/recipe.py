"""The tuned constants of the method. docs/method.md has the formulas in which they stand.

Sizes of batches and buffers are not here: they are tuned for speed, and stand beside the code that they serve.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Search(NamedTuple):
    """How hard the solver works at one effort."""

    #: The passes of coordinate descent over all groups, after the GPTQ sweep.
    descents: int
    #: The grids around the searched one on which each group is also rounded.
    trials: int
    #: A matrix with more columns gets no descents. They cost in proportion to the columns, and gain less there.
    widest_descent: int | None = None

    def for_width(self, columns: int) -> "Search":
        """Return the settings for a matrix with so many columns."""
        is_too_wide = self.widest_descent is not None and columns > self.widest_descent
        return self._replace(descents=0) if is_too_wide else self


class Recipe(NamedTuple):
    """The method's constants, in the order of its steps."""

    # Measuring: measure/sample.py and measure/hessians.py

    #: This share of the calibration tokens gets gradients. The rest only go forward, and add to H.
    gradient_share: float = 0.25
    #: At least so many tokens get gradients.
    min_gradient_tokens: int = 2048
    #: A token is an outlier, such as an attention sink, where its |g|² |x|² is this many times the median.
    outlier_ratio: float = 100.0
    #: A token without a gradient counts as if its |x|² were at most this many times the median.
    largest_input: float = 4.0
    #: An expert sees few tokens, and a tenth of them would carry its H, so their weights |g|² are raised to this power.
    expert_tempering: float = 0.75
    #: Whether H has the terms between two tokens of an example, in a model that gives one output for each.
    joins_tokens: bool = True
    #: A reranker's or a classifier's logits are divided by this before they weight its examples.
    score_temperature: float = 4.0
    #: The output Hessian G is block-diagonal, in tiles of at most this many rows.
    tile_rows: int = 2048

    # Regularizing: measure/hessians.py

    #: This is added to the ratio of columns to tokens, since even much text is not of every kind.
    least_ratio: float = 0.1
    #: An expert's H that has moved toward its layer's pooled H then has at most this ratio.
    max_pooled_ratio: float = 0.4
    #: H is shrunk toward its diagonal, cut off at this quantile.
    usual_quantile: float = 0.9
    #: That diagonal first moves this share of the way toward its mean.
    flattening: float = 0.7
    #: This replaces `flattening` for G.
    output_flattening: float = 0.3
    #: Each entry of the diagonal grows by this share of itself, which keeps the factoring stable.
    damping: float = 0.001
    #: No entry of the diagonal is over so many times another. The solver would give up a whole group for one column.
    widest_range: int = 300_000
    #: G is shrunk less within blocks of so many rows if its correlations lie there, as they do within attention heads.
    head_rows: int = 128

    # Validating: measure/sample.py, measure/held_out.py and measure/validation.py

    #: Beside the calibration text, validation has up to this share as many tokens.
    validation_share: float = 0.125
    #: With fewer validation tokens than this, nothing is validated.
    min_validation_tokens: int = 512
    #: Each kind of matrix is validated in so many layers.
    validated_layers: int = 6
    #: In each of those, so many routed experts are.
    validated_experts: int = 8
    #: These strengths of shrinkage are tried, for H and for G. One of them must be 1.
    strengths: tuple[float, ...] = (0.33, 1.0, 3.0, 9.0)
    #: G is used only where it saves at least this share of the held-out loss.
    least_output_gain: float = 0.01

    # Predicting losses: allocate/prices.py

    #: This share of a stack's loss is spread evenly over its experts, since a cold expert is not cold on all text.
    even_expert_share: float = 0.1

    # Channel scales under `--rotate`: allocate/bases.py

    #: Scales are tried that suit a step which follows each of these norms of a group.
    balancing_norms: tuple[int, ...] = (2, 6)
    #: They are folded in only where they save at least this share of their readers' predicted loss.
    least_balancing_gain: float = 0.005

    # Rounding: round/quantize.py and solver/

    #: Quick effort only searches each group's grid.
    quick: Search = Search(descents=0, trials=0)
    #: Standard effort adds trial grids and, for narrow matrices, a descent.
    standard: Search = Search(descents=1, trials=12, widest_descent=1536)
    #: Max effort does more of both.
    max: Search = Search(descents=4, trials=48)
    #: The scale search clips each end of a group's range by each of these, in steps of the min-max grid.
    clip_steps: tuple[float, ...] = (-0.25, 0.1, 0.45, 0.8, 1.2)
    #: With a fixed zero point, the scale search starts from this many scales of each sign.
    symmetric_starts: int = 10
    #: A trial grid moves each end of the searched grid by at most this many steps.
    trial_reach: float = 0.6
    #: This replaces `trial_reach` for a grid with a fixed zero point.
    symmetric_trial_reach: float = 0.8
    #: A K-quant gets at least this many trial grids at any effort, since its nearest integer scale is often not best.
    min_k_quant_trials: int = 8
    #: Coordinate descent tries this many neighbouring scales for each group of a codebook type.
    codebook_descent_trials: int = 3
    #: Whether errors are fed back along rows too, under the output Hessian G.
    row_feedback: bool = True
    #: A tile's rows are rounded in about this many blocks, each of which takes up the errors of those before it.
    row_blocks: int = 16
    #: Without calibration, each column's weight gains this share of the median, for channels that only text wakes.
    probe_floor: float = 0.3

    # Rounded activations: measure/observations.py and measure/smoothing.py

    #: An input scale leaves at most this many octaves above the largest value that was seen on text.
    headroom_octaves: int = 2
    #: It leaves at most this many if only random tokens were run.
    blind_headroom_octaves: int = 4
    #: Smoothing adds this share of the median to each channel's mean square, for channels that only other text wakes.
    smoothing_floor: float = 0.1

    # Error correction at max effort: round/correction.py

    #: Whether max effort rounds the blocks in order, and corrects each for the errors before it.
    error_correction: bool = True
    #: This is added to the diagonal of the inputs' correlation matrix, since the model will meet other kinds of text.
    correction_ridge: float = 0.1
    #: An input that was hardly active is scaled as if it had this share of the mean activity.
    correction_flattening: float = 0.1
    #: The two halves' agreement is judged over this many neighbouring principal directions.
    correction_window: int = 33
    #: A token is weighted as if its hidden state had at least this share of the median size.
    correction_min_size: float = 0.5

    # Distillation: round/distillation.py

    #: Above this many bits per weight, the noise of distillation's steps outweighs what it learns.
    distillation_max_bpw: float = 3.0
    #: The scales of affine and symmetric grids are tuned up to this many bits, since finer ones gain nothing.
    max_tuned_bits: int = 6
    #: Adam's first step for a gain or an offset is this share of the matrix's rounding error.
    distillation_rate: float = 0.015
    #: Its first step for a norm or a router is this share of that parameter's median magnitude.
    distillation_float_rate: float = 0.002

    def search(self, effort: str) -> Search:
        """Return the solver's settings at an effort."""
        return {"quick": self.quick, "standard": self.standard, "max": self.max}[effort]


_current = Recipe()


def current_recipe() -> Recipe:
    """Return the recipe in force. Call this where a constant is used, and not on import, so that it can be varied."""
    return _current


@contextmanager
def varied_recipe(**changes: Any) -> Iterator[None]:
    """Change some constants for an experiment, in all threads of this process.

    Ray's workers do not see the change, and the names of saved work do not depend on it. So use a fresh work folder
    whenever you vary one.
    """
    global _current
    before = _current
    _current = before._replace(**changes)
    try:
        yield
    finally:
        _current = before
