"""What a rank holds of the model and the optimizer. It reads the engines' insides."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ds_toolkit.config.strategy import Strategy
from ds_toolkit.utils.tensor_memory import storages


class State:
    """A rank's parameters and optimizer state, from under any engine's wrapping."""

    def __init__(self, model: nn.Module, optimizer: Any, strategy: Strategy) -> None:
        self.model, self.strategy = model, strategy
        # accelerate wraps the optimizer, and under ZeRO DeepSpeed does too.
        self.outer = getattr(optimizer, "optimizer", optimizer)
        self.inner = getattr(self.outer, "optimizer", self.outer)

    def _shards(self) -> Iterator[Tensor]:
        return (parameter.ds_tensor for parameter in self.model.parameters() if hasattr(parameter, "ds_tensor"))

    def _optimizer_tensors(self) -> list[Tensor]:
        masters = _attributes(self.outer, "fp32_partitioned_groups_flat", "single_partition_of_fp32_groups")
        return [*masters, *_tensors(list(getattr(self.inner, "state", {}).values()))]

    def awaiting_state(self) -> list[Tensor]:
        """The tensors on the device for which the optimizer has yet to make its state."""
        if self.strategy.offload_optimizer != "none" or any(self.inner.state.values()):
            return []
        trained = [each for each in self.model.parameters() if each.requires_grad]
        return self._optimizer_tensors() if self.strategy.uses_deepspeed else [*trained]

    def offloaded(self) -> dict[int, int]:
        """Storages that offloading keeps on the host. On a CPU rank nothing else tells them from the device's."""
        tensors: list[Tensor] = []
        if self.strategy.offload_optimizer != "none":
            tensors += self._optimizer_tensors()
            tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
            tensors += _attributes(
                self.outer,
                "grad_partitions_flat_buffers",
                "accumulated_grads_in_cpu",
                "param_buffer_of_bit16_for_cpu_offload_groups",
                "temp_grad_buffer_for_cpu_offload",
                "optimizer_swapper.swap_buffer_manager.all_buffers",
            )
        if self.strategy.offload_parameters != "none":
            tensors += self._shards()
            tensors += _attributes(self.outer, "param_groups_fp16_flat_cpu_memory")
            tensors += _attributes(
                next(self.model.parameters()), "nvme_swapper.buffers", "nvme_swapper.partitioned_swap_buffer"
            )
        return storages(tensor for tensor in tensors if tensor.device.type == "cpu")

    def byte_counts(self) -> dict[str, int]:
        """The bytes of parameters, optimizer state and offloaded state.

        Each storage counts once: on the host if it is offloaded, else as a parameter, else as optimizer state.
        """
        host = self.offloaded()
        parameters = storages([*self.model.parameters(), *self._shards()])
        optimizer = storages(self._optimizer_tensors())
        return {
            "parameter_bytes": sum(size for key, size in parameters.items() if key not in host),
            "optimizer_bytes": sum(
                size for key, size in optimizer.items() if key not in host and key not in parameters
            ),
            "host_bytes": sum(host.values()),
        }


def _attributes(owner: Any, *paths: str) -> list[Tensor]:
    """The tensors under dotted attributes, of which each ZeRO stage has its own few."""
    found: list[Tensor] = []
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name, None)
        found += _tensors(value)
    return found


def _tensors(value: Any) -> Iterable[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
