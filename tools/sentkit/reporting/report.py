"""What every report can do."""

from abc import ABC, abstractmethod

from sentkit.reporting.page import Page


class Report(ABC):
    """A result that the terminal, an HTML file and a notebook all show from one `Page`."""

    @abstractmethod
    def to_page(self) -> Page:
        """Return the report's text, tables and figures."""

    def _repr_html_(self) -> str:
        return self.to_page().render_html("fragment.html.jinja")
