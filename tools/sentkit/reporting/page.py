"""The content of a report, and its rendering as self-contained HTML."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from sentkit.io.atomic import write_atomically
from sentkit.reporting.figures import Curves, Matrix
from sentkit.runtime.markup import decode_entities


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]

    @property
    def display_rows(self) -> list[list[str]]:
        """`rows` as plain text for a reader. Platforms deliver a post's "&" as "&amp;"."""
        return [[decode_entities(str(cell)) for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Plot:
    """Labelled points. The x axis starts at zero."""

    title: str
    x_label: str
    y_label: str
    y_range: tuple[float, float]
    points: list[tuple[float, float, str]]
    threshold: tuple[float, str] | None = None
    """The y value and the label of a dashed line, which is drawn if it is within `y_range`."""

    @property
    def x_limit(self) -> float:
        return compute_axis_limit(max(x for x, _, _ in self.points))


def compute_axis_limit(value: float) -> float:
    """Return an axis limit slightly above `value`, whose quarters are round numbers."""
    unit = 4 * 10 ** math.floor(math.log10(max(value, 1e-3) / 4))
    return float(unit * math.ceil(1.1 * value / unit))


def _format_css_string(text: str) -> str:
    """Return `text` as a CSS string literal, with every character but letters, digits and spaces escaped."""
    return '"' + re.sub(r"[^\w ]", lambda match: f"\\{ord(match[0]):x} ", text) + '"'


@dataclass(frozen=True)
class Section:
    """A titled part of the HTML page, shown in this order."""

    title: str
    tables: Sequence[Table] = ()
    matrices: Sequence[Matrix] = ()
    curves: Sequence[Curves] = ()
    details: Sequence[Table] = ()


@dataclass(frozen=True)
class Page:
    title: str
    lines: Sequence[str]
    tables: Sequence[Table]
    plot: Plot | None = None
    failures: Sequence[str] = ()
    sections: Sequence[Section] = ()

    def render_html(self, template_name: str) -> str:
        """Render the page with a template of this package. A lone surrogate in a post becomes "?"."""
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        templates = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        templates.filters["css_string"] = _format_css_string
        tables = [*self.tables, *(table for section in self.sections for table in (*section.tables, *section.details))]
        max_column_count = max((len(table.columns) for table in tables), default=0)
        html = templates.get_template(template_name).render(vars(self), max_column_count=max_column_count)
        return html.encode(errors="replace").decode()

    def write_html(self, path: Path) -> None:
        """Write the page to `path` as one self-contained HTML file."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.render_html("page.html.jinja"), encoding="utf-8")
