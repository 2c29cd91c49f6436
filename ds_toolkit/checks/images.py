"""The start-up check of a run with images: a row in a batch must equal a direct call of the processor and the model."""

from operator import itemgetter

import torch

from ds_toolkit.batching.batches import TokenBatch
from ds_toolkit.checks.packing import without_packing
from ds_toolkit.checks.passes import Passes
from ds_toolkit.checks.probe import Probe
from ds_toolkit.data.images import made_up
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.packing import packing_failure_reason
from ds_toolkit.tokenize.images import BLANK_SIZE, ImageEncoder

_TEXT = " one two three"


def check_images(passes: Passes, images: ImageEncoder) -> Passes:
    """Turn off packing and shared prefixes unless they are exact for a row with an image.

    Refuse the model if even padding changes such a row's result.
    """
    direct = dict(images.call([[made_up(*BLANK_SIZE)]], _TEXT))
    tokens, start = direct["input_ids"][0].tolist(), images.blank_row["source_size"]
    pixels = images.pixels_in(direct)
    direct = {name: tensor for name, tensor in direct.items() if name not in pixels.arrays}
    row = images.dummy_row(BLANK_SIZE, tokens[start:]) | {"input_ids": tokens}
    nothing, encoder = torch.zeros(0, dtype=torch.long), passes.task.encoder
    batch = TokenBatch(inputs=direct, pixels=pixels, positions=nothing, targets=nothing)
    expected = Probe(lambda: passes.head_states(batch)[0])
    # Longer than the row, so that the row is padded.
    lead = encoder.probe_row(len(tokens) + 3)

    def states(*rows: Row) -> Probe:
        return Probe(lambda: passes.head_states(passes.collate([*rows])))

    def differs(found: Probe, place: tuple[int, slice], first_token: int = 0) -> bool:
        """Whether the `found` states at `place` differ from the image row's expected states from `first_token` on."""
        own = expected.part(itemgetter(slice(first_token, None)))
        return not passes.comparison.agree(found.part(itemgetter(place)), own)

    if passes.model.paths.packs and images.type_names:
        passes = without_packing(passes, "the model gives an image's tokens positions or a mask of their own")
    if passes.model.paths.packs:
        branch = row | {"shared": start} if passes.model.paths.shares(training=False) else None
        other = row | {"input_ids": [*tokens[:start], *encoder.probe_tokens(len(tokens) - start, seed=5)]}
        found = states(lead, row, other | {"shared": start}, branch) if branch else states(lead, row)
        try:
            found.outputs()
        except Exception as error:
            if not (reason := packing_failure_reason(error)):
                raise
            passes = without_packing(passes, reason)
        else:
            if differs(found, (0, slice(lead["source_size"], lead["source_size"] + len(tokens)))):
                passes = without_packing(passes, "a packed row with an image would not get its own result")
            elif branch and differs(found, (0, slice(start - len(tokens), None)), start):
                passes = passes.with_reason(
                    "shared_prefixes", "a row would not get its own result after a shared image"
                )
    if not passes.model.paths.packs and differs(states(lead, row), (1, slice(len(tokens)))):
        raise UserError(
            "This model gives a row with an image another result beside other rows or padding than alone, so training "
            "would depend on the strategy. Use another model, or try --attn_implementation eager."
        )
    return passes
