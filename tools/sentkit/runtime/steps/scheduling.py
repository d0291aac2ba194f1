"""The order in which the engine step runs the requests of one dynamic batch."""

from collections.abc import Sequence

from .errors import DeadlineError, OverloadError
from .token_matrix import Ticket


class BatchQueue:
    """Yields requests with the fewest tokens first, in batches that are bounded by tokens.

    Args:
        tickets: Each request's ticket, by the request's index.
        timeouts: Each caller's timeout in microseconds, or 0 for none, by the same index.
    """

    def __init__(self, tickets: dict[int, Ticket], timeouts: Sequence[int]) -> None:
        self._tickets, self._timeouts = tickets, timeouts
        self._indices = sorted(tickets, key=tickets.__getitem__, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._indices)

    def pop_batch(
        self, max_tokens: float, max_wait: float, now_us: int
    ) -> tuple[list[int], dict[int, DeadlineError | OverloadError]]:
        """Remove the next requests, up to `max_tokens` tokens, or one that has more.

        Returns:
            The indices of those to run, and the errors of those that have waited longer than their caller's timeout or
            than `max_wait` seconds at the time `now_us`.
        """
        batch: list[int] = []
        errors: dict[int, DeadlineError | OverloadError] = {}
        while self._indices:
            index = self._indices[-1]
            ticket = self._tickets[index]
            token_count, wait_us = ticket.token_count, ticket.compute_wait_us(now_us)
            if 0 < self._timeouts[index] <= wait_us:
                errors[index] = DeadlineError(
                    f"The request's timeout expired after {wait_us / 1e6:.3f} s in the queue."
                )
            elif wait_us > 1e6 * max_wait:
                errors[index] = OverloadError(f"The queue timeout expired ({max_wait:.3g} s). Retry, or add replicas.")
            elif batch and token_count > max_tokens:
                break
            else:
                batch.append(index)
                max_tokens -= token_count
            self._indices.pop()
        return batch, errors
