"""`Model`, the public Python API. Each method delegates, and imports its library only when it is called."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from sentkit.data.settings import LABEL_SETTINGS, TEXT_SETTINGS, ReadOptions
from sentkit.distillation.settings import DistillSettings
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.settings import ErrorFileSettings
from sentkit.extras import suggest_extra
from sentkit.runtime.choices import Runtime
from sentkit.serving.settings import LoadSettings, OutputSettings
from sentkit.settings import PathLike, PostsSource, accept_settings, convert_path
from sentkit.triton.settings import (
    DEFAULT_URL,
    AccessSettings,
    EnsembleSettings,
    ReleaseSettings,
    ServerSettings,
    TuneSettings,
)

if TYPE_CHECKING:
    from sentkit.engines.report import BuildReport
    from sentkit.runtime.manifest import Engine
    from sentkit.runtime.model_directory import ModelDirectory
    from sentkit.serving.calibrate_report import CalibrationReport
    from sentkit.serving.evaluate_report import EvaluationReport
    from sentkit.serving.explain import Explanation
    from sentkit.serving.local import LocalModel
    from sentkit.triton.server import Server
    from sentkit.triton.tune_report import TuneReport
    from sentkit_client import Client, ModelInfo, Result
    from sentkit_client.inputs import Aspects, Input

_SERVER_SETTINGS = (*ServerSettings.select_fields(), *EnsembleSettings.select_fields())


class Model:
    """A model directory, and all that can be done with it.

    A pickled model holds its path and settings only. Each process loads the weights at its first prediction.

    Attributes:
        path: The absolute path of the model directory.
        labels: Each head's labels, by the head's name.
        aspect_column: If the model takes aspects, the column that had them in training. Otherwise None.
        report: The report of the `train_model` or `distill_student` call that returned this object, or None.
    """

    @accept_settings(*LoadSettings.select_fields())
    def __init__(self, path: PathLike, **settings: Any) -> None:
        """Open the model directory `path`."""
        self.path = convert_path("path", path).absolute()
        manifest = self._open_directory().manifest
        self.labels = {head.name: head.labels for head in manifest.heads}
        self.aspect_column = manifest.aspect_column
        self.report: Any = None
        self._settings = LoadSettings(**settings)
        # By process id, because a runner's threads do not survive a fork.
        self._local_models: dict[int, LocalModel] = {}

    def __repr__(self) -> str:
        return f"<Model {self.path}, labels {self.labels}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local_models": {}, "report": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and threads. A later prediction loads them again."""
        if local_model := self._local_models.pop(os.getpid(), None):
            local_model.close()

    @property
    def runner_name(self) -> str:
        """What computes the predictions in this process, such as "onnxruntime int8"."""
        return self._load_local_model().runner_name

    def info(self) -> "ModelInfo":
        """Return the heads, labels, limits and release, as `Client.info` does."""
        return self._load_local_model().info()

    @overload
    def classify(self, texts: str, *, aspects: str | None = None) -> "Result": ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: "Iterable[Input]", *, aspects: "Aspects" = None) -> "list[Result]": ...
    def classify(self, texts: "Iterable[Input]", *, aspects: "Aspects" = None) -> "Result | list[Result]":
        """Return one result if `texts` is a string, and otherwise a list in the same order, as `Client` does.

        Args:
            texts: A text, or any number of them. Without `aspects`, each can be a (text, aspect) tuple.
            aspects: For a model that takes aspects: one for all texts, or one for each. One text with a list of
                aspects gives a list, with a result for each aspect.
        """
        return self._load_local_model().classify(texts, aspects=aspects)

    @suggest_extra()
    def explain_prediction(self, text: str, *, aspect: str | None = None) -> "Explanation":
        """Return, for each head, the words of `text` with their weight in its prediction, the largest first.

        A multilabel head has such words for each predicted label. A model that takes aspects needs the `aspect`.
        """
        from sentkit.serving.aspects import check_aspects
        from sentkit.serving.explain import explain

        check_aspects([] if aspect is None else [aspect], self.info().aspect_column)
        return explain(self, text, self.classify(text, aspects=aspect), aspect=aspect)

    @accept_settings(*ReadOptions.select_fields("text_column", "aspect_column"), *OutputSettings.select_fields())
    def predict_frame(self, frame: Any, *, aspect: str | None = None, **settings: Any) -> Any:
        """Classify each row of `frame`: a pandas, Polars or Arrow frame, a Hugging Face dataset, or a list of dicts.

        Args:
            frame: The posts.
            aspect: For a model that takes aspects, one for every row, instead of a column of them.

        Returns:
            A copy of `frame` with the columns `predicted_<head>`, which has a label, a list of labels or a score, and
            `confidence_<head>` for labels. If a row has no usable text, those are null, and a column
            `unscored_reason` says why.
        """
        from sentkit.serving.frames import predict_frame

        options, details = ReadOptions.from_keywords(settings), OutputSettings.from_keywords(settings).details
        return predict_frame(
            self, frame, options.text_column, details, aspect_column=options.aspect_column, aspect=aspect
        )

    @accept_settings(*TEXT_SETTINGS, *OutputSettings.select_fields())
    @suggest_extra()
    def predict_file(
        self,
        input_path: PathLike | Iterable[PathLike],
        output_path: PathLike,
        *,
        aspect: str | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> dict[Path, int]:
        """Copy files of posts with the columns of `predict_frame`, in constant memory. An interrupted call resumes.

        Args:
            input_path: A file, a directory, a glob pattern, or a list of those.
            output_path: One file for all rows, or a directory, which gets a file for each input file.
            aspect: For a model that takes aspects, one for every row, instead of a column of them.
            overwrite: Whether to replace a file that is not an unedited earlier output. An input is never replaced.

        Returns:
            The row count of each output file, by its path.
        """
        from sentkit.serving.files import predict_files

        return predict_files(self, input_path, output_path, overwrite=overwrite, aspect=aspect, **settings)

    @accept_settings(*LABEL_SETTINGS, *ErrorFileSettings.select_fields())
    @suggest_extra()
    def evaluate_dataset(
        self,
        posts: PostsSource,
        *,
        client: "Client | None" = None,
        html_path: PathLike | None = None,
        errors_path: PathLike | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> "EvaluationReport":
        """Score the model, and its TF-IDF baseline, on labelled posts.

        Args:
            posts: Labelled posts, in any form that `train_model` accepts.
            client: Classify through this client, whose server must run an engine of this model.
            html_path: Also write the report to this file.
            errors_path: Also write the most confident disagreements to this file, for a person to correct.
            overwrite: Whether to replace a file at `errors_path`, or one at `html_path` that is not an earlier report.

        Returns:
            The report, with an assessment for each head.
        """
        arguments = posts, ReadOptions.from_keywords(settings), ErrorFileSettings.from_keywords(settings)
        from sentkit.serving.evaluate_dataset import evaluate_dataset

        return evaluate_dataset(
            self, *arguments, client=client, html_path=html_path, errors_path=errors_path, overwrite=overwrite
        )

    @accept_settings(*LABEL_SETTINGS)
    @suggest_extra("train")
    def calibrate_heads(self, posts: PostsSource, **settings: Any) -> "CalibrationReport":
        """Fit each head's temperature and thresholds, or the scale of its score, and store them in the model.

        The engines that this machine can run stay usable, and get a new release id.

        Args:
            posts: Labelled posts that the model was not trained on, in any form that `train_model` accepts.

        Returns:
            Each head's scores before and after, and what became of each engine.
        """
        options = ReadOptions(**settings)
        from sentkit.serving.calibrate import calibrate_model
        from sentkit.triton.tuned_settings import transfer_tuning_results

        report = calibrate_model(self.path, posts, options)
        self._local_models.pop(os.getpid(), None)  # not closed, because another thread may be using it
        releases = {engine.previous_release: engine.release for engine in report.engines.values() if engine.release}
        transfer_tuning_results(self._open_directory(), releases)
        return report

    @suggest_extra("train")
    def export_onnx(self) -> Path:
        """Export the padding-free FP32 ONNX graph into the model directory, and return its path."""
        from sentkit.engines.export import export_onnx

        return export_onnx(self._open_directory())

    @suggest_extra("train")
    def export_transformers(self, output_directory: PathLike, *, overwrite: bool = False) -> Path:
        """Write a checkpoint that stock transformers loads, and return its path.

        Args:
            output_directory: The directory to write.
            overwrite: Whether to replace an earlier export that is in `output_directory`.
        """
        from sentkit.modeling.stock_export import export_transformers

        output_directory = convert_path("output_directory", output_directory)
        export_transformers(self._open_directory(), output_directory, overwrite)
        return output_directory

    @suggest_extra()
    def clean_texts(self, texts: str | Iterable[str], aspects: str | Iterable[str] | None = None) -> Any:
        """Return `texts` after the model's cleaner, as input for the checkpoint that `export_transformers` writes.

        Args:
            texts: A string, or several, for which the result is a list.
            aspects: If the model takes aspects, one for each text or one for all. Each result is then a dict of
                "text" and "text_pair".
        """
        from sentkit.serving.cleaning import clean_texts

        return clean_texts(self._open_directory(), texts, aspects)

    @accept_settings(*BuildSettings.select_fields(), *LABEL_SETTINGS)
    @suggest_extra("train")
    def build_engine(
        self, *, html_path: PathLike | None = None, overwrite: bool = False, **settings: Any
    ) -> "BuildReport":
        """Build an engine, measure it against FP32, and store it if it passes the accuracy gate.

        Args:
            html_path: The file for the report. By default, it is in the model's `reports` directory, and lists no
                posts.
            overwrite: Whether to replace a file at `html_path` that is not an earlier report.

        Returns:
            The report. Later predictions select among the engines again.

        Raises:
            GateError: The engine failed or the verdict is inconclusive. The error has the `report`.
        """
        arguments = (
            BuildSettings.from_keywords(settings),
            ReadOptions.from_keywords(settings),
            None if html_path is None else convert_path("html_path", html_path),
        )
        from sentkit.engines.build import build_engine

        report = build_engine(self.path, *arguments, overwrite=overwrite)
        report.raise_if_refused()
        self._local_models.pop(os.getpid(), None)  # not closed, because another thread may be using it
        return report

    @accept_settings(*DistillSettings.select_fields(), *LABEL_SETTINGS)
    @suggest_extra("train")
    def distill_student(
        self,
        posts: PostsSource,
        output_directory: PathLike,
        *,
        validation_posts: PostsSource | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> "Model":
        """Train smaller models to match this one, and store the fastest that passes the accuracy gate.

        Args:
            posts: The posts to train on. They need no labels.
            output_directory: The model directory to write.
            validation_posts: The posts for the gate. By default this model's, or else a tenth of `posts`.
            overwrite: Whether to replace a model that is already in `output_directory`.

        Returns:
            The student, with an INT8 engine for the CPU. Its `report` compares it with this model.

        Raises:
            GateError: Every student lost too much accuracy. The error has the `report`.
        """
        distill_settings, options = DistillSettings.from_keywords(settings), ReadOptions.from_keywords(settings)
        output_directory = convert_path("output_directory", output_directory)
        from sentkit.distillation.distill import distill

        report = distill(
            self.path,
            posts,
            output_directory,
            distill_settings,
            valid=validation_posts,
            options=options,
            overwrite=overwrite,
        )
        report.raise_if_refused()
        student = Model(output_directory)
        student.report = report
        return student

    @accept_settings(*_SERVER_SETTINGS)
    @contextmanager
    def run_server(self, **settings: Any) -> "Iterator[Server]":
        """Serve the model on Triton within a `with` block, and yield the server with its addresses."""
        arguments = ServerSettings.from_keywords(settings), EnsembleSettings.from_keywords(settings)
        with suggest_extra("serve"):
            from sentkit.triton.server import run_server

            with run_server(self.path, *arguments, self._settings.engine) as server:
                yield server

    @accept_settings(*(setting for setting in _SERVER_SETTINGS if setting.name != "port"))
    @contextmanager
    def start_server(self, *, port: int = 0, **settings: Any) -> "Iterator[Client]":
        """Serve the model on Triton within a `with` block, and yield a client. The default `port` is any free one."""
        with (
            self.run_server(port=port, **settings) as server,
            server.access.create_client(server.name, min_confidence=self._settings.min_confidence) as client,
        ):
            yield client

    @accept_settings(*TuneSettings.select_fields(), *ServerSettings.select_fields("tritonserver"), *TEXT_SETTINGS)
    @suggest_extra("serve")
    def tune_server(
        self, posts: PostsSource, *, html_path: PathLike | None = None, overwrite: bool = False, **settings: Any
    ) -> "TuneReport":
        """Search the server's settings with perf_analyzer, and store the best for later servers and packages.

        Args:
            posts: A file, a frame, a dataset or records, with posts like those of the real traffic.
            html_path: The file for the report. By default, it is in the model's `reports` directory.
            overwrite: Whether to replace a file at `html_path` that is not an earlier report.

        Returns:
            The report, with the `settings`, the `replica_request_rate` and the `replica_count`.

        Raises:
            GateError: No request rate meets `budget_ms`, so nothing was stored. The error has the `report`.
        """
        tune_settings, options = TuneSettings.from_keywords(settings), ReadOptions.from_keywords(settings)
        from sentkit.data.sources import open_table
        from sentkit.triton.tune import tune_server

        report = tune_server(
            self._open_directory(),
            open_table(posts, options.text_column, options.encoding, aspect_column=options.aspect_column),
            tune_settings,
            aspect_column=options.aspect_column,
            engine_name=self._settings.engine,
            tritonserver=ServerSettings.from_keywords(settings).tritonserver,
            html_path=None if html_path is None else convert_path("html_path", html_path),
            overwrite=overwrite,
        )
        report.check_budget()
        return report

    @accept_settings(*EnsembleSettings.select_fields())
    @suggest_extra()
    def write_package(
        self, output_directory: PathLike, *, runtime: Runtime | None = None, overwrite: bool = False, **settings: Any
    ) -> "Engine":
        """Write a model repository for NVIDIA's Triton container.

        Args:
            output_directory: The repository to write.
            runtime: Consider only this runtime's engines.
            overwrite: Whether to replace a package that is already in `output_directory`.

        Returns:
            The manifest's record of the packaged engine.
        """
        from sentkit.triton.package import write_package

        arguments = (
            self._open_directory(),
            convert_path("output_directory", output_directory),
            EnsembleSettings(**settings),
        )
        engines = write_package(*arguments, engine_name=self._settings.engine, runtime=runtime, overwrite=overwrite)
        return next(iter(engines.values()))

    @accept_settings(*ReleaseSettings.select_fields(), *LABEL_SETTINGS, *AccessSettings.select_fields())
    @suggest_extra()
    def activate_release(self, url: str = DEFAULT_URL, **settings: Any) -> tuple[str, str]:
        """Switch the running server at `url` to this model, and return the previous and the new release.

        Raises:
            CheckError: The model was refused, and the live release stays. For its accuracy, it is a GateError.
        """
        arguments = ReleaseSettings.from_keywords(settings), ReadOptions.from_keywords(settings)
        from sentkit.triton.releases import activate_release

        access_settings = AccessSettings.from_keywords(settings)
        return activate_release(self._open_directory(), url, self._settings.engine, *arguments, access_settings)

    def _open_directory(self) -> "ModelDirectory":
        from sentkit.runtime.model_directory import ModelDirectory

        return ModelDirectory(self.path)

    def _load_local_model(self) -> "LocalModel":
        if (process_id := os.getpid()) not in self._local_models:
            with suggest_extra():
                from sentkit.serving.local import LocalModel

                self._local_models[process_id] = LocalModel(self.path, **vars(self._settings))
        return self._local_models[process_id]
