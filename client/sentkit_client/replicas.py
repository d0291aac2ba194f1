"""The replicas behind a client's URLs: their discovery through DNS, and the choice of one for each attempt."""

import ipaddress
import random
import socket
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial

from sentkit_client.errors import UnavailableError, make_unavailable_error
from sentkit_client.event_loop import EventLoop
from sentkit_client.request import Request
from sentkit_client.transport import Endpoint, Rpc

DNS_REFRESH_SECONDS = 5.0
DNS_RETRY_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class Replica:
    """One address. Times are on the monotonic clock.

    Attributes:
        attempts: Its outstanding requests, oldest first.
        silent_since: Since when it has owed a result. An attempt that expires does not reset this.
        is_ejected: Whether it gets requests only if every other replica is ejected too.
        is_listed: False once DNS no longer returns it.
    """

    endpoint: Endpoint
    attempts: dict[Rpc, Request] = field(default_factory=dict)
    silent_since: float | None = None
    is_ejected: bool = False
    is_listed: bool = True
    last_selection_time: float = field(default_factory=lambda: -random.random())  # new clients start anywhere
    probe: Rpc | None = None
    next_probe_time: float = 0.0

    def measure_silence(self, now: float) -> float:
        """Return for how many seconds it has had outstanding requests and has completed none, at the time `now`."""
        return now - self.silent_since if self.attempts and self.silent_since is not None else 0.0


class ReplicaPool:
    """Resolves names itself, because gRPC's balancer neither reports nor lets us choose an RPC's address.

    Args:
        urls: Each as HOST:PORT.
        loop: The event loop that owns the pool.
        on_lookup: Called after each DNS lookup.

    Attributes:
        active_count: How many replicas take requests, and at least 1. Any thread may read it.
        pending_urls: The URLs whose lookup is in progress.
        unresolved_urls: The URLs whose first lookup has not finished.
    """

    def __init__(self, urls: Sequence[str], loop: EventLoop, on_lookup: Callable[[], None]) -> None:
        self._loop, self._on_lookup = loop, on_lookup
        self._named_urls = [url for url in dict.fromkeys(urls) if not _is_ip_address(url)]
        endpoints = [Endpoint(url, url) for url in urls if url not in self._named_urls]
        self.replicas = {endpoint: Replica(endpoint) for endpoint in endpoints}
        self.pending_urls: set[str] = set()
        self.unresolved_urls = set(self._named_urls)
        self.lookup_error: UnavailableError | None = None
        self._lookup_time = -float("inf")
        self._update_active_replicas()

    def select_replica(self, request: Request, excluded: Container[Endpoint]) -> Replica | None:
        """Return the least loaded active replica for `request`, other than those in `excluded`, or None."""
        candidates = [replica for replica in self._active_replicas if replica.endpoint not in excluded]
        if len(candidates) <= 1:
            return candidates[0] if candidates else None

        def compute_load(replica: Replica) -> tuple[int, int, float]:
            # Slots come first, so that a stalled replica never holds more than its share of them. A hedged request
            # holds one slot, at the replica of its first attempt.
            slots = (other.is_merged and other.attempts[0] is rpc for rpc, other in replica.attempts.items())
            slot_count = sum(slots) if request.is_merged else 0
            return slot_count, len(replica.attempts), replica.last_selection_time

        replica = min(candidates, key=compute_load)
        replica.last_selection_time = time.monotonic()
        return replica

    def set_ejected(self, replica: Replica, is_ejected: bool) -> None:
        """Take `replica` out of the rotation, or put it back, according to `is_ejected`."""
        if replica.is_ejected != is_ejected:
            replica.is_ejected = is_ejected
            self._update_active_replicas()

    def refresh_addresses(self, max_age: float) -> None:
        """Resolve each name again in the background, if the last lookup is older than `max_age` seconds."""
        if self._named_urls and (now := time.monotonic()) - self._lookup_time >= max_age:
            self._lookup_time = now
            for url in set(self._named_urls) - self.pending_urls:
                self._loop.run_in_thread(partial(resolve_url, url), partial(self._update_addresses, url))
                self.pending_urls.add(url)

    def _update_addresses(self, url: str, addresses: list[str] | Exception) -> None:
        self.pending_urls.discard(url)
        self.unresolved_urls.discard(url)
        if isinstance(addresses, Exception):  # the known addresses stay, so that a DNS outage fails no call
            self.lookup_error = make_unavailable_error(url, f"DNS lookup failed: {addresses}")
        else:
            for endpoint in (Endpoint(url, address) for address in addresses):
                self.replicas.setdefault(endpoint, Replica(endpoint))
            for endpoint, replica in self.replicas.items():
                if endpoint.url == url:
                    replica.is_listed = endpoint.address in addresses
            self._update_active_replicas()
        self._on_lookup()

    def _update_active_replicas(self) -> None:
        listed_replicas = [replica for replica in self.replicas.values() if replica.is_listed]
        self.healthy_replicas = [replica for replica in listed_replicas if not replica.is_ejected]
        self._active_replicas = self.healthy_replicas or listed_replicas
        self.active_count = max(1, len(self.healthy_replicas))


def resolve_url(url: str) -> list[str]:
    """Return the addresses of `url`, which is HOST:PORT, each as IP:PORT."""
    host, _, port = url.rpartition(":")
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    hosts = dict.fromkeys(str(record[4][0]) for record in records)
    return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts]


def _is_ip_address(url: str) -> bool:
    try:
        ipaddress.ip_address(url.rpartition(":")[0].strip("[]"))
    except ValueError:
        return False
    return True
