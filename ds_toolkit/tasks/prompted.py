"""What the tasks share that make prompts of rows: the model remembers how, and is given them the same way later."""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.prompt_format import PromptFormat
from ds_toolkit.tasks.text import TextTask


class PromptedTask(TextTask):
    """A task that stores its `PromptFormat` in training, and follows the stored one otherwise."""

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self.stored_format = PromptFormat() if settings.do_train else PromptFormat.stored_in(source)

    def identity(self) -> object:
        return super().identity(), self.stored_format.asks

    def review(self, rows: Rows, split: str) -> None:
        if split == "train" and self.source.tokenizer is not None:
            PromptFormat.of_training(rows, self.settings).store_in(self.tokenizer)

    def naming_prompt(self, fields: Fields) -> Settings:
        """The settings with the column that held the prompts in training, for rows whose answers have fixed names."""
        named = self.stored_format.naming_columns(self.settings, fields, needs_targets=False)
        return replace(self.settings, source_column=named.source_column)
