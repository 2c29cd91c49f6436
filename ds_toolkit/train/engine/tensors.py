"""Write a rank's tensors to a checkpoint and read them back, under any strategy.

A checkpoint stores whole tensors, under the names that they have in the unwrapped model. With tensor or expert
parallelism, a rank holds only a slice of a tensor, and a `Window` says which slice. ZeRO further divides the slice's
fp32 master weights and optimizer state among the ranks.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_toolkit.checkpoints.expert_windows import expert_windows
from ds_toolkit.checkpoints.pieces import Piece, Window, shard_file
from ds_toolkit.checkpoints.store import WEIGHT, Checkpoint
from ds_toolkit.checkpoints.tensor_files import FileData
from ds_toolkit.checkpoints.writing import Catalogue
from ds_toolkit.compat.deepspeed.expert_parallel import is_expert_shard
from ds_toolkit.compat.deepspeed.native_ops import catch_up_cpu_adam
from ds_toolkit.compat.deepspeed.shards import OptimizerShard, autotp_slice
from ds_toolkit.compat.deepspeed.zero3 import full_shape, gathered, is_sharded
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.models.load.build import is_adapter
from ds_toolkit.models.stored.adapter_state import adapter_tensors
from ds_toolkit.train.engine.rank_model import RankModel


class _Held(NamedTuple):
    """A tensor or a slice of one on this rank, with its name in a checkpoint and its position in the full tensor."""

    name: str
    tensor: Tensor
    window: Window


def window_of(tensor: Tensor, owner: Any) -> Window:
    """Return the position of this rank's `tensor` within the full tensor, of which tensor parallelism leaves a slice.

    `owner` is the module that `tensor` belongs to, such as a layer of DeepSpeed's AutoTP.
    """
    if not hasattr(tensor, "gather_params"):
        return Window.over(full_shape(tensor))
    offset, weight_shape = autotp_slice(owner)
    shape = weight_shape[: tensor.dim()]
    if len(tensor) == shape[0]:
        return Window(shape, 0, 0 if tensor.shape == shape else offset, tensor[0].numel())
    return Window(shape, offset, 0, tensor[0].numel())


class RankTensors:
    """Writes this rank's share of the weights and the optimizer state to a checkpoint, and reads that share back.

    For a model with an adapter such as LoRA, only the tensors that training changes are included.
    """

    def __init__(self, rank_model: RankModel, across_stages: bool = True) -> None:
        """List the tensors that this rank holds, with their names in a checkpoint.

        A tied tensor has several names, and is listed under the first. In a pipeline, `across_stages=True` takes the
        first name in the whole model, and False takes the first name in this rank's stage.
        """
        self.state, self.job = rank_model.state(), rank_model.job
        model = rank_model.network
        # A tied tensor is stored under its first name. `tied` maps each of its other names to that name.
        names: dict[int, str] = {}
        self.tied: dict[str, str] = {}
        with rank_model.whole_network() if across_stages else nullcontext():
            changed = adapter_tensors(model) if is_adapter(model) else None
            for name, tensor in model.state_dict(keep_vars=True).items():
                if (changed is None or tensor in changed) and names.setdefault(id(tensor), name) != name:
                    self.tied[name] = names[id(tensor)]
        # `held` and `_written` are keyed by the tensor's id.
        self.held: dict[int, _Held] = {}
        of_experts = expert_windows(model) if self.job.strategy.shards_experts else {}
        for path, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) in names:
                owner = model.get_submodule(path.rpartition(".")[0])
                self.held[id(tensor)] = _Held(
                    names[id(tensor)], tensor, of_experts.get(tensor) or window_of(tensor, owner)
                )
        self._written: set[int] = set()
        self._untrained: list[Piece] = []

    def are_finite(self) -> bool:
        """Return whether all of this rank's master weights are finite."""
        sums = [
            shard.master.detach().reshape(-1)[offset : offset + length].sum()
            for shards in self.state.optimizer_shards(for_writing=False)
            for shard in shards
            for _, _, offset, length in shard.fragments
        ]
        return all(total.isfinite() for total in sums)

    def _cohort(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the ranks that together hold one full copy of this tensor's master weights.

        For a trained tensor under ZeRO, these are the ranks of the data-parallel group that shards the tensor. In any
        other case, the result is only this rank.
        """
        job = self.job
        if not (tensor.requires_grad and job.strategy.uses_deepspeed):
            return (job.world.rank,)
        return job.dims.expert_data_group if is_expert_shard(tensor) else job.dims.data_group

    def _choose_copies(self) -> set[int]:
        """Return the ids of the tensors that this rank must write to a checkpoint. All ranks call this together.

        Several ranks, or groups of ranks, may hold copies of the same tensor, and only one copy is written. To balance
        the work, each tensor goes to the holder that has been assigned the fewest elements so far.
        """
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
        """Decide which rank writes each tensor, and gather the frozen tensors that ZeRO-3 shards.

        All ranks call this together.
        """
        self._written = self._choose_copies()
        for key, (name, tensor, window) in self.held.items():
            if not tensor.requires_grad:
                # ZeRO-3 shards frozen weights too, and keeps no fp32 master for them.
                with gathered([tensor]):
                    if key in self._written:
                        values = tensor.detach().to("cpu", copy=True) if is_sharded(tensor) else tensor.detach()
                        self._untrained += window.pieces(f"{WEIGHT}/{name}", values.reshape(-1))

    def shard_files(self, with_optimizer: bool, catalogue: Catalogue) -> Iterator[FileData]:
        """Yield the files of the tensors that `share_out_writing` gave to this rank, and list them in `catalogue`.

        A file refers to the live tensors. With NVMe offloading, it must be read before the next one is asked for.
        """
        for key, (name, tensor, window) in self.held.items():
            if key in self._written and not tensor.requires_grad:
                catalogue.tensors[name] = {WEIGHT: (window.whole_shape, _dtype_name(tensor))}
        for shards in self.state.optimizer_shards(for_writing=False):
            if pieces := [piece for shard in shards for piece in self._pieces(shard, with_optimizer, catalogue)]:
                yield shard_file(pieces)
        if self._untrained:
            yield shard_file(self._untrained)

    def _pieces(self, shard: OptimizerShard, with_optimizer: bool, catalogue: Catalogue) -> Iterator[Piece]:
        state = shard.optimizer.state.get(shard.master, {}) if with_optimizer else {}
        moments = {kind: value for kind, value in state.items() if isinstance(value, Tensor) and kind != "step"}
        scalars = {kind: float(value) for kind, value in state.items() if kind not in moments and value is not None}
        for parameter, start, offset, length in shard.fragments:
            name, _, own_window = self.held[id(parameter)]
            if id(parameter) not in self._written:
                continue
            catalogue.scalars[name] = scalars
            for kind, tensor in ({WEIGHT: shard.master} | moments).items():
                window, values = own_window, tensor.detach().reshape(-1)
                if tensor.shape == shard.master.shape:
                    values = values[offset : offset + length]
                else:
                    # The state of Adafactor and 8-bit Adam has other shapes. Those optimizers never run sharded.
                    window = Window.over(tensor.shape)
                catalogue.tensors.setdefault(name, {})[kind] = (window.whole_shape, _dtype_name(tensor))
                yield from window.pieces(f"{kind}/{name}", values, start)

    @torch.no_grad()
    def read(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        """Read this rank's share of a checkpoint, on all ranks together. Frozen weights stay as they were loaded."""
        self.job.world.on_every_rank(lambda: self._read(checkpoint, with_optimizer))
        self.state.copy_masters_to_model()

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the model's weights with `weights`. All ranks call this together, each with the full tensors."""
        for name, tensor, _ in self.held.values():
            if not tensor.requires_grad:
                with gathered([tensor], write=True):
                    tensor.copy_(weights[name])
        self.assign_masters(weights)

    @torch.no_grad()
    def assign_masters(self, weights: Mapping[str, Tensor]) -> None:
        """Set the master weights of the trained tensors that `weights` names. All ranks call this together."""
        for shard in chain.from_iterable(self.state.optimizer_shards(for_writing=True)):
            for parameter, start, offset, length in shard.fragments:
                name, _, window = self.held[id(parameter)]
                if name in weights:
                    local = window.cut_from(weights[name])
                    shard.master.data.view(-1)[offset : offset + length] = local[start : start + length]
        self.state.copy_masters_to_model()

    @torch.no_grad()
    def differences_from(self, checkpoint: Checkpoint) -> list[str]:
        """Return the names of the trained tensors whose values in the model differ from those in the checkpoint.

        All ranks call this together. They gather one tensor at a time, and take turns to compare it with the files.
        """
        chosen, rank, different = self._choose_copies(), self.job.world.rank, []
        trained = [held for held in self.held.values() if held.tensor.requires_grad]
        for number, held in enumerate(trained):
            cohort = self._cohort(held.tensor)
            with gathered([held.tensor]):
                is_this_ranks_turn = id(held.tensor) in chosen and cohort[number % len(cohort)] == rank
                if is_this_ranks_turn and not _is_stored(held, checkpoint):
                    different.append(held.name)
        return [name for names in self.job.world.gather(different) for name in names]

    def _read(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        for name, tensor, window in self.held.values():
            stored, shape = checkpoint.tensor_specs.get(name, {}).get(WEIGHT), window.whole_shape
            if stored is None and is_adapter(self.state.model) and not tensor.requires_grad:
                # Some releases store no buffers in an adapter's checkpoint.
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
        for shard in chain.from_iterable(self.state.optimizer_shards(for_writing=True)):
            read(checkpoint, shard, with_optimizer)
        if with_optimizer:
            catch_up_cpu_adam(self.state.inner, int(_common_scalars(checkpoint).get("step", 0)))

    def _read_whole(self, checkpoint: Checkpoint, shard: OptimizerShard, with_optimizer: bool) -> None:
        name = self.held[id(shard.master)].name
        shard.master.copy_(checkpoint.read(name))
        if with_optimizer:
            for kind in checkpoint.tensor_specs[name].keys() - {WEIGHT}:
                stored = checkpoint.read(name, kind)
                if kind in ("state1", "state2") and getattr(self.state.inner, "is_paged", False):
                    # A paged optimizer of bitsandbytes can page only the buffers that it has allocated itself.
                    shard.state[kind] = self.state.inner.get_state_buffer(shard.master, stored.dtype).copy_(stored)
                else:
                    shard.state[kind] = stored.to(shard.master.device)
            _set_scalars(shard, checkpoint.state["optimizer"][name])

    def _read_shards(self, checkpoint: Checkpoint, shard: OptimizerShard, with_optimizer: bool) -> None:
        targets = {WEIGHT: shard.master.data}
        if with_optimizer:
            kinds = {kind for kinds in checkpoint.tensor_specs.values() for kind in kinds} - {WEIGHT}
            # A parameter that never had a gradient has no stored moments. Zeros are equivalent.
            shard.state.update({kind: torch.zeros_like(shard.master.data) for kind in sorted(kinds)})
            targets |= {kind: shard.state[kind] for kind in kinds}
            _set_scalars(shard, _common_scalars(checkpoint))
        for parameter, start, offset, length in shard.fragments:
            name, _, window = self.held[id(parameter)]
            for kind in targets.keys() & checkpoint.tensor_specs[name].keys():
                for piece in window.pieces(f"{kind}/{name}", targets[kind][offset : offset + length], start):
                    checkpoint.reader.fill(piece)


def _is_stored(held: _Held, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has the same values as this rank's tensor `held`.

    If the tensor is in half precision and the checkpoint is in fp32, they may differ by one rounding error.
    """
    spec, own = checkpoint.tensor_specs.get(held.name, {}).get(WEIGHT), held.tensor.detach().reshape(-1).cpu()
    if spec is None or spec.shape != held.window.whole_shape:
        return False
    stored = torch.empty(len(own), dtype=spec.dtype)
    try:
        for piece in held.window.pieces(f"{WEIGHT}/{held.name}", stored):
            checkpoint.reader.fill(piece)
    except ToolkitError:
        # The stored tensor is incomplete. Raising would leave the other ranks waiting to gather the next tensor.
        return False
    if (is_equal := torch.equal(stored.to(own.dtype), own)) or stored.dtype == own.dtype:
        return is_equal
    # Not every optimizer's kernel rounds to the nearest value.
    precision = torch.finfo(own.dtype)
    return torch.allclose(own.to(stored.dtype), stored, rtol=precision.eps, atol=precision.tiny)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _common_scalars(checkpoint: Checkpoint) -> dict[str, float]:
    """Return one set of optimizer scalars, such as the step count, to use for all parameters on a resume.

    A checkpoint stores the scalars for each parameter. ZeRO needs a single set, because it flattens many parameters
    into one tensor. The set with the highest step count is chosen.
    """
    return dict(max(checkpoint.state["optimizer"].values(), key=lambda scalars: scalars.get("step", 0)))


def _set_scalars(shard: OptimizerShard, scalars: dict[str, float]) -> None:
    shard.state.update(scalars)
    if "step" in scalars and type(shard.optimizer).__module__.startswith("torch.optim"):
        # torch's optimizers increment the step in place, so each master needs a tensor of its own.
        device = shard.master.device if shard.optimizer.defaults.get("fused") else "cpu"
        shard.state["step"] = torch.tensor(scalars["step"], dtype=torch.float32, device=device)
    elif "step" in scalars:
        shard.state["step"] = int(scalars["step"])
