"""What the tasks share that make prompts of rows: the model remembers how, and is given them the same way later."""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.text import TextTask
from ds_toolkit.tokenize.prompt_format import PromptFormat, restore_training_template


class PromptedTask(TextTask):
    """A task that follows the model's `PromptFormat` unless flags replace it, and stores its own in training."""

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        self.stored_format = PromptFormat.stored_in(source)
        restore_training_template(source.tokenizer)
        settings = self.stored_format.applied_to(settings)
        if settings.apply_chat_template is None and "apply_chat_template" in self.flags_class.accepts:
            has_template = bool(getattr(source.tokenizer, "chat_template", None))
            settings = replace(settings, apply_chat_template=has_template or bool(settings.system_prompt))
        super().__init__(source, settings)

    def identity(self) -> object:
        return super().identity(), self.stored_format.prompt_kind

    def review(self, rows: Rows, split: str) -> None:
        if split == "train" and self.source.tokenizer is not None:
            is_decoder = not self.source.config.is_encoder_decoder
            self.stored_format.after_training(rows, self.settings, is_decoder).store_in(self.tokenizer)

    def naming_prompt(self, fields: Fields) -> Settings:
        """The settings with the column that held the prompts in training, for rows whose answers have fixed names."""
        named = self.stored_format.naming_columns(self.settings, fields, needs_targets=False)
        return replace(self.settings, source_column=named.source_column)
