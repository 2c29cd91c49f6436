"""Read, verify and write one checkpoint folder. docs/checkpoints.md describes the format."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.checkpoints.pieces import PieceReader, Window
from ds_toolkit.checkpoints.tensor_files import TensorSpec, fingerprint, sync
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError, converting_rust_errors, explaining_os_errors, first_line

FORMAT_VERSION = 1
MANIFEST, STATE = "checkpoint.json", "state.json"
# Each stored tensor has a kind: "weight" for the model's tensors, or an optimizer state's name, such as "exp_avg".
WEIGHT = "weight"
Files = dict[str, dict[str, int | str]]


def is_checkpoint(name: str | Path) -> bool:
    return (Path(name) / MANIFEST).exists()


def shard_name(rank: int, number: int) -> str:
    return f"shard-{rank:05}-{number:03}.safetensors"


class Checkpoint:
    """Read access to one checkpoint folder. Files are read on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def unfinished(cls, path: Path, state: dict[str, Any]) -> "Checkpoint":
        """Open a checkpoint that is still being written. Its shard files exist, but its JSON files do not yet.

        `state` is used in place of state.json.
        """
        checkpoint = cls(path)
        checkpoint.state, checkpoint.files = state, {shard.name: {} for shard in path.glob("shard-*")}
        return checkpoint

    @cached_property
    def files(self) -> Files:
        """The size and checksum of each of the checkpoint's files, as listed in checkpoint.json."""
        manifest = json.loads((self.path / MANIFEST).read_text())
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

    def move_to(self, target: Path) -> Path:
        """Rename the checkpoint's folder to `target`, and return that path.

        If a folder already exists at `target`, it is first renamed to set-aside-N-NAME, so that nothing is overwritten.
        """
        if target.exists():
            set_aside(target)
        return self.path.rename(target)


@contextmanager
def writing(what: str, folder: Path) -> Iterator[None]:
    """In the `with` block, turn an `OSError`, such as a full disk, into an error that says how to resume training."""
    try:
        with converting_rust_errors():
            yield
    except OSError as error:
        raise ToolkitError(
            f"Cannot write {what} to {folder}: {error.strerror or first_line(error)}. Earlier checkpoints are "
            "untouched. Make room, and go on with --resume_from_checkpoint latest."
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


def set_aside(path: Path) -> Path:
    """Rename a folder to set-aside-N-NAME so that its name is free for a new checkpoint, and return the new path.

    The folder is not deleted, because it may be another program's checkpoint, or a checkpoint that can be repaired.
    """
    names = (path.with_name(f"set-aside-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_checkpoint(
    path: Path,
    world: World,
    write_shards: Callable[[Path], tuple[Files, Any]],
    describe: Callable[[Path, list[Any]], dict[str, Any]],
) -> Checkpoint:
    """Write a checkpoint from all ranks into a temporary folder, and rename it to `path` once it is safely on disk.

    First, every rank calls `write_shards(folder)` to write its tensors. That call returns a pair: the sizes and
    checksums of the rank's files, and a report, such as a list of the tensors written. Rank 0 then calls
    `describe(folder, reports)` with all ranks' reports, and saves the result as state.json.
    """
    partial = partial_path(path)
    explained = writing("a checkpoint", path.parent)

    def commit(written: list[tuple[Files, Any]]) -> None:
        files = {name: entry for shards, _ in written for name, entry in shards.items()}
        (partial / STATE).write_text(json.dumps(describe(partial, [report for _, report in written])) + "\n")
        metadata = [file for file in sorted(partial.rglob("*")) if file.is_file() and file.name not in files]
        files |= {str(file.relative_to(partial)): fingerprint(file) for file in metadata}
        (partial / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=2) + "\n")
        sync(*metadata, partial / MANIFEST, partial)
        Checkpoint(partial).move_to(path)
        sync(path.parent)

    with ExitStack() as cleanup:
        world.on_main(explained(lambda: cleanup.enter_context(staging(partial))))
        written = world.on_every_rank(explained(lambda: write_shards(partial)))
        world.on_main(explained(lambda: commit(written)))
    return Checkpoint(path)
