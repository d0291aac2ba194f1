from itertools import combinations

import numpy as np
import pytest

from sentkit.monitor.palette import (
    NEGATIVE_COLORS,
    NEUTRAL_COLOR,
    OTHER_COLORS,
    POSITIVE_COLORS,
    assign_label_colors,
)

FAMILIES = {"-": NEGATIVE_COLORS, "0": (NEUTRAL_COLOR,), "+": POSITIVE_COLORS, "?": OTHER_COLORS}
# Machado, Oliveira and Fernandes (2009), at full severity, for linear RGB.
VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
RGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def convert_to_lab(color, vision="normal"):
    rgb = np.array(list(bytes.fromhex(color[1:]))) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz = RGB_TO_XYZ @ np.clip(VISION_MATRICES[vision] @ linear, 0, 1) / RGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize(
    ("labels", "negative", "expected"),
    [
        ("positive neutral negative", "negative", "+0-"),
        ("1 -1 0 -2 2", "-1 -2", "+-0-+"),
        ("积极 中性 消极 惊讶", "消极", "+0-?"),
        ("anger anticipation disgust fear joy love pessimism sadness trust", None, "-?--++--+"),
        ("happy annoyed sad", None, "+?-"),
        ("0 1", None, "??"),
        ("0 1", "1", "?-"),
        ("happy angry sad", "happy angry", "--?"),
    ],
)
def test_colors_follow_polarity_and_differ(labels, negative, expected):
    colors = assign_label_colors(labels.split(), negative and negative.split())
    family_by_color = {color: family for family, palette in FAMILIES.items() for color in palette}
    assert "".join(family_by_color[colors[label]] for label in labels.split()) == expected
    assert len(set(colors.values())) == len(expected)


@pytest.mark.parametrize("scale", ["-2 -1 0 1 2", "very_negative negative neutral positive very_positive"])
def test_scale_is_ordered_and_darker_at_its_ends(scale):
    labels = scale.split()
    colors = assign_label_colors(sorted(labels), labels[:2])
    lightness = [convert_to_lab(color)[0] for color in colors.values()]
    assert (list(colors), lightness[0] < lightness[1], lightness[4] < lightness[3]) == (labels, True, True)


def test_any_number_of_negative_labels_is_warm():
    labels = list(map(str, range(30)))
    rgb_values = [bytes.fromhex(color[1:]) for color in assign_label_colors(labels, labels).values()]
    assert [red > max(green, blue) for red, green, blue in rgb_values] == [True] * 30


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_colors_are_distinguishable(vision):
    lab_values = [convert_to_lab(color, vision) for palette in FAMILIES.values() for color in palette]
    assert min(np.linalg.norm(first - second) for first, second in combinations(lab_values, 2)) >= 20
