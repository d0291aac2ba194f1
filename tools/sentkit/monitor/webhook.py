"""Delivery of an alert. The webhook's URL is a secret, so no error shows it and none is a ParameterError."""

import hashlib
import json
import threading
import time
from collections import deque
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from queue import Empty, SimpleQueue
from urllib.parse import urlsplit

import requests

from sentkit.io.progress import logger
from sentkit.monitor.alert import MAX_NAMED_TOPICS, Alert
from sentkit.monitor.settings import WebhookFormat
from sentkit.monitor.webhook_formats import (
    FORMATS_BY_HOST,
    SIGNED_FORMATS,
    ContentRejectedError,
    DeliveryError,
    build_message,
    check_response,
)
from sentkit.runtime.errors import InputError, format_parameter

RETRY_DELAYS = (1.0, 3.0)
DEADLINE_SECONDS = 30
"""For all requests and delays of one alert."""

_TIMEOUT_SECONDS = 10
_MAX_NAMED_MESSAGES = 15  # DingTalk blocks a bot for ten minutes after 20 messages in a minute
_MAX_RESPONSE_BYTES = 4096


@dataclass
class Delivery:
    """The outcome of sending an alert."""

    pending: Alert
    """The part that a later check should send."""
    messages: list[Alert] = field(default_factory=list)
    """The parts that the receiver accepted."""
    error: str | None = None

    def add_message(self, message: Alert) -> None:
        """Record that `message` was accepted. The first one has the notice of stale data."""
        self.messages.append(message)
        sent_ids = {topic.id for topic in message.topics}
        topics = [topic for topic in self.pending.topics if topic.id not in sent_ids]
        self.pending = replace(self.pending, topics=topics, stale=None)


class Webhook:
    """The receiver at `webhook_url`. `webhook_format` defaults to that of its host, and `secret` signs messages."""

    def __init__(
        self, webhook_url: str, webhook_format: WebhookFormat | None = None, secret: str | None = None
    ) -> None:
        self._url, self._secret = webhook_url.strip(), (secret or "").strip()
        try:
            parts = urlsplit(requests.Request("POST", self._url).prepare().url or "")
        except (requests.RequestException, ValueError):
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(
                f"Cannot parse {format_parameter('webhook_url')}. Give the full URL, with https://, in quotes."
            )
        self.format = webhook_format or FORMATS_BY_HOST.get(parts.hostname.rstrip("."), "json")
        if self._secret and self.format not in SIGNED_FORMATS:
            raise InputError(
                f"SENTKIT_WEBHOOK_SECRET is set, but the format {self.format} is not signed. "
                f"Unset it, or check {format_parameter('webhook_format')}."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the URL that is safe to store. It uses scrypt, as for a password."""
        return hashlib.scrypt(self._url.encode(), salt=b"sentkit webhook", n=1 << 14, r=8, p=1).hex()

    def send_alert(self, alert: Alert) -> Delivery:
        """Deliver `alert` within `DEADLINE_SECONDS`, in one message unless the receiver's content filter rejects it.

        The topics are then bisected, and those that remain rejected are sent last, without their names.
        """
        deadline, delivery = time.monotonic() + DEADLINE_SECONDS, Delivery(pending=alert)
        batches = deque([alert.topics])
        try:
            for _ in range(_MAX_NAMED_MESSAGES):
                topics = batches.popleft()
                try:
                    message = replace(delivery.pending, topics=topics)
                    self._post_with_retries(message, deadline)
                    delivery.add_message(message)
                except ContentRejectedError:
                    if middle := min(len(topics), MAX_NAMED_TOPICS) // 2:
                        batches += [topics[:middle], topics[middle:]]
                if not batches:
                    break
            if not delivery.pending.is_empty:
                self._post_with_retries(delivery.pending.withhold_names(), deadline)
                names = ", ".join(repr(topic.topic) for topic in delivery.pending.topics[:MAX_NAMED_TOPICS])
                logger.warning("The webhook's content filter rejected a message. Sent without their names: %s", names)
                delivery.add_message(delivery.pending)
        except ContentRejectedError as error:
            delivery.pending = replace(alert, topics=[], stale=None)
            delivery.error = f"{error}. It is not sent again"
        except DeliveryError as error:
            delivery.error = f"{error}. The next check tries again"
        return delivery

    def _post_with_retries(self, alert: Alert, deadline: float) -> None:
        """Deliver `alert`, or raise DeliveryError. A transient failure is retried after each of `RETRY_DELAYS`."""
        for min_delay in RETRY_DELAYS:
            try:
                return self._post_before_deadline(alert, deadline)
            except DeliveryError as error:
                delay = max(min_delay, error.retry_after)
                if not error.is_transient or time.monotonic() + delay >= deadline:
                    raise
                time.sleep(delay)
        return self._post_before_deadline(alert, deadline)

    def _post_before_deadline(self, alert: Alert, deadline: float) -> None:
        # The timeout of requests applies to each read, so it bounds neither a slow response nor a DNS lookup.
        errors: SimpleQueue[Exception | None] = SimpleQueue()

        def run_request() -> None:
            try:
                self._post_alert(alert)
                errors.put(None)
            except Exception as error:
                errors.put(error)

        if (remaining_seconds := deadline - time.monotonic()) > 0:
            # `format_parameter` reads a context variable.
            threading.Thread(target=copy_context().run, args=[run_request], daemon=True).start()
        try:
            error = errors.get(timeout=max(remaining_seconds, 0))
        except Empty:
            error = DeliveryError(f"no complete response within {DEADLINE_SECONDS:g} s", "Check the receiver")
        if error:
            raise error

    def _post_alert(self, alert: Alert) -> None:
        message = build_message(self.format, alert, self._secret, time.time())
        try:
            with requests.post(
                self._url,
                params=message.query,
                data=json.dumps(message.body, ensure_ascii=False).encode(),
                headers={"Content-Type": "application/json; charset=utf-8"},
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,  # a redirected POST becomes a GET, without the body
                stream=True,
            ) as response:
                body = b"".join(islice(response.iter_content(1), _MAX_RESPONSE_BYTES))
        except requests.exceptions.SSLError:
            raise DeliveryError("TLS failed", "Check the receiver's certificate, or set REQUESTS_CA_BUNDLE") from None
        except (requests.RequestException, ValueError) as error:
            cause = "the request timed out" if isinstance(error, requests.Timeout) else "no connection"
            hint = f"Check {format_parameter('webhook_url')} and the network"
            raise DeliveryError(cause, hint, is_transient=True) from None
        check_response(self.format, response.status_code, body, response.headers.get("Retry-After", ""))
