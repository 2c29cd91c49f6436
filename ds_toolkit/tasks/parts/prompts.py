"""What the tasks that sample their rows have in common: their flags, and the encoder of their prompts."""

from dataclasses import replace

from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import IGNORED, Example, Prompted, RowSchema
from ds_toolkit.data.fields import Fields
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.prompts import prompt_schema
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.encoder import USUAL_LENGTH

_USUAL_COMPLETION_LENGTH = 512


class SamplingFlags(TaskFlags):
    """The flags that say how a task samples completions from the model."""

    max_completion_length: int | None = flag(
        None, "the most tokens in a completion (default: 512)", CHECKED, at_least=1
    )
    top_p: float = flag(1.0, "sample from the likeliest tokens whose probabilities add up to this", CHECKED)
    ds3_gather_for_generation: bool | None = flag(
        None, "ZeRO-3: gather the whole model once for a step's sampling (default: on if memory allows)"
    )
    num_completions_to_print: int = flag(2, "completions to show with each logged step", at_least=0)


def with_sampling_defaults(settings: Settings, task: str, position_limit: int | None) -> Settings:
    """Refuse flags that a task which samples cannot honour, and fill in the length of a completion."""
    if not (settings.value("temperature") and 0 < settings.value("top_p") <= 1):
        raise UserError(
            f"{task} samples, at a --temperature above 0 and a --top_p above 0 and at most 1. Correct that."
        )
    if settings.long_rows == "cut" and "long_rows" in settings.given:
        raise UserError(f"A prompt that is cut asks something else, so {task} leaves long ones out. Drop --long_rows.")
    room = (settings.max_length or position_limit or 2 * _USUAL_COMPLETION_LENGTH) // 2
    length = settings.value("max_completion_length") or min(_USUAL_COMPLETION_LENGTH, room)
    if settings.long_rows == "cut" or settings.max_length:
        settings = replace(settings, long_rows="drop")
    return settings.updated({"max_completion_length": length})


class PromptEncoder(DecoderEncoder):
    """Tokenises the prompts for which completions are sampled.

    Each tokenised row also keeps the original columns from the data file, because reward functions read them.
    """

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        super().__init__(source, settings)
        self.completion_length = self.length_of("max_completion_length", 0)
        self.limit_rows(self.max_length)

    def limit_rows(self, length: int) -> None:
        """Allow a prompt and its completion no more than `length` tokens."""
        self.max_length = min(self.max_length, length)
        self.max_prompt_length = self.max_length - self.completion_length
        if self.max_prompt_length < 1:
            raise UserError(
                f"--max_completion_length takes all {self.max_length} tokens of a row, and leaves no prompt. Lower it, "
                "or raise --max_length."
            )

    @property
    def usual_length(self) -> int:
        return self.settings.max_length or min(self.max_length, USUAL_LENGTH + self.completion_length)

    def identity(self) -> object:
        return super().identity(), self.max_prompt_length

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return self.adopt(prompt_schema(fields, self.prompting.with_prompt_column(fields), source))

    def encode(self, example: Example) -> Row:
        prompt, record = (example.prompt, example.record) if isinstance(example, Prompted) else (example, None)
        sequence = self.sequences.of(prompt)[-1]
        size = len(sequence.encoded.tokens)
        row = self.sequences.cut(sequence, size) | {"labels": [IGNORED] * size, "record": record}
        return row | {"items": 1, "learnt": 0, "tokens_cut": max(0, size - self.max_prompt_length)}
