"""Check a compiled block's output and gradients against the same block run eagerly, on its first real input.

The check exists because a compiler's fault can be silent: torch 2.11, for one, gives some autograd functions a gradient
of zeros. It runs in the first training pass instead of at start-up, because the compiler tunes its kernels for the
sizes that it sees first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.errors import ToolkitError

# A tensor may differ by this fraction of its own norm, plus the second fraction of the largest gradient's norm. That is
# far more than rounding in half precision explains, and far less than a lost or doubled gradient.
_OWN_SHARE, _LARGEST_SHARE = 0.25, 1e-3


def require_same_pass(
    block: nn.Module, eager: Callable[..., Tensor], compiled: Callable[..., Tensor], states: Tensor, *others: Any
) -> None:
    """Raise an error unless both functions give the same output and gradients for the hidden states `states`.

    No parameter's `grad` changes, and no random generator advances. A block with dropout is not compared, because
    torch 2.11 may draw a compiled block's masks in another order.
    """
    trained = {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
    gpus = [states.device] if states.is_cuda else []
    with torch.random.fork_rng(gpus):
        before = _random_state(states)
        expected = _pass(eager, trained, states, others)
        if not before.equal(_random_state(states)):
            return
    found = _pass(compiled, trained, states, others)
    norms = {name: _norm(tensor) for name, tensor in expected.items()}
    # In fp16, the eager pass itself may overflow. The run deals with that.
    if not all(norm.isfinite() for norm in norms.values()):
        return
    floor = _LARGEST_SHARE * max((norms[name] for name in trained if name in norms), default=0.0)
    for name, tensor in expected.items():
        if not _norm(found.get(name, 0) - tensor) <= _OWN_SHARE * norms[name] + floor:
            subject = "output" if name == "output" else f"gradient for {name}"
            raise ToolkitError(
                f"Compiled by torch {torch.__version__}, a {type(block).__name__} computes a wrong {subject}. "
                "Add --torch_compile false."
            )


def _random_state(tensor: Tensor) -> Tensor:
    return torch.cuda.get_rng_state(tensor.device) if tensor.is_cuda else torch.get_rng_state()


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32)  # type: ignore[no-any-return]


def _pass(
    forward: Callable[..., Tensor], trained: dict[str, nn.Parameter], states: Tensor, others: tuple[Any, ...]
) -> dict[str, Tensor]:
    """Run a forward and a backward pass. Return the output and the gradients, by name."""
    device, states = states.device, states.detach().requires_grad_()
    output = forward(states, *others)
    # Scaled so that a weight's gradient, which is a sum over the tokens, stays within fp16's range.
    noise = torch.empty_like(output).normal_(generator=torch.Generator(device).manual_seed(0))
    noise *= output[..., 0].numel() ** -0.5
    inputs = {"its input": states, **trained}
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(output, list(inputs.values()), noise, allow_unused=True)
    named = {name: gradient for name, gradient in zip(inputs, gradients, strict=True) if gradient is not None}
    return {"output": output.detach(), **named}
