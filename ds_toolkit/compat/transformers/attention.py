"""Use the private parts of transformers' attention and masks, for rows that are concatenated without padding."""

import sys
from contextlib import AbstractContextManager
from operator import attrgetter, methodcaller
from typing import Any
from unittest.mock import patch

from transformers import masking_utils

from ds_toolkit.compat.patching import patch_for_good, patched

# The name of the attention function that a model uses, such as "sdpa". Only the setter is public.
attention_implementation = attrgetter("config._attn_implementation")
# Whether a model's layers look their attention function up by name, so that a registered function can replace it.
can_switch_attention = methodcaller("_can_set_attn_implementation")


def switch_attention(model: Any, old: str, new: str) -> None:
    """Switch a model from the attention function named `old` to the one named `new`."""
    model.set_attn_implementation(new)
    if model.config.is_encoder_decoder:
        # T5's encoder and decoder have copies of the config, which `set_attn_implementation` does not update.
        for stack in (model.get_encoder(), model.get_decoder()):
            if hasattr(stack, "config") and attention_implementation(stack) == old:
                patch_for_good(stack.config, "_attn_implementation", new)


def eager_attention(layer: Any, *arguments: Any, **options: Any) -> Any:
    """Call the layer's eager attention. It has no entry in transformers' registry: each source file defines its own."""
    return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)


def with_key_value_groups(layer: Any, groups: int) -> AbstractContextManager[Any]:
    """Temporarily set an attention layer's `num_key_value_groups`, the number of query heads that share each key head.

    transformers' SDPA function reads this attribute. Some layers without grouped-query attention lack the attribute, so
    it is created if necessary.
    """
    return patch.object(layer, "num_key_value_groups", groups, create=True)


def without_search_for_rows() -> AbstractContextManager[Any]:
    """Stop transformers from searching `position_ids` for packed rows, because the search waits for the GPU.

    Inside the `with` block, transformers therefore builds its mask functions as if the input were a single row.
    """
    return patched(masking_utils, "find_packed_sequence_indices", lambda _positions: None)
