"""Time the monitor's commands on two public data sets, and on a database of a million posts.

python benchmarks/monitor.py DATA WEIBO_MODEL TWITTER_MODEL --out DIRECTORY

DATA holds weibo_covid/posts.csv and airline/tweets.csv. The databases, pages and review files remain in DIRECTORY.
"""

import json
import random
import resource
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit.data.settings import ReadOptions
from sentkit.monitor.brands import BrandMatcher
from sentkit.monitor.database import Database, store_timezone
from sentkit.monitor.ingest import BATCH_SIZE
from sentkit.monitor.queries import count_posts
from sentkit.monitor.schema import compute_digest
from sentkit.monitor.settings import IngestSettings
from sentkit.monitor.source import Post, PostFile
from sentkit.monitor.store import store_posts
from sentkit.monitor.timezones import SECONDS_PER_DAY, parse_timezone
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.local import LocalModel
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings

YEAR_START = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp())
TARGET_SECONDS = 10
# Frequent words of the Weibo posts, in place of brands.
BRANDS = BrandMatcher(["Wuhan=武汉", "Hospital=医院", "Mask=口罩", "Doctor=医生"])


def time_command(title: str, *arguments: object) -> float:
    """Run `sentkit monitor` with `arguments` in a new process, print a row named `title`, and return the seconds.

    The CPU time excludes that of Triton and of a database server.
    """
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "sentkit", "monitor", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    seconds, after = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode > (arguments[0] == "check") or "Traceback" in process.stderr:
        sys.exit(process.stderr)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    output = process.stdout
    summary = _format_summary(json.loads(output)) if "--json" in arguments else output.split(". ")[0].strip()
    print(f"| {title} | {seconds:.1f} | {cpu_seconds:.1f} | {summary} |", flush=True)
    return seconds


def _format_summary(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items() if isinstance(value, int) or name == "by")


def time_workflow(posts_path: Path, model_path: Path, output_directory: Path, *ingest_options: str) -> None:
    """Time all four commands on `posts_path`, with the model at `model_path` served by Triton."""
    name = posts_path.parent.name
    database = ("--db", output_directory / f"{name}.db")
    database[1].unlink(missing_ok=True)
    with run_server(ModelDirectory(model_path), ServerSettings(port=0)) as server:
        for title in ("ingest", "ingest again"):
            arguments = (posts_path, *database, "--url", server.url, *ingest_options, "--json")
            time_command(f"{name}: {title}", "ingest", *arguments)
    time_command(f"{name}: report", "report", *database, "--out", output_directory / f"{name}.html", "--json")
    time_command(f"{name}: check", "check", *database)
    review_path = output_directory / f"{name}-review.csv"
    time_command(f"{name}: review", "review", *database, "--out", review_path, "--overwrite")


def populate_database(database_url: str, posts_path: Path, model_path: Path, post_count: int) -> None:
    """Store `post_count` posts sampled from `posts_path`, spread over a year, with new topics every 14 days."""
    source = PostFile(posts_path, IngestSettings(), ReadOptions())
    pool = [BRANDS.add_brands(post, takes_aspects=False) for post in source.iter_posts(UTC)]
    classified = list(zip(pool, LocalModel(model_path).classify([post.text for post in pool]), strict=True))
    generator = random.Random(0)
    with Database(database_url, create=True) as database:
        with database.begin_write() as connection:
            stored_count = count_posts(connection)
            store_timezone(connection, parse_timezone("America/New_York"))  # a zone with daylight saving time
        for start in range(stored_count, post_count, BATCH_SIZE):
            posts, results = [], {}
            for index in range(start, min(start + BATCH_SIZE, post_count)):
                post, result = generator.choice(classified)
                seconds = 365 * SECONDS_PER_DAY * index // post_count + generator.randrange(SECONDS_PER_DAY)
                topics = tuple(f"{topic} {seconds // (14 * SECONDS_PER_DAY)}" for topic in post.topics)
                key, posted_at = compute_digest(index), YEAR_START + seconds
                posts.append(Post(key, str(index), posted_at, False, post.text, topics, brands=post.brands))
                results[posts[-1].key] = result
            with database.begin_write() as connection:
                store_posts(connection, posts, results)


def main(
    data_directory: Path,
    weibo_model: Path,
    twitter_model: Path,
    output_directory: Annotated[Path, typer.Option("--out")],
    post_count: Annotated[int, typer.Option("--posts")] = 1_000_000,
    database_url: Annotated[
        str | None, typer.Option("--db", help="The database for the million posts. By default, a file in --out.")
    ] = None,
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    weibo_path, tweets_path = data_directory / "weibo_covid/posts.csv", data_directory / "airline/tweets.csv"
    print(f"On {get_cpu_name()}\n\n| | Seconds | CPU seconds | Result |\n|---|---|---|---|")
    time_workflow(weibo_path, weibo_model, output_directory, "--timezone", "Asia/Shanghai")
    time_workflow(tweets_path, twitter_model, output_directory, "--topic-column", "airline", "--timezone", "-08:00")

    database_url = database_url or str(output_directory / "large.db")
    populate_database(database_url, weibo_path, weibo_model, post_count)
    title, report = f"{post_count:,} posts", ("report", "--db", database_url, "--out", output_directory / "large.html")
    seconds = max(
        time_command(f"{title}: report without a page", *report[:3], "--json"),
        time_command(f"{title}: report", *report, "--json"),
        time_command(f"{title}: report by hour", *report, "--json", "--by", "hour"),
    )
    time_command(f"{title}: check", "check", "--db", database_url)
    time_command(f"{title}: check of the last day", "check", "--db", database_url, "--since", "2024-12-30")
    print(f"\nThe target of {TARGET_SECONDS} s is {'met' if seconds < TARGET_SECONDS else 'not met'}.")


if __name__ == "__main__":
    typer.run(main)
