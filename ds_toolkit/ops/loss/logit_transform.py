"""Record and replay what a model does to its head's output to get the logits, such as a bias, a scale or a soft cap.

The operations are recorded from a real forward pass, so that they can be replayed on a chunk of positions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# These operations act on each position independently. The names are stripped of underscores, so `mul` also covers
# `mul_` and `__mul__`.
_REPLAYABLE = {
    *("add", "radd", "iadd", "sub", "mul", "rmul", "imul", "div", "truediv", "itruediv", "idiv"),
    *("tanh", "sigmoid", "clamp", "float", "to", "contiguous"),
}
_QUERIES = {"get", "size", "dim", "is_floating_point"}


class LogitOperation(NamedTuple):
    """One operation that a model applies to its output head's result, such as a multiplication by a scale."""

    function: Callable[..., Tensor]
    # The arguments after the logits.
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def replay(logit_transform: list[LogitOperation], logits: Tensor) -> Tensor:
    # Copy the logits, because some operations work in place.
    logits = logits.clone() if logit_transform else logits
    for step in logit_transform:
        # Under a device map, a bias may live on another device than the head.
        logits = step.function(logits, *send_to_device(step.arguments, logits.device), **step.options)
    return logits


def record_logit_transform(model: nn.Module, head: nn.Module, inputs: dict[str, Any]) -> list[LogitOperation] | None:
    """Run the model, and return the operations that turn its output head's result into the logits, such as a soft cap.

    Return None if the operations cannot be replayed on a chunk of positions, for example because they use a trained
    weight or the head is called twice.

    A final cast to fp32, such as accelerate adds under autocast, is left out. Every loss computes in fp32 by itself,
    and copying the logits would more than double the loss's memory traffic.
    """
    recorder = _Recorder({id(buffer): buffer for buffer in model.buffers()})
    with (
        head.register_forward_hook(lambda _module, _inputs, output: recorder.start(output)),
        model.register_forward_hook(lambda _module, _inputs, output: recorder.stop(output.logits), prepend=True),
        recorder,
    ):
        model(**inputs)
    return recorder.steps[: recorder.needed_steps] if recorder.is_faithful else None


@dataclass(eq=False)
class _Recorder(TorchFunctionMode):
    buffers: dict[int, Tensor]
    steps: list[LogitOperation] = field(default_factory=list)
    # The number of steps up to the last one that is more than a cast to fp32.
    needed_steps: int = 0
    logits: Tensor | None = None
    is_faithful: bool = True

    def start(self, output: Tensor) -> None:
        self.is_faithful &= self.logits is None
        self.logits = output

    def stop(self, logits: Tensor) -> None:
        self.is_faithful &= logits is self.logits
        self.logits = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = (*args, *kwargs.values())
        name = getattr(func, "__name__", "").strip("_")
        if self.logits is not None and name not in _QUERIES and any(value is self.logits for value in operands):
            # Ignore `detach`: ZeRO-3 applies it to the output of any wrapper around the model.
            if name != "detach":
                constant = all(id(value) in self.buffers for value in operands[1:] if isinstance(value, Tensor))
                self.is_faithful &= name in _REPLAYABLE and constant and bool(args)
                self.steps.append(LogitOperation(func, tuple(args[1:]), kwargs))
                is_upcast = name in ("float", "to") and result.dtype == torch.float32
                self.needed_steps = self.needed_steps if is_upcast else len(self.steps)
            self.logits = result
        elif name == "to" and isinstance(args[0], Tensor) and id(args[0]) in self.buffers:
            self.buffers[id(result)] = result
        return result
