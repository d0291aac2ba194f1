"""The second step: token ids to logits."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as triton
from numpy.typing import NDArray

from ..cache import LogitsCache
from ..cpu import get_cpu_count
from ..engine import load_engine
from ..errors import InputError
from ..packing import ENGINE_OUTPUT, split_rows
from ..runner import Runner
from ..tokenizer import Tokenizer
from .admission import ThroughputEstimate, get_time_us
from .base import Outcome, Step
from .metrics import Series, summarize_durations
from .native_runner import NativeRunner
from .scheduling import BatchQueue
from .token_matrix import check_pairs, merge_matrices, read_ticket

_BATCH_SECONDS = 0.25
_IDLE_CHECK_SECONDS = 0.05


class EngineStep(Step):
    """Validates the requests, and runs those that have not expired in batches that are bounded by tokens."""

    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        # Triton only reports the instance's GPU, and the runner selects it. For KIND_CPU, the id is 0.
        device_index, instance_count = int(args["model_instance_device_id"]), self._config["instance_group"][0]["count"]
        tokenizer = Tokenizer.from_directory(self._model_directory)
        runner = self._create_runner(tokenizer, device_index, instance_count)
        cache_capacity = int(self._get_parameter("cache_texts"))
        self._compute_logits = (
            LogitsCache(runner.compute_logits, cache_capacity) if cache_capacity else runner.compute_logits
        )
        self._vocabulary_size = tokenizer.compute_vocabulary_size()
        self._text_settings = self._model_directory.manifest.text
        self._max_batch_tokens = int(self._get_parameter("max_batch_tokens"))
        self._admission, self._throughput = self._open_admission_table(), ThroughputEstimate()
        self._instance_index = device_index * instance_count + int(args["model_instance_name"].rpartition("_")[2])
        self._idle_since_us: int | None = 0
        self._is_stopped = threading.Event()
        self._idle_thread = threading.Thread(target=self._release_slots_while_idle, daemon=True)
        self._idle_thread.start()

    def execute(self, requests: list[Any]) -> list[Any]:
        self._idle_since_us = None
        try:
            return super().execute(requests)
        finally:
            self._idle_since_us = get_time_us()

    def finalize(self) -> None:
        self._is_stopped.set()
        self._idle_thread.join()
        self._admission.close()
        super().finalize()

    def _release_slots_while_idle(self) -> None:
        """If this instance was idle for a whole interval, no request from before that interval is in the queue."""
        start_us = get_time_us()
        while not self._is_stopped.wait(_IDLE_CHECK_SECONDS):
            idle_since_us, end_us = self._idle_since_us, get_time_us()
            if idle_since_us is not None and idle_since_us <= start_us:
                self._admission.release_slots_before(start_us)
            start_us = end_us

    def _create_runner(self, tokenizer: Tokenizer, device_index: int, instance_count: int) -> Runner:
        model_directory, manifest = self._model_directory, self._model_directory.manifest
        if native_model := self._get_parameter("native_model"):
            return NativeRunner(manifest, native_model)
        threads = int(self._get_parameter("threads")) or max(1, get_cpu_count() // instance_count)
        return load_engine(model_directory, manifest.engines[-1], tokenizer, threads, device_index=device_index)

    def _process_requests(self, requests: list[Any], inputs: list[NDArray[Any]]) -> list[Any]:
        responses: list[Any] = [None] * len(requests)
        tickets = {}
        for index, matrix in enumerate(inputs):
            try:
                tickets[index] = read_ticket(matrix)
            except InputError as error:
                responses[index] = self._create_response(error)
        if tickets and not self._is_probe:  # a probe runs before the earlier requests of its batch
            now_us = get_time_us()
            max_wait_us = max(ticket.compute_wait_us(now_us) for ticket in tickets.values())
            self._admission.release_slots_before(now_us - max_wait_us)
        queue = BatchQueue(tickets, [request.timeout() for request in requests])
        while queue:
            max_tokens = self._max_batch_tokens or _BATCH_SECONDS * self._throughput.tokens_per_second
            batch, errors = queue.pop_batch(max_tokens, self._admission.compute_limits()[0], get_time_us())
            outcomes = zip(batch, self._compute_isolated([inputs[index] for index in batch]), strict=True)
            now_us = get_time_us()
            self._record_observation([tickets[index].compute_wait_us(now_us) for index in batch])
            for index, outcome in (*errors.items(), *outcomes):
                self._admission.release_slot(tickets[index].slot, tickets[index].arrival_us)
                if queue:  # it does not wait for the longer requests. Returning a response costs less than sending it.
                    sender = requests[index].get_response_sender()
                    sender.send(self._create_response(outcome), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                else:
                    responses[index] = self._create_response(outcome)
        return responses

    def _compute_outcomes(self, inputs: list[NDArray[Any]]) -> list[Outcome]:
        start_time = time.perf_counter()
        tokens = merge_matrices(inputs, self._text_settings.max_text_tokens, self._vocabulary_size)
        if aspect_settings := self._text_settings.aspect:
            check_pairs(tokens, aspect_settings.separator_id, self._text_settings.max_length)
        logits = self._compute_logits(tokens)
        self._throughput.add_batch(len(tokens.ids), time.perf_counter() - start_time)
        self._admission.set_throughput(self._instance_index, self._throughput.tokens_per_second)
        return [[triton.Tensor(ENGINE_OUTPUT, rows)] for rows in split_rows(logits, map(len, inputs))]

    def _summarize_observations(self, observations: Sequence[Any]) -> dict[Series, float]:
        return summarize_durations(observations)
