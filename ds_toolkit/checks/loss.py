"""The start-up checks of a language model's loss.

They test that the loss is a plain cross-entropy, and that it can be computed a chunk of tokens at a time.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ds_toolkit.batching.batches import TokenBatch
from ds_toolkit.batching.collate import padded
from ds_toolkit.checks.comparison import FP32_TOLERANCE, Probe
from ds_toolkit.checks.requirements import require_independent_rows
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.utils.notices import notify

# The relative difference that fp32 explains between two losses from the same hidden states.
_LOSS_TOLERANCE = 1e-5


def check_loss(runner: ProbeRunner) -> ProbeRunner:
    """Refuse a model whose loss depends on how rows are batched.

    Also test the chunked loss, which saves memory by computing the logits for a few tokens at a time. Turn the chunked
    loss on if it equals the model's built-in loss.
    """
    rows = runner.task.encoder.probe_rows()
    batch = runner.collate(rows)
    targets, own = runner.model.supervision(batch), _own_outputs(runner, rows)
    logits, own_loss = targets.pick(own.logits.detach()), own.loss.detach()
    if not own_loss.isfinite():
        advice = "It overflows fp16; run without --fp16." if runner.task.settings.fp16 else "Check its weights."
        raise UserError(f"The model's loss is {float(own_loss)} before any training. {advice}")
    summed = targets.loss(logits)
    if abs(float(own_loss) - (mean := float(summed) / len(targets.targets))) > _LOSS_TOLERANCE * mean:
        raise UserError(
            f"The model's own loss ({float(own_loss):.6g}) is not the cross-entropy of its logits ({mean:.6g}), so "
            "the result would depend on how rows are batched. Turn off any extra term in its config.json."
        )

    def give_one_loss(batched: Tensor, alone: Tensor) -> bool:
        loss = targets.loss(batched)
        return bool(abs(targets.loss(alone) - loss) <= FP32_TOLERANCE * loss.clamp(min=1))

    require_independent_rows(
        runner,
        together=lambda rows: targets.pick(_own_outputs(runner, rows).logits),
        alone=lambda row: _learnt_logits(runner, runner.collate([row])),
        closeness=give_one_loss,
        outputs=logits,
    )
    chunked = _with_chunks(runner, batch, summed)
    if isinstance(chunked, ProbeRunner):
        return chunked.with_reason("chunked_loss", None)
    notify(f"The loss uses the full logits, which takes more memory: {chunked}.")
    return runner.with_reason("chunked_loss", chunked)


def _own_outputs(runner: ProbeRunner, rows: list[Row]) -> Any:
    """Call the model with `labels`, so that it computes its built-in loss, and return the model's output object.

    The logits are upcast on the way, so that the loss is computed in fp32.
    """
    inputs = runner.collate(rows)["inputs"] | {"labels": padded([row["labels"] for row in rows], IGNORED)}
    module = runner.model.module
    with module.get_output_embeddings().register_forward_hook(lambda _head, _inputs, logits: logits.float()):
        return module(**runner.model.on_device(inputs))


def _learnt_logits(runner: ProbeRunner, batch: TokenBatch) -> Tensor:
    """Run the model on a padded batch, and return its logits at the positions that have a target token."""
    return runner.model.supervision(batch).pick(runner.model.module(**runner.model.inputs(batch)).logits)


def _with_chunks(runner: ProbeRunner, batch: TokenBatch, own_loss: Tensor) -> ProbeRunner | str:
    """Test whether computing the loss a chunk of tokens at a time gives `own_loss`, the loss from the full logits.

    If so, return a copy of `runner` that uses the chunked loss. Otherwise return the reason as a string.
    """
    model, head = runner.model, runner.model.module.get_output_embeddings()
    if type(active_layer(head)) is not nn.Linear:
        return "its output head is not a plain linear layer"
    # The transform is recorded on one batch and tested on another, so that it cannot depend on a batch unnoticed.
    transform = record_logit_transform(
        model.module, head, model.inputs(runner.collate([runner.task.encoder.probe_row(3)]))
    )
    if transform is None:
        return "what the model does after its output head cannot be done in chunks"
    chunked, targets = runner.with_paths(replace(model.paths, logit_transform=transform)), model.supervision(batch)
    # Both passes run the model's body on the same batch, so only the head's rounding can differ.
    expected = Probe(lambda: targets.loss(_learnt_logits(runner, batch)), own_loss, jittered_module=head)
    found = Probe(lambda: chunked.loss(batch).to(own_loss.device), jittered_module=head)
    if not runner.comparison.agree(found, expected, lambda one, own: bool(abs(one - own) <= _LOSS_TOLERANCE * own)):
        return "the chunked loss differs from the model's own"
    return chunked
