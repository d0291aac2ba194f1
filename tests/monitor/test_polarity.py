import pytest

from sentkit.monitor.polarity import UnknownPolarityError, find_negative_labels
from sentkit.runtime.errors import ParameterError


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("NEGATIVE Neutral positive", "NEGATIVE"),
        ("-1.0 0 1", "-1.0"),
        ("−1 0 +1", "−1"),
        ("very_negative Negative. ｎｅｕｔｒａｌ very_positive", "very_negative Negative."),
        ("angry fear happy neural sad surprise", "angry fear sad"),
        ("积极 消极", "消极"),
    ],
)
def test_negative_labels_are_inferred_from_common_names(labels, expected):
    assert find_negative_labels([labels.split()], []) == set(expected.split())


@pytest.mark.parametrize("labels", ["0 1", "LABEL_0 LABEL_1", "sad annoyed happy", "joy surprise"])
def test_unrecognised_labels_raise(labels):
    with pytest.raises(UnknownPolarityError, match="Name them with negative"):
        find_negative_labels([labels.split()], [])


def test_explicit_negative_labels_override_inferred_ones():
    labels = ["Sad", "angry", "a, b", "happy"]
    assert find_negative_labels([labels], ["sad,HAPPY", "a, b"]) == {"Sad", "happy", "a, b"}
    assert find_negative_labels([["0", "1"], ["negative", "positive"]], ["0"]) == {"0", "negative"}
    with pytest.raises(ParameterError, match=r'negative="sda" is not a label .*Sad, happy'):
        find_negative_labels([["Sad", "happy"]], ["sda"])
