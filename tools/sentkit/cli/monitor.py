"""The `sentkit monitor` commands."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sentkit.cli import options
from sentkit.cli.console import escape_controls, print_json, print_line, print_page, print_table
from sentkit.cli.parameters import Command, add_options
from sentkit.data.settings import TEXT_SETTINGS, ReadOptions
from sentkit.monitor.settings import (
    ApplySettings,
    CheckSettings,
    IngestSettings,
    ReportSettings,
    RescoreSettings,
    ReviewSettings,
    WebhookSettings,
)
from sentkit.runtime.errors import CheckError, InputError, ParameterError, format_parameter

if TYPE_CHECKING:
    from sentkit.data.label_files import LabelFile
    from sentkit.monitor.check import CheckResult
    from sentkit.monitor.queries import TopicCount
    from sentkit.monitor.report import TopicSummary

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Store classified posts, chart them, and alert.")

DatabaseUrl = Annotated[
    str,
    typer.Option(
        "--db",
        metavar="URL",
        envvar="SENTKIT_DB",
        help="A SQLite file, sqlite:///FILE or mysql://USER:PASSWORD@HOST/NAME.",
    ),
]
REVIEW_FILE_SETTINGS = ReadOptions.select_fields("text_column", "encoding")
LABEL_FILE_HELP = "A .csv, .tsv, .jsonl or .parquet file."


@app.command("ingest", cls=Command)
@add_options(options.ENSEMBLE_NAME, *TEXT_SETTINGS, *IngestSettings.select_fields(), *options.ACCESS_SETTINGS)
def run_ingest_command(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files of posts.")],
    database_url: DatabaseUrl,
    url: options.RemoteUrl = None,
    model_path: options.LocalModelPath = None,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Classify posts, and store each one once."""
    classifier = options.create_classifier(model_path, url, settings)
    from sentkit.monitor.ingest import ingest_files

    ingest_settings, read_options = IngestSettings.from_keywords(settings), ReadOptions.from_keywords(settings)
    with classifier:
        result = ingest_files(paths, database_url, classifier, ingest_settings, read_options)
    if as_json:
        print_json({key: value for key, value in vars(result).items() if value is not None})
    else:
        print_line(
            f"Stored {result.stored} new posts. Of {result.rows} rows, {result.repeated} were stored already "
            f"and {result.left_out} left out."
            + ("" if result.aspects is None else f" Labelled {result.aspects} aspects.")
            + (f" Corrected the time of {result.moved} posts." if result.moved else "")
        )
        _print_exclusion(result.mostly_unknown)


