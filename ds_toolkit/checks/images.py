"""The start-up check for training with images.

A row with an image must get the same outputs in the toolkit's batches as from a direct call of the model.
"""

from operator import itemgetter

import torch

from ds_toolkit.batching.batches import TokenBatch
from ds_toolkit.checks.comparison import Probe
from ds_toolkit.checks.packing import without_packing
from ds_toolkit.checks.runner import ProbeRunner
from ds_toolkit.data.images import made_up
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.packing import packing_failure_reason
from ds_toolkit.tokenize.images import BLANK_SIZE, ImageEncoder

_TEXT = " one two three"


def check_images(runner: ProbeRunner, images: ImageEncoder) -> ProbeRunner:
    """Turn off packing or prefix sharing if it changes the model's outputs for a row with an image.

    Refuse the model if even an ordinary padded batch changes those outputs.
    """
    direct = dict(images.call([[made_up(*BLANK_SIZE)]], _TEXT))
    tokens, start = direct["input_ids"][0].tolist(), images.blank_row["source_size"]
    pixels = images.pixels_in(direct)
    direct = {name: tensor for name, tensor in direct.items() if name not in pixels.arrays}
    row = images.dummy_row(BLANK_SIZE, tokens[start:]) | {"input_ids": tokens}
    nothing, encoder = torch.zeros(0, dtype=torch.long), runner.task.encoder
    batch = TokenBatch(inputs=direct, pixels=pixels, positions=nothing, targets=nothing)
    expected = Probe(lambda: runner.head_states(batch)[0])
    # Longer than the row, so that the row is padded.
    lead = encoder.probe_row(len(tokens) + 3)

    def states(*rows: Row) -> Probe:
        return Probe(lambda: runner.head_states(runner.collate([*rows])))

    def differs(found: Probe, index: tuple[int, slice], first_token: int = 0) -> bool:
        """Whether the row with the image gets different hidden states in a batch than when it runs alone.

        `found` gives the whole batch's states, and `index` selects the row's tokens from them. The row's tokens before
        `first_token` are not compared.
        """
        own = expected.part(itemgetter(slice(first_token, None)))
        return not runner.comparison.agree(found.part(itemgetter(index)), own)

    if runner.model.paths.packs and images.type_names:
        runner = without_packing(runner, "the model gives an image's tokens positions or a mask of their own")
    if runner.model.paths.packs:
        branch = row | {"shared": start} if runner.model.paths.shares(training=False) else None
        other = row | {"input_ids": [*tokens[:start], *encoder.probe_tokens(len(tokens) - start, seed=5)]}
        found = states(lead, row, other | {"shared": start}, branch) if branch else states(lead, row)
        try:
            found.outputs()
        except Exception as error:
            if not (reason := packing_failure_reason(error)):
                raise
            runner = without_packing(runner, reason)
        else:
            if differs(found, (0, slice(lead["source_size"], lead["source_size"] + len(tokens)))):
                runner = without_packing(runner, "a packed row with an image would not get its own result")
            elif branch and differs(found, (0, slice(start - len(tokens), None)), start):
                runner = runner.with_reason(
                    "shared_prefixes", "a row would not get its own result after a shared image"
                )
    if not runner.model.paths.packs and differs(states(lead, row), (1, slice(len(tokens)))):
        raise UserError(
            "This model gives a row with an image another result beside other rows or padding than alone, so training "
            "would depend on the strategy. Use another model, or try --attn_implementation eager."
        )
    return runner
