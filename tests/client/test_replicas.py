"""Stalls, retries, DNS and batch limits. A call that must avoid a stalled replica would otherwise time out."""

import asyncio
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tiny
import trustme
from grpc import StatusCode
from hypothesis import example, given
from hypothesis import strategies as st
from replicas import measure_frozen_replica
from scenarios import pause_processes

from sentkit_client import TLS, AsyncClient, Client, DeadlineError, ServerError, UnavailableError
from sentkit_client.replicas import ReplicaPool
from sentkit_client.request import Request
from sentkit_client.retry import RESTART_TIMEOUT_SECONDS, RetryPolicy

TEXTS = tiny.SAMPLE.texts


@pytest.fixture
def dns_records(monkeypatch):
    """The addresses of sentkit.test. No other name resolves."""
    addresses, get_address_info = [], socket.getaddrinfo

    def resolve_name(host, *arguments, **keywords):
        if not (host == "sentkit.test" and addresses):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [record for address in addresses for record in get_address_info(address, *arguments, **keywords)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_name)
    return addresses


def get_labels(results):
    return [result.label for result in results]


def test_calls_complete_while_a_replica_is_frozen(server, second_server):
    urls = [server.url, second_server.url]

    async def call_async_client():
        async with AsyncClient(urls, timeout=30) as client:
            return await asyncio.gather(client.ready(), client.ready(), *map(client.classify, TEXTS))

    with Client(urls, retries=0, timeout=30) as client, ThreadPoolExecutor(8) as pool:
        expected = get_labels(client.classify(TEXTS))
        with pause_processes(second_server.process):
            async_outcomes = pool.submit(asyncio.run, call_async_client())
            infos, results = [pool.submit(client.info) for _ in range(2)], pool.submit(client.classify, TEXTS)
            assert get_labels(pool.map(client.classify, TEXTS)) == get_labels(results.result()) == expected
            assert infos[0].result() == infos[1].result()
            assert async_outcomes.result()[:2] == [True, True]
            assert get_labels(async_outcomes.result()[2:]) == expected


def test_frozen_replica_is_used_again_after_it_resumes(server, second_server):
    report = measure_frozen_replica(server.url, second_server.url, [second_server.process], TEXTS, 2)
    assert report.errors == []
    assert report.recovery_seconds is not None


def test_address_with_a_frozen_step_is_ejected_and_readmitted(start_proxy, dns_records, wait_until, monkeypatch):
    # On a busy machine, the healthy address can be slow to answer a hedged request or a liveness probe.
    monkeypatch.setattr("sentkit_client.health._MIN_HEDGE_SPEEDUP", 0)
    monkeypatch.setattr("sentkit_client.health.LIVENESS_TIMEOUT_SECONDS", 30)
    healthy = start_proxy()
    stalled = start_proxy(f"127.0.0.2:{healthy.port}")
    stalled.blocked_methods.add("ModelInfer")
    dns_records += ["127.0.0.1", "127.0.0.2"]
    with Client(f"sentkit.test:{healthy.port}", retries=0, timeout=30) as client, ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(client.classify, TEXTS))) == len(TEXTS)
        request_count = len(stalled.requests)
        assert 0 < request_count <= 3  # its own slots
        for text in TEXTS[:10]:
            client.classify(text)
        assert len(stalled.requests) == request_count
        stalled.blocked_methods.clear()
        wait_until(lambda: client.classify(TEXTS) and len(stalled.requests) > request_count)


def test_slow_replicas_are_not_ejected_and_get_one_hedged_request(start_proxy, monkeypatch):
    monkeypatch.setattr("sentkit_client.health.MIN_STALL_SECONDS", 0.2)
    monkeypatch.setattr("sentkit_client.health.LIVENESS_TIMEOUT_SECONDS", 30)
    proxies = [start_proxy(), start_proxy()]
    proxies[0].delay_seconds = proxies[1].delay_seconds = 0.7
    with Client([proxy.url for proxy in proxies]) as client:
        for text in TEXTS[:3]:
            client.classify(text)
    assert sum(proxy.methods.count("ModelInfer") for proxy in proxies) <= 4


def test_single_paused_replica_gets_its_request_once_and_completes_it(proxy, monkeypatch):
    for name in ("MIN_STALL_SECONDS", "LIVENESS_TIMEOUT_SECONDS", "PROBE_INTERVAL_SECONDS"):
        monkeypatch.setattr(f"sentkit_client.health.{name}", 0.05)
    proxy.delay_seconds = 0.5
    with Client(proxy.url, retries=0) as client:
        client.classify("a")
    assert proxy.methods == ["ModelConfig", "ModelInfer"]


@pytest.mark.parametrize("failure", ["refused", "silent"])
def test_changed_address_is_found_during_a_call(start_proxy, dns_records, monkeypatch, failure):
    monkeypatch.setattr("sentkit_client.dispatcher.DNS_REFRESH_SECONDS", 1e6)
    old = start_proxy()
    new = start_proxy(f"127.0.0.2:{old.port}")
    dns_records[:] = ["127.0.0.1"]
    with Client(f"sentkit.test:{old.port}", timeout=15) as client:
        client.classify("a")
        dns_records[:] = ["127.0.0.2"]
        old.stop() if failure == "refused" else old.blocked_methods.add("*")
        client.classify("a")
    assert len(new.requests) == 1


def test_dns_failure_fails_calls_only_without_a_known_address(proxy, dns_records, monkeypatch):
    monkeypatch.setattr("sentkit_client.dispatcher.DNS_REFRESH_SECONDS", 0)
    with Client(f"sentkit.test:{proxy.port}", retries=1) as client:
        with pytest.raises(UnavailableError, match=r"sentkit\.test.*DNS lookup failed"):
            client.classify("a")
        dns_records.append("127.0.0.1")
        client.classify("a")
        dns_records.clear()
        assert len([client.classify(text) for text in TEXTS[:5]]) == 5


