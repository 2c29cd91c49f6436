"""Detect a rank that has died, failed or hung, and end all ranks.

This is needed because NCCL waits for a dead rank until its timeout, and neither NCCL nor gloo says which rank it is
waiting for.

Each rank keeps a TCP connection to rank 0. A rank counts as dead only when the operating system reports that this
connection is closed or that the rank's machine is unreachable. So a rank that is merely busy is never mistaken for a
dead one.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any

from ds_toolkit.compat.startup import collectives_started
from ds_toolkit.distributed.signals import OWN_LAUNCHER
from ds_toolkit.distributed.world import World
from ds_toolkit.utils.notices import to_standard_error
from ds_toolkit.utils.waiting import is_waiting

_BEAT_SECONDS = 1
_UNREACHABLE_SECONDS = 20
# A rank whose heartbeats have stopped for this long is named. After twice as long, a run that torchrun would restart
# ends, because a restart costs less than waiting for --ddp_timeout.
_SILENT_SECONDS = 30
# The time that the main thread gets to clean up, if it is not stuck, before the watchdog exits the process.
_GRACE_SECONDS = 3
_SAME_ERROR_SECONDS = 0.5
_DEATH_MESSAGE = (
    "Rank {rank} died without a word, or its machine cannot be reached. Most often the system has killed it because "
    "the host ran out of memory. Go on with --resume_from_checkpoint latest."
)


class Watchdog:
    """Threads that exchange heartbeats with the other ranks, and end this rank if another rank dies or hangs."""

    def __init__(self, world: World, timeout: float, report: Callable[[str], None] | None) -> None:
        """Connect to rank 0 and start the heartbeat threads. All ranks call this together.

        `timeout` is how many seconds the ranks may wait for each other before that counts as a hang. `report` is called
        with the error message if a rank dies or hangs.
        """
        self.world, self.timeout, self.report = world, timeout, report or _print_error
        self._peers: dict[Connection, int] = {}
        # Each rank's last heartbeat, with the time at which it arrived.
        self._beats: dict[int, dict[str, Any]] = {}
        self._last_progress = time.monotonic()
        self._named_as_silent: set[int] = set()
        self._sending = threading.Lock()
        self._released, self._ended = threading.Event(), threading.Event()
        self._status = 1
        port, key = world.on_main(self._listen)
        if not world.is_main:
            host = "127.0.0.1" if world.size == world.local_size else os.environ["MASTER_ADDR"]
            threading.Thread(target=self._connect, args=[(host, port), key], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def release(self) -> None:
        """Stop monitoring the other ranks, and tell them not to treat this rank's exit as a failure."""
        self._released.set()
        self._send({"released": True})

    def end_all(self, status: int) -> None:
        """Tell the other ranks to exit. Call this after this rank has failed and the failure has been reported."""
        self._released.set()
        self._send({"end": status})

    def status_if_ended(self, seconds: float) -> int | None:
        """Wait up to `seconds` for another rank to end the job. Return that rank's exit status, or None on a timeout.

        Call this after a collective fails, to learn whether another rank failed first. If one did, this rank need not
        report an error of its own.
        """
        return self._status if self._ended.wait(seconds) else None

    def _listen(self) -> tuple[int, bytes]:
        world, key = self.world, secrets.token_bytes()
        host = "127.0.0.1" if world.size == world.local_size else "0.0.0.0"
        listener = Listener((host, 0), backlog=world.size, authkey=key)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return int(listener.address[1]), key

    def _accept(self, listener: Listener) -> None:
        expected = self.world.size - 1
        with listener:
            while expected:
                with suppress(OSError, EOFError, AuthenticationError):
                    connection: Any = listener.accept()
                    self._add(connection, int(connection.recv_bytes()))
                    expected -= 1

    def _connect(self, address: tuple[str, int], key: bytes) -> None:
        # If a firewall blocks the connection, the run goes on unwatched, and a hang ends at NCCL's or gloo's timeout.
        with suppress(OSError, EOFError):
            connection: Any = Client(address, authkey=key)
            connection.send_bytes(str(self.world.rank).encode())
            self._add(connection, 0)

    def _add(self, connection: Connection, rank: int) -> None:
        with socket.socket(fileno=os.dup(connection.fileno())) as tcp:
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_SECONDS)
        with self._sending:
            self._peers[connection] = rank
        if self._released.is_set():
            self.release()

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            for connection in self._peers:
                with suppress(OSError):
                    connection.send_bytes(json.dumps(message).encode())

    def _watch(self) -> None:
        while not self._released.is_set():
            self._record_beat(self.world.rank, beat := _own_beat())
            self._send(beat)
            next_beat = time.monotonic() + _BEAT_SECONDS
            while (left := next_beat - time.monotonic()) > 0:
                for connection in wait(list(self._peers), min(left, 0.2)):
                    self._receive(connection)
            # If this process was itself suspended, the other ranks' heartbeats are still unread.
            if time.monotonic() - next_beat < _SILENT_SECONDS / 2:
                self._notice_silence()
            if hang := self._describe_hang():
                self._end(1, f"{hang} Raise --ddp_timeout if such a wait is to be expected.")

    def _receive(self, connection: Any) -> None:
        rank = self._peers[connection]
        try:
            message = json.loads(connection.recv_bytes())
        except (OSError, EOFError):
            self._forget(connection)
            # A rank that fails right after it starts may exit before its "end" message can be sent. If this rank has
            # met the same error, it is about to be released, and must not report a death.
            self._released.wait(_SAME_ERROR_SECONDS)
            # The toolkit's own launcher reports what ended the rank, so no message is needed under that launcher.
            self._end(1, None if OWN_LAUNCHER in os.environ else _DEATH_MESSAGE.format(rank=rank))
            return
        if "end" in message:
            self._end(message["end"], None)
        elif "released" in message:
            self._forget(connection)
        else:
            self._record_beat(rank, message)

    def _forget(self, connection: Connection) -> None:
        with self._sending:
            self._beats.pop(self._peers.pop(connection), None)

    def _record_beat(self, rank: int, beat: dict[str, Any]) -> None:
        if beat["collectives"] != self._beats.get(rank, {}).get("collectives"):
            self._last_progress = time.monotonic()
        self._beats[rank] = beat | {"heard": time.monotonic()}

    def _notice_silence(self) -> None:
        """Name each rank whose heartbeats have stopped, as those of a frozen process do."""
        silent = {rank: time.monotonic() - beat["heard"] for rank, beat in self._beats.items()}
        silent = {rank: seconds for rank, seconds in silent.items() if seconds > _SILENT_SECONDS}
        for rank, seconds in silent.items():
            beat = self._beats[rank]
            text = f"Rank {rank} on {beat['host']} has been silent for {seconds:.0f} s, last seen at {beat['place']}."
            if seconds > 2 * _SILENT_SECONDS and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
                self._end(1, f"{text} The ranks exit, so that torchrun can restart them.")
            elif rank not in self._named_as_silent and self.world.rank <= 1:
                with suppress(OSError):
                    to_standard_error(f"{text} The other ranks wait for it.")
        self._named_as_silent = set(silent)

    def _describe_hang(self) -> str | None:
        """Return a message that names the hanging ranks if the timeout has passed, and otherwise None."""
        now, beats = time.monotonic(), self._beats
        if not self.world.is_main:
            is_silent = 0 in beats and now - beats[0]["heard"] > self.timeout
            return f"Rank 0 has not answered for {self.timeout} s." if is_silent else None
        if now - self._last_progress <= self.timeout:
            return None
        ahead = max(beat["collectives"] for beat in beats.values())
        silent = [rank for rank, beat in beats.items() if now - beat["heard"] > self.timeout / 2 + _BEAT_SECONDS]
        behind = [rank for rank, beat in beats.items() if beat["collectives"] < ahead]
        busy = [rank for rank, beat in beats.items() if not beat["is_waiting"]]
        if not (silent or behind) and len(busy) == len(beats):
            # Every rank is busy with local work, and none is waiting for another.
            return None
        suspects = silent or [rank for rank in behind if rank in busy] or busy or behind or list(beats)
        seen = ", and for ".join(
            f"rank {rank} on {beats[rank]['host']}, last seen at {beats[rank]['place']}"
            for rank in sorted(suspects)[:3]
        )
        return f"The ranks have waited {self.timeout} s for {seen}."

    def _end(self, status: int, message: str | None) -> None:
        """End the job after another rank has died, failed or hung.

        This reports `message`, tells the other ranks to exit, and exits this process with `status`.
        """
        if self._released.is_set():
            return
        # Rank 0 reports for all ranks. If rank 0 is the one that died or hangs, rank 1 reports.
        if message and self.world.rank <= 1:
            with suppress(OSError):
                self.report(message)
        self._send({"end": status})
        self._status = status
        self._ended.set()
        time.sleep(_GRACE_SECONDS)
        os._exit(status)


def _print_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)


def _own_beat() -> dict[str, Any]:
    """Return this rank's heartbeat message.

    It says how many collectives the rank has started, whether the rank is waiting, and which line of code its main
    thread is running.
    """
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    # `f_lineno` is None while the frame is between two lines.
    code, line = frame.f_code, frame.f_lineno or 0
    # A reference to the frame would keep the frame's tensors alive.
    del frame
    return {
        "collectives": collectives_started(),
        "is_waiting": is_waiting(),
        "place": f"{code.co_filename}:{line} in {code.co_name}",
        "host": socket.gethostname(),
    }
