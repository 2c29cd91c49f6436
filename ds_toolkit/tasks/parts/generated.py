"""A generated text, with why it ended."""

import logging
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ds_toolkit.utils import words

logger = logging.getLogger(__name__)

# As model servers name them: an end token or a stop string, or else the limit on new tokens.
FinishReason = Literal["stop", "length"]


class Generated(NamedTuple):
    """One output of a model."""

    text: str
    finish_reason: FinishReason

    @classmethod
    def of(
        cls, tokens: list[int], ends: list[int], config: Any, model_config: Any, decode: Callable[[list[int]], str]
    ) -> "Generated":
        """Read a sequence's new tokens. `config` is that of the search, which falls back on the model's own."""
        kept = list(takewhile(lambda token: token not in ends, tokens))
        text, room = decode(kept), config.max_new_tokens
        if config.forced_eos_token_id is not None or model_config.forced_eos_token_id is not None:
            # BART and its like are made to write an end token in the last place, whether they have finished or not.
            room -= 1
        stops = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        is_cut = len(kept) >= room and not any(stop in text for stop in stops)
        return cls(text, "length" if is_cut else "stop")


def note_unfinished(predictions: Sequence[Any]) -> None:
    """Count the predictions that reached the limit on new tokens, if any did."""
    if count := sum(isinstance(each, Generated) and each.finish_reason == "length" for each in predictions):
        logger.info(
            f"The limit on new tokens cut off {count:,} of {words.counted(len(predictions), 'prediction')}. For "
            "longer ones, raise --generation_max_length."
        )
