"""An expiring lease on a run's folder, because an object store has no locks.

The lease is a small object that names its owner. Every change is a conditional write, so two runs never both take it.
No clocks are compared: a lease has expired when a contender has watched it stay unchanged for `EXPIRY_SECONDS`.
"""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from upath import UPath

from ds_toolkit.checkpoints.object_store.objects import Version, put, replace_version, version_of
from ds_toolkit.checkpoints.output_folder import CHOOSE_ANOTHER
from ds_toolkit.checkpoints.tensor_files import FileData
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import read_whole

LEASE = ".lease"
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 30.0


class LostLeaseError(ToolkitError):
    """Another launch has taken the run's folder over."""


@dataclass
class Lease:
    """One launch's right to write into `folder`. Every rank has a copy, and rank 0 takes and renews the lease."""

    folder: UPath
    owner: str
    is_lost: bool = False

    def confirm(self) -> None:
        """Ask the store, and raise a `LostLeaseError` unless this launch still has the lease."""
        self.is_lost = self.is_lost or self._read().get("owner") != self.owner
        self.check()

    def check(self) -> None:
        """Raise a `LostLeaseError` if the lease is already known to be lost."""
        if self.is_lost:
            raise LostLeaseError(
                f"Another launch has taken over {self.folder}, because this one seemed dead. This one stops, and "
                "writes nothing more there."
            )

    @contextmanager
    def held(self, agents: set[str], is_restart: bool) -> Iterator[None]:
        """Take the lease, renew it in a thread, and release it after the `with` block.

        A restart of the same run takes the lease without waiting. It is known by `is_restart`, or by a torchrun agent
        in `agents` that the lease names too.
        """
        beats, done = count(), threading.Event()

        def content(**more: Any) -> bytes:
            holder = {"owner": self.owner, "host": socket.gethostname(), "agents": sorted(agents)}
            return json.dumps(holder | {"beat": next(beats)} | more).encode()

        def renew() -> None:
            while not (done.wait(RENEWAL_SECONDS) or self.is_lost):
                # Training goes on while the store is unreachable. The next save reports an outage that lasts.
                with suppress(Exception):
                    put(self.folder / LEASE, FileData.of(content()), self.confirm)

        while self._read().get("owner") != self.owner:
            replace_version(self.folder / LEASE, content(), self._wait_until_free(agents, is_restart))
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            self._require_conditions(content())
            yield
        finally:
            done.set()
            # A lease that cannot be released expires.
            with suppress(Exception):
                renewing.join()
                put(self.folder / LEASE, FileData.of(content(released=True)), self.confirm)

    def _wait_until_free(self, agents: set[str], is_restart: bool) -> Version | None:
        """Return the version of the lease that may be replaced. Raise a `UserError` if its owner is alive."""
        # Read the version first, so that the write fails if the content has changed since.
        first, holder = version_of(self.folder / LEASE), self._read()
        if not holder or holder.get("released") or is_restart or agents.intersection(holder["agents"]):
            return first
        notify(f"A run on {holder['host']} has the lease of {self.folder}. Waiting to see whether it is alive.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (version := version_of(self.folder / LEASE)) != first:
                if version is None or self._read().get("released"):
                    return version
                raise UserError(
                    f"Another run, on {holder['host']}, is writing to {self.folder}. Wait for it, or choose another "
                    "--output_dir."
                )
        return first

    def _require_conditions(self, content: bytes) -> None:
        """Refuse a store that ignores the conditions of writes, as older S3-compatible servers do."""
        if any(
            replace_version(self.folder / LEASE, content, wrong) for wrong in (None, Version(f'"{"0" * 32}"', None))
        ):
            raise UserError(
                f"The store of {self.folder} ignores the headers If-Match and If-None-Match, so it cannot keep two "
                f"runs apart. Upgrade that server. {CHOOSE_ANOTHER}"
            )

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(read_whole(self.folder / LEASE)))
        except FileNotFoundError:
            return {}
