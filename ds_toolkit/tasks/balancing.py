"""The routers' balancing loss over a whole step, wherever its tokens are.

With E experts, the loss is E x sum(f x p): for each expert, the share f of tokens that chose it and its mean
probability p, both over all layers. f has no gradient, so once it is known the rest is a sum over tokens. A rank counts
the choices of its later micro-batches in a pass without a graph, and those of its first in that one's own forward pass.
The ranks then add up their counts. With one micro-batch a rank, nothing runs twice.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.batching.steps import Batch
from ds_toolkit.checks.comparison import FP32_TOLERANCE
from ds_toolkit.compat.deepspeed.autoep import is_autoep_layer
from ds_toolkit.compat.torch.private import tree_map_only
from ds_toolkit.compat.transformers.private import model_classes, recordable_outputs
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.experts import experts_per_token
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.head_loss import first_targets
from ds_toolkit.tasks.base import Loss

_REMEDY = "Set --router_aux_loss_coef to 0."


def require_balancing_loss(source: ModelSource) -> None:
    if not may_define_balancing_loss(source):
        raise UserError(
            f"A {source.config.model_type} model defines no balancing loss, so --router_aux_loss_coef would do "
            "nothing. Drop it."
        )


def may_define_balancing_loss(source: ModelSource) -> bool:
    """Whether the model's code has such a loss. Of code that comes with a model, only `Routers.verify` can tell."""
    model_class = model_classes(source.auto_class).get(type(source.config), None)
    return model_class is None or hasattr(sys.modules[model_class.__module__], "load_balancing_loss_func")


class Routers:
    """A model's routers, as it declares them for `output_router_logits`."""

    def __init__(self, model: Any) -> None:
        self.model, self.top_k = model, experts_per_token(model.config)
        parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        declared = [each for part in parts if (each := (recordable_outputs(part) or {}).get("router_logits"))]
        places = {getattr(each, "target_class", each): getattr(each, "index", 1) for each in declared}
        # Each with the place of the logits in what it returns. AutoEP's layers have routers of their own.
        self.places: dict[nn.Module, int] = {
            module.router.gate: 0 for module in model.modules() if is_autoep_layer(module)
        } or {module: places[type(module)] for module in model.modules() if type(module) in places}

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collect each layer's logits, as (token, expert). A block that may run again must not compute on them."""
        logits: list[Tensor] = []

        def note(module: nn.Module, _inputs: Any, output: Any) -> None:
            logits.append(output if isinstance(output, Tensor) else output[self.places[module]])

        with ExitStack() as undo:
            for module in self.places:
                undo.enter_context(module.register_forward_hook(note))
            yield logits

    def choices(self, logits: list[Tensor], weights: Tensor) -> Tensor:
        """How many tokens chose each expert, as (layer, expert). `weights` has the rows that each place counts for."""
        chosen = torch.stack([each.detach().softmax(dim=-1).topk(self.top_k).indices.flatten() for each in logits])
        counts = chosen.new_zeros(len(logits), logits[0].shape[-1])
        return counts.scatter_add_(1, chosen, weights.repeat_interleave(self.top_k).expand_as(chosen))

    def loss(self, logits: list[Tensor], weights: Tensor, choices: Tensor) -> Tensor:
        """These tokens' part of the loss, given the choices of all tokens."""
        tokens = choices.sum() / self.top_k
        shares = choices.sum(dim=0) / tokens
        # A matrix product would run in half precision under autocast, or in TF32.
        parts = [(each.flatten(0, -2).softmax(dim=-1).float() * shares).sum(dim=1) for each in logits]
        return (torch.stack(parts) * weights).sum() * len(shares) / tokens

    def verify(self, inputs: dict[str, Any]) -> None:
        """Refuse a model whose own balancing loss, on these padded rows, is another one.

        Both losses are computed from the same logits in fp32, so the run's precision does not matter.
        """
        with self.recording() as recorded, ExitStack() as undo:
            for part in self.model.modules():
                if isinstance(part, PreTrainedModel):
                    undo.enter_context(part.register_forward_hook(_upcast_router_logits))
            own = getattr(self.model(**inputs, output_router_logits=True), "aux_loss", None)
        logits = [each.float() for each in recorded]
        weights = inputs["attention_mask"].flatten()
        if not (logits and isinstance(own, Tensor) and all(each.shape[:-1].numel() == len(weights) for each in logits)):
            raise UserError(f"This model does not report its routers' logits and their balancing loss. {_REMEDY}")
        if not abs((found := self.loss(logits, weights, self.choices(logits, weights))) - own) <= FP32_TOLERANCE * own:
            raise UserError(
                f"This model's balancing loss ({float(own):.6g}) is not the usual one ({float(found):.6g}), which "
                f"alone can be computed for a whole step. {_REMEDY}"
            )


def _upcast_router_logits(_module: nn.Module, _inputs: Any, output: Any) -> None:
    if getattr(output, "router_logits", None):
        output.router_logits = tree_map_only(Tensor, Tensor.float, output.router_logits)


class BalancedStep:
    """One step's count of the experts' tokens, and the loss that follows from it."""

    def __init__(self, routers: Routers, coefficient: float, world: World, batches: list[Batch]) -> None:
        self.routers, self.coefficient, self.world, self.batches = routers, coefficient, world, batches
        # A micro-batch must draw the same noise in both of its passes.
        self.seeds = torch.randint(2**62, (len(batches),)).tolist()
        self.later: list[Tensor] = []

    def count_later(self, forward: Callable[[Batch], Loss], forward_only: AbstractContextManager[None]) -> None:
        if len(self.batches) == 1:
            return
        with forward_only:
            for number, batch in enumerate(self.batches[1:], 1):
                # The head has nothing to tell here.
                self.later.append(self.routers.choices(*self._run(forward, first_targets(batch, 0), number)[1:]))

    def _run(self, forward: Callable[[Batch], Loss], batch: Batch, number: int) -> tuple[Loss, list[Tensor], Tensor]:
        torch.manual_seed(self.seeds[number])
        with self.routers.recording() as logits:
            loss = forward(batch)
        return loss, logits, batch["token_weights"].to(self.world.device, non_blocking=True)

    def loss(self, forward: Callable[[Batch], Loss], batch: Batch, number: int) -> Loss:
        """A micro-batch's loss with its part of the balancing loss, scaled as a sum over the step's items."""
        plain, logits, weights = self._run(forward, batch, number)
        metrics = dict(plain.metrics)
        if number == 0:
            self._exchange(sum(self.later, self.routers.choices(logits, weights)))
            load = self.choices / self.choices.float().mean() * self.items / self.world.size
            metrics |= {"expert_load_max": load.max(), "expert_load_min": load.min()}
        balance = self.routers.loss(logits, weights, self.choices) * self.items
        return Loss(plain.total + self.coefficient * balance, metrics | {"aux_loss": balance})

    def _exchange(self, own: Tensor) -> None:
        items = sum(int(each["counts"].sum()) if "counts" in each else len(each["targets"]) for each in self.batches)
        sums = self.world.all_reduce_sum(torch.cat([own.flatten(), own.new_full((1,), items)]))
        self.choices, self.items = sums[:-1].view_as(own), sums[-1]
