"""A page is a list of sections, each of which shows a few panels."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from bitwright.report.html.charts import Chart
from bitwright.report.html.maps import ExpertMap, LayerMap
from bitwright.report.text import printable


@dataclass(frozen=True)
class Table:
    """A table is a panel of headings and rows."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    #: The columns that are aligned to the left.
    left: Sequence[int] = (0,)
    kind = "table"


@dataclass(frozen=True)
class Section:
    """A section has a title, a note and some panels. Panels that are None are left out."""

    title: str
    note: str
    panels: Sequence[Table | Chart | LayerMap | ExpertMap | None] = ()


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=printable,
)


def render_page(title: str, summary: str, figures: dict[str, str], sections: Sequence[Section | None]) -> str:
    """Return the HTML of a page, with its headline figures at the top."""
    page = _TEMPLATES.get_template("page.html")
    return page.render(title=title, summary=summary, figures=figures, sections=filter(None, sections))


def render_chart(chart: Chart) -> str:
    """Return a chart as an SVG file of its own."""
    return _TEMPLATES.get_template("chart.svg").render(panel=chart, standalone=True)