def test_certificate_is_checked_against_the_name_and_not_the_address(start_proxy, dns_records, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    dns_records.append("127.0.0.1")
    for identity in ("sentkit.test", "127.0.0.1"):
        certificate = authority.issue_cert(identity)
        key_pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
        proxy = start_proxy(credentials=grpc.ssl_server_credentials([key_pair]))
        with Client(f"sentkit.test:{proxy.port}", tls=TLS(tmp_path / "ca.pem"), retries=0) as client:
            assert client.ready() == (identity == "sentkit.test")


@pytest.mark.parametrize(
    ("message", "expected_attempt_count"),
    [
        ("Failed to process the request(s) for model instance 'preprocess_0'", 2),
        ("Stub process is not healthy.", 2),
        ("Failed to obtain the health mutex.", 2),
        ("The logits are not finite.", 1),
    ],
)
def test_only_an_instance_failure_is_retried_and_within_retries(proxy, message, expected_attempt_count):
    proxy.errors += [(StatusCode.INTERNAL, message)] * 3
    with Client(proxy.url, retries=1) as client, pytest.raises(ServerError, match=re.escape(message)):
        client.classify("a")
    assert len(proxy.requests) == expected_attempt_count


def test_each_attempt_has_the_remaining_timeout_and_the_same_id(proxy):
    proxy.errors.append((StatusCode.INTERNAL, "Stub process is not healthy."))
    with Client(proxy.url, timeout=50) as client:
        client.classify("a")
    first, second = proxy.requests
    assert 1e6 < second.parameters["timeout"].int64_param < first.parameters["timeout"].int64_param < 50e6
    assert first.id == second.id != ""


def test_call_outlasts_its_retries_while_a_server_that_has_worked_restarts(proxy):
    proxy.errors += [(StatusCode.UNAVAILABLE, "Connection refused")] * 3
    with Client(proxy.url, retries=1) as client:
        client.classify("a")
    assert len(proxy.requests) == 4


def test_retries_end_after_the_restart_timeout():
    policy, request = RetryPolicy(1), Request("ModelInfer", [], 1e6, None, round_count=2)
    assert policy.compute_retry_time(request, UnavailableError(), 0) is None
    policy.record_success()
    assert policy.compute_retry_time(request, UnavailableError(), 0) is not None
    assert policy.compute_retry_time(request, UnavailableError(), RESTART_TIMEOUT_SECONDS) is None


def test_queued_calls_expire_and_free_their_slots(proxy):
    with Client(proxy.url, timeout=1, in_flight=1) as client, ThreadPoolExecutor(8) as pool:
        proxy.blocked_methods.add("ModelInfer")
        futures = [pool.submit(client.classify, "a") for _ in range(8)]
        assert {type(future.exception(30)) for future in futures} == {DeadlineError}
        proxy.blocked_methods.clear()
        client._compute_deadline = Client(proxy.url)._compute_deadline  # the default timeout, for a busy machine
        assert client.classify("a")


def test_lowered_batch_size_fails_no_call(server, second_server, wait_until):
    with Client(second_server.url, retries=0) as client, Client([server.url, second_server.url]) as mixed_client:
        expected = get_labels(mixed_client.classify(TEXTS))
        assert get_labels(client.classify(TEXTS)) == expected
        config = second_server.config.read_text()
        second_server.config.write_text(re.sub(r"(?m)^max_batch_size: 64", "max_batch_size: 7", config))
        with Client(second_server.url) as observer:
            wait_until(lambda: observer.info().max_batch_size == 7)
        assert get_labels(client.stream(TEXTS)) == expected
        assert get_labels(mixed_client.classify(TEXTS)) == expected
        assert client._get_limits().max_batch_size == mixed_client._get_limits().max_batch_size == 7


def test_limits_are_requested_again_in_the_background(proxy, monkeypatch, wait_until):
    monkeypatch.setattr("sentkit_client.dispatcher.LIMITS_REFRESH_SECONDS", 0.05)
    with Client(proxy.url) as client:
        wait_until(lambda: client.classify("a") and proxy.methods.count("ModelConfig") > 1)


@given(st.integers(2, 5), st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.booleans()), max_size=80))
@example(2, [(True, 0, False), (False, 0, False)] * 5)
@example(2, [(True, 0, False)] * 6 + [(True, 1, True)])
def test_no_replica_holds_more_than_its_share_of_the_slots(replica_count, events):
    pool = ReplicaPool([f"127.0.0.1:{port}" for port in range(replica_count)], None, None)
    stalled, *peers = replicas = list(pool.replicas.values())
    first_replicas = {}

    def start_attempt(request, replica):
        request.attempts.append(rpc := object())
        replica.attempts[rpc] = request
        first_replicas.setdefault(request, replica)

    for is_merged, completing_index, is_hedged in events:
        if 0 < completing_index < replica_count and replicas[completing_index].attempts:
            request = replicas[completing_index].attempts.popitem()[1]
            stalled.attempts.pop(request.attempts[0], None)
            del first_replicas[request]
        if is_hedged and (request := next(iter(stalled.attempts.values()), None)) and len(request.attempts) == 1:
            start_attempt(request, peers[0])
        if sum(request.is_merged for request in first_replicas) < 3 * replica_count:
            stalled.last_selection_time = -1  # so that it wins a tie
            request = Request("ModelInfer", [], 0, None, is_merged)
            start_attempt(request, pool.select_replica(request, ()))
        slot_counts = Counter(replica for request, replica in first_replicas.items() if request.is_merged)
        assert max(slot_counts.values(), default=0) <= 3
