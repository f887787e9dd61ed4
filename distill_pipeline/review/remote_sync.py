"""Keep the served state directory in step with `state_url`."""

import threading

from distill_pipeline.core.remote import fetch_state
from distill_pipeline.core.settings.deployment import DeploymentSettings
from distill_pipeline.errors import PipelineError

FETCH_INTERVAL_SECONDS = 10


class RemoteSync:
    """Runs in a thread of its own, so that a slow object store never delays a request."""

    def __init__(self, settings: DeploymentSettings) -> None:
        self._settings = settings
        self._is_requested = threading.Event()
        self.last_error = ""  # empty after a successful synchronization

    def request_sync(self) -> None:
        self._is_requested.set()

    def run_forever(self) -> None:
        """Download changes and upload new reviews, on request and every FETCH_INTERVAL_SECONDS."""
        while True:
            self._is_requested.wait(FETCH_INTERVAL_SECONDS)
            self._is_requested.clear()
            try:
                fetch_state(self._settings, lambda _: None)
                self.last_error = ""
            except (PipelineError, OSError) as error:
                self.last_error = str(error)
