"""Tuning a model's server: local replicas for the search, and the storage of its result."""

import logging
import math
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sentkit.data.sampling import make_text_key
from sentkit.data.schema import Schema
from sentkit.data.table import Table
from sentkit.io.atomic import reserve_temporary_path
from sentkit.io.destinations import check_destination
from sentkit.io.model_files import TUNE_REPORT, TUNING_FILE
from sentkit.runtime.aspects import ModelInput, get_text
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.aspects import AspectSource
from sentkit.triton import admin
from sentkit.triton.bench_counters import list_step_models
from sentkit.triton.golden import prepare_engine
from sentkit.triton.perf_analyzer import (
    Load,
    Measurement,
    PerfAnalyzer,
    format_input_data,
    read_inputs,
    require_perf_analyzer,
)
from sentkit.triton.server import run_server
from sentkit.triton.settings import EnsembleSettings, ServerSettings, TuneSettings
from sentkit.triton.tune_report import TuneReport
from sentkit.triton.tune_search import Replica, Resources, Search
from sentkit.triton.tuned_settings import TunedSettings, TuningResult, save_tuning_result
from sentkit_client import Client

_MIN_DISTINCT_TEXTS = 100
_WARMUP_TEXT_COUNT = 64


def split_texts(texts: Sequence[ModelInput]) -> tuple[list[ModelInput], list[ModelInput]]:
    """Return two shuffled halves of `texts`, to search on and to hold out. All duplicates of a text are in one."""
    generator = random.Random(0)
    shuffled = [(make_text_key(get_text(text)), text) for text in generator.sample(texts, len(texts))]
    keys = list(dict.fromkeys(key for key, _ in shuffled))
    held_out_keys = set(keys[1::2])
    return (
        [text for key, text in shuffled if key not in held_out_keys],
        [text for key, text in shuffled if key in held_out_keys],
    )


@contextmanager
def _restrict_cores(cores: slice | None) -> Iterator[None]:
    """Within the block, run this thread, and so any process that it starts, on the slice `cores` of its cores."""
    if cores is None:
        yield
        return
    original_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, original_cores[cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


@dataclass(frozen=True)
class _LocalReplica:
    analyzer: PerfAnalyzer
    client_cores: slice | None
    search_texts: list[ModelInput]
    held_out_texts: list[ModelInput]

    def measure_load(self, load: Load, seconds: float, held_out: bool) -> Measurement:
        # Each run starts at the first text. Candidates must get the same texts, and a confirmation many different ones.
        if held_out:
            random.Random(str(load)).shuffle(self.held_out_texts)
        path = self.analyzer.texts_path
        texts = self.held_out_texts if held_out else self.search_texts
        path.write_text(format_input_data(texts), encoding="utf-8", errors="replace")
        with _restrict_cores(self.client_cores):
            return self.analyzer.measure_load(load, seconds, path.with_suffix(".csv"), extend=True).measurement

    def fetch_instance_counts(self) -> tuple[int, int]:
        with admin.connect_to_triton(self.analyzer.access) as triton:
            models = list_step_models(triton, self.analyzer.name)
            engine, preprocess = (
                triton.get_model_config(models[step], client_timeout=admin.TIMEOUT_SECONDS).config
                for step in ("engine", "preprocess")
            )
        return engine.instance_group[0].count, preprocess.instance_group[0].count


def tune_server(
    model_directory: ModelDirectory,
    table: Table,
    settings: TuneSettings,
    *,
    aspect_column: str | None = None,
    engine_name: str | None = None,
    tritonserver: Path | None = None,
    html_path: Path | None = None,
    overwrite: bool = False,
) -> TuneReport:
    """Search the settings of a replica of `model_directory` on the texts of `table`, and store the best.

    Nothing but the report is stored if no request rate meets the budget.

    Args:
        model_directory: The model.
        table: Posts like those of the real traffic.
        settings: The budget, the traffic and the replica's cores.
        aspect_column: The column of aspects, if the model takes them. By default, the model's own.
        engine_name: The engine to serve, if not the default one.
        tritonserver: The Triton to run, if not the bundled one.
        html_path: The file for the report. By default, it is in the model's `reports` directory.
        overwrite: Whether to replace a file at `html_path` that is not an earlier report.
    """
    assert settings.budget_ms
    program, available_cpus = require_perf_analyzer(settings.perf_analyzer), get_cpu_count()
    if (cpus := settings.cpus or available_cpus) > available_cpus:
        raise ParameterError(
            "cpus", cpus, f"exceeds the {available_cpus} of this process. Tune on a machine like the replica's."
        )
    server_cores, client_cores = (slice(cpus), slice(cpus, None)) if cpus < available_cpus else (None, None)
    tuning_path, html_path = model_directory.path / TUNING_FILE, html_path or model_directory.path / TUNE_REPORT
    page_destination = check_destination("html_path", html_path, [table.path, model_directory], overwrite)
    with reserve_temporary_path(tuning_path) as temporary_path:
        temporary_path.touch()  # a read-only model directory fails now, and not after the search
    aspects = AspectSource(Schema.from_model(model_directory.manifest), aspect_column)
    texts = read_inputs(table, aspects, MAX_TEXT_BYTES)
    if (distinct_count := len({make_text_key(get_text(text)) for text in texts})) < _MIN_DISTINCT_TEXTS:
        raise InputError(
            f"{table.name} has {distinct_count} distinct texts, and tuning needs {_MIN_DISTINCT_TEXTS}. "
            "Use a few thousand posts of the real traffic."
        )
    search_texts, held_out_texts = split_texts(texts)
    engine = prepare_engine(model_directory, engine_name)

    @contextmanager
    def start_replica(candidate: TunedSettings) -> Iterator[Replica]:
        server_settings = ServerSettings(port=0, tritonserver=tritonserver)
        ensemble = EnsembleSettings(cpus=cpus, tuned=False, **candidate.to_keywords())
        with ExitStack() as stack:
            texts_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "texts.json")
            with _restrict_cores(server_cores):
                server = stack.enter_context(run_server(model_directory, server_settings, ensemble, engine.key))
            with Client(server.url, model=server.name) as client:
                client.classify(search_texts[-_WARMUP_TEXT_COUNT:])
            analyzer = PerfAnalyzer(
                program, server.access, server.name, texts_path, settings.batch_size, log_level=logging.DEBUG
            )
            yield _LocalReplica(analyzer, client_cores, search_texts, held_out_texts)

    resources = Resources(cpus, BACKENDS[engine.runtime].get_device(engine) == "cuda", engine.tokens_per_second)
    result = Search(settings, resources, start_replica).run_search()
    if replica_rate := result.replica_request_rate:
        stored_result = TuningResult(
            engine=engine.key,
            release_prefix=engine.release_prefix,
            cpus=cpus,
            budget_ms=settings.budget_ms,
            batch_size=settings.batch_size,
            replica_request_rate=replica_rate,
            settings=result.settings,
        )
        save_tuning_result(model_directory, stored_result)
    report = TuneReport(
        **dict(result),
        engine=engine.key,
        cpus=cpus,
        budget_ms=settings.budget_ms,
        batch_size=settings.batch_size,
        search_text_count=len(search_texts),
        held_out_text_count=len(held_out_texts),
        request_rate=settings.request_rate,
        replica_count=math.ceil(settings.request_rate / replica_rate)
        if settings.request_rate and replica_rate
        else None,
        page=str(html_path),
        file=str(tuning_path) if replica_rate else None,
    )
    with page_destination.write_atomically() as temporary_path:
        report.to_page().write_html(temporary_path)
    return report
