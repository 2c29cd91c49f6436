"""The general flags that the tasks on language models accept, and other tasks refuse."""

from typing import ClassVar

from ds_toolkit.config.task_flags import TaskFlags


class LanguageModelFlags(TaskFlags):
    """The flags of every task that generates text."""

    accepts: ClassVar[tuple[str, ...]] = (
        *("max_target_length", "source_lang", "target_lang", "chat_template", "sample_prompt", "sample_every"),
        *("predict_with_generate", "generation_max_length", "generation_num_beams", "generation_config"),
    )


class DecoderFlags(LanguageModelFlags):
    """The flags of the tasks that generate text with a decoder."""

    accepts: ClassVar[tuple[str, ...]] = (
        *LanguageModelFlags.accepts,
        *("apply_chat_template", "system_prompt", "chat_template_kwargs", "share_prefixes"),
    )
