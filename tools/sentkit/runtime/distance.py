"""The distance between two outputs of a model. A package's health probe imports it, so it does not use numpy."""

from collections.abc import Iterable, Sequence


def compute_probability_distance(
    actual: Iterable[Iterable[float]], expected: Iterable[Iterable[float]], ranges: Sequence[float] | None = None
) -> float:
    """Return the largest absolute difference in each row of `actual` and `expected`, averaged over the rows.

    Every comparison of outputs with `PROBABILITY_TOLERANCE` uses this, so that none depends on a score's units.

    Args:
        actual: [texts, labels] outputs as in PROBS: a regression head's column has its score.
        expected: The same, from the reference.
        ranges: `Manifest.output_ranges`, a list of numbers that JSON can store. Each difference is divided by its
            column's entry, or by the column's range in `expected` if that is larger. The default is 1 for every column.
    """
    expected_rows = [list(row) for row in expected]
    columns = list(zip(*expected_rows, strict=True))
    # An imported regression head does not record its units, so only its outputs show them.
    units = [
        max(default_range, max(column) - min(column))
        for default_range, column in zip(ranges or [1.0] * len(columns), columns, strict=True)
    ]
    row_distances = [
        max(abs(first - second) / unit for first, second, unit in zip(*rows, units, strict=True))
        for rows in zip(actual, expected_rows, strict=True)
    ]
    return float(sum(row_distances) / len(row_distances))
