"""Waiting for a Triton that polls its model repository to apply a change."""

import time
from collections.abc import Callable, Mapping, Sequence

from sentkit.runtime.errors import CheckError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton import admin
from sentkit.triton.golden import ProbeClient, replay_golden
from sentkit.triton.process import LOAD_TIMEOUT_SECONDS

_POLL_SECONDS = 1.0


class PollingTriton:
    """The Triton at `url`, as a release sees it."""

    def __init__(self, url: str) -> None:
        self.url = url

    def wait_until_loaded(self, names: Sequence[str]) -> None:
        """Block until the models `names` are ready. Raise CheckError if one fails to load."""
        time.sleep(1.5 * _POLL_SECONDS)  # until then, the index may show an earlier attempt at these names
        with admin.connect_to_triton(self.url) as triton:

            def are_loaded() -> bool:
                index = triton.get_model_repository_index(client_timeout=admin.TIMEOUT_SECONDS)
                models = {model.name: model for model in index.models}
                for name in names:
                    if not (model := models.get(name)):  # the index lists every directory of the repository
                        raise CheckError("Triton was restarted while it loaded the release. Run the command again.")
                    if model.state == "UNAVAILABLE" and model.reason != "unloaded":
                        cause = model.reason.partition("\n")[0]
                        raise CheckError(f"The release did not load, and the live one stays. {cause}")
                return all(models[name].state == "READY" for name in names)

            _wait_until(are_loaded)

    def replay_golden(self, name: str, snapshot: ModelDirectory) -> None:
        """Raise CheckError unless the ensemble `name` reproduces the golden outputs of `snapshot`."""
        replay_golden(self.url, name, snapshot, snapshot.manifest.engines[-1])

    def wait_until_served(self, releases: Mapping[str, str]) -> None:
        """Block until each ensemble has its release in `releases`, and no new request can reach another's steps."""

        def is_served(name: str) -> bool:
            with ProbeClient(self.url, model=name) as client:
                return client.info().release == releases[name]

        _wait_until(lambda: all(map(is_served, releases)))
        time.sleep(_POLL_SECONDS / 2)  # a request that got the old ensemble must still acquire its steps


def _wait_until(condition: Callable[[], bool]) -> None:
    if not admin.wait_until(condition, LOAD_TIMEOUT_SECONDS):
        raise CheckError(
            f"Triton did not load the release within {LOAD_TIMEOUT_SECONDS} s. "
            "`sentkit serve MODEL --verbose` shows its log."
        )
