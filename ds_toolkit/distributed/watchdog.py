"""A connection from each rank to the first, over which all learn at once that one has died, failed or hung.

NCCL waits for a dead rank until its timeout, and neither backend says which rank it waits for. The kernel closes a dead
process's connection and gives up on a silent machine, so a rank that is merely busy is never taken for dead.
"""

import json
import linecache
import os
import re
import secrets
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any

from ds_toolkit.compat.startup import collectives_started, group_store
from ds_toolkit.distributed.signals import OWN_LAUNCHER
from ds_toolkit.distributed.world import World

_BEAT_SECONDS = 1
_UNREACHABLE_SECONDS = 20
# For the main thread to clean up, if it is not stuck.
_GRACE_SECONDS = 3


class Watchdog:
    def __init__(self, world: World, timeout: float) -> None:
        """On all ranks together. `timeout` is how long they wait for each other."""
        self.world, self.timeout = world, timeout
        self._peers: dict[Connection, int] = {}
        # By rank: the last beat, with when it was heard.
        self._beats: dict[int, dict[str, Any]] = {}
        self._advanced = time.monotonic()
        self._sending = threading.Lock()
        self._released, self._ended = threading.Event(), threading.Event()
        self._status = 1
        store, is_alone = group_store(), world.size == world.local_size
        if world.is_main:
            key = secrets.token_hex().encode()
            listener = Listener(("127.0.0.1" if is_alone else "0.0.0.0", 0), backlog=world.size, authkey=key)
            store.set("watchdog", f"{listener.address[1]} {key.decode()}")
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        else:
            port, key = store.get("watchdog").split()
            address = ("127.0.0.1" if is_alone else os.environ["MASTER_ADDR"], int(port))
            threading.Thread(target=self._connect, args=[address, key], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def release(self) -> None:
        """Once every rank has called this, they may exit."""
        self._released.set()

    def end_all(self, status: int) -> None:
        """This rank has failed, and the failure has been reported."""
        self._released.set()
        self._send({"end": status})

    def status_if_ended(self) -> int | None:
        """A collective that has just failed may only be the echo of another rank's end, which has been reported."""
        return self._status if self._ended.wait(2 * _BEAT_SECONDS) else None

    def _accept(self, listener: Listener) -> None:
        with listener:
            while len(self._peers) < self.world.size - 1:
                with suppress(OSError, EOFError, AuthenticationError):
                    connection: Any = listener.accept()
                    self._add(connection, int(connection.recv_bytes()))

    def _connect(self, address: tuple[str, int], key: bytes) -> None:
        # Behind a firewall the run goes on without, and ends by the backend's own timeout.
        with suppress(OSError, EOFError):
            connection: Any = Client(address, authkey=key)
            connection.send_bytes(str(self.world.rank).encode())
            self._add(connection, 0)

    def _add(self, connection: Connection, rank: int) -> None:
        with socket.socket(fileno=os.dup(connection.fileno())) as line:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_SECONDS)
        self._peers = self._peers | {connection: rank}

    def _send(self, message: dict[str, Any]) -> None:
        with self._sending:
            for connection in self._peers:
                with suppress(OSError):
                    connection.send_bytes(json.dumps(message).encode())

    def _watch(self) -> None:
        while not self._released.is_set():
            self._hear(self.world.rank, beat := _own_beat())
            self._send(beat)
            next_beat = time.monotonic() + _BEAT_SECONDS
            while (left := next_beat - time.monotonic()) > 0:
                for connection in wait(list(self._peers), min(left, 0.2)):
                    self._receive(connection)
            if hang := self._hang():
                self._end(1, f"{hang} Raise --ddp_timeout if such a wait is to be expected.")

    def _receive(self, connection: Any) -> None:
        rank = self._peers[connection]
        try:
            message = json.loads(connection.recv_bytes())
        except (OSError, EOFError):
            del self._peers[connection]
            # Our own launcher knows what ended the rank, and says so.
            death = None if OWN_LAUNCHER in os.environ else _death(rank)
            self._end(1, death)
            return
        if "end" in message:
            self._end(message["end"], None)
        else:
            self._hear(rank, message)

    def _hear(self, rank: int, beat: dict[str, Any]) -> None:
        if beat["collectives"] != self._beats.get(rank, {}).get("collectives"):
            self._advanced = time.monotonic()
        self._beats[rank] = beat | {"heard": time.monotonic()}

    def _hang(self) -> str | None:
        now, beats = time.monotonic(), self._beats
        if not self.world.is_main:
            is_silent = 0 in beats and now - beats[0]["heard"] > self.timeout
            return f"Rank 0 has not answered for {self.timeout} s." if is_silent else None
        if now - self._advanced <= self.timeout:
            return None
        ahead = max(beat["collectives"] for beat in beats.values())
        silent = [rank for rank, beat in beats.items() if now - beat["heard"] > self.timeout / 2 + _BEAT_SECONDS]
        behind = [rank for rank, beat in beats.items() if beat["collectives"] < ahead]
        busy = [rank for rank, beat in beats.items() if not beat["is_waiting"]]
        if not (silent or behind) and len(busy) == len(beats):
            # All are at work of their own, and nobody waits.
            return None
        suspects = silent or [rank for rank in behind if rank in busy] or busy or behind or list(beats)
        seen = ", and for ".join(
            f"rank {rank} on {beats[rank]['host']}, last seen at {beats[rank]['place']}"
            for rank in sorted(suspects)[:3]
        )
        return f"The ranks have waited {self.timeout} s for {seen}."

    def _end(self, status: int, message: str | None) -> None:
        if self._released.is_set():
            return
        # The first rank speaks for all. If it is the one that is lost, the second does.
        if message and self.world.rank <= 1:
            print(f"error: {message}", file=sys.stderr, flush=True)
        self._send({"end": status})
        self._status = status
        self._ended.set()
        time.sleep(_GRACE_SECONDS)
        os._exit(status)


def _death(rank: int) -> str:
    return (
        f"Rank {rank} died without a word, or its machine cannot be reached. Most often the system has killed it for "
        "want of memory. Go on with --resume_from_checkpoint latest."
    )


def _own_beat() -> dict[str, Any]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    # Between two lines, a frame has no number.
    stack = [(each.f_code, line or 0) for each, line in traceback.walk_stack(frame)]
    # A frame that is held keeps its tensors alive.
    del frame
    code, line = stack[0]
    # NCCL's collectives return at once, and a rank waits where it next wants a value from its GPU.
    awaits_gpu = code.co_name == "synchronize" or re.search(
        r"\.(item|tolist)\(", linecache.getline(code.co_filename, line)
    )
    return {
        "collectives": collectives_started(),
        "is_waiting": bool(awaits_gpu) or any("/torch/distributed/" in each.co_filename for each, _ in stack),
        "place": f"{code.co_filename}:{line} in {code.co_name}",
        "host": socket.gethostname(),
    }
