from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sentkit.monitor.brand_comparison import choose_trend_periods
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.intervals import compute_mean_interval, compute_share_interval
from sentkit.monitor.report import build_report, build_report_with_views
from sentkit.monitor.settings import IngestSettings, ReportSettings

BRANDS = ["Acme=acme", "Zenith=zenith"]


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (3, 10), (0, 500), (2681, 3881)])
def test_share_interval_is_the_wilson_interval(count, total):
    expected = stats.binomtest(count, total).proportion_ci(method="wilson")
    assert compute_share_interval(count, total) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("count", [5, 12, 400])
def test_mean_interval_is_the_t_interval(count):
    values = np.random.default_rng(0).normal(size=count)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    interval = compute_mean_interval(count, values.sum(), values @ values)
    assert interval == pytest.approx(expected, abs=0.003 * (expected[1] - values.mean()))
    assert compute_mean_interval(4, 1, 1) is None


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sampled_from([3600, 86_400]), st.lists(st.integers(10_000, 40_000), min_size=1, max_size=3))
def test_trend_periods_cover_the_timeline_and_never_split_a_period(period_seconds, indices):
    starts = [period_seconds * index for index in indices]
    periods = choose_trend_periods(starts, period_seconds)
    assert len(periods) <= 16
    assert (periods.start % period_seconds, periods.step % period_seconds) == (0, 0)
    assert periods[0] <= min(starts) < periods[0] + periods.step
    assert periods[-1] <= max(starts) < periods[-1] + periods.step


def test_brands_have_their_own_labels_volume_and_trend(run_monitor, database_url, ingest_texts):
    texts = ["acme negative 1.0; zenith positive 9.0", *(f"acme positive {score}.0" for score in range(2, 6))]
    ingest_texts(database_url, texts, [1, 1, 3, 3, 3], BRANDS, aspect_column="target")
    acme, zenith = run_monitor("report", "--by", "day", "--json").json()["brands"]
    assert (acme["brand"], acme["posts"], acme["negative_share"], acme["share_of_voice"]) == ("Acme", 5, 0.2, 5 / 6)
    assert acme["negative_share_interval"] == acme["label_share_intervals"]["negative"]
    assert acme["negative_share_interval"] == pytest.approx([0.0362, 0.6245], abs=1e-4)
    assert [(point["posts"], point["negative_share"]) for point in acme["trend"]] == [(2, 0.5), (0, None), (3, 0)]
    assert [datetime.fromisoformat(point["end"]).day for point in zenith["trend"]] == [2, 3, 4]
    assert zenith["labels"] == {"negative": 0, "positive": 1, "neutral": 0}

    acme, zenith = build_report(database_url, ReportSettings(head="valence")).brands
    assert (acme.mean_score, acme.negative_share, zenith.mean_score_interval) == (3, None, None)
    assert acme.mean_score_interval == pytest.approx((1.037, 4.963), abs=0.01)
    words = " ".join(run_monitor("report", "--by", "day", "--top", 1).out.split())
    assert all(part in words for part in ("(1 of 2)", "Acme 5 83.3% 20.0% 3.6% to 62.4%", "Acme ▆·█ ▅·▁")), words


def test_selection_narrows_the_posts_of_brands_or_chooses_among_them(database_url, ingest_texts):
    def count_brand_posts(**options):
        return {brand.brand: brand.posts for brand in build_report(database_url, ReportSettings(**options)).brands}

    ingest_texts(database_url, ["acme zenith #late", "zenith", "zenith #late", "#late"], brands=BRANDS)
    assert list(count_brand_posts().items()) == [("Zenith", 3), ("Acme", 1)]
    assert count_brand_posts(topics=["late"]) == {"Zenith": 2, "Acme": 1}
    assert count_brand_posts(topics=["Acme"]) == {"Acme": 1}
    assert count_brand_posts(since="2024-04-01") == {}


def test_aspect_excludes_the_hashtag_of_its_name(sqlite, write_csv, make_keyword_classifier):
    rows = [["food negative; staff positive", "food"], ["#food; staff negative", "staff"]]
    path = write_csv(["id", "time", "text", "target"], *([index, "2024-03-01", *row] for index, row in enumerate(rows)))
    ingest_files([path], sqlite, make_keyword_classifier(aspect_column="target"), IngestSettings(timezone="UTC"))
    _, views = build_report_with_views(sqlite, ReportSettings())
    assert [(view.name, view.is_brand, [post.aspect for post in view.posts["most_negative"]]) for view in views] == [
        ("food", True, ["food"]),
        ("staff", True, ["staff"]),
        ("food", False, ["food", "staff"]),
    ]
