"""Build the sections that show a comparison, and the page of `compare --html`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bitwright.evaluate.results import Comparison, loss_name
from bitwright.inspecting.summary import Item
from bitwright.model.graph.roles import role_of
from bitwright.pipeline.manifest import Manifest
from bitwright.report.comparison import figure_rows, how_scored, in_use, scored_on
from bitwright.report.html.charts import Series, chart
from bitwright.report.html.maps import Place, bits_map, loss_map, place_of
from bitwright.report.html.page import Section, Table, render_page
from bitwright.report.terms import terms_of
from bitwright.store.privacy import without_locations


@dataclass(frozen=True)
class Breakdown:
    """A breakdown says where one artifact's bytes are and, if Bitwright made it, where its loss is."""

    items: Sequence[Item]
    manifest: Manifest | None

    @property
    def losses(self) -> dict[Place, float]:
        losses: dict[Place, float] = defaultdict(float)
        for tensor in self.manifest.tensors if self.manifest else ():
            for part in tensor.parts:
                losses[place_of(part.planned, role_of(part.planned))] += part.predicted_loss or 0.0
        return losses


def comparison_page(comparison: Comparison, breakdowns: Mapping[str, Breakdown]) -> str:
    """Return the HTML of a comparison. Pages get shared, so nothing is named with its folder or host."""
    names = _public_names([score.artifact for score in comparison.artifacts])
    public = {
        "source": without_locations(comparison.source),
        "text": without_locations(comparison.text),
        "artifacts": [score.model_copy(update={"artifact": names[score.artifact]}) for score in comparison.artifacts],
    }
    comparison = comparison.model_copy(update=public)
    breakdowns = {names[name]: breakdown for name, breakdown in breakdowns.items()}
    scores = sorted(comparison.artifacts, key=lambda score: score.kl)
    dots = [Series(score.artifact, [(score.bpw, score.kl)], line=False, dots=True) for score in scores]
    loss = terms_of(comparison.task).loss
    size = Section(
        f"{loss} against size",
        "Lower and further left is better.",
        [chart("", "Bits per weight", loss, dots, log=True)],
    )
    sections = [
        size if len(scores) > 1 else None,
        figures_section(comparison),
        positions_section(comparison),
        answers_section(comparison),
        layers_section(comparison, breakdowns),
        *(maps_section(f"Inside {name}", breakdown) for name, breakdown in breakdowns.items()),
    ]
    return render_page(
        f"Comparison with {comparison.source}",
        f"Lowest {loss_name(comparison.task)} on this text: {scores[0].artifact}.",
        {},
        sections,
    )


def _public_names(locations: Sequence[str]) -> dict[str, str]:
    """Shorten each location to its last part. Those that would then be alike are numbered."""
    names = {location: without_locations(location) for location in locations}
    counts = Counter(names.values())
    return {
        location: name if counts[name] == 1 else f"{name} ({number})"
        for number, (location, name) in enumerate(names.items(), 1)
    }


def figures_section(comparison: Comparison) -> Section:
    """Show the table of figures, with the closest artifact first."""
    scores = sorted(comparison.artifacts, key=lambda score: score.kl)
    rows = figure_rows(scores)
    if not comparison.passed:
        rows.append(("Checks failed", *("; ".join(score.failures) for score in scores)))
    note = f"Measured {scored_on(comparison)}. {how_scored(comparison)} {terms_of(comparison.task).meaning}"
    if len(scores) == 1:
        note += f" {in_use(scores[0])}"
    return Section("What was lost", note, [Table(("", *(score.artifact for score in scores)), rows)])


def answers_section(comparison: Comparison) -> Section | None:
    """Show the greedy answers side by side, if they were compared."""
    if not (each := [score.answers.pairs for score in comparison.artifacts if score.answers]):
        return None
    rows = [
        (
            pairs[0].question,
            pairs[0].source,
            *("The same" if pair.parts_at is None else pair.artifact for pair in pairs),
        )
        for pairs in zip(*each, strict=True)
    ]
    titles = ("Question", "Source", *(score.artifact for score in comparison.artifacts))
    return Section("Greedy answers", "", [Table(titles, rows, left=tuple(range(len(titles))))])


def positions_section(comparison: Comparison) -> Section | None:
    """Chart the KL against the position in the window."""
    lines = [
        Series(s.artifact, [(int(span.partition("-")[2]) + 1, kl) for span, kl in s.kl_by_position.items()], dots=True)
        for s in comparison.artifacts
        if s.kl_by_position and len(s.kl_by_position) > 1
    ]
    note = "Each point is the mean since the one before. A line that rises warns of long documents."
    return Section("By position", note, [chart("", "Tokens into the window", "KL", lines)]) if lines else None


def layers_section(comparison: Comparison | None, breakdowns: Mapping[str, Breakdown]) -> Section | None:
    """Chart each layer's predicted loss, routing agreement and drift."""
    scores = comparison.artifacts if comparison else []
    kl = [
        Series(name, [(n, 1000 * x) for n, x in _by_layer(breakdown.losses.items())], dots=True)
        for name, breakdown in breakdowns.items()
    ]
    drift = [Series(s.artifact, [(n, 100 * x) for n, x in enumerate(s.drift_by_layer)], dots=True) for s in scores]
    routing = [
        Series(s.artifact, [(n, 100 * x) for n, x in (s.routing_by_layer or {}).items()], dots=True) for s in scores
    ]
    panels = [
        chart("KL that each layer adds, predicted", "Layer", "KL, thousandths", kl),
        chart("Routing agreement, measured", "Layer", "Same experts, %", routing),
        chart("Drift of the hidden state, measured", "Layer", "Relative error, %", drift),
    ]
    return Section("By layer", "", panels) if any(panels) else None


def maps_section(title: str, breakdown: Breakdown) -> Section:
    """Show one artifact's bits and predicted loss by layer and role."""
    panels = [bits_map("Bits per weight", breakdown.items), loss_map("Share of the predicted KL, %", breakdown.losses)]
    return Section(title, "" if panels[1] else "There are no figures for the loss of single tensors.", panels)


def _by_layer(losses: Iterable[tuple[Place, float]]) -> list[tuple[float, float]]:
    sums: dict[int, float] = defaultdict(float)
    for (layer, _), loss in losses:
        if layer is not None and loss:
            sums[layer] += loss
    return sorted(sums.items())
