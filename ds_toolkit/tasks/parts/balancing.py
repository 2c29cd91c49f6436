"""Computes the load-balancing loss of a mixture of experts over a whole step, across micro-batches and ranks.

With E experts, the loss is E x sum(f x p). For each expert, f is the share of tokens that chose the expert, and p is
the expert's mean router probability. Both are taken over all layers. f has no gradient, so once f is known, the loss is
a sum over tokens, which each micro-batch can compute separately.

To find f, each rank counts how many tokens chose each expert, and the ranks add up their counts. A rank counts its
first micro-batch during the normal forward pass. It counts its other micro-batches beforehand, in an extra forward pass
without gradients.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_toolkit.batching.batches import B, Batch, TokenBatch, first_targets, with_terms
from ds_toolkit.compat.patching import all_entered
from ds_toolkit.compat.transformers.private import model_classes, recordable_outputs
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.experts import experts_per_token
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.cross_entropy import CrossEntropy
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.tokenize.encoder import Encoder
from ds_toolkit.utils.notices import notify


def without_router_loss(source: ModelSource, task_name: str | None = None) -> ModelSource:
    """Turn off a mixture of experts' built-in balancing loss in its config, and return the updated `source`.

    The built-in loss is computed per micro-batch, so it would make the result depend on how rows are batched. If
    `task_name` is given, tell the user that the task of this name trains without any balancing loss.
    """
    config = source.config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return source
    if task_name:
        notify(f"The config's balancing loss is off, because {task_name} has none.")
    config.output_router_logits = False
    return replace(source, outputs_router_logits=True)


def with_config_coefficient(settings: Settings, source: ModelSource) -> Settings:
    """If --router_aux_loss_coef is unset and the model's config turns the balancing loss on, take its value."""
    config = source.config.get_text_config()
    is_on = source.outputs_router_logits or getattr(config, "output_router_logits", False)
    if settings.router_aux_loss_coef is None and is_on and may_define_balancing_loss(source):
        return replace(settings, router_aux_loss_coef=getattr(config, "router_aux_loss_coef", None))
    return settings


def with_balancing(objective: Objective[B], encoder: Encoder) -> Objective[B]:
    """Return the objective with the balancing loss added, if --router_aux_loss_coef asks for it in training."""
    settings = encoder.settings
    if not settings.router_aux_loss_coef:
        return objective
    if not may_define_balancing_loss(encoder.source):
        raise UserError(
            f"A {encoder.source.config.model_type} model defines no balancing loss, so --router_aux_loss_coef would do "
            "nothing. Drop it."
        )
    return objective if settings.do_train is False else Balanced(objective, settings.router_aux_loss_coef)


def may_define_balancing_loss(source: ModelSource) -> bool:
    """Whether the model's source code may define a load-balancing loss for a mixture of experts.

    The result is always true for a model with remote code, because only running that code can tell.
    """
    model_class = model_classes(source.auto_class).get(type(source.config), None)
    return model_class is None or hasattr(sys.modules[model_class.__module__], "load_balancing_loss_func")


