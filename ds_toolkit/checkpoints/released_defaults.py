"""Supply the defaults that the data flags, such as --max_length, had in releases up to commit ed0f5b4.

Those releases did not store their data flags, so resuming their training runs or `generate` jobs needs these values.
"""

import math
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.prompt_format import PromptFormat

_DECODER_LENGTHS = {
    **dict.fromkeys(("causal_lm", "distillation", "grpo"), 2048),
    **dict.fromkeys(("dpo", "simpo", "orpo", "kto", "reward"), 1024),
}
_SOURCE_LENGTH, _TARGET_LENGTH, _COMPLETION_LENGTH = 512, 256, 512


def released_defaults(settings: Settings, source: ModelSource, task: str | None = None) -> dict[str, Any]:
    """Return the defaults that earlier releases used for the data flags whose defaults are different today.

    The result is meant for `Settings.with_defaults`. `task` is the name of a training run's task, or None for
    `generate`.
    """
    limit, defaults = source.position_limit, dict[str, Any]()

    def within_positions(length: int) -> int:
        return min(length, limit or length)

    if task == "seq2seq" or (task is None and source.config.is_encoder_decoder):
        defaults = {"max_length": limit or _SOURCE_LENGTH, "max_target_length": within_positions(_TARGET_LENGTH)}
    elif task is None:
        if not PromptFormat.stored_in(source).prompt_kind:
            defaults = {"apply_chat_template": bool(settings.system_prompt)}
    elif task in ("classification", "embedding"):
        # Those releases truncated rows to the same length as at inference. Their default of 512 applied only if the
        # position limit or the tokenizer was unknown.
        stored = source.sentence and source.sentence.encoder_settings.get("max_seq_length")
        usable = getattr(source.tokenizer, "model_max_length", limit) or math.inf
        if not stored and not (limit and source.tokenizer) and usable > _SOURCE_LENGTH:
            defaults = {"max_length": _SOURCE_LENGTH}
    elif task in _DECODER_LENGTHS:
        completion = (settings.value("max_completion_length") or _COMPLETION_LENGTH) if task == "grpo" else 0
        length = within_positions(_DECODER_LENGTHS[task] + completion)
        defaults = {"apply_chat_template": bool(settings.system_prompt), "max_length": length}
        if settings.predict_with_generate:
            defaults["generation_max_length"] = min(_TARGET_LENGTH, limit // 2 if limit else _TARGET_LENGTH)
    return defaults | {"long_rows": "cut"}
