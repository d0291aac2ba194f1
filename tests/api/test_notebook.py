import nbformat
from nbclient import NotebookClient

PROGRESS_CELL = """
import time
from sentkit.io.progress import track_progress
for seconds in track_progress([1.05, 0, 0], "<b>Working"):
    time.sleep(seconds)
"""


def test_a_notebook_shows_a_report_as_html_and_one_progress_bar(int8_model):
    posts = [{"text": "<script>alert(1)</script>", "label": label} for label in ("positive", "negative")]
    report_cell = f"import sentkit\nsentkit.load_model({str(int8_model.path)!r}).evaluate_dataset({posts!r})"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [report_cell, PROGRESS_CELL])))
    NotebookClient(notebook, timeout=300).execute()

    report, (bar,) = notebook.cells[0].outputs[-1].data["text/html"], notebook.cells[1].outputs
    assert "Confusion matrix" in report
    assert ("&lt;script&gt;" in report, "<script" in report, "<html" in report) == (True, False, False)
    assert bar.data["text/html"] == '<progress value="1.000"></progress> &lt;b&gt;Working: 100%, 0:00:00 left'
