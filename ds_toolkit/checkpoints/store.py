"""One checkpoint folder. docs/checkpoints.md describes the format."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.checkpoints.pieces import PieceReader, Window
from ds_toolkit.checkpoints.tensor_files import Outline, fingerprint, sync
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, UserError, explaining_os_errors, first_line

FORMAT_VERSION = 1
MANIFEST, STATE = "checkpoint.json", "state.json"
# The kind of tensor that the model itself holds. The optimizer names its own kinds.
WEIGHT = "weight"
Files = dict[str, dict[str, int | str]]


def is_checkpoint(name: str | Path) -> bool:
    return (Path(name) / MANIFEST).exists()


def shard_name(rank: int, number: int) -> str:
    return f"shard-{rank:05}-{number:03}.safetensors"


class Checkpoint:
    """A checkpoint folder, for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def unfinished(cls, path: Path, state: dict[str, Any]) -> "Checkpoint":
        """A checkpoint whose shards are written, and whose manifest is not."""
        checkpoint = cls(path)
        checkpoint.state, checkpoint.files = state, {each.name: {} for each in path.glob("shard-*")}
        return checkpoint

    @cached_property
    def files(self) -> Files:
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
    def outlines(self) -> dict[str, dict[str, Outline]]:
        """The tensors' shapes and types, by parameter name and then by kind."""
        return {
            name: {kind: Outline(tuple(shape), getattr(torch, dtype)) for kind, (shape, dtype) in kinds.items()}
            for name, kinds in self.state["tensors"].items()
        }

    @cached_property
    def reader(self) -> PieceReader:
        return PieceReader(self.path / name for name in self.files if name.startswith("shard-"))

    @property
    def description(self) -> list[Path]:
        """The model's config, tokenizer and the like, relative to the folder."""
        return [Path(name) for name in self.files if name != STATE and not name.startswith("shard-")]

    def read(self, name: str, kind: str = WEIGHT) -> Tensor:
        shape, dtype = self.outlines[name][kind]
        whole = torch.empty(shape, dtype=dtype)
        for piece in Window.over(shape).pieces(f"{kind}/{name}", whole.view(-1)):
            self.reader.fill(piece)
        return whole

    def damage(self, share: slice = slice(0)) -> str | None:
        """What is wrong, if anything. Sizes are always checked, and checksums for this share of the files."""
        # A failure to read may pass, and is no reason to give the checkpoint up.
        with explaining_os_errors(f"Cannot read {self.path}", "Check its disk and permissions."):
            return self._damage(share)

    def _damage(self, share: slice) -> str | None:
        try:
            sizes = {name: facts["bytes"] for name, facts in self.files.items()}
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            return f"it has no readable {MANIFEST}"
        summed = set(sorted(sizes)[share])
        for name, size in sizes.items():
            try:
                if (self.path / name).stat().st_size != size:
                    return f"{name} is not of its recorded size"
                if name in summed and fingerprint(self.path / name) != self.files[name]:
                    return f"{name} does not match its checksum"
            except FileNotFoundError:
                return f"{name} is missing"
        return None

    def damage_seen_by(self, world: World) -> str | None:
        """What is wrong, if anything, with the ranks sharing the reading."""
        found = world.on_every_rank(lambda: self.damage(slice(world.rank, None, world.size)))
        return next(filter(None, found), None)


@contextmanager
def writing(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolkitError(
            f"Cannot write {what} to {folder}: {error.strerror or first_line(error)}. Earlier checkpoints are "
            "untouched. Make room, and go on with --resume_from_checkpoint latest."
        ) from error


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name.lstrip('.')}.partial")


def set_aside(path: Path) -> Path:
    """Rename a folder out of the way.

    It may be another program's checkpoint, or one that can be repaired, so it is kept.
    """
    names = (path.with_name(f"set-aside-{number}-{path.name}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_checkpoint(
    path: Path,
    world: World,
    write_shards: Callable[[Path], tuple[Files, Any]],
    describe: Callable[[Path, list[Any]], dict[str, Any]],
) -> Checkpoint:
    """Write a checkpoint from all ranks. The folder gets its name only once it is whole and on the disk.

    Every rank runs `write_shards`. The first then runs `describe` on what they reported, which returns the state.
    """
    partial = partial_path(path)

    def guarded(work: Callable[[], Any]) -> Callable[[], Any]:
        return writing("a checkpoint", path.parent)(work)

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    def seal(written: list[tuple[Files, Any]]) -> None:
        files = {name: facts for own, _ in written for name, facts in own.items()}
        (partial / STATE).write_text(json.dumps(describe(partial, [report for _, report in written])) + "\n")
        small = [each for each in sorted(partial.rglob("*")) if each.is_file() and each.name not in files]
        files |= {str(each.relative_to(partial)): fingerprint(each) for each in small}
        (partial / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=2) + "\n")
        sync(*small, partial / MANIFEST, partial)
        if path.exists():
            set_aside(path)
        partial.rename(path)
        sync(path.parent)

    try:
        world.on_main(guarded(begin))
        written = world.on_every_rank(guarded(lambda: write_shards(partial)))
        world.on_main(guarded(lambda: seal(written)))
    finally:
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)
    return Checkpoint(path)
