"""Find and measure the parameters and the optimizer state that a rank holds, under any strategy."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ds_toolkit.compat.deepspeed import shards
from ds_toolkit.compat.torch.tensor_memory import storages
from ds_toolkit.config.strategy import Strategy


class RankState:
    """Gives access to a rank's parameters and optimizer state, in the same way with and without ZeRO.

    In the methods, a "master" is an fp32 tensor that the optimizer updates.
    """

    def __init__(self, model: nn.Module, optimizer: Any, strategy: Strategy) -> None:
        self.model, self.strategy = model, strategy
        # Without accelerate's wrapper. Under DeepSpeed, this is the ZeRO optimizer.
        self.outer = getattr(optimizer, "optimizer", optimizer)
        # Without ZeRO's wrapper too, such as a plain AdamW.
        self.inner = getattr(self.outer, "optimizer", self.outer)

    def optimizer_shards(self, *, for_writing: bool) -> Iterator[list[shards.OptimizerShard]]:
        """Yield the fp32 master weights that this rank's optimizer updates, in one or more lists.

        With NVMe offload, each list stays in memory only until the next list is requested. To change the weights, pass
        `for_writing=True`, and call `copy_masters_to_model` afterwards.
        """
        if self.strategy.shards_parameters:
            yield from shards.zero3_shards(self.outer, for_writing)
        elif self.strategy.uses_deepspeed:
            yield list(shards.zero12_shards(self.outer))
        else:
            yield [
                shards.OptimizerShard(parameter, self.inner, [shards.Fragment(parameter, 0, 0, parameter.numel())])
                for group in self.inner.param_groups
                for parameter in group["params"]
            ]

    def copy_masters_to_model(self) -> None:
        """Update the model's parameters from the optimizer's fp32 master weights. All ranks call this together."""
        if self.strategy.shards_parameters:
            self.outer.checkpoint_event_epilogue()
        elif self.strategy.uses_deepspeed:
            self.outer.update_lp_params()

    def _zero3_partitions(self) -> Iterator[Tensor]:
        return (parameter.ds_tensor for parameter in self.model.parameters() if hasattr(parameter, "ds_tensor"))

    def _optimizer_tensors(self) -> list[Tensor]:
        return [*shards.tensors_at(self.outer, shards.MASTERS), *shards.tensors_in(getattr(self.inner, "state", {}))]

    def masters_without_state(self) -> list[Tensor]:
        """Return the tensors for which the optimizer will allocate state on the device in its first step."""
        if self.strategy.offload_optimizer != "none" or any(self.inner.state.values()):
            return []
        if self.strategy.uses_deepspeed:
            return self._optimizer_tensors()
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def offloaded(self) -> dict[int, int]:
        """Return the tensor storages that ZeRO has offloaded to host memory, as a dict from storage id to bytes.

        On a rank that runs on the CPU, offloaded tensors are on the same device as all other tensors. Such a rank uses
        this dict to leave the offloaded tensors out when it measures its device memory.
        """
        tensors: list[Tensor] = []
        if self.strategy.offload_optimizer != "none":
            tensors += self._optimizer_tensors()
            tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
            tensors += shards.tensors_at(self.outer, shards.OPTIMIZER_OFFLOAD_BUFFERS)
        if self.strategy.offload_parameters != "none":
            tensors += self._zero3_partitions()
            tensors += shards.tensors_at(self.outer, shards.PARAMETER_OFFLOAD_BUFFERS)
            tensors += shards.tensors_at(next(self.model.parameters()), shards.NVME_BUFFERS)
        return storages(tensor for tensor in tensors if tensor.device.type == "cpu")

    def byte_counts(self) -> dict[str, int]:
        """Return the bytes of this rank's parameters, of its optimizer state, and of its offloaded tensors.

        No storage counts twice. An offloaded storage counts only as offloaded, and a storage that the optimizer shares
        with a parameter counts only as a parameter.
        """
        host = self.offloaded()
        parameters = storages([*self.model.parameters(), *self._zero3_partitions()])
        optimizer = storages(self._optimizer_tensors())
        return {
            "parameter_bytes": sum(size for key, size in parameters.items() if key not in host),
            "optimizer_bytes": sum(
                size for key, size in optimizer.items() if key not in host and key not in parameters
            ),
            "host_bytes": sum(host.values()),
        }
