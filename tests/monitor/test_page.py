"""The report page in Chromium, offline."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sentkit.reporting.figures import Matrix
from sentkit.reporting.page import Page, Section, Table

MARKUP = "</script><img src=x onerror=alert(1)><b>{a|粗}</b><!--"
RED, BLUE = "#c5392f", "#2f74c0"


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser


@pytest.fixture
def open_report(tool, request, cli, sqlite, tmp_path):
    """A function that opens the report. The test fails if the page causes a request, a dialog or an error."""
    tool("chromium")
    path, events = tmp_path / "报告.html", []
    viewport = {"width": 1200, "height": 1600}
    with request.getfixturevalue("browser").new_page(offline=True, viewport=viewport, timezone_id="Asia/Tokyo") as page:
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: events.append(event))

        def open_page(*arguments):
            assert cli("monitor", "report", "--db", sqlite, "--out", path, *arguments).status == 0
            page.goto(path.as_uri())
            return page

        yield open_page
    assert events == []


def read_tooltips(page, period_count):
    """Hover over each of the `period_count` visible periods, and return the texts in its tooltip."""
    box, tooltips = page.locator("#zoom").bounding_box(), []
    for index in range(period_count):
        page.mouse.move(box["x"] + box["width"] * (index + 0.5) / period_count, box["y"] - 100)
        expect(page.locator("#tooltip")).to_be_visible()
        tooltips.append(page.locator("#tooltip").locator(".title, .name, .value").all_text_contents())
    return tooltips


def read_bar_colors(page, period_count):
    """Return, for each visible period, the colour that is painted at each post from the axis upwards."""
    script = """(periodCount) => {
        const ticks = [...document.querySelectorAll(".y-tick")].filter((tick) => !tick.textContent.endsWith("%"));
        const [bottom, top] = [ticks[0], ticks.at(-1)].map((tick) => tick.previousSibling.getBBox());
        const max = Number(ticks.at(-1).textContent);
        return Array.from({ length: periodCount }, (_, index) => Array.from({ length: max }, (_, post) => {
            const x = bottom.x + (bottom.width * (index + 0.5)) / periodCount;
            const point = new DOMPoint(x, bottom.y + ((top.y - bottom.y) * (post + 0.5)) / max);
            const bar = [...document.querySelectorAll(".bars")].findLast((path) => path.isPointInFill(point));
            return bar?.getAttribute("fill");
        }).filter(Boolean));
    }"""
    return page.evaluate(script, period_count)


def drag_zoom(page, start_fraction, end_fraction, x_offset=0):
    box = page.locator("#zoom").bounding_box()
    page.mouse.move(box["x"] + box["width"] * start_fraction + x_offset, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * end_fraction + x_offset, box["y"] + 10)
    page.mouse.up()
    return page.text_content("#zoom-range").replace("2024-03-", "")


def test_page_charts_the_counts_and_shows_posts_as_text(open_report, sqlite, ingest_rows):
    rows = [["2024-03-01", "外卖", "消极 0.99 等了两个小时😡"], ["2024-03-01", "外卖", "积极 0.51 还行吧"]]
    rows += [
        ["2024-03-01", "", "积极"],
        ["2024-03-01", "", "积极"],
        ["2024-03-03", f"#{MARKUP}#", f"消极 0.7 {MARKUP}"],
    ]
    ingest_rows(sqlite, rows, labels=("消极", "积极"))
    page = open_report("--by", "day")
    assert read_tooltips(page, 3) == [
        ["2024-03-01", "消极", "1", "积极", "3", "Negative share", "25.0%"],
        ["2024-03-02", "消极", "0", "积极", "0", "Negative share", "no posts"],
        ["2024-03-03", "消极", "1", "积极", "0", "Negative share", "100.0%"],
    ]
    assert read_bar_colors(page, 3) == [[RED, BLUE, BLUE, BLUE], [], [RED]]
    # The line plot spans y = 150 (0%) to y = 30 (100%), and a period without posts starts a new subpath.
    subpaths = page.get_attribute(".line", "d").split("M")[1:]
    assert [float(subpath.split(",")[1]) for subpath in subpaths] == [120, 30]

    page.select_option("#topic", label="外卖")
    assert read_bar_colors(page, 3) == [[RED, BLUE], [], []]
    page.click("#legend button:has-text('消极')")
    assert read_bar_colors(page, 3) == [[BLUE], [], []]

    ranking = page.locator("#ranking").locator(".name, .caption").all_text_contents()
    assert ranking == ["外卖", "50.0% of 2", MARKUP, "100.0% of 1"]
    widths = [bar.bounding_box()["width"] for bar in page.locator("#ranking .bar").all()]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 1, 1, 0])
    assert page.locator("#most-negative .text").all_text_contents() == [rows[0][2]]
    page.select_option("#topic", label="All posts")
    assert page.locator("#most-negative .text").all_text_contents() == [rows[0][2], f"消极 0.7 {MARKUP}"]
    assert page.locator("#least-certain .text").first.text_content() == rows[1][2]
    page.locator("#ranking .row").last.hover()
    expect(page.locator("#tooltip .title")).to_have_text(MARKUP)
    assert page.locator("img, b").count() == 0


def test_zoom_selects_pans_resizes_and_resets(open_report, sqlite, ingest_rows):
    ingest_rows(sqlite, [[f"2024-03-{day:02}", "a", "negative"] for day in (1, 4, 4, 10)])
    page = open_report("--by", "day")
    assert drag_zoom(page, 0.25, 0.45) == "03 to 05"
    assert read_bar_colors(page, 3) == [[], [RED, RED], []]
    assert page.locator(".x-tick").all_text_contents() == ["2024-03-03", "2024-03-04", "2024-03-05"]
    assert drag_zoom(page, 0.35, 0.99) == "08 to 10"
    assert drag_zoom(page, 0.7, 0.5, x_offset=-5) == "06 to 10"
    page.press("#zoom-end", "ArrowLeft")
    page.select_option("#topic", label="a")
    assert [tooltip[0][-2:] for tooltip in read_tooltips(page, 4)] == ["06", "07", "08", "09"]
    page.click("#zoom-reset")
    assert page.text_content("#zoom-range") == "2024-03-01 to 2024-03-10"


def test_page_shows_labels_as_text_and_handles_an_empty_selection(open_report, sqlite, ingest_rows):
    labels = ("<b>up</b>", "constructor")
    ingest_rows(sqlite, [["2024-03-01", "a", labels[0]]], labels=labels)
    page = open_report()
    assert read_tooltips(page, 1) == [["2024-03-01 00:00", labels[0], "1", labels[1], "0"]]
    assert page.locator("#legend button").all_text_contents() == list(labels)
    assert page.locator("b, #most-negative, .line").count() == 0
    assert "None of the 1 stored" in open_report("--since", "1h").text_content("#summary")


def test_page_charts_label_sets_as_shares_of_posts(open_report, sqlite, ingest_texts):
    texts = ["Acme anger fear; Zenith joy", "acme anger joy", "acme"]
    ingest_texts(sqlite, texts, [1, 1, 2], ["Acme=acme", f"{MARKUP.replace('=', '')}=zenith"], aspect_column="target")
    page = open_report("--head", "emotions", "--by", "day", "--group-by", "aspect")
    counts = ["Negative", "2", "Others", "1"]
    shares = ["anger", "66.7%", "fear", "33.3%", "joy", "66.7%", "Negative share", "66.7%"]
    assert read_tooltips(page, 2)[0] == ["2024-03-01", *counts, *shares]
    shares = page.locator("#label-shares").locator(".name, .caption").all_text_contents()
    assert shares == ["anger", "50.0% (2)", "joy", "50.0% (2)", "fear", "25.0% (1)"]
    cells = page.locator("#least-certain").locator(".aspect, .label").all_text_contents()
    assert cells == ["Acme", "anger, fear", "zenith", "joy", "Acme", "anger, joy", "Acme", "(none)"]
    assert page.locator("img, b").count() == 0


def test_page_charts_mean_scores_with_their_cutoff(open_report, sqlite, ingest_texts):
    ingest_texts(sqlite, ["#a -2.0", "#a -1.0", "#b 2.0"], [1, 1, 3], heads=["valence"])
    page = open_report("--by", "day", "--negative-below", "0")
    assert read_tooltips(page, 3)[:2] == [
        ["2024-03-01", "Negative", "2", "Others", "0", "Mean score", "-1.5"],
        ["2024-03-02", "Negative", "0", "Others", "0", "Mean score", "no posts"],
    ]
    # The line plot spans y = 250 (a score of -2) to y = 30 (2).
    subpaths = page.get_attribute(".line", "d").split("M")[1:]
    assert [float(subpath.split(",")[1]) for subpath in subpaths] == [222.5, 30]
    assert page.get_attribute(".cutoff", "d").startswith("M60,140H")
    assert page.locator("#ranking .caption").all_text_contents() == ["-1.5 (n = 2)", "2 (n = 1)"]
    assert page.locator(".scale-labels .note").all_text_contents() == ["-2", "2"]
    assert page.locator("#highest-scores .score").all_text_contents() == ["2", "-1", "-2"]


def test_filter_replaces_the_tables_and_label_shares(open_report, sqlite, ingest_texts):
    # The 20 posts of the unfiltered tables are all of Acme.
    texts = [*(f"acme anger {index}" for index in range(25)), "zenith fear #rare", "zenith joy"]
    ingest_texts(sqlite, texts, brands=["Acme=acme", "Zenith=zenith"], heads=["emotions"])
    page = open_report()
    negative_posts, uncertain_posts = page.locator("#most-negative .text"), page.locator("#least-certain .text")
    assert negative_posts.all_text_contents() == texts[:20]
    assert page.locator("#topic option").all_text_contents() == ["All posts", "Acme", "Zenith", "rare"]
    page.select_option("#topic", label="Zenith")
    assert (negative_posts.all_text_contents(), uncertain_posts.all_text_contents()) == (texts[25:26], texts[25:])
    assert page.locator("#label-shares .caption").all_text_contents() == ["50.0% (1)", "50.0% (1)", "0.0% (0)"]
    page.click("#ranking .row:has-text('rare')")
    assert (page.input_value("#topic"), uncertain_posts.all_text_contents()) == ("3", texts[25:26])
    page.press("#ranking [aria-pressed=true]", "Enter")
    assert negative_posts.all_text_contents() == texts[:20]


def test_brands_share_their_axes_and_a_share_axis_ends_at_100_percent(open_report, sqlite, ingest_texts):
    texts = ["acme negative", *["acme positive"] * 9, "zenith positive", "acme positive"]
    ingest_texts(sqlite, texts, [1] * 11 + [3], ["Acme=acme", "Zenith=zenith"])
    page = open_report("--by", "day")
    assert page.locator(".y-tick:has-text('%')").all_text_contents() == ["0%", "25%", "50%", "75%", "100%"]
    cells = page.locator("#brands tbody").locator(".brand, .volume, .estimate").all_text_contents()
    assert cells == ["Acme", "11 91.7%", "9.1% 1.6% to 37.7%", "Zenith", "1 8.3%", "0.0% 0.0% to 79.3%"]
    assert page.locator("#brands .interval").last.get_attribute("style") == "left: 0.00%; width: 79.35%"
    lines = [line.get_attribute("d") for line in page.locator(".trend-line").all()]
    assert lines == ["M0.5,0.9000M2.5,1.0000", "M0.5,1.0000"]
    heights = [float(bar.get_attribute("height")) for bar in page.locator(".volume-plot rect").all()]
    assert heights == [1, 0, 0.1, 0.1, 0, 0]


def test_page_decodes_entities_and_keeps_the_result_as_text(open_report, sqlite, ingest_texts):
    text = "negative AT&amp;T &lt;b&gt;it&#39;s&lt;/b&gt; &notreal; #问&amp;答#"
    ingest_texts(sqlite, [text], brands=["AT&T=at&t", "<b>x</b>=negative"])
    page = open_report()
    page.select_option("#topic", label="问&答")
    cells = page.locator("#most-negative").locator(".text, .topics").all_text_contents()
    assert cells == ["negative AT&T <b>it's</b> &notreal; #问&答#", "<b>x</b>, AT&T, 问&答"]
    assert page.locator("b").count() == 0


READ_ALL_TEXT = """() => [document, ...[...document.querySelectorAll("template")].map(({ content }) => content)]
    .flatMap((root) => [...root.querySelectorAll(":not(script, style)")])
    .flatMap((element) => [
        ...[...element.childNodes].filter((node) => node instanceof Text).map((node) => node.data),
        ...["aria-label", "aria-valuetext", "title", "label", "data-name"].map((name) => element.getAttribute(name)),
    ]).join(" ")"""
COUNT_OVERFLOWS = """() => [...document.querySelectorAll("html, .wide, td div:not(.whisker)")]
    .filter((element) => element.scrollWidth > element.clientWidth).length"""


@pytest.mark.parametrize("arguments", ["label", "emotions --group-by aspect", "valence --negative-below 0", "valence"])
def test_chinese_page_has_no_english_and_fits_a_phone(open_report, sqlite, ingest_texts, arguments):
    long_name = "名" * 80
    texts = [*[f"甲 negative anger -1.0 #{long_name}#"] * 5, f"{long_name} positive joy 2.0 {'1' * 3000}"]
    ingest_texts(sqlite, texts, [1] * 5 + [3], ["甲=甲", f"{long_name}={long_name}"], aspect_column="target")
    open_report("--lang", "zh", "--top", 1)  # the next run replaces a Chinese page
    page = open_report("--lang", "zh", "--head", *arguments.split())
    assert (page.get_attribute("html", "lang"), page.title()) == ("zh-CN", "舆情报告")
    assert page.text_content("#zoom-range") == "2024年3月1日 00:00 至 2024年3月3日 00:00"
    page.locator("#timeline").hover()
    data_words = {"negative", "neutral", "positive", "anger", "fear", "joy", "UTC", "r"}
    assert set(re.findall("[A-Za-z]+", page.evaluate(READ_ALL_TEXT))) - data_words == set()
    page.mouse.move(0, 0)
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    assert page.evaluate(COUNT_OVERFLOWS) == 0


def test_shared_template_fits_a_phone_and_decodes_entities(tool, request):
    tool("chromium")
    columns = ["Text", 'a"; color: red', *(f"Long column {index}" for index in range(7))]
    wide_table = Table("w" * 80, columns, [["&lt;b&gt; &amp; " + "x" * 200, *["0.123 to 0.456"] * 8]])
    narrow_table = Table("Narrow", ["a", "b"], [["x", "y" * 200]])
    matrix = Matrix("Matrix", "True", [f"long label {index}" for index in range(8)], [[1234] * 8] * 8)
    report = Page("t" * 80, [], [wide_table], failures=["f" * 80], sections=[Section("s", [narrow_table], [matrix])])
    with request.getfixturevalue("browser").new_page(offline=True, viewport={"width": 360, "height": 700}) as page:
        page.set_content(report.render_html("page.html.jinja"))
        assert page.evaluate(COUNT_OVERFLOWS) == 0
        assert page.locator("td").first.text_content().startswith("<b> & x")
        column_name = page.locator("td").nth(1).evaluate("(cell) => getComputedStyle(cell, '::before').content")
        assert column_name == r'"a\"; color: red"'
