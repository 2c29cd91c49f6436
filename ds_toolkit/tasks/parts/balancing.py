"""Computes the load-balancing loss of a mixture of experts over a whole step, across micro-batches and ranks.

With E experts, the loss is E x sum(f x p). For each expert, f is the share of tokens that chose it and p is its mean
router probability, both over all layers. f has no gradient, so once f is known, the loss is a sum over tokens. To find
f, a rank counts the experts' tokens in its first micro-batch during the normal forward pass, and in its other
micro-batches during an extra pass without gradients. The ranks then add up their counts. If each rank has only one
micro-batch, nothing runs twice.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NotRequired

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.batching.batches import BatchFormat, TokenBatch, first_targets, with_terms
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.compat.deepspeed.autoep import is_autoep_layer
from ds_toolkit.compat.transformers.private import model_classes, recordable_outputs
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.models.experts import experts_per_token
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.utils.notices import notify


def without_router_loss(source: ModelSource, task_without_it: str | None = None) -> ModelSource:
    """Turn off the balancing loss in the model's config, since the model would compute it for each micro-batch.

    `task_without_it` is the task's name if the task does not compute a balancing loss itself. The user is then told
    that the loss is off.
    """
    config = source.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return source
    if task_without_it:
        notify(f"The config's balancing loss is for supervised training, and is off in {task_without_it}.")
    config.output_router_logits = False
    return replace(source, outputs_router_logits=True)


def require_balancing_loss(source: ModelSource) -> None:
    if not may_define_balancing_loss(source):
        raise UserError(
            f"A {source.config.model_type} model defines no balancing loss, so --router_aux_loss_coef would do "
            "nothing. Drop it."
        )


def may_define_balancing_loss(source: ModelSource) -> bool:
    """Whether the model's code may define a balancing loss.

    This is always true for remote code, because only the start-up check can tell whether such code has one.
    """
    model_class = model_classes(source.auto_class).get(type(source.config), None)
    return model_class is None or hasattr(sys.modules[model_class.__module__], "load_balancing_loss_func")


class Routers:
    """A model's routers, as it declares them for `output_router_logits`."""

    def __init__(self, model: Any) -> None:
        self.model, self.top_k = model, experts_per_token(model.config)
        parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        declared = [router for part in parts if (router := (recordable_outputs(part) or {}).get("router_logits"))]
        places = {getattr(router, "target_class", router): getattr(router, "index", 1) for router in declared}
        # For each router, the index of the logits in its output. AutoEP's layers have routers of their own.
        self.places: dict[nn.Module, int] = {
            module.router.gate: 0 for module in model.modules() if is_autoep_layer(module)
        } or {module: places[type(module)] for module in model.modules() if type(module) in places}

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collect each layer's router logits, as (tokens, experts), inside the `with` block.

        The logits are used outside the transformer blocks, because activation checkpointing may run a block again.
        """
        logits: list[Tensor] = []

        def note(module: nn.Module, _inputs: Any, output: Any) -> None:
            logits.append(output if isinstance(output, Tensor) else output[self.places[module]])

        with ExitStack() as undo:
            for module in self.places:
                undo.enter_context(module.register_forward_hook(note))
            yield logits

    def choices(self, logits: list[Tensor], weights: Tensor) -> Tensor:
        """Count the tokens that chose each expert, as (layers, experts). See `BalancedBatch` for the weights."""
        chosen = torch.stack([layer.detach().softmax(dim=-1).topk(self.top_k).indices.flatten() for layer in logits])
        counts = chosen.new_zeros(len(logits), logits[0].shape[-1])
        return counts.scatter_add_(1, chosen, weights.repeat_interleave(self.top_k).expand_as(chosen))

    def loss(self, logits: list[Tensor], weights: Tensor, choices: Tensor) -> Tensor:
        """Return these tokens' part of the loss, given the choices of all tokens."""
        tokens = choices.sum() / self.top_k
        shares = choices.sum(dim=0) / tokens
        # Multiply and sum by hand, because a matrix product would run in half precision under autocast, or in TF32.
        parts = [(layer.flatten(0, -2).softmax(dim=-1).float() * shares).sum(dim=1) for layer in logits]
        return (torch.stack(parts) * weights).sum() * len(shares) / tokens


