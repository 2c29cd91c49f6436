"""Where a run's checkpoints and results are kept. `Disk` is a folder, and `Bucket` is in an object store."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Protocol

from ds_toolkit.checkpoints.store import MANIFEST, partial_path, staging
from ds_toolkit.checkpoints.tensor_files import FileData, Fingerprint, sync, write_file
from ds_toolkit.utils.urls import Location

# A checkpoint without optimizer state, from which the final model is made if the last step has no checkpoint.
TEMPORARY_WEIGHTS = ".weights"
# Temporary folders that a killed run may have been writing or deleting.
_LEFTOVERS = (".checkpoint-*.partial", TEMPORARY_WEIGHTS, f"{TEMPORARY_WEIGHTS}.partial", ".model.partial")


class Storage(Protocol):
    """A run's output folder. Every rank calls `write` for its own files, and rank 0 calls the other methods."""

    @property
    def root(self) -> Location:
        """The folder itself."""

    @property
    def local(self) -> Path:
        """The local folder in which this rank writes logs and results. `push` gets them into `root`."""

    @property
    def shard_tag(self) -> str:
        """A part of the shard files' names, which keeps them apart from any that an earlier launch is still writing."""

    def unfinished(self, checkpoint: Location) -> Location:
        """Return the folder that has a checkpoint's files until `publish`."""

    @contextmanager
    def starting(self, checkpoint: Location) -> Iterator[None]:
        """Let the ranks write a checkpoint's files inside the `with` block."""

    def write(self, file: Location, data: FileData) -> Fingerprint:
        """Write a file durably."""

    def publish(self, checkpoint: Location, manifest: bytes) -> None:
        """Make a checkpoint exist, all at once. Anything that was at its place is set aside."""

    def move(self, source: Location, target: Location) -> None:
        """Rename a file or a folder."""

    def delete(self, checkpoint: Location) -> None:
        """Delete a checkpoint, so that it is never visible with only some of its files."""

    def delete_leftovers(self) -> None:
        """Delete what a killed run was writing or deleting."""

    def push(self) -> None:
        """Make `root` have the logs and results that are in `local`."""

    def pull(self, patterns: tuple[str, ...]) -> None:
        """Make `local` have those files of `root` that match the patterns."""

    def check(self) -> None:
        """Raise a `ToolkitError` if the run is known to have lost the right to write."""


def set_aside(storage: Storage, path: Location) -> Location:
    """Rename a folder to set-aside-N-NAME so that its name is free for a new checkpoint, and return the new path.

    The folder is not deleted, because it may be another program's checkpoint, or a checkpoint that can be repaired.
    """
    names = (path.with_name(f"set-aside-{number}-{path.name}") for number in count(1))
    storage.move(path, target := next(name for name in names if not name.exists()))
    return target


class Disk(Storage):
    """An output folder that all ranks see. A checkpoint is written under a hidden name, synced, and then renamed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def root(self) -> Path:
        return self._folder

    @property
    def local(self) -> Path:
        return self._folder

    @property
    def shard_tag(self) -> str:
        return ""

    def unfinished(self, checkpoint: Location) -> Path:
        return partial_path(_local(checkpoint))

    @contextmanager
    def starting(self, checkpoint: Location) -> Iterator[None]:
        with staging(self.unfinished(checkpoint)):
            yield

    def write(self, file: Location, data: FileData) -> Fingerprint:
        file.parent.mkdir(exist_ok=True)
        return write_file(_local(file), data)

    def publish(self, checkpoint: Location, manifest: bytes) -> None:
        written = self.unfinished(checkpoint)
        write_file(written / MANIFEST, FileData.of(manifest))
        sync(written, *filter(Path.is_dir, written.rglob("*")))
        if checkpoint.exists():
            set_aside(self, checkpoint)
        self.move(written, checkpoint)
        sync(written.parent)

    def move(self, source: Location, target: Location) -> None:
        target.parent.mkdir(exist_ok=True)
        os.rename(_local(source), _local(target))

    def delete(self, checkpoint: Location) -> None:
        # Errors are ignored, because NFS cannot delete a file that is open elsewhere.
        shutil.rmtree(_local(checkpoint).rename(self.unfinished(checkpoint)), ignore_errors=True)

    def delete_leftovers(self) -> None:
        for path in (path for pattern in _LEFTOVERS for path in self.root.glob(pattern)):
            shutil.rmtree(path, ignore_errors=True)

    def push(self) -> None:
        """Do nothing, because `local` is `root`."""

    def pull(self, patterns: tuple[str, ...]) -> None:
        """Do nothing, because `local` is `root`."""

    def check(self) -> None:
        """Do nothing, because a file lock cannot be lost."""


def _local(location: Location) -> Path:
    assert isinstance(location, Path)
    return location
