"""The command `predict`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sentkit.cli import options
from sentkit.cli.console import escape_controls, print_line
from sentkit.cli.parameters import add_options
from sentkit.io.progress import logger
from sentkit.model import Model
from sentkit.runtime.errors import InputError

if TYPE_CHECKING:
    from sentkit.runtime.aspects import ModelInput
    from sentkit.serving.bulk import Classifier, RowResult
    from sentkit.serving.explain import Explanation, WordWeight
    from sentkit_client import Prediction

    _Row = tuple[str | None, ModelInput | None, RowResult]
    """The source file if there can be several, the text with any aspect, and its result."""

_MAX_WORDS_SHOWN = 5


@add_options(options.ENGINE, options.ENSEMBLE_NAME, Model.predict_file, *options.ACCESS_SETTINGS)
def run_predict_command(
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT...]", help="Posts to classify.")] = None,
    input_path: Annotated[
        list[Path] | None,
        typer.Option("--input", metavar="PATH", help="A file of posts, a directory or a quoted glob. Repeatable."),
    ] = None,
    # A str, because Path drops the trailing slash that marks a directory.
    output_path: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="PATH",
            help="--input with predictions: one .csv, .tsv, .jsonl or .parquet file, or a directory for one each.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that predict did not write, or that was edited.")
    ] = False,
    aspect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="For a model with aspects: the aspect of every text. Repeat it to classify each TEXT for several.",
        ),
    ] = None,
    path: options.LocalModelPath = None,
    url: options.RemoteUrl = None,
    explain: Annotated[bool, typer.Option("--explain", help="Show the most influential words.")] = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Classify posts, in process or on a server."""
    from sentkit.serving.files import predict_files

    with options.create_classifier(path, url, settings) as classifier:
        if bool(texts) == bool(input_path):
            raise InputError("Give either texts or --input PATH. For several files, repeat --input or quote a glob.")
        if output_path is not None and (as_json or not input_path):
            raise InputError("--output goes with --input, and not with --json. For JSON, end its name in .jsonl.")
        if output_path is not None and explain:
            raise InputError("--explain prints its words, and does not go with --output. Add --json, and redirect it.")
        if texts and "aspect_column" in settings:
            raise InputError("--aspect-column goes with --input. For texts given as arguments, use --aspect NAME.")
        if input_path and aspect:
            if len(aspect) > 1:
                raise InputError("With --input, give one --aspect for all rows, or name their --aspect-column.")
            (settings["aspect"],) = aspect
        if input_path and output_path is not None:
            row_counts = predict_files(classifier, input_path, output_path, overwrite=overwrite, **settings)
            for written_path, row_count in row_counts.items():
                print_line(escape_controls(f"Wrote {row_count} rows to {written_path}"))
        elif settings.pop("details", False) and not as_json:
            raise InputError("--details adds columns to --output. To print the same values, add --json.")
        elif input_path:
            _print_rows(_classify_files(classifier, input_path, settings), as_json, classifier if explain else None)
        elif texts:
            _predict_texts(classifier, texts, aspect or [], as_json, explain)
        if isinstance(classifier, Model):
            logger.info("Classified with %s", classifier.runner_name)


def _predict_texts(
    classifier: "Classifier", texts: list[str], aspects: list[str], as_json: bool, explain: bool
) -> None:
    from sentkit.runtime.aspects import TextPair
    from sentkit.serving.aspects import check_aspects
    from sentkit.serving.bulk import warn_about_unknown_texts

    check_aspects(aspects, classifier.info().aspect_column)
    inputs: list[ModelInput] = [TextPair(text, aspect) for text in texts for aspect in aspects]
    results = classifier.classify(inputs := inputs or list(texts))
    print_results(inputs, results, as_json, classifier if explain else None)
    warn_about_unknown_texts(sum(result.mostly_unknown for result in results))


def _classify_files(classifier: "Classifier", paths: list[Path], settings: dict[str, Any]) -> "Iterator[_Row]":
    from sentkit.data.schema import Schema
    from sentkit.serving.aspects import AspectSource
    from sentkit.serving.bulk import classify_rows
    from sentkit.serving.inputs import InputReader, expand_inputs

    schema = Schema.from_model(classifier.info())
    aspects = AspectSource(schema, settings.pop("aspect_column", None), settings.pop("aspect", None))
    listing, reader = expand_inputs(paths), InputReader(settings, aspects)
    for input_file in reader.scan_files(listing):
        table, source = reader.open_file(input_file), str(input_file.path) if listing.is_collection else None
        results = classify_rows(classifier, aspects.iter_inputs(table), table.row_count)
        yield from ((source, item, result) for item, result in zip(aspects.iter_inputs(table), results, strict=True))


