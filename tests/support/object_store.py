"""A real S3-compatible server (SeaweedFS) on this machine, and a proxy that spoils the requests to it."""

import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WEED = Path(sys.prefix) / "seaweedfs" / "bin" / "weed"
BUCKET, KEY, SECRET = "runs", "test-access-key", "test-secret-that-no-output-may-show"
FAULTS = ("cut", "error", "delay", "lost answer", "killed writer")
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


def environment(port, host="127.0.0.1"):
    """The variables that point a process at the server, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": host,
        "no_proxy": host,
    }


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def serving(folder, host="127.0.0.1", prefix=()):
    """Start the server with one empty bucket, and yield its port. `prefix` comes before each command."""
    folder.mkdir(exist_ok=True)
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = ports | {"ip": host, "ip.bind": host, "dir": folder, "s3.config": folder / "s3.json"}
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 1024, "volume.max": 100, "s3.port.iceberg": 0}
    command = [*prefix, WEED, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            create = [*prefix, sys.executable, "-m", __name__]
            made = subprocess.run(create, env=os.environ | environment(ports["s3.port"], host), capture_output=True)
            assert not made.returncode, made.stderr.decode() + (folder / "log").read_text()
            yield ports["s3.port"]
        finally:
            server.kill()


def _create_bucket():
    import s3fs

    files, deadline = s3fs.S3FileSystem(config_kwargs={"retries": {"max_attempts": 0}}), time.monotonic() + 60
    files.retries = 1
    while True:
        try:
            with suppress(FileExistsError):
                files.mkdir(BUCKET)
            return files.pipe_file(f"{BUCKET}/ready", bytes(10_000))
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@contextmanager
def spoiling(port, share, seed=0, kinds=FAULTS):
    """Yield the port of a proxy that spoils this share of the uploads, and a count of the faults by their kind."""
    chance, struck = random.Random(seed), Counter()

    def answers(server, client, is_lost):
        with suppress(OSError):
            while (data := server.recv(2**16)) and not (is_lost.is_set() and data != _CONTINUE):
                client.sendall(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def requests(client):
        is_lost = threading.Event()
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=answers, args=[server, client, is_lost], daemon=True).start()
            while data := client.recv(2**16):
                fault = data.startswith((b"PUT /", b"POST /")) and chance.random() < share and chance.choice(kinds)
                if fault:
                    struck[fault] += 1
                if fault == "cut":
                    server.sendall(data[:-1])
                    break
                if fault == "killed writer":
                    # The store gets the headers, and then a clean end of the stream in place of the body.
                    is_lost.set()
                    server.sendall(b"".join(data.partition(b"\r\n\r\n")[:2]))
                    server.shutdown(socket.SHUT_WR)
                    time.sleep(0.1)
                    break
                if fault == "error":
                    client.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    break
                if fault == "delay":
                    time.sleep(chance.uniform(0, 0.5))
                if fault == "lost answer":
                    is_lost.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=requests, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1], struck
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def fetch(url, folder):
    """Download everything below the URL into a new folder, with the library alone, and return the folder."""
    import s3fs

    s3fs.S3FileSystem(use_listings_cache=False).get(f"{url}/", f"{folder}/", recursive=True)
    return folder


def next_checkpoint_by(ranks, url):
    """Wait for a new checkpoint that this many ranks have written, and return its step."""
    import s3fs

    files, deadline = s3fs.S3FileSystem(use_listings_cache=False), time.monotonic() + 150
    earlier = set(files.glob(f"{url}/checkpoint-*/state.json"))
    while time.monotonic() < deadline:
        for name in set(files.glob(f"{url}/checkpoint-*/state.json")) - earlier:
            with suppress(FileNotFoundError):
                state = json.loads(files.cat_file(name))
                is_complete = b'"files"' in files.cat_file(name.replace("state.json", "checkpoint.json"))
                if is_complete and state["written_by"]["world_size"] == ranks:
                    return state["step"]
        time.sleep(1)
    raise TimeoutError


if __name__ == "__main__":
    _create_bucket()
