"""Which of a client's calls carry a second stage's weights. All others carry only their digest.

A server that lacks the weights refuses the call, and that starts a round of uploads, one at a time. The
balancer chooses each call's replica, so a round continues until it reaches a server for the second time.
"""

import threading


class WeightUploads:
    """One client's rounds of uploads, by digest. Thread-safe, and never blocks for I/O."""

    def __init__(self) -> None:
        self.completed_count = 0
        self._server_ids: dict[str, set[str]] = {}  # those that each active round has reached
        self._in_flight: set[str] = set()
        self._lock = threading.Lock()

    def start_round(self, digest: str, server_id: str, completed_count: int) -> None:
        """Record a refusal, unless an upload has completed since its call was sent, at `completed_count`."""
        with self._lock:
            if completed_count == self.completed_count:
                self._server_ids.setdefault(digest, {server_id})

    def is_in_flight(self, digest: str) -> bool:
        return digest in self._in_flight

    def claim_upload(self, digest: str) -> bool:
        """Return whether the caller is to upload the weights. If so, it must call `finish_upload`."""
        with self._lock:
            if digest not in self._server_ids or digest in self._in_flight:
                return False
            self._in_flight.add(digest)
            return True

    def finish_upload(self, digest: str, server_id: str | None) -> None:
        """Record the server that answered an upload. None, for a failed call, ends the round."""
        with self._lock:
            self._in_flight.remove(digest)
            self.completed_count += 1
            if server_id is None or server_id in self._server_ids[digest]:
                del self._server_ids[digest]
            else:
                self._server_ids[digest].add(server_id)
