"""The colours of labels: warm if negative, blue if positive, grey if neutral, and otherwise purple. None is green."""

from collections.abc import Collection, Sequence
from itertools import cycle

from sentkit.monitor.polarity import infer_valences

# In order of preference. Any two of these differ by a CIE76 distance of at least 20, also in the simulations of
# protanopia, deuteranopia and tritanopia by Machado et al. (2009).
NEGATIVE_COLORS = ("#c5392f", "#e68019", "#5c0a11", "#fcd27e", "#de9d7c")
POSITIVE_COLORS = ("#2f74c0", "#51b1f6", "#0930a5", "#b1d6f1")
NEUTRAL_COLOR = "#a6a6a6"
OTHER_COLORS = ("#9f75a3", "#5a2060", "#666666")


def assign_label_colors(labels: Sequence[str], negative_labels: Collection[str] | None) -> dict[str, str]:
    """Return the colour of each of `labels`, from the most negative label to the most positive.

    Args:
        labels: The labels of one head.
        negative_labels: Those that count as negative, whatever their names. If None, the names decide.
    """
    valences = infer_valences(labels)
    if negative_labels is None:
        negative_labels = [label for label, valence in valences.items() if valence < 0]
    negative = [label for label in labels if label in negative_labels]
    positive = [label for label in labels if label not in negative and valences.get(label, 0) > 0]
    neutral = [label for label in labels if label not in negative and valences.get(label) == 0]
    other = [label for label in labels if label not in {*negative, *positive, *neutral}]
    # Grey and blue have no meaning in a chart without neutral or positive labels.
    spare_colors = (*(() if neutral else (NEUTRAL_COLOR,)), *(() if positive else POSITIVE_COLORS))

    def assign_shades(group: list[str], palette: Sequence[str]) -> list[tuple[str, str]]:
        """Return the labels of `group` by descending intensity, with colours from dark to light."""
        shades = sorted(palette[: len(group)], key=lambda color: sum(bytes.fromhex(color[1:])))
        return list(zip(sorted(group, key=lambda label: -abs(valences.get(label, 1))), cycle(shades)))

    return dict(
        [
            *assign_shades(negative, NEGATIVE_COLORS),
            *zip([*other, *neutral[1:]], cycle((*OTHER_COLORS, *spare_colors))),
            *((label, NEUTRAL_COLOR) for label in neutral[:1]),
            *reversed(assign_shades(positive, POSITIVE_COLORS)),
        ]
    )
