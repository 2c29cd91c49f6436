"""A generated text, together with the reason why it ended."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify

# The names that model servers use. "stop" is an end token or a stop string, and "length" the limit on new tokens.
FinishReason = Literal["stop", "length"]


class Generated(NamedTuple):
    """One output of a model."""

    text: str
    finish_reason: FinishReason

    @classmethod
    def of(
        cls, tokens: list[int], ends: list[int], config: Any, model_config: Any, decode: Callable[[list[int]], str]
    ) -> "Generated":
        """Decode a sequence's new tokens. `config` is the search's generation config, `model_config` the model's."""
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