def _list_input_fields(model_input: "ModelInput | None") -> dict[str, Any]:
    return model_input._asdict() if isinstance(model_input, tuple) else {"text": model_input}


def _convert_prediction(prediction: "Prediction") -> dict[str, Any]:
    fields = {key: getattr(prediction, key) for key in ("label", "confidence", "probabilities", "entropy", "uncertain")}
    if prediction.score is not None:
        return fields | {"confidence": None, "entropy": None, "score": prediction.score}  # JSON has no NaN
    return fields | {"labels": prediction.labels} if prediction.task == "multilabel" else fields


def _format_json(
    source: str | None, model_input: "ModelInput | None", result: "RowResult", explanation: "Explanation"
) -> str:
    fields = _list_input_fields(model_input) | ({"source_file": source} if source else {})
    if isinstance(result, str):
        return json.dumps(fields | {"unscored_reason": result}, ensure_ascii=False)
    heads = {name: _convert_prediction(head) for name, head in result.heads.items()}
    for name, words in explanation.items():
        heads[name]["explanation"] = [
            {key: value for key, value in asdict(word).items() if value is not None} for word in words
        ]
    fields |= next(iter(heads.values())) | {"heads": heads}
    fields |= {key: getattr(result, key) for key in ("truncated", "release", "unknown_token_fraction", "uncertain")}
    return json.dumps(fields, ensure_ascii=False)


def _format_cells(prediction: "Prediction") -> list[str]:
    return [prediction.label, f"{prediction.confidence:.3f}"] if prediction.score is None else [prediction.label]


def _format_explanation(name: str, prediction: "Prediction", words: "list[WordWeight]") -> Iterator[str]:
    """Yield a line for the head `name`, or one for each predicted label of a multilabel head."""
    if not (prediction.labels or prediction.score is not None):
        yield f"  {name} = {prediction.label}: no label is predicted"
        return
    weight_format = "+.3f" if prediction.score is None else "+.3g"
    for label in prediction.labels or [prediction.label]:
        top_words = [word for word in words if word.label in (None, label)][:_MAX_WORDS_SHOWN]
        weights = "  ".join(f"{word.word[:40]} {word.weight:{weight_format}}" for word in top_words)
        yield f"  {name} = {label}: {weights or 'no single word changes it'}"


def print_results(
    texts: "Iterable[ModelInput | None]",
    results: "Iterable[RowResult]",
    as_json: bool = False,
    explainer: "Classifier | None" = None,
) -> None:
    """Print each text with its result, as the results arrive.

    Args:
        texts: The classified texts, each with any aspect.
        results: Their results.
        as_json: Whether to print one JSON array, with an item on each line.
        explainer: The classifier with which to explain each result.
    """
    _print_rows(((None, text, result) for text, result in zip(texts, results, strict=True)), as_json, explainer)


def _print_rows(rows: "Iterable[_Row]", as_json: bool, explainer: "Classifier | None") -> None:
    for index, (source, model_input, result) in enumerate(rows):
        explanation, prefix = {}, f"{escape_controls(source)}\t" if source else ""
        fields = _list_input_fields(model_input)
        input_cells = [value or "" for value in reversed(fields.values())]  # the text is last
        if explainer and not isinstance(result, str):
            from sentkit.serving.explain import explain

            explanation = explain(explainer, fields["text"], result, aspect=fields.get("aspect"))
        if as_json:
            print_line(("," if index else "[") + _format_json(source, model_input, result, explanation))
        elif isinstance(result, str):
            print_line(prefix + "\t".join(map(escape_controls, [f"({result})", *input_cells])))
        else:
            cells = [cell for head in result.heads.values() for cell in _format_cells(head)]
            print_line(prefix + "\t".join(map(escape_controls, [*cells, *input_cells])))
            for name, words in explanation.items():
                for line in _format_explanation(name, result.heads[name], words):
                    print_line(escape_controls(line))
    if as_json:
        print_line("]")
