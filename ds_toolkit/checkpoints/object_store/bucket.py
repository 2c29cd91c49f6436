"""A run's output folder in an S3 bucket, for machines that share no disk.

A store cannot rename, so a checkpoint's files are written in place, and its manifest comes last. Until then a marker
stands where the manifest will be. The manifest replaces that marker in a conditional write. A launch that takes the
lease over changes all markers first, so an earlier launch can no longer publish.
"""

import json
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from upath import UPath

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.object_store import objects
from ds_toolkit.checkpoints.object_store.lease import Lease
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CONFIG, RUN
from ds_toolkit.checkpoints.storage import TEMPORARY_WEIGHTS, Storage, set_aside
from ds_toolkit.checkpoints.store import MANIFEST, UNFINISHED, is_unfinished
from ds_toolkit.checkpoints.tensor_files import FileData, Fingerprint
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.urls import CHECK_ACCESS, Location, at_url, copy_file, matching

# These files are uploaded last, in this order. A config says that the model is whole, and run.json that the run is.
_LAST = (CONFIG, ADAPTER_CONFIG, RUN)
_READ_BYTES = 2**23


class Bucket(Storage):
    """An output folder in an S3 bucket. Each rank has a temporary local folder, from which logs and results go up."""

    def __init__(self, lease: Lease, local: Path) -> None:
        self._lease, self._local = lease, local
        # The size and time of change that each local file had when it last equalled its object.
        self._synced: dict[Path, tuple[int, int]] = {}
        # A background save pushes too.
        self._pushing = threading.Lock()

    @classmethod
    def open(cls, url: str, world: World, agents: set[str], is_restart: bool, cleanup: ExitStack) -> "Bucket":
        """Take the folder's lease until `cleanup` closes. All ranks call this. `Lease.held` explains the arguments."""
        if not url.startswith("s3://"):
            raise UserError(
                f"--output_dir is {url}, but a run can write only to a folder or an s3:// URL, because it needs S3's "
                "conditional writes. Give one of those."
            )
        root = at_url(url)
        # The folder has the run's name, from which the model card and the hub's repository take theirs.
        local = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ds_toolkit-run-"))) / (
            root.name or "run"
        )
        local.mkdir()
        bucket = cls(Lease(root, world.on_main(lambda: uuid.uuid4().hex[:12])), local)
        explained = explaining_os_errors(f"Cannot write to {url}", f"{CHECK_ACCESS} The bucket must exist.")

        def take_over() -> None:
            cleanup.enter_context(bucket._lease.held(agents, is_restart))
            for checkpoint in bucket._unfinished_checkpoints():
                bucket._mark(checkpoint)

        world.on_main(explained(take_over))
        # Find a machine without credentials now, and not at the first save.
        world.on_every_rank(explained(bucket._lease.confirm))
        return bucket

    @property
    def root(self) -> UPath:
        return self._lease.folder

    @property
    def local(self) -> Path:
        return self._local

    @property
    def shard_tag(self) -> str:
        return f"-{self._lease.owner}"

    def unfinished(self, checkpoint: Location) -> Location:
        return checkpoint

    @contextmanager
    def starting(self, checkpoint: Location) -> Iterator[None]:
        if _files_in(checkpoint) and not is_unfinished(checkpoint):
            set_aside(self, checkpoint)
        self._mark(checkpoint)
        yield

    def write(self, file: Location, data: FileData) -> Fingerprint:
        fingerprint = Fingerprint()
        objects.put(_remote(file), data.recording(fingerprint), self._lease.confirm)
        return fingerprint

    def publish(self, checkpoint: Location, manifest: bytes) -> None:
        # A resume needs the logs up to the checkpoint's step.
        self.push()
        self.write(checkpoint / MANIFEST, FileData.of(manifest))
        # An earlier launch may have left shards here.
        listed = {MANIFEST, *json.loads(manifest)["files"]}
        self._remove([file for name, file in _files_in(checkpoint).items() if name not in listed])
        # No later launch will write an earlier step, so these can go even if this launch freezes meanwhile.
        for other in self._unfinished_checkpoints():
            if 0 <= folders.step_of(other) < folders.step_of(checkpoint):
                self.delete(other)

    def move(self, source: Location, target: Location) -> None:
        self._lease.confirm()
        files = _files_in(source)
        for name in sorted(files, key=lambda name: name == MANIFEST):
            self.root.fs.cp_file(files[name].path, _remote(target / name).path)
        self._remove([*files.values()])

    def delete(self, checkpoint: Location) -> None:
        self._mark(checkpoint)
        self._remove([file for name, file in _files_in(checkpoint).items() if name != MANIFEST])
        self._remove([_remote(checkpoint / MANIFEST)])

    def delete_leftovers(self) -> None:
        """Delete only the temporary copy of the weights. `publish` deletes unfinished checkpoints."""
        if _files_in(weights := self.root / TEMPORARY_WEIGHTS):
            self.delete(weights)

    def push(self) -> None:
        with self._pushing:
            self._push()

    def _push(self) -> None:
        present = [path.relative_to(self.local) for path in self.local.rglob("*") if path.is_file()]
        kept = [name for name in present if not name.parts[0].startswith("nvme-swap-") and ".partial" not in str(name)]
        for name in sorted(kept, key=lambda name: _LAST.index(str(name)) if str(name) in _LAST else -1):
            # Training may append to the file meanwhile, or replace it.
            with (self.local / name).open("rb") as file:
                if (stamp := _stamp(file.fileno())) != self._synced.get(name):
                    starts = range(0, stamp[0], _READ_BYTES)
                    chunks = (file.read(min(_READ_BYTES, stamp[0] - start)) for start in starts)
                    self.write(self.root / str(name), FileData(stamp[0], chunks))
                    self._synced[name] = stamp
        deleted = self._synced.keys() - set(present)
        self._remove([self.root / str(name) for name in deleted])
        self._synced = {name: stamp for name, stamp in self._synced.items() if name not in deleted}

    def pull(self, patterns: tuple[str, ...]) -> None:
        for file in (file for pattern in patterns for file in self.root.glob(pattern)):
            name = Path(file.path.removeprefix(self.root.path).lstrip("/"))
            copy_file(file, self.local / name)
            self._synced[name] = _stamp(self.local / name)

    def check(self) -> None:
        self._lease.check()

    def _mark(self, checkpoint: Location) -> None:
        self.write(checkpoint / MANIFEST, FileData.of(json.dumps({UNFINISHED: self._lease.owner}).encode()))

    def _unfinished_checkpoints(self) -> list[Location]:
        return [*filter(is_unfinished, matching(self.root, "checkpoint-*"))]

    def _remove(self, files: list[UPath]) -> None:
        if files:
            self._lease.confirm()
        # fsspec's `rm` would take the names for patterns.
        for file in files:
            self.root.fs.rm_file(file.path)


def _files_in(folder: Location) -> dict[str, UPath]:
    """Return all objects below a folder, by their relative names. A file is returned under the name ""."""
    remote = _remote(folder)
    names = (name.removeprefix(remote.path).lstrip("/") for name in remote.fs.find(remote.path))
    return {name: remote / name for name in names}


def _stamp(file: int | Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def _remote(location: Location) -> UPath:
    assert isinstance(location, UPath)
    return location
