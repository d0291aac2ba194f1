"""The limits on a request, and the id that marks a probe."""

MAX_TEXT_BYTES = 64 * 1024
MAX_ASPECT_BYTES = 256
PROBE_REQUEST_ID = "sentkit-probe"
"""The steps leave requests with this id out of their metrics."""