class Routers:
    """Finds the router modules of a mixture of experts, records their logits, and computes the balancing loss."""

    def __init__(self, model: Any) -> None:
        self.top_k = experts_per_token(model.config)
        parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        declared = [router for part in parts if (router := (recordable_outputs(part) or {}).get("router_logits"))]
        places = {getattr(router, "target_class", router): getattr(router, "index", 1) for router in declared}
        # For each router, the index of the logits in its output.
        self.places: dict[nn.Module, int] = {
            module: places[type(module)] for module in model.modules() if type(module) in places
        }

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list that collects each layer's router logits, as (tokens, experts), during the `with` block.

        The hooks only collect the logits. The loss is computed from them outside the transformer blocks, because
        activation checkpointing may run a block a second time.
        """
        logits: list[Tensor] = []

        def note(module: nn.Module, _inputs: Any, output: Any) -> None:
            logits.append(output if isinstance(output, Tensor) else output[self.places[module]])

        with all_entered(module.register_forward_hook(note) for module in self.places):
            yield logits

    def choices(self, logits: list[Tensor], weights: Tensor) -> Tensor:
        """Count the tokens that chose each expert, and return the counts as (layers, experts).

        `weights` says how often each token counts: 0 for padding, and more than 1 in a prefix that several rows share.
        """
        chosen = torch.stack([layer.detach().softmax(dim=-1).topk(self.top_k).indices.flatten() for layer in logits])
        counts = chosen.new_zeros(len(logits), logits[0].shape[-1])
        return counts.scatter_add_(1, chosen, weights.repeat_interleave(self.top_k).expand_as(chosen))

    def loss(self, logits: list[Tensor], weights: Tensor, choices: Tensor) -> Tensor:
        """Return one micro-batch's contribution to the step's balancing loss.

        `logits` are the micro-batch's router logits, and `weights` says how often each of its tokens counts. `choices`
        is the number of tokens that chose each expert in the whole step.
        """
        tokens = choices.sum() / self.top_k
        shares = choices.sum(dim=0) / tokens
        # Multiply and sum by hand, because a matrix product would run in half precision under autocast, or in TF32.
        parts = [(layer.flatten(0, -2).softmax(dim=-1).float() * shares).sum(dim=1) for layer in logits]
        return (torch.stack(parts) * weights).sum() * len(shares) / tokens


class Balanced(Objective[Any]):
    """A language model's objective, plus `coefficient` times the routers' balancing loss over all of a step's tokens.

    Evaluation computes only the `inner` objective. The batches must come from a `DecoderCollator`.
    """

    def __init__(self, inner: Objective[Any], coefficient: float) -> None:
        self.inner, self.coefficient = inner, coefficient
        self.references, self.extra_passes = inner.references, inner.extra_passes

    def prepare_step(self, model: LoadedModel, batches: list[Any], context: StepContext) -> list[Any]:
        batches = self.inner.prepare_step(model, batches, context)
        step = BalancedStep(self, model, batches, context)
        return [with_terms(batch, {"balanced_step": step, "number": number}) for number, batch in enumerate(batches)]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: Any, *, training: bool) -> Loss:
        step: BalancedStep | None = batch.get("balanced_step")
        return step.loss(engine, batch) if step else self.inner.loss(model, engine, batch, training=training)

    def facts(self) -> dict[str, str]:
        own = {"balancing": f"the routers' loss over each step, with a weight of {self.coefficient}"}
        return self.inner.facts() | own

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: Any) -> Any:
        return self.inner.outputs(model, engine, batch)

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        return self.inner.step_terms(model, context)

    def traced_terms(self, batch: Any) -> Batch:
        return self.inner.traced_terms(batch)

    def scored_rows(self, rows: Rows) -> list[Rows]:
        return self.inner.scored_rows(rows)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return self.inner.derived_metrics(means)


class BalancedStep:
    """Counts how many tokens chose each expert during one optimizer step, and computes the balancing loss from that."""

    def __init__(self, objective: Balanced, model: LoadedModel, batches: list[Any], context: StepContext) -> None:
        """Count the tokens that choose each expert in this rank's micro-batches, in a forward pass without gradients.

        The first micro-batch is skipped, because `loss` counts its tokens during its training pass.
        """
        self.objective, self.model, self.routers = objective, model, Routers(model.module)
        self.world, self.items = context.world, context.items
        # Each micro-batch gets a seed, so that its counting pass and its training pass draw the same random noise.
        self.seeds = torch.randint(2**62, (len(batches),)).tolist()
        self.later: list[Tensor] = []
        if len(batches) > 1:
            with context.forward_only():
                for number, batch in enumerate(batches[1:], 1):
                    torch.manual_seed(self.seeds[number])
                    with self.routers.recording() as logits:
                        # Drop the targets, so that the output head has no work in this pass.
                        CrossEntropy().loss(model, model.module, first_targets(batch, 0), training=True)
                    self.later.append(self.routers.choices(logits, self._weights(batch)))

    def _weights(self, batch: TokenBatch) -> Tensor:
        return batch["token_weights"].to(self.world.device, non_blocking=True)

    def loss(self, engine: nn.Module, batch: Any) -> Loss:
        """Return a micro-batch's summed loss, plus the micro-batch's part of the balancing loss.

        The balancing loss is multiplied by the step's number of items, because the trainer later divides the whole loss
        by that number.
        """
        torch.manual_seed(self.seeds[batch["number"]])
        with self.routers.recording() as logits:
            plain = self.objective.inner.loss(self.model, engine, batch, training=True)
        metrics, weights = dict(plain.metrics), self._weights(batch)
        if batch["number"] == 0:
            self.choices = self.world.all_reduce_sum(sum(self.later, self.routers.choices(logits, weights)))
            load = self.choices / self.choices.float().mean() * self.items / self.world.size
            metrics |= {"expert_load_max": load.max(), "expert_load_min": load.min()}
        balance = self.routers.loss(logits, weights, self.choices) * self.items
        return Loss(plain.total + self.objective.coefficient * balance, metrics | {"aux_loss": balance}, plain.counts)
