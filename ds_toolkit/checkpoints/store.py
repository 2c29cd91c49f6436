"""Read and verify one checkpoint folder. docs/checkpoints.md describes the format."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.checkpoints.pieces import PieceReader, Window
from ds_toolkit.checkpoints.tensor_files import Fingerprint, TensorSpec, fingerprint
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError, converting_io_errors, explaining_os_errors, first_line
from ds_toolkit.utils.urls import CHECK_ACCESS, Location, copy_file, read_whole

FORMAT_VERSION = 1
MANIFEST, STATE = "checkpoint.json", "state.json"
# Each stored tensor has a kind: "weight" for the model's tensors, or an optimizer state's name, such as "exp_avg".
WEIGHT = "weight"
Files = dict[str, Fingerprint]
# In an object store, a JSON object with only this key stands in place of the manifest until a checkpoint is complete.
UNFINISHED = "unfinished"


def is_checkpoint(name: str | Path) -> bool:
    return (Path(name) / MANIFEST).exists()


def is_unfinished(path: Location) -> bool:
    """Return whether a folder in an object store has the files of a checkpoint that is being written or deleted."""
    with suppress(FileNotFoundError, ValueError):
        return not isinstance(path, Path) and UNFINISHED in json.loads(read_whole(path / MANIFEST))
    return False


class Checkpoint:
    """Read access to one checkpoint folder. Files are read on first use."""

    def __init__(self, path: Location) -> None:
        self.path = path

    @classmethod
    def unfinished(cls, path: Location, state: dict[str, Any], shards: Files) -> "Checkpoint":
        """Open a checkpoint that is still being written. Its shard files exist, but its JSON files do not yet.

        `state` is used in place of state.json.
        """
        checkpoint = cls(path)
        checkpoint.state, checkpoint.files = state, dict(shards)
        return checkpoint

    @cached_property
    def files(self) -> Files:
        """The size and checksum of each of the checkpoint's files, as listed in checkpoint.json."""
        manifest = json.loads(read_whole(self.path / MANIFEST))
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer ds_toolkit. Upgrade to read it.")
        files: Files = manifest["files"]
        if STATE not in files or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise ValueError
        return files

    @cached_property
    def state(self) -> dict[str, Any]:
        return dict(json.loads((self.path / STATE).read_text()))

    @property
    def step(self) -> int:
        return int(self.state["step"])

    def is_in(self, folder: Location) -> bool:
        return str(self.path.resolve().parent).rstrip("/") == str(folder.resolve()).rstrip("/")

    @cached_property
    def tensor_specs(self) -> dict[str, dict[str, TensorSpec]]:
        """The shape and dtype of each stored tensor, as `tensor_specs[parameter name][kind]`.

        The kind is "weight" for the parameter itself, or the name of an optimizer state, such as "exp_avg".
        """
        return {
            name: {kind: TensorSpec(tuple(shape), getattr(torch, dtype)) for kind, (shape, dtype) in kinds.items()}
            for name, kinds in self.state["tensors"].items()
        }

    @cached_property
    def reader(self) -> PieceReader:
        return PieceReader(self.path / name for name in self.files if name.startswith("shard-"))

    @property
    def description(self) -> list[Path]:
        """The paths of the model's config, tokenizer and similar files, relative to the checkpoint's folder."""
        return [Path(name) for name in self.files if name != STATE and not name.startswith("shard-")]

    @cached_property
    def local_description(self) -> Path:
        """A local folder with the checkpoint's files, perhaps without its shards. It lasts as long as this object."""
        if isinstance(self.path, Path):
            return self.path
        self._copies = tempfile.TemporaryDirectory(prefix="ds_toolkit-checkpoint-")
        with explaining_os_errors(f"Cannot read {self.path}", CHECK_ACCESS):
            for name in (Path(MANIFEST), Path(STATE), *self.description):
                copy_file(self.path / str(name), Path(self._copies.name) / name)
        return Path(self._copies.name)

    def read(self, name: str, kind: str = WEIGHT) -> Tensor:
        """Assemble one full tensor from the parts that the ranks stored."""
        shape, dtype = self.tensor_specs[name][kind]
        whole = torch.empty(shape, dtype=dtype)
        for piece in Window.over(shape).pieces(f"{kind}/{name}", whole.view(-1)):
            self.reader.fill(piece)
        return whole

    def damage(self, checksummed: slice = slice(0)) -> str | None:
        """Describe the checkpoint's first missing or damaged file, or return None if there is none.

        By default only the files' sizes are checked. To verify checksums too, pass `checksummed`, a slice of the sorted
        file names. For example, `slice(0, None, 2)` verifies every second file.
        """
        # A read error may be temporary, so it stops the command and does not count as damage.
        with explaining_os_errors(f"Cannot read {self.path}", "Check its disk and permissions."):
            try:
                sizes = {name: entry["bytes"] for name, entry in self.files.items()}
            except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
                return f"it has no readable {MANIFEST}"
            names_to_checksum = set(sorted(sizes)[checksummed])
            for name, size in sizes.items():
                try:
                    if (self.path / name).stat().st_size != size:
                        return f"{name} is not of its recorded size"
                    if name in names_to_checksum and fingerprint(self.path / name) != self.files[name]:
                        return f"{name} does not match its checksum"
                except FileNotFoundError:
                    return f"{name} is missing"
        return None

    def find_damage(self, world: World) -> str | None:
        """Describe a missing or damaged file after verifying every checksum, or return None if there is none.

        All ranks call this, and divide the files among them.
        """
        found = world.on_every_rank(lambda: self.damage(slice(world.rank, None, world.size)))
        return next(filter(None, found), None)


@contextmanager
def writing(what: str, folder: Location) -> Iterator[None]:
    """In the `with` block, turn an `OSError`, such as a full disk, into an error that says how to resume training."""
    try:
        with converting_io_errors():
            yield
    except OSError as error:
        remedy = "Make room" if isinstance(folder, Path) else "Check the store and the network"
        raise ToolkitError(
            f"Cannot write {what} to {folder}: {error.strerror or first_line(error)}. Earlier checkpoints are "
            f"untouched. {remedy}, and go on with --resume_from_checkpoint latest."
        ) from error


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name.lstrip('.')}.partial")


@contextmanager
def staging(partial: Path) -> Iterator[Path]:
    """Provide an empty temporary folder at this path, and delete it at the end unless the block has renamed it."""
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)
