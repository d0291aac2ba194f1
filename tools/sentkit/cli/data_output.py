"""The text output of the commands under `sentkit data`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from sentkit.cli.console import escape_controls, print_line, print_table

if TYPE_CHECKING:
    from sentkit.data.scores import ScoreStatistics
    from sentkit.data.splitting import SplitReport
    from sentkit.inspection.agreement import AgreementReport
    from sentkit.inspection.drift import DriftReport
    from sentkit.inspection.lengths import LengthStatistics
    from sentkit.inspection.statistics import DatasetStatistics, FileStatistics, LabelStatistics

_MAX_LABELS_SHOWN = 30
_NO_LABEL = "(no label)"
_EMPTY_SET = "(empty set)"
_SCORE_COLUMNS = ("Posts", "Mean", "Std", "Min", "p25", "Median", "p75", "Max")
_KAPPA_NOTES = {"multilabel": ", mean over the labels", "regression": ", quadratic weights"}


def _print_lines(*lines: str) -> None:
    """Print the non-empty `lines`, all but the first indented."""
    print_line("\n  ".join(escape_controls(line) for line in lines if line))


def _format_skipped_rows(counts: Mapping[str, int]) -> list[str]:
    return [f"Skipped: {count} rows with {reason}" for reason, count in counts.items()]


def _format_count(count: int, total: int) -> str:
    return f"{count} ({count / total:.1%})"


def _format_lengths(lengths: "LengthStatistics") -> str:
    return f"{lengths.min} to {lengths.max}, median {lengths.median}, mean {lengths.mean:.1f}, p95 {lengths.p95}"


def _format_optional(value: float | None, format_spec: str = ".3f") -> str:
    return "undefined" if value is None else format(value, format_spec)


def _format_scores(scores: "ScoreStatistics | None") -> list[str]:
    count, *values = astuple(scores) if scores else (0,)
    return [str(count), *(f"{value:.4g}" for value in values)]


def _format_title(column_name: str, label_count: int) -> str:
    return (
        column_name
        if label_count <= _MAX_LABELS_SHOWN
        else f"{column_name}: top {_MAX_LABELS_SHOWN} of {label_count} labels"
    )


def print_statistics(report: "DatasetStatistics") -> None:
    """Print the statistics of each file in `report`, and the overlaps."""
    for index, file in enumerate(report.files):
        if index:
            print_line("")
        _print_file_statistics(file, report.tokenizer)
    if report.overlaps:
        print_table(
            "Overlap",
            ["Posts of", "Also in", "Exact duplicates", "Near-duplicates", "Fraction"],
            [
                [
                    *(overlap.file, overlap.also_in),
                    *(str(overlap.duplicates), str(overlap.near_duplicates), f"{overlap.share:.1%}"),
                ]
                for overlap in report.overlaps
            ],
        )


def _print_file_statistics(file: "FileStatistics", tokenizer_name: str | None) -> None:
    length_lines = [f"Characters: {_format_lengths(file.characters)}"]
    if tokens := file.tokens:
        sample_note = f", in a sample of {tokens.posts} posts" if tokens.posts < file.posts else ""
        length_lines += [
            f"Tokens ({tokenizer_name}{sample_note}): {_format_lengths(tokens.lengths)}; "
            f"{tokens.truncated_share:.1%} of posts are truncated",
            f"[UNK]: in {tokens.unk_post_share:.2%} of posts, {tokens.unk_token_share:.2%} of tokens",
        ]
    _print_lines(
        f"{file.file}: {file.posts} posts",
        *_format_skipped_rows(file.left_out),
        *length_lines,
        f"Duplicates: {_format_count(file.duplicates, file.posts)} exact, "
        f"{_format_count(file.near_duplicates, file.posts)} near",
        *(
            f"Conflicting labels in {name}: {column.conflicting_texts} texts, in {column.conflicting_posts} posts"
            for name, column in file.labels.items()
        ),
        "" if file.labels else "No label column was found. Set --label-column.",
    )
    if aspects := file.aspects:
        print_table(
            f"{aspects.column}: {aspects.distinct} aspects; {aspects.texts_with_several} texts have several",
            ["Aspect", "Posts", "Fraction"],
            [[aspect, str(count), f"{count / file.posts:.1%}"] for aspect, count in aspects.counts.items()],
        )
    for name, column in file.labels.items():
        _print_label_statistics(name, column, file.posts)
        if column.conflicts:
            print_table(
                f"Conflicts in {name} with the most duplicates",
                ["Text", *(["Aspect"] if aspects else []), "Labels"],
                [
                    [
                        conflict.text,
                        *([conflict.aspect] if conflict.aspect else []),
                        ", ".join(f"{label} {count}" for label, count in conflict.labels.items()),
                    ]
                    for conflict in column.conflicts
                ],
            )


def _print_label_statistics(name: str, column: "LabelStatistics", post_count: int) -> None:
    if column.task == "regression":
        title = f"{name} (regression)" + (f": {column.missing} posts have no score" if column.missing else "")
        print_table(title, _SCORE_COLUMNS, [_format_scores(column.scores)])
        return
    counts = list(islice(column.counts.items(), _MAX_LABELS_SHOWN))
    if column.set_sizes:
        name += f" (multilabel, {sum(column.counts.values()) / (post_count - column.missing):.2f} labels per post)"
        counts.append((_EMPTY_SET, column.set_sizes.get("0", 0)))
    print_table(
        _format_title(name, len(column.counts)),
        ["Label", "Posts", "Fraction"],
        [
            [label, str(count), f"{count / post_count:.1%}"]
            for label, count in (*counts, (_NO_LABEL, column.missing))
            if count
        ],
    )


def print_splits(report: "SplitReport", output_directory: Path) -> None:
    """Print the size and the label counts of each split in `report`, which was written to `output_directory`."""
    splits = list(report.parts.values())
    total = sum(split.posts for split in splits)
    _print_lines(
        f"Wrote {total} posts to {output_directory}",
        *(f"{split.file}: {_format_count(split.posts, total)}" for split in splits),
        *_format_skipped_rows(report.left_out),
    )
    for name, task in report.tasks.items():
        if task == "regression":
            rows = [[split_name, *_format_scores(split.scores[name])] for split_name, split in report.parts.items()]
            print_table(f"{name} ({task})", ["Split", *_SCORE_COLUMNS], rows)
            continue
        counts = sum((Counter(split.labels[name]) for split in splits), Counter[str]())
        print_table(
            _format_title(name if task == "multiclass" else f"{name} ({task})", len(counts)),
            ["Label", *report.parts],
            [
                [
                    {"": _NO_LABEL, "[]": _EMPTY_SET}.get(label, label),
                    *(_format_count(split.labels[name].get(label, 0), split.posts) for split in splits),
                ]
                for label, _ in counts.most_common(_MAX_LABELS_SHOWN)
            ],
        )


def print_drift(report: "DriftReport") -> None:
    """Print the AUC and the top features in `report`."""
    _print_lines(
        f"AUC {report.auc:.3f} (folds {min(report.fold_aucs):.3f} to {max(report.fold_aucs):.3f}); 0.5 means no drift",
        *(
            f"{name}: {file}, {post_count} posts" + (f", in a sample of {size}" if size < post_count else "")
            for name, file, post_count, size in zip("AB", report.files, report.posts, report.compared, strict=True)
        ),
    )
    print_table(
        "The most discriminative features, with the fraction of posts that contain them",
        ["Feature", "A", "B"],
        [[feature.text, *(f"{fraction:.1%}" for fraction in feature.shares)] for feature in report.features],
    )


def print_agreement(report: "AgreementReport") -> None:
    """Print the overall kappa, that of each pair of columns, and the most frequent disagreements in `report`."""
    _print_lines(
        f"Kappa ({report.method}{_KAPPA_NOTES.get(report.task, '')}) {_format_optional(report.kappa)}, "
        f"on {report.rows} rows of {report.file}",
        *_format_skipped_rows(report.left_out),
        "Only one label occurs, so the agreement expected by chance is 100%." if report.kappa is None else "",
    )
    has_scores = report.task == "regression"
    print_table(
        "Each pair of columns",
        [
            "Columns",
            "Rows",
            "Agreement",
            "Kappa (Cohen)",
            *(["Pearson's r", "Mean absolute difference"] if has_scores else []),
        ],
        [
            [
                *(", ".join(pair.columns), str(pair.rows)),
                *(_format_optional(pair.agreed_share, ".1%"), _format_optional(pair.kappa)),
                *([_format_optional(pair.pearson), _format_optional(pair.mae, ".4g")] if has_scores else []),
            ]
            for pair in report.pairs
        ],
    )
    if report.label_kappas:
        rows = [[label, _format_optional(kappa)] for label, kappa in report.label_kappas.items()]
        print_table("Each label", ["Label", f"Kappa ({report.method})"], rows)
    if report.disagreements:
        print_table(
            "The most frequent disagreements",
            ["Labels", "Count"],
            [[", ".join(pair.labels), str(pair.count)] for pair in report.disagreements],
        )