class BalancedBatch(TokenBatch):
    """A batch with what the balancing loss needs."""

    # (tokens,): for each position of the flattened input, how many rows pass through it. Padding has 0.
    token_weights: Tensor
    # In training: the step that the batch belongs to, and its index in that step on this rank.
    step: NotRequired["BalancedStep"]
    number: NotRequired[int]


@dataclass(frozen=True)
class BalancingCollator:
    """Adds `token_weights` to a decoder's batches."""

    decoder: DecoderCollator

    def __call__(self, rows: list[Row], form: BatchFormat) -> BalancedBatch:
        batch, places = self.decoder.with_places(rows, form)
        weights = torch.tensor(np.bincount(places, minlength=batch["inputs"]["input_ids"].numel()))
        return BalancedBatch(**batch, token_weights=weights if rows else torch.zeros_like(weights))


@dataclass(frozen=True)
class BalancedCrossEntropy(Objective[BalancedBatch]):
    """The cross-entropy, and in training also the balancing loss times a coefficient."""

    cross_entropy: CrossEntropy
    coefficient: float

    def prepare_step(
        self, model: LoadedModel, batches: list[BalancedBatch], context: StepContext
    ) -> list[BalancedBatch]:
        step = BalancedStep(self, model, batches, context)
        return [with_terms(batch, {"step": step, "number": number}) for number, batch in enumerate(batches)]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: BalancedBatch, *, training: bool) -> Loss:
        if "step" in batch:
            return batch["step"].loss(engine, batch)
        return self.cross_entropy.loss(model, engine, batch, training=training)

    def facts(self) -> dict[str, str]:
        return {"balancing": f"the routers' loss over each step, with a weight of {self.coefficient}"}


class BalancedStep:
    """One step's count of the experts' tokens, and the loss that follows from it."""

    def __init__(
        self, objective: BalancedCrossEntropy, model: LoadedModel, batches: list[BalancedBatch], context: StepContext
    ) -> None:
        """Count the experts' tokens in all of this rank's micro-batches but the first."""
        self.objective, self.model, self.routers, self.world = objective, model, Routers(model.module), context.world
        self.own_items = sum(int(b["counts"].sum()) if "counts" in b else len(b["targets"]) for b in batches)
        # Each micro-batch gets a seed, so that its counting pass and its training pass draw the same random noise.
        self.seeds = torch.randint(2**62, (len(batches),)).tolist()
        self.later: list[Tensor] = []
        if len(batches) > 1:
            with context.forward_only():
                for number, batch in enumerate(batches[1:], 1):
                    # Drop the targets, so that the output head has no work in this pass.
                    _, logits, weights = self._run(model.module, first_targets(batch, 0), number)
                    self.later.append(self.routers.choices(logits, weights))

    def _run(self, engine: nn.Module, batch: BalancedBatch, number: int) -> tuple[Loss, list[Tensor], Tensor]:
        torch.manual_seed(self.seeds[number])
        with self.routers.recording() as logits:
            loss = self.objective.cross_entropy.loss(self.model, engine, batch, training=True)
        return loss, logits, batch["token_weights"].to(self.world.device, non_blocking=True)

    def loss(self, engine: nn.Module, batch: BalancedBatch) -> Loss:
        """Return a micro-batch's cross-entropy plus its part of the balancing loss.

        The balancing loss is multiplied by the step's number of items, because the step's loss is divided by it.
        """
        plain, logits, weights = self._run(engine, batch, batch["number"])
        metrics = dict(plain.metrics)
        if batch["number"] == 0:
            own = sum(self.later, self.routers.choices(logits, weights))
            sums = self.world.all_reduce_sum(torch.cat([own.flatten(), own.new_full((1,), self.own_items)]))
            self.choices, self.items = sums[:-1].view_as(own), sums[-1]
            load = self.choices / self.choices.float().mean() * self.items / self.world.size
            metrics |= {"expert_load_max": load.max(), "expert_load_min": load.min()}
        balance = self.routers.loss(logits, weights, self.choices) * self.items
        return Loss(plain.total + self.objective.coefficient * balance, metrics | {"aux_loss": balance})
