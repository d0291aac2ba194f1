"""The apostrophe that keeps a spreadsheet from evaluating a CSV cell."""

import re

# A signed number and a plain @mention are not formulas. Apostrophes before a formula match, and get one more, so that
# the escaping is reversible.
_FORMULA = re.compile(r"'*\s*(=|[+-](?![\d.,]*([eE][+-]?\d+)?\s*$)|@[\w.]*\s*[(|])")


def escape_formula(cell: str) -> str:
    """Return `cell`, after an apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula` adds. Any other apostrophe is kept."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
