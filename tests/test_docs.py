"""The manual's links and options, and the tutorial's steps, which include the READMEs'. `.ci/run` runs `make`."""

import csv
import random
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import tiny
import typer

import sentkit
from sentkit.cli.app import app
from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.triton.settings import DEFAULT_URL
from sentkit_client import Client

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# Appended to the tutorial's commands, in place of their own values.
SPEED_OPTIONS = {
    "train": ["--layers", 1, "--learning-rate", 3e-4],
    "build-engine": ["--calibration-texts", 64],
    "bench": ["--seconds", 0.5],
}
# The tiny random encoder needs a higher rate than a pretrained one, and has too few posts for a strict gate.
LOOP_OPTIONS = {
    "train": ["--learning-rate", 3e-3, "--epochs", 8, "--batch-size", 32],
    "build-engine": ["--calibration-texts", 64, "--max-drop", 20],
}


def parse_steps(page_name):
    """Return the arguments of each shell line, and ["python", code] for each Python block, without comments."""
    steps = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page_name).read_text("utf-8"), re.DOTALL):
        lines = re.sub(r" +# .*", "", code).splitlines()
        steps += [["python", "\n".join(lines)]] if language == "python" else map(shlex.split, lines)
    return steps


def parse_sentkit_steps(page_name):
    return [step for step in parse_steps(page_name) if step[0] in ("sentkit", "python")]


def write_posts(path):
    """Write a CSV file as a Chinese Excel saves it."""
    sample, generator = read_posts(get_bundled_sample_path("zh"), ReadOptions()), random.Random(0)
    with path.open("w", encoding="gb18030", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["发布时间", "微博内容", "情感"])
        for index in range(600):
            label, chinese_label = (("positive", "正面"), ("negative", "负面"))[index % 2]
            texts = [text for text, other in zip(sample.texts, sample.labels["label"], strict=True) if other == label]
            text = "#外卖#" + "。".join(generator.sample(texts, 3))
            writer.writerow([f"2024/3/{1 + index % 28} 9:30", text, chinese_label])


def start_server(stack, arguments):
    """Run the `serve` command `arguments` on a free port until `stack` closes. Return its URL and its first line."""
    command = [sys.executable, "-m", "sentkit", *arguments, "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    line = server.stdout.readline()
    return re.search(r"127\.0\.0\.1:\d+", line)[0], line


def write_rows(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def test_chinese_readme_has_the_steps_of_the_english_one():
    assert parse_steps("README.zh.md") == parse_steps("README.md")


def test_tutorial_has_every_readme_step_in_order():
    readme_steps = parse_sentkit_steps("README.md")
    assert {step[0] for step in readme_steps} == {"sentkit", "python"}
    assert [step for step in parse_steps("docs/tutorial.md") if step in readme_steps] == readme_steps


def test_relative_links_resolve_to_a_file_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists(), page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], page


def test_documented_commands_have_the_options_shown():
    root_command = typer.main.get_command(app)
    for page in PAGES:
        for line in re.findall(r"(?:^|`)sentkit ([a-z][^`#\n]*)", page.read_text("utf-8"), re.MULTILINE):
            command = root_command
            for word in line.split():
                command = getattr(command, "commands", {}).get(word, command)
            options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
            assert set(re.findall(r"--[a-z][\w-]*", line.partition(" -- ")[0])) <= options | {"--help"}, (
                f"{page}: {line}"
            )


@pytest.mark.network
def test_tutorial_takes_a_raw_csv_to_a_served_int8_model(tmp_path, monkeypatch, capsys, cli, tool, base):
    tool("perf_analyzer")
    monkeypatch.chdir(tmp_path)
    write_posts(tmp_path / "posts.csv")
    url, outputs = None, {}
    # The commands cover the real default encoder, so the Python API can fine-tune a tiny one.
    tiny_settings = f"base={base!r}, epochs=4, learning_rate=3e-3, max_length=32"
    with ExitStack() as stack:
        for program, *arguments in parse_sentkit_steps("docs/tutorial.md"):
            arguments = [argument.replace(DEFAULT_URL, url or DEFAULT_URL) for argument in arguments]
            name = arguments[0]
            if program == "python":
                exec(name.replace("layers=4, epochs=1", tiny_settings), {})
                outputs["api" if "train_model" in name else "client"] = capsys.readouterr().out
            elif name == "serve":
                url, outputs[name] = start_server(stack, arguments)
            else:
                speed_options = SPEED_OPTIONS.get(name, [])
                for option in set(speed_options[::2]) & set(arguments):
                    del arguments[arguments.index(option) : arguments.index(option) + 2]
                result = cli(*arguments, *speed_options)
                assert result.status == 0, result.err
                outputs[name] = result.out
    assert "TF-IDF" in outputs["evaluate"]
    assert "onnxruntime int8" in outputs["serve"]
    assert [line.split()[0] for line in outputs["client"].splitlines()] == ["正面", "负面"]
    assert len(Path("predictions.csv").read_text("utf-8").splitlines()) == 601
    assert "p99" in outputs["bench"]
    assert "外卖" in Path("report.html").read_text("utf-8")
    assert "onnxruntime int8" in outputs["package"]
    assert outputs["api"] == "正面\n"


def test_feedback_loop_releases_a_model_that_has_learned_the_corrections(tmp_path, monkeypatch, cli, int8_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(int8_model.path, "models/live")
    # The live model has no token for this character, which makes any post negative.
    sample, marker = tiny.SAMPLE, "囧"
    plain = [{"text": text, "label": label} for text, label in zip(sample.texts, sample.labels["label"], strict=True)]
    marked = [{"text": f"{marker} {row['text']} {marker}", "label": "negative"} for row in plain]
    labels = {row["text"]: row["label"] for row in plain + marked}
    rows = [*marked[:120], *plain[120:], {"text": "@acmehelp best coffee"}]
    write_rows(
        "posts.csv",
        [{"id": index, "created_at": int(time.time()) - 60, "text": row["text"]} for index, row in enumerate(rows)],
    )
    write_rows("test.csv", marked[120:160])
    url, outputs = None, {}
    with ExitStack() as stack:
        for _, *arguments in parse_sentkit_steps("docs/feedback.md"):
            name = arguments[arguments[0] == "monitor"]
            if name == "serve":
                url, _ = start_server(stack, arguments)
                continue
            if "--apply" in arguments:
                rows = list(csv.DictReader(Path("review.csv").read_text("utf-8-sig").splitlines()))
                write_rows("review.csv", [row | {"label": labels.get(row["text"], row["label"])} for row in rows])
            result = cli(*(argument.replace(DEFAULT_URL, url) for argument in arguments), *LOOP_OPTIONS.get(name, []))
            assert result.status == 0, result.err
            outputs[name] = result.out
        with Client(url) as client:
            results, release = client.classify([row["text"] for row in marked[120:160]]), client.info().release
    assert [result.label for result in results].count("negative") >= 36
    assert (
        sum(
            result.label == "negative"
            for result in sentkit.load_model("models/live").classify([row["text"] for row in marked[120:160]])
        )
        < 30
    )
    assert list(results[0].heads) == ["label", "语言"]
    report = cli("monitor", "report", "--db", "posts.db", "--json").json()
    assert (report["releases"], report["posts"]) == ([release], 201)
    assert report["corrected"] >= 190
    assert "Acme" in Path("report.html").read_text("utf-8")
    assert marker in Path("comparison.html").read_text("utf-8")
