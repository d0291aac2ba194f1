import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.heads import make_head
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import InputError

REGRESSION = {"label": "regression"}
FRACTIONS = [index / 13 for index in range(1, 13)]


def read_column(cells, **options):
    records = [{"text": "a", "label": cell} for cell in cells]
    return read_posts(records, ReadOptions(**options), labels_required=False)


def read_scores(cells, **options):
    return [float(cell) if cell else None for cell in read_column(cells, tasks=REGRESSION, **options).labels["label"]]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0,5", "-1,25", "3", "1,250", "1.250", "1.250,5"], [0.5, -1.25, 3, 1.25, 1250, 1250.5]),
        (["0.5", "1,250", "1.250", "1,250,000"], [0.5, 1250, 1.25, 1250000]),
        (["1.250", "2.125"], [1.25, 2.125]),
        (["0,5", "0.25", "1 250,5", "1\u00a0250"], [0.5, 0.25, 1250.5, 1250]),
        (["45%", "7,5 %", "0", "５０％"], [45, 7.5, 0, 50]),
        (["０．５", "−２", " +.5 ", "1e-3", [0.5], "5."], [0.5, -2, 0.5, 0.001, 0.5, 5]),
        (["", None, "NULL", "N/A", "nan", "None", "-", "#DIV/0!", float("nan")], [None] * 9),
    ],
)
def test_scores_are_read_in_the_usual_notations(cells, expected):
    assert read_scores(cells) == expected


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=5))
def test_a_float_is_read_exactly(scores):
    assert read_scores(scores) == scores


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        *((cell, "is not a finite number") for cell in ("inf", "-Infinity", "high", "1_0", "1,2,3", "[1, 2]", "True")),
        ("1e999", "is over the limit"),
        ("1,250", "can mean 1250 or 1.25"),
    ],
)
def test_an_invalid_score_is_rejected_with_its_row(cell, problem):
    with pytest.raises(InputError, match=f'in row 2 of the column "label" of the list {problem}'):
        read_scores(["1", cell])


def test_percentages_among_other_numbers_are_rejected():
    with pytest.raises(InputError, match=r'"0.4" in row 2 .* has no percent sign, unlike "45%"'):
        read_scores(["45%", "0.4"])


def test_label_map_renames_a_score_only_to_a_number_or_to_missing():
    label_map = {"low": "0.1", "-99": "", "0": "negative"}
    assert read_scores(["Low", "-99.0", "0"], label_map=label_map) == [0.1, None, 0]


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (FRACTIONS * 3, "regression"),
        ([*FRACTIONS[:5], "NA"], "regression"),
        ([f"{index}.5%" for index in range(12)], "regression"),
        ([1, 2, 3, 4, 5], "multiclass"),
        (["0.0", "1.0"], "multiclass"),
        ([index / 2 for index in range(11)] * 3, "multiclass"),
        ([index / 10 for index in range(11)] * 3, "multiclass"),
        (list(range(100)), "multiclass"),
    ],
)
def test_many_distinct_fractions_imply_regression(cells, task):
    assert read_column(cells).tasks == {"label": task}


def test_one_word_among_many_fractions_is_an_error_and_not_a_class():
    with pytest.raises(InputError, match='"high" in row 13'):
        read_column([*FRACTIONS, "high"])


def test_a_repeated_header_is_skipped_before_scores_are_parsed():
    records = [{"text": "a", "label": 1}, {"text": "text", "label": "label"}, {"text": "", "label": "total"}]
    assert read_posts(records, ReadOptions(tasks=REGRESSION)).labels == {"label": ["1.0"]}


def test_make_head_standardizes_scores_and_rejects_a_constant_column():
    head = make_head(read_column([1, 5, None], tasks=REGRESSION), "label", "mean")
    assert (head.task, head.kind, head.score_offset, head.score_scale) == ("regression", "mean", 3, 2)
    with pytest.raises(InputError, match=r"has the score 0\.1 in every labelled row"):
        make_head(read_column([0.1] * 3, tasks=REGRESSION), "label")
    with pytest.raises(InputError, match=r"300 distinct labels.*tasks=\{'label': 'regression'\}"):
        make_head(read_column(range(300)), "label")
