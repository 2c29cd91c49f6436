"""Between the tensors that a rank holds and a checkpoint's, which go by the model's own names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_toolkit.checkpoints.pieces import Piece, Window, write_pieces
from ds_toolkit.checkpoints.store import WEIGHT, Checkpoint, Files, shard_name
from ds_toolkit.compat.deepspeed.autoep import is_expert_shard
from ds_toolkit.compat.deepspeed.native_ops import catch_up_cpu_adam
from ds_toolkit.compat.deepspeed.zero3 import gathered, is_sharded
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.models.load.build import is_adapter
from ds_toolkit.models.stored.adapter_state import adapter_tensors
from ds_toolkit.parallel.experts import ExpertShards
from ds_toolkit.train.job import Job
from ds_toolkit.train.optimizer_shards import OptimizerShard, optimizer_shards, publish, window_of
from ds_toolkit.train.state import State


@dataclass
class Catalogue:
    """What one rank wrote, by parameter name."""

    tensors: dict[str, dict[str, tuple[tuple[int, ...], str]]] = field(default_factory=dict)
    # The optimizer's plain numbers, such as its count of steps.
    scalars: dict[str, dict[str, float]] = field(default_factory=dict)


class _Held(NamedTuple):
    """A tensor of this rank, as a window on the one that has this name in a checkpoint."""

    name: str
    tensor: Tensor
    window: Window


def names_of(model: nn.Module, experts: ExpertShards | None) -> tuple[dict[int, str], dict[str, str]]:
    """Each tensor's name by its id, and for tied ones their other names. Of an adapter, only what training changes."""
    names: dict[int, str] = {}
    tied, changed = {}, adapter_tensors(model) if is_adapter(model) else None
    for path, tensor in model.state_dict(keep_vars=True).items():
        name = experts.original_name(path) if experts else path
        if (changed is None or tensor in changed) and names.setdefault(id(tensor), name) != name:
            tied[name] = names[id(tensor)]
    return names, tied


