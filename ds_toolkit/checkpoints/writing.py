"""Write one checkpoint from all ranks, so that it exists either whole or not at all."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.checkpoints.storage import Storage
from ds_toolkit.checkpoints.store import FORMAT_VERSION, STATE, Checkpoint, Files, writing
from ds_toolkit.checkpoints.tensor_files import FileData
from ds_toolkit.distributed.world import World
from ds_toolkit.utils.urls import Location


@dataclass
class Catalogue:
    """Lists the tensors and the optimizer's scalars that one rank wrote to a checkpoint, by parameter name."""

    # For each kind of tensor, such as the weight or one of Adam's moments: its whole shape and its dtype.
    tensors: dict[str, dict[str, tuple[tuple[int, ...], str]]] = field(default_factory=dict)
    # The optimizer's scalars, such as its step count.
    scalars: dict[str, dict[str, float]] = field(default_factory=dict)


class Contents(NamedTuple):
    """One rank's share of a checkpoint."""

    shards: Iterable[FileData]
    # It is complete once `shards` has been read to its end.
    catalogue: Catalogue
    # Only rank 0's values of these two are used. `describe` gets the checkpoint when all shards are written, and
    # returns the model's config and similar files, by name.
    state: dict[str, Any]
    describe: Callable[[Checkpoint], dict[str, bytes]]


def write_checkpoint(storage: Storage, path: Location, world: World, contents: Contents) -> Checkpoint:
    """Write each rank's shards, and then have rank 0 add the other files and publish the checkpoint at `path`."""
    folder, explained = storage.unfinished(path), writing("a checkpoint", path.parent)

    def write_shards() -> tuple[Files, Catalogue]:
        files = Files()
        for data in contents.shards:
            name = f"shard-{world.rank:05}-{len(files):03}{storage.shard_tag}.safetensors"
            files[name] = storage.write(folder / name, data)
        return files, contents.catalogue

    def commit(written: list[tuple[Files, Catalogue]]) -> None:
        files = {name: entry for shards, _ in written for name, entry in shards.items()}
        state = contents.state | {
            "tensors": {name: kinds for _, listed in written for name, kinds in listed.tensors.items()},
            "optimizer": {name: scalars for _, listed in written for name, scalars in listed.scalars.items()},
        }
        others = contents.describe(Checkpoint.unfinished(folder, state, files))
        others[STATE] = f"{json.dumps(state)}\n".encode()
        files |= {name: storage.write(folder / name, FileData.of(others[name])) for name in sorted(others)}
        manifest = json.dumps({"format_version": FORMAT_VERSION, "files": files}, indent=2)
        storage.publish(path, f"{manifest}\n".encode())

    with ExitStack() as cleanup:
        world.on_main(explained(lambda: cleanup.enter_context(storage.starting(path))))
        written = world.on_every_rank(explained(write_shards))
        world.on_main(explained(lambda: commit(written)))
    return Checkpoint(path)
