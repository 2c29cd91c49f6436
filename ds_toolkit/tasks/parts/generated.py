"""Defines `Generated`, which holds a generated text and the reason why its generation stopped."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify

# The names that model servers use. "stop" is an end token or a stop string, and "length" the limit on new tokens.
FinishReason = Literal["stop", "length"]


class Generated(NamedTuple):
    """One generated text, and whether it stopped by itself ("stop") or at the limit on new tokens ("length")."""

    text: str
    finish_reason: FinishReason

    @classmethod
    def of(
        cls, tokens: list[int], ends: list[int], config: Any, model_config: Any, decode: Callable[[list[int]], str]
    ) -> "Generated":
        """Decode newly generated `tokens` up to the first end token in `ends`, and work out why generation stopped.

        `config` is the generation config that was used, and `model_config` is the model's default generation config.
        """
        kept = list(takewhile(lambda token: token not in ends, tokens))
        text, room = decode(kept), config.max_new_tokens
        if config.forced_eos_token_id is not None or model_config.forced_eos_token_id is not None:
            # Models such as BART are forced to write an end token at the limit, even if they have not finished.
            room -= 1
        stops = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        is_cut = len(kept) >= room and not any(stop in text for stop in stops)
        return cls(text, "length" if is_cut else "stop")


def note_unfinished(predictions: Sequence[Any]) -> None:
    """Tell the user how many predictions were cut off by the limit on new tokens."""
    if count := sum(isinstance(output, Generated) and output.finish_reason == "length" for output in predictions):
        notify(
            f"The limit on new tokens cut off {count:,} of {words.counted(len(predictions), 'prediction')}. For "
            "longer ones, raise --generation_max_length."
        )