@app.command("report", cls=Command)
@add_options(*ReportSettings.select_fields())
def run_report_command(
    database_url: DatabaseUrl,
    html_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE.html", dir_okay=False, help="The page to write.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Show sentiment over time, by topic and by brand."""
    from sentkit.monitor.messages import load_messages
    from sentkit.monitor.page import write_report_page
    from sentkit.monitor.report import build_report
    from sentkit.monitor.report_text import build_text_report

    report_settings = ReportSettings(**settings)
    if html_path:
        report = write_report_page(database_url, html_path, report_settings, overwrite=overwrite)
    else:
        report = build_report(database_url, report_settings)
    if as_json:
        print_line(json.dumps(report, default=vars, ensure_ascii=False))
        return
    messages = load_messages(report_settings.language)
    print_page(build_text_report(report, messages))
    footer = messages.format("page_path", path=html_path) if html_path else messages.format("page_hint", option="--out")
    print_line(f"\n{footer}")


def _print_exclusion(post_count: int) -> None:
    from sentkit.monitor.report import describe_exclusion

    if exclusion := describe_exclusion(post_count):
        print_line(exclusion)


def _print_topics(title: str, topics: "Sequence[TopicCount | TopicSummary]", group_by: str) -> None:
    has_scores = any(topic.mean_score is not None for topic in topics)
    has_polarity = any(topic.negative is not None for topic in topics)
    rows = [
        [topic.topic, str(topic.posts)]
        + ([str(topic.negative), f"{topic.negative_share:.1%}"] if has_polarity else [])
        + ["" if topic.mean_score is None else f"{topic.mean_score:.4g}"] * has_scores
        for topic in topics
    ]
    if rows:
        print_table(
            title,
            [group_by.capitalize(), "Posts", *["Negative", "Share"] * has_polarity, *["Mean score"] * has_scores],
            rows,
        )


@app.command("check", cls=Command)
@add_options(*WebhookSettings.select_fields(), *CheckSettings.select_fields())
def run_check_command(
    database_url: DatabaseUrl,
    as_json: options.AsJson = False,
    webhook_url: Annotated[
        str | None,
        typer.Option(
            "--webhook",
            metavar="URL",
            envvar="SENTKIT_WEBHOOK",
            help="Notified once of each incident. SENTKIT_WEBHOOK_SECRET signs messages to DingTalk and Feishu.",
        ),
    ] = None,
    **settings: Any,
) -> None:
    """Exit 1 while a topic's negative share or volume is higher than usual, or the data is stale."""
    from sentkit.monitor.check import check_topics
    from sentkit.monitor.webhook import Webhook

    webhook_format = WebhookSettings.from_keywords(settings).webhook_format
    if webhook_format and webhook_url is None:
        raise ParameterError("webhook_format", webhook_format, "needs a URL. Give --webhook, or set SENTKIT_WEBHOOK.")
    secret = os.environ.get("SENTKIT_WEBHOOK_SECRET")
    webhook = None if webhook_url is None else Webhook(webhook_url, webhook_format, secret)
    check_settings = CheckSettings.from_keywords(settings)
    result = check_topics(database_url, check_settings, webhook)
    if as_json:
        other_fields = {key: value for key, value in vars(result).items() if key != "alert"}
        print_json({"passed": result.alert.is_empty, **result.alert.to_dict(), **other_fields})
    else:
        _print_check_result(result, check_settings.group_by)
        if webhook and not result.alert.is_empty and not result.undelivered:
            count = len(result.notified) + result.notified_stale
            print_line(f"\nNotified of {count} new incidents." if count else "\nNotified before.")
    if result.undelivered:
        raise CheckError(f"The webhook was not notified: {result.undelivered}.")
    if not result.alert.is_empty:
        raise typer.Exit(1)


def _print_check_result(result: "CheckResult", group_by: str) -> None:
    from sentkit.monitor.negative_rule import describe_cutoff

    alert = result.alert
    if alert.stale:
        print_line(
            f"The data is stale: {alert.stale}. Check the crawler and `sentkit monitor ingest`. "
            "To check a past window, give --until. To allow older data, give --max-age."
        )
    cutoff = describe_cutoff(alert.negative_below, alert.negative_above)
    cutoff = f" ({cutoff})" if cutoff else ""
    if alert.threshold is None:
        finding = f"have a higher negative share{cutoff} or volume than usual"
    else:
        finding = f"are over {100 * alert.threshold:g}% negative{cutoff}"
    print_line(
        f"{len(alert.topics)} of {result.judged} {group_by}s {finding}. "
        f"{result.too_small} more have under {alert.min_posts} posts."
    )
    print_line(f"The window starts at {alert.since}.")
    if compared_count := result.without_history - result.without_baseline:
        print_line(f"{compared_count} {group_by}s have no history yet, and were compared with the other posts.")
    if result.without_baseline:
        print_line(
            f"{result.without_baseline} {group_by}s were not tested: they have no history yet, and there are too few "
            "other posts to compare with. Ingest earlier posts, or give --threshold."
        )
    _print_exclusion(result.mostly_unknown)
    if alert.threshold is not None:
        _print_topics("Over the threshold", alert.topics, group_by)
    elif alert.topics:
        print_line("\n" + "\n".join(escape_controls(alert.format_topic(topic)) for topic in alert.topics))


@app.command("review", cls=Command)
@add_options(*ReviewSettings.select_fields(), *ApplySettings.select_fields(), *REVIEW_FILE_SETTINGS)
def run_review_command(
    database_url: DatabaseUrl,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", dir_okay=False, help=LABEL_FILE_HELP)
    ] = None,
    review_path: Annotated[
        Path | None, typer.Option("--apply", metavar="FILE", help="Store the corrections in this review file.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Export the least certain posts to correct, or store the corrections."""
    if (output_path is None) == (review_path is None):
        raise InputError("Give either --out FILE to write a review file, or --apply FILE to store its corrections.")
    export_names = {setting.name for setting in ReviewSettings.select_fields()}
    for name in sorted(settings.keys() - export_names if output_path else settings.keys() & export_names):
        raise InputError(f"{format_parameter(name)} goes with {'--apply' if output_path else '--out'}. Remove it.")
    if review_path:
        _apply_review(database_url, review_path, as_json, settings)
    elif output_path:
        from sentkit.monitor.review import export_review

        label_file = export_review(database_url, output_path, ReviewSettings(**settings), overwrite=overwrite)
        message = (
            f"Wrote {label_file.row_count} posts to {output_path}. Correct their labels, and store them with --apply. "
            "Or continue from the live model with this file:"
        )
        _print_label_file(label_file, output_path, message, as_json)


def _apply_review(database_url: str, review_path: Path, as_json: bool, settings: dict[str, Any]) -> None:
    from sentkit.monitor.review_apply import apply_review

    apply_settings, read_options = ApplySettings.from_keywords(settings), ReadOptions.from_keywords(settings)
    result = apply_review(database_url, review_path, apply_settings, read_options)
    if as_json:
        print_json(vars(result))
        return
    confirmed = f" and {result.confirmed} confirmed" if result.confirmed else ""
    print_line(f"Of {result.rows} rows, {result.corrected} are corrected{confirmed}, for {result.posts} stored posts.")
    if result.not_stored:
        print_line(f"{result.not_stored} rows were skipped, because their posts are not stored.")
    if result.emptied:
        print_line(f"{result.emptied} cells were emptied, so their posts count in no share of that head.")
    if result.unchanged:
        print_line(
            f"{result.unchanged} rows are unchanged, and stay model-labelled and in the queue. "
            "If you have checked them all, run again with --confirm-unchanged."
        )


def _print_label_file(label_file: "LabelFile", path: Path, message: str, as_json: bool) -> None:
    """Print `label_file` as JSON, or `message` and the command that trains on the file at `path`."""
    from sentkit.data.columns import TEXT_COLUMN

    if as_json:
        print_json(vars(label_file))
        return
    arguments = [] if label_file.text_column == TEXT_COLUMN.name else ["--text-column", label_file.text_column]
    arguments += ["--aspect-column", label_file.aspect_column] if label_file.aspect_column else []
    for head, task in label_file.tasks.items():
        arguments += ["--label-column", head, *([] if task == "multiclass" else ["--task", f"{head}={task}"])]
    print_line(message)
    print_line(
        escape_controls(shlex.join(["sentkit", "train", str(path), *arguments, "--base", "MODEL", "--out", "NEW"]))
    )


@app.command("export", cls=Command)
def run_export_command(
    database_url: DatabaseUrl,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", dir_okay=False, help=LABEL_FILE_HELP)],
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write the stored corrections to a file to train on."""
    from sentkit.monitor.export import export_corrections

    label_file = export_corrections(database_url, output_path, overwrite=overwrite)
    message = (
        f"Wrote {label_file.row_count} corrected posts to {output_path}. To continue from the live model with them:"
    )
    _print_label_file(label_file, output_path, message, as_json)


@app.command("rescore", cls=Command)
@add_options(options.ENSEMBLE_NAME, *RescoreSettings.select_fields(), *options.ACCESS_SETTINGS)
def run_rescore_command(
    database_url: DatabaseUrl,
    url: options.RemoteUrl = None,
    model_path: options.LocalModelPath = None,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Label the stored posts with a new release. Corrections stay, and a second run resumes."""
    classifier = options.create_classifier(model_path, url, settings)
    from sentkit.monitor.rescore import rescore_posts

    with classifier:
        result = rescore_posts(database_url, classifier, RescoreSettings.from_keywords(settings))
    if as_json:
        print_json(vars(result))
    else:
        line = f"Labelled {result.rescored} posts with release {result.release}. {result.up_to_date} already had it."
        line += f" {result.with_brands} name a brand." if settings.get("brands") else ""
        print_line(escape_controls(line))
