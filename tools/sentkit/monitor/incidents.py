"""The table of incidents: which ones a webhook was notified of, and which ones a check has claimed to send.

A check commits its claim before it sends, so it holds no lock meanwhile. The claim of a killed check expires.
"""

import secrets
import time
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.monitor.database import Database
from sentkit.monitor.migration import has_schema_item, select_readable_columns
from sentkit.monitor.rows import delete_rows, insert_rows
from sentkit.monitor.schema import incidents
from sentkit.monitor.webhook import DEADLINE_SECONDS

CLAIM_SECONDS = DEADLINE_SECONDS + 10
NO_TOPIC_ID = 0
"""The `topic_id` of an incident of the whole database."""

_POLL_SECONDS = 0.2


class Incident(NamedTuple):
    """The primary key of a row."""

    watch: bytes
    topic_id: int


class Claim(NamedTuple):
    token: bytes
    incidents: set[Incident]
    is_blocked: bool
    """Whether another check still has a claim on a further incident."""


def load_incidents(connection: Connection, watch_keys: Collection[bytes]) -> dict[Incident, int | None]:
    """Return the stored incidents of `watch_keys`, each with the expiry of its claim, or None if it was delivered."""
    columns = select_readable_columns(connection, incidents.c.watch, incidents.c.topic_id, incidents.c.claim_expires_at)
    rows = connection.execute(select(*columns).where(incidents.c.watch.in_(watch_keys)))
    return {Incident(watch, topic_id): expires_at for watch, topic_id, expires_at in rows}


def claim_incidents(database: Database, failing: set[Incident], ended: set[Incident]) -> Claim:
    """Delete `ended`, and claim those of `failing` that were not delivered.

    While another check has a claim on one of them, this waits up to `CLAIM_SECONDS` for its outcome.
    """
    deadline, token = time.monotonic() + CLAIM_SECONDS + 1, secrets.token_bytes(16)
    while True:
        with database.begin_write() as connection:
            _delete_incidents(connection, ended)
            now, stored = int(time.time()), load_incidents(connection, {incident.watch for incident in failing})
            expiries = {incident: expiry for incident in failing if (expiry := stored.get(incident, 0)) is not None}
            unclaimed = {incident for incident, expiry in expiries.items() if expiry <= now}
            is_blocked = len(unclaimed) < len(expiries)
            if not is_blocked or time.monotonic() >= deadline:
                # Before schema version 3 there is no claim, so concurrent checks can each send the message.
                if has_schema_item(connection, incidents.c.claim_token):
                    _replace_incidents(connection, unclaimed, claim_token=token, claim_expires_at=now + CLAIM_SECONDS)
                return Claim(token, unclaimed, is_blocked)
        ended = set()
        time.sleep(_POLL_SECONDS)


def release_claim(database: Database, claim: Claim, delivered: set[Incident]) -> None:
    """Store `delivered` as notified, and leave the other incidents of `claim` to the next check."""
    with database.begin_write() as connection:
        if has_schema_item(connection, incidents.c.claim_token):
            connection.execute(incidents.delete().where(incidents.c.claim_token == claim.token))
        _replace_incidents(connection, delivered)


def _delete_incidents(connection: Connection, keys: set[Incident]) -> None:
    delete_rows(connection, incidents, [key._asdict() for key in keys])


def _replace_incidents(connection: Connection, keys: set[Incident], **values: object) -> None:
    _delete_incidents(connection, keys)
    insert_rows(connection, incidents, [{**key._asdict(), "notified_at": int(time.time()), **values} for key in keys])
