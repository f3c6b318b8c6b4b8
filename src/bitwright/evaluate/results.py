"""What a comparison reports. See docs/comparing.md for each figure's definition."""

from pydantic import BaseModel

from bitwright.store.readout import Task


def loss_name(task: Task) -> str:
    """Return what people call the divergence of a task, which is under `kl` in a score."""
    return "cosine distance" if task is Task.EMBEDDING else "KL"


class PlainRounding(BaseModel):
    """The same matrices at one width, each weight rounded to its nearest step. It is at least as large."""

    scheme: str
    bpw: float
    kl: float
    top1: float


class Conduct(BaseModel):
    """Counts of one model's answers."""

    stopped: int
    looped: int
    valid_json: int


class AnswerPair(BaseModel):
    """One question, with the source's answer and the artifact's."""

    question: str
    source: str
    artifact: str
    #: The tokens that they share before they differ. None if they never do.
    parts_at: int | None


class Answers(BaseModel):
    """An artifact's greedy answers beside the source's."""

    identical: int
    #: The answers whose first 32 tokens are the source's.
    same_start: int
    #: The most tokens of an answer.
    limit: int
    #: What generated them, and how fast. None for Bitwright's decoding.
    runtime: str | None = None
    tokens_per_second: float | None = None
    #: The median of `parts_at` among the answers that are not identical.
    median_parting: float | None
    json_questions: int
    artifact: Conduct
    source: Conduct
    pairs: list[AnswerPair]


class TaskScore(BaseModel):
    """One metric of one lm-eval task, for an artifact and for its source."""

    task: str
    metric: str
    value: float
    source: float
    #: These are None where the metric has no figure for a single question.
    questions: int | None
    #: The share of questions that only one of the two got right.
    flips: float | None
    #: The standard error of the paired difference.
    stderr: float | None


class Score(BaseModel):
    """One artifact against its source. The routing figures are None for a dense model."""

    artifact: str
    bytes: int
    bpw: float
    task: Task = Task.GENERATION
    #: What the KL, the top tokens and the perplexity ran through. None for Bitwright's decoding in Transformers' graph.
    runtime: str | None = None
    #: Whether that decoding rounded each matrix's inputs as llama.cpp does on a CPU, in place of running it.
    imitates_runtime: bool = False
    #: The objective's divergence. For an embedder that is 1 − cosine.
    kl: float
    #: Where a runtime ran, this is the KL of Bitwright's decoding.
    kl_decoded: float | None = None
    #: A 95% interval for text of this kind. It is None where the windows are too few, or overlap.
    kl_interval: tuple[float, float] | None
    kl_median: float
    kl_p99: float
    #: These three are None in the manifests of release 0.3.0.
    kl_p999: float | None = None
    #: By the first and last position in a window, as in "32-63".
    kl_by_position: dict[str, float] | None = None
    #: Only for the built-in sample, and only its kinds that the windows reach.
    kl_by_kind: dict[str, float] | None = None
    #: A 95% interval for each kind of text that fills enough whole windows.
    kl_interval_by_kind: dict[str, tuple[float, float]] = {}
    kl_by_window: list[float] = []
    #: The share of the source's first choices that it keeps: of a token, a nearest neighbour, a passage or a label.
    top1: float
    #: Only a model that generates text has these, and `quality_retention`.
    ppl: float | None = None
    ppl_source: float | None = None
    #: An embedder's mean cosine to the source's vectors.
    cosine: float | None = None
    #: The share of the source's ten nearest neighbours that it finds among its own vectors, and among the source's.
    neighbour_overlap: float | None = None
    source_index_overlap: float | None = None
    #: The share of the pairs of one query's passages that a reranker puts in the source's order.
    ranking_agreement: float | None = None
    #: After each block: the mean of |ĥ − h| / |h| over a sample of tokens.
    drift_by_layer: list[float] = []
    routing: float | None = None
    routing_by_layer: dict[int, float] | None = None
    kl_forced_routing: float | None = None
    #: The source's perplexity over the artifact's.
    quality_retention: float | None = None
    #: Its bytes over those of the model with every matrix at 4 bits and group 64, and the rest at 16.
    size_ratio: float
    #: Only the closing comparison of `quantize` has this baseline.
    plain_rounding: PlainRounding | None = None
    #: With `--baseline`: the same figures for the file of the format's own tool.
    baseline: "Baseline | None" = None
    #: With `--images`: the KL of the answers' tokens, and how many answers there were.
    kl_images: float | None = None
    images: int | None = None
    answers: Answers | None = None
    tasks: list[TaskScore] | None = None
    #: The limits that it was held to and missed.
    failures: list[str] = []


class Baseline(BaseModel):
    """The format's own tool's quantization of the same model, scored in the same way on the same windows."""

    tool: str
    setting: str
    score: Score
    #: A 95% interval for the output's KL over this one's. It is None where the windows are too few.
    ratio_interval: tuple[float, float] | None


class Comparison(BaseModel):
    """The scores of some artifacts against one source, on the same windows of one text."""

    source: str
    text: str
    windows: int
    length: int
    artifacts: list[Score]

    @property
    def task(self) -> Task:
        """What the source is for."""
        return self.artifacts[0].task

    @property
    def passed(self) -> bool:
        """Whether no artifact has a failure."""
        return not any(score.failures for score in self.artifacts)