class RankTensors:
    """Writes this rank's share of a checkpoint's tensors, and reads it back."""

    def __init__(self, state: State, job: Job, names: dict[int, str]) -> None:
        self.state, self.job = state, job
        # By the tensor's id, as is what this rank writes.
        self.held: dict[int, _Held] = {}
        for path, tensor in state.model.state_dict(keep_vars=True).items():
            if name := names.get(id(tensor)):
                owner = state.model.get_submodule(path.rpartition(".")[0])
                self.held[id(tensor)] = _Held(name, tensor, window_of(tensor, owner, job.dims))
        self._written: set[int] = set()
        self._untrained: list[Piece] = []

    def _cohort(self, tensor: Tensor) -> tuple[int, ...]:
        """The ranks that hold one copy of this rank's window on the tensor between them."""
        job = self.job
        if not (tensor.requires_grad and job.strategy.uses_deepspeed):
            return (job.world.rank,)
        return job.dims.expert_data_group if is_expert_shard(tensor) else job.dims.data_group

    def _choose_copies(self) -> set[int]:
        """Agree with all ranks on one copy of each tensor, with those who have least so far. Returns this rank's."""
        own = {(name, window): self._cohort(tensor) for name, tensor, window in self.held.values()}
        candidates: dict[tuple[str, Window], dict[tuple[int, ...], None]] = {}
        for claims in self.job.world.gather(own):
            for part, cohort in claims.items():
                candidates.setdefault(part, {})[cohort] = None
        loads, writers = Counter[tuple[int, ...]](), {}
        for (name, window), cohorts in candidates.items():
            writers[name, window] = writer = min(cohorts, key=loads.__getitem__)
            loads[writer] += torch.Size(window.whole_shape).numel()
        return {key for key, (name, _, window) in self.held.items() if own[name, window] == writers[name, window]}

    def share_out_writing(self) -> None:
        """Agree with all ranks on who writes what."""
        self._written = self._choose_copies()
        for key, (name, tensor, window) in self.held.items():
            if not tensor.requires_grad:
                # ZeRO-3 shards frozen weights too, and keeps no master of them.
                with gathered([tensor]):
                    if key in self._written:
                        values = tensor.detach().to("cpu", copy=True) if is_sharded(tensor) else tensor.detach()
                        self._untrained += window.pieces(f"{WEIGHT}/{name}", values.reshape(-1))

    def write(self, folder: Path, with_optimizer: bool) -> tuple[Files, Catalogue]:
        catalogue, files = Catalogue(), Files()
        for key, (name, tensor, window) in self.held.items():
            if key in self._written and not tensor.requires_grad:
                catalogue.tensors[name] = {WEIGHT: (window.whole_shape, _dtype_name(tensor))}

        def write(pieces: list[Piece]) -> None:
            if pieces:
                name = shard_name(self.job.world.rank, len(files))
                files[name] = write_pieces(folder / name, pieces)

        for some in optimizer_shards(self.state, changes_them=False):
            write([piece for shard in some for piece in self._pieces(shard, with_optimizer, catalogue)])
        write(self._untrained)
        return files, catalogue

    def _pieces(self, shard: OptimizerShard, with_optimizer: bool, catalogue: Catalogue) -> Iterator[Piece]:
        state = shard.optimizer.state.get(shard.master, {}) if with_optimizer else {}
        moments = {kind: value for kind, value in state.items() if isinstance(value, Tensor) and kind != "step"}
        scalars = {kind: float(value) for kind, value in state.items() if kind not in moments and value is not None}
        for parameter, start, at, length in shard.fragments:
            name, _, own_window = self.held[id(parameter)]
            if id(parameter) not in self._written:
                continue
            catalogue.scalars[name] = scalars
            for kind, tensor in ({WEIGHT: shard.master} | moments).items():
                window, run = own_window, tensor.detach().reshape(-1)
                if tensor.shape == shard.master.shape:
                    run = run[at : at + length]
                else:
                    # Adafactor and 8-bit Adam, which never run on shards, have state of other shapes.
                    window = Window.over(tensor.shape)
                catalogue.tensors.setdefault(name, {})[kind] = (window.whole_shape, _dtype_name(tensor))
                yield from window.pieces(f"{kind}/{name}", run, start)

    @torch.no_grad()
    def read(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        """Read this rank's share of a checkpoint, on all ranks together. Frozen weights stay as they were loaded."""
        self.job.world.on_every_rank(lambda: self._read(checkpoint, with_optimizer))
        publish(self.state)

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Set the weights, on all ranks together, each of which has the whole of every weight."""
        for name, tensor, _ in self.held.values():
            if not tensor.requires_grad:
                with gathered([tensor], write=True):
                    tensor.copy_(weights[name])
        self.assign_masters(weights)

    @torch.no_grad()
    def assign_masters(self, weights: Mapping[str, Tensor]) -> None:
        """Set the master weights of the trained tensors that are among these, on all ranks together."""
        for some in optimizer_shards(self.state, changes_them=True):
            for shard in some:
                for parameter, start, at, length in shard.fragments:
                    name, _, window = self.held[id(parameter)]
                    if name in weights:
                        own = window.cut_from(weights[name])
                        shard.master.data.view(-1)[at : at + length] = own[start : start + length]
        publish(self.state)

    @torch.no_grad()
    def differences_from(self, checkpoint: Checkpoint) -> list[str]:
        """The trained tensors for which a checkpoint lacks the values that the model computes with.

        All ranks call this together. They share the reading, and each holds one tensor at a time.
        """
        chosen, rank, different = self._choose_copies(), self.job.world.rank, []
        trained = [each for each in self.held.values() if each.tensor.requires_grad]
        for number, each in enumerate(trained):
            cohort = self._cohort(each.tensor)
            with gathered([each.tensor]):
                is_own = id(each.tensor) in chosen and cohort[number % len(cohort)] == rank
                if is_own and not _is_stored(each, checkpoint):
                    different.append(each.name)
        return [name for names in self.job.world.gather(different) for name in names]

    def _read(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        for name, tensor, window in self.held.values():
            stored, shape = checkpoint.outlines.get(name, {}).get(WEIGHT), window.whole_shape
            if stored is None and is_adapter(self.state.model) and not tensor.requires_grad:
                # An earlier release kept no buffers with an adapter.
                continue
            if stored is None or stored.shape != shape:
                raise UserError(
                    f"{checkpoint.path} is of another model: its {name} is {stored.shape if stored else 'missing'}, "
                    f"and this one's is {shape}. Give the model that it was trained from."
                )
            if not isinstance(tensor, nn.Parameter):
                values = checkpoint.read(name)
                # A checkpoint in half precision must not round a buffer that this run holds in fp32.
                if not torch.equal(tensor.to(values), values):
                    tensor.copy_(values)
        read = self._read_shards if self.job.strategy.uses_deepspeed else self._read_whole
        for some in optimizer_shards(self.state, changes_them=True):
            for shard in some:
                read(checkpoint, shard, with_optimizer)
        if with_optimizer:
            catch_up_cpu_adam(self.state.inner, int(_common_scalars(checkpoint).get("step", 0)))

    def _read_whole(self, checkpoint: Checkpoint, shard: OptimizerShard, with_optimizer: bool) -> None:
        name = self.held[id(shard.master)].name
        shard.master.copy_(checkpoint.read(name))
        if with_optimizer:
            for kind in checkpoint.outlines[name].keys() - {WEIGHT}:
                stored = checkpoint.read(name, kind)
                if kind in ("state1", "state2") and getattr(self.state.inner, "is_paged", False):
                    # bitsandbytes pages only the buffers that it allocates.
                    shard.state[kind] = self.state.inner.get_state_buffer(shard.master, stored.dtype).copy_(stored)
                else:
                    shard.state[kind] = stored.to(shard.master.device)
            _set_scalars(shard, checkpoint.state["optimizer"][name])

    def _read_shards(self, checkpoint: Checkpoint, shard: OptimizerShard, with_optimizer: bool) -> None:
        targets = {WEIGHT: shard.master.data}
        if with_optimizer:
            kinds = {kind for kinds in checkpoint.outlines.values() for kind in kinds} - {WEIGHT}
            # A parameter that no gradient has reached has no moments, which is as if they were zero.
            shard.state.update({kind: torch.zeros_like(shard.master.data) for kind in sorted(kinds)})
            targets |= {kind: shard.state[kind] for kind in kinds}
            _set_scalars(shard, _common_scalars(checkpoint))
        for parameter, start, at, length in shard.fragments:
            name, _, window = self.held[id(parameter)]
            for kind in targets.keys() & checkpoint.outlines[name].keys():
                for piece in window.pieces(f"{kind}/{name}", targets[kind][at : at + length], start):
                    checkpoint.reader.fill(piece)


def _is_stored(held: _Held, checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has this rank's window on a tensor. A copy in half precision is one rounding from it."""
    outline, own = checkpoint.outlines.get(held.name, {}).get(WEIGHT), held.tensor.detach().reshape(-1).cpu()
    if outline is None or outline.shape != held.window.whole_shape:
        return False
    stored = torch.empty(len(own), dtype=outline.dtype)
    try:
        for piece in held.window.pieces(f"{WEIGHT}/{held.name}", stored):
            checkpoint.reader.fill(piece)
    except ToolkitError:
        # It has a gap. The other ranks wait for this one to gather the next tensor.
        return False
    if (is_equal := torch.equal(stored.to(own.dtype), own)) or stored.dtype == own.dtype:
        return is_equal
    # Not every optimizer's kernel rounds to the nearest value.
    precision = torch.finfo(own.dtype)
    return torch.allclose(own.to(stored.dtype), stored, rtol=precision.eps, atol=precision.tiny)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _common_scalars(checkpoint: Checkpoint) -> dict[str, float]:
    """The optimizer's scalars for a flat master. A flat master has one count of steps for all its parameters."""
    return dict(max(checkpoint.state["optimizer"].values(), key=lambda scalars: scalars.get("step", 0)))


def _set_scalars(shard: OptimizerShard, scalars: dict[str, float]) -> None:
    values: dict[str, Any] = dict(scalars)
    if "step" in values and type(shard.optimizer).__module__.startswith("torch.optim"):
        # A tensor for each master, since it is counted up in place.
        device = shard.master.device if shard.optimizer.defaults.get("fused") else "cpu"
        values["step"] = torch.tensor(values["step"], dtype=torch.float32, device=device)
    elif "step" in values:
        values["step"] = int(values["step"])
    shard.state.update(values)
