"""The start-up checks of a language model's loss: that it is a plain cross-entropy, and can be computed in chunks."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ds_toolkit.batching.batches import TokenBatch
from ds_toolkit.batching.collate import padded
from ds_toolkit.checks.comparison import FP32_TOLERANCE
from ds_toolkit.checks.passes import Passes
from ds_toolkit.checks.probe import Probe
from ds_toolkit.checks.requirements import require_independent_rows
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.lora import active_layer
from ds_toolkit.ops.loss.logit_transform import record_logit_transform
from ds_toolkit.utils.notices import notify

# The relative difference that fp32 explains between two losses from the same hidden states.
_LOSS_TOLERANCE = 1e-5


def check_loss(passes: Passes) -> Passes:
    """Refuse a model whose loss depends on how rows are batched. Turn on the chunked loss if it is exact."""
    rows = passes.task.encoder.probe_rows()
    batch = passes.collate(rows)
    targets, own = passes.model.supervision(batch), _own_outputs(passes, rows)
    logits, own_loss = targets.pick(own.logits.detach()), own.loss.detach()
    if not own_loss.isfinite():
        advice = "It overflows fp16; run without --fp16." if passes.task.settings.fp16 else "Check its weights."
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
        passes,
        together=lambda rows: targets.pick(_own_outputs(passes, rows).logits),
        alone=lambda row: _learnt_logits(passes, passes.collate([row])),
        closeness=give_one_loss,
        outputs=logits,
    )
    chunked = _with_chunks(passes, batch, summed)
    if isinstance(chunked, Passes):
        return chunked.with_reason("chunked_loss", None)
    notify(f"The loss uses the full logits, which takes more memory: {chunked}.")
    return passes.with_reason("chunked_loss", chunked)


def _own_outputs(passes: Passes, rows: list[Row]) -> Any:
    """Call the model as its users do, with labels. Its logits are upcast, so that it computes its loss in fp32."""
    inputs = passes.collate(rows)["inputs"] | {"labels": padded([row["labels"] for row in rows], IGNORED)}
    module = passes.model.module
    with module.get_output_embeddings().register_forward_hook(lambda _head, _inputs, logits: logits.float()):
        return module(**passes.model.on_device(inputs))


def _learnt_logits(passes: Passes, batch: TokenBatch) -> Tensor:
    """Return the model's logits at the learnt positions of a padded batch."""
    return passes.model.supervision(batch).pick(passes.model.module(**passes.model.inputs(batch)).logits)


def _with_chunks(passes: Passes, batch: TokenBatch, own_loss: Tensor) -> Passes | str:
    """Return `passes` with the chunked loss turned on, or the reason why a chunked loss would not be exact."""
    model, head = passes.model, passes.model.module.get_output_embeddings()
    if type(active_layer(head)) is not nn.Linear:
        return "its output head is not a plain linear layer"
    # The transform is recorded on one batch and tested on another, so that it cannot depend on a batch unnoticed.
    transform = record_logit_transform(
        model.module, head, model.inputs(passes.collate([passes.task.encoder.probe_row(3)]))
    )
    if transform is None:
        return "what the model does after its output head cannot be done in chunks"
    chunked, targets = passes.with_paths(replace(model.paths, logit_transform=transform)), model.supervision(batch)
    # Both passes run the model's body on the same batch, so only the head's rounding can differ.
    expected = Probe(lambda: targets.loss(_learnt_logits(passes, batch)), own_loss, jittered_module=head)
    found = Probe(lambda: chunked.loss(batch).to(own_loss.device), jittered_module=head)
    if not passes.comparison.agree(found, expected, lambda one, own: bool(abs(one - own) <= _LOSS_TOLERANCE * own)):
        return "the chunked loss differs from the model's own"
    return chunked
