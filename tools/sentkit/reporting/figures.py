"""Figures that only a page can show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float]]
    sizes: list[float] | None = None
    """For a dot on each point, with this fraction of the largest dot's area."""


@dataclass(frozen=True)
class Curves:
    """Lines in the unit square, against its diagonal."""

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    value_range: tuple[float, float] = (0, 1)
    """The values that the ends of both axes are labelled with."""


@dataclass(frozen=True)
class Matrix:
    """Counts with the same labels on both sides, each shaded by its fraction of its row."""

    title: str
    corner: str
    labels: list[str]
    counts: list[list[int]]
