"""The checks at start-up of a run with images: each layout of a row must equal a direct call of processor and model."""

from operator import itemgetter
from typing import TYPE_CHECKING

import torch

from ds_toolkit.checks.probe import Probe
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.images import made_up
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError
from ds_toolkit.ops.attention.packing import known_lack
from ds_toolkit.tokenize.images import BLANK_SIZE

if TYPE_CHECKING:
    from ds_toolkit.tasks.causal_lm import CausalLM

_TEXT = " one two three"


def verify_images(task: "CausalLM") -> None:
    """Keep packing and shared prefixes only if they are exact with an image. Refuse a model where padding is not."""
    images = task.images
    assert images
    direct = dict(images.call([[made_up(*BLANK_SIZE)]], _TEXT))
    tokens, start = direct["input_ids"][0].tolist(), images.blank_row["source_size"]
    pixels = images.pixels_in(direct)
    direct = {name: each for name, each in direct.items() if name not in pixels.arrays}
    row = images.made_up_row(BLANK_SIZE, tokens[start:]) | {"input_ids": tokens}
    expected = Probe(lambda: task.head_states(task.batch(direct, torch.tensor([IGNORED]), pixels=pixels))[0])
    # Longer than the row, so that the row is padded.
    lead = task.probe_row(len(tokens) + 3)

    def states(*rows: Row) -> Probe:
        return Probe(lambda: task.head_states(task.collate_plain([*rows])))

    def differs(found: Probe, place: tuple[int, slice], first_token: int = 0) -> bool:
        """Whether the states at this place are not those of the row from its `first_token` on."""
        own = expected.part(itemgetter(slice(first_token, None)))
        return not task.comparison.agree(found.part(itemgetter(place)), own)

    if task.packs and images.type_names:
        task.set_packing("the model gives an image's tokens positions or a mask of their own")
    if task.packs:
        branch = row | {"shared": start} if task.shares(training=False) else None
        other = row | {"input_ids": [*tokens[:start], *task.probe_tokens(len(tokens) - start, seed=5)]}
        found = states(lead, row, other | {"shared": start}, branch) if branch else states(lead, row)
        try:
            found.outputs()
        except Exception as error:
            if not (obstacle := known_lack(error)):
                raise
            task.set_packing(obstacle)
        else:
            if differs(found, (0, slice(lead["source_size"], lead["source_size"] + len(tokens)))):
                task.set_packing("a packed row with an image would not get its own result")
            elif branch and differs(found, (0, slice(start - len(tokens), None)), start):
                task.obstacles["shared_prefixes"] = "a row would not get its own result after a shared image"
    if not task.packs and differs(states(lead, row), (1, slice(len(tokens)))):
        raise UserError(
            "This model gives a row with an image another result beside other rows or padding than alone, so training "
            "would depend on the strategy. Use another model, or try --attn_implementation eager."
        )
