"""Single texts, merged into batches while all request slots are busy."""

from collections import deque
from itertools import groupby

from sentkit_client import wire
from sentkit_client.call import Call

MAX_QUEUE_SIZE = 65_536


class RequestBatcher:
    """A queue of calls with one text each."""

    def __init__(self) -> None:
        self.queue: deque[Call] = deque()

    def try_append(self, call: Call) -> bool:
        """Queue `call` and return True, unless the queue is full."""
        while self.queue and self.queue[0].outcome is not None:
            self.queue.popleft()
        if len(self.queue) >= MAX_QUEUE_SIZE:
            return False
        self.queue.append(call)
        return True

    def take_batch(self, max_batch_size: int) -> list[Call]:
        """Remove and return the oldest unresolved calls that fit in one request of `max_batch_size` texts."""
        batch: list[Call] = []
        while self.queue and not batch:
            # The server rejects either the texts with aspects or those without, which must not fail the others.
            _, texts = next(groupby((call.texts[0] for call in self.queue), type))
            batch_size = wire.compute_batch_size(texts, max_batch_size)
            calls = [self.queue.popleft() for _ in range(batch_size)]
            batch = [call for call in calls if call.outcome is None]
        return batch
