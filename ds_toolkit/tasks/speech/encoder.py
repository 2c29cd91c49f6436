"""Validates each row's clip, and tokenises its transcript behind the tokens with which Whisper starts one."""

import math
from typing import Any, Literal

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ds_toolkit.config.facts import CHECKED, PATH, TOKENS, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.audio import inspect_clip
from ds_toolkit.data.examples import IGNORED, Example, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.spoken import LANGUAGE, Spoken, spoken_schema
from ds_toolkit.data.survey import typical_rows
from ds_toolkit.errors import UserError, require_extra, suggestion
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.speech import POSITIONS_PER_SECOND
from ds_toolkit.tokenize.encoder import LEARNT, Encoder
from ds_toolkit.utils.files import expanded

# The vocabulary of the models for English alone, such as whisper-tiny.en.
_ENGLISH_VOCABULARY = 51_864


class SpeechFlags(TaskFlags, task="speech_recognition"):
    """The flags of --task speech_recognition."""

    accepts = ("generation_num_beams", "max_target_length")

    language: str | None = flag(
        None,
        "the language that is spoken, such as en or french (default: each row's, or the model's)",
        CHECKED | TOKENS,
    )
    speech_task: Literal["transcribe", "translate"] | None = flag(
        None, "whether the texts are transcripts or English translations (default: the model's)", CHECKED | TOKENS
    )
    audio_folder: str | None = flag(None, "the folder that audio paths start from (default: the data file's)", PATH)


class SpeechEncoder(Encoder):
    """Makes a row of a clip and its transcript.

    The row's `input_ids` are the decoder's inputs, of which the first `prompt_size` come before the transcript. Its
    `source_size` is the length of the model's window, to which every clip is padded.
    """

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None) -> None:
        super().__init__(source, settings.with_defaults({"long_rows": "drop"}), Head.SPEECH)
        for module in ("soundfile", "soxr", "jiwer"):
            require_extra(module, "speech")
        assert source.speech
        config, flags = source.config, SpeechFlags.of(settings)
        self.extractor, self.generation, self.flags = source.speech.extractor, source.speech.generation, flags
        self.max_length = config.max_source_positions
        self.seconds = self.max_length / POSITIONS_PER_SECOND
        self.max_target_length = self.length_of("max_target_length", *[config.max_target_positions] * 2)
        if settings.max_length or self.settings.long_rows != "drop":
            name = "max_length" if settings.max_length else f"long_rows {settings.long_rows}"
            raise UserError(f"A clip that was cut would not match its transcript, so --{name} is refused. Drop it.")
        self.is_multilingual = getattr(self.generation, "is_multilingual", config.vocab_size != _ENGLISH_VOCABULARY)
        self.speech_task = flags.speech_task or getattr(self.generation, "task", None) or "transcribe"
        if not self.is_multilingual and self.speech_task != "transcribe":
            raise UserError("This model knows only English, and cannot translate. Use one without .en in its name.")
        stored = getattr(self.generation, "language", None)
        if training and any(LANGUAGE in row for row in typical_rows({"train": training})):
            # The model learns several languages, so it must not be saved with one.
            stored = None
        try:
            self.language = self._code_of(flags.language or stored)
        except BadRowError as problem:
            raise UserError(f"--language: {problem}.") from None

    def _code_of(self, language: str | None) -> str | None:
        """Return Whisper's code of a language that is given by its name, its code or a locale such as pt-BR."""
        if language is None:
            return None
        name = language.strip().lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code != "en" and not self.is_multilingual:
            raise BadRowError(f"this model knows only English, not {language!r}. Use one without .en in its name")
        if code not in LANGUAGES or (self.source.tokenizer and self._id_of(code) is None):
            hint = suggestion(name, TO_LANGUAGE_CODE)
            raise BadRowError(f"the model has no token for {language!r}.{hint} Name the closest language that it has")
        return code

    def _id_of(self, name: str) -> Any:
        token = self.tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        return None if token == self.tokenizer.unk_token_id else token

    def start_of(self, language: str | None) -> list[int]:
        """Return the tokens that start a transcript, as in `generate`. An unknown language becomes `IGNORED`."""
        asked = [self._id_of(language) if language else IGNORED, self._id_of(self.speech_task)]
        start = self.source.config.decoder_start_token_id
        return [start, *(asked if self.is_multilingual else ()), self._id_of("notimestamps")]

    def language_tokens(self) -> list[int]:
        return [token for token in map(self._id_of, LANGUAGES) if token is not None]

    def adapt_generation(self, config: Any) -> None:
        config.forced_decoder_ids, config.return_timestamps = None, False
        if self.is_multilingual and self.source.tokenizer:
            config.language, config.task = self.language, self.speech_task

    def facts(self) -> dict[str, str]:
        language = LANGUAGES[self.language].title() if self.language else "each row's language"
        spoken = language if self.is_multilingual else "English"
        return {"speech": f"{self.speech_task} {spoken}, up to {self.seconds:g} seconds a clip"}

    def identity(self) -> object:
        return super().identity(), self.language, self.speech_task, self.generation.begin_suppress_tokens

    def length_remedy(self) -> str:
        limits = f"{self.seconds:g} seconds, and writes {self.max_target_length} tokens"
        return f"The model hears {limits}. To keep such clips, split them and their transcripts at pauses"

    def why_unlearnt(self, is_cut: bool) -> str:
        return f"the rows are too long. {self.length_remedy()}."

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        folder = expanded(self.flags.audio_folder).absolute() if self.flags.audio_folder else None
        schema = spoken_schema(fields, self.settings, source, split, folder)
        if self.is_multilingual and split != "test" and not (self.language or LANGUAGE in by_plain_name(fields)):
            raise UserError(
                f"The model must be told which language is spoken in {source}. Add a flag such as --language en, or a "
                "column `language`."
            )
        return schema

    def encode(self, example: Example) -> Row:
        """Encode a test row, whose language may be left for the model to detect."""
        assert isinstance(example, Spoken)
        clip = inspect_clip(example.path, self.seconds)
        start = self.start_of((None if self.flags.language else self._code_of(example.language)) or self.language)
        tokens = start + (self._tokens_of(example.target) if example.target else [])
        excess = max(0, math.ceil(clip["seconds"] * POSITIONS_PER_SECOND) - self.max_length)
        labels = [*tokens[1:], self.tokenizer.eos_token_id][: self.max_target_length]
        cut = excess + len(tokens) - len(labels)
        return Row(
            input_ids=tokens[: len(labels)],
            labels=labels,
            clips=[clip],
            source_size=self.max_length,
            target_size=len(labels),
            items=len(labels) if example.target and IGNORED not in start and not cut else 0,
            prompt_size=len(start),
            reference=example.target,
            tokens_cut=cut,
        )

    def encode_all(self, example: Example) -> list[Row]:
        if IGNORED in (row := self.encode(example))["input_ids"]:
            raise BadRowError(f"{LANGUAGE!r} is empty. Fill it in, or give --language")
        return [row]

    def _tokens_of(self, text: str) -> list[int]:
        """Tokenise a transcript as Whisper writes one: after a space, unless that space would be a token by itself.

        Generation never begins with that token, so the model could not reproduce such a row.
        """
        spaced, plain = (
            self.tokenizer(form, add_special_tokens=False, verbose=False)["input_ids"] for form in (f" {text}", text)
        )
        tokens: list[int] = plain if spaced[0] in (self.generation.begin_suppress_tokens or ()) else spaced
        if control := [
            token for token in tokens if self.tokenizer.eos_token_id <= token < self.source.model_vocabulary
        ]:
            spelling = self.tokenizer.convert_ids_to_tokens(control[0])
            raise BadRowError(f"its transcript has the control token {spelling}. Give the spoken words alone")
        return tokens

    def spell(self, tokens: list[int], **options: Any) -> str:
        # Whisper's tokenizer asks for a clean-up of spaces, which transformers then skips with a warning.
        return super().spell(tokens, clean_up_tokenization_spaces=False, **options)

    def show(self, row: Row) -> str:
        (clip,), tokens = row["clips"], [row["input_ids"][0], *row["labels"]]
        spelt = (
            self.spell(tokens[:1]) + LEARNT.format(self.spell(tokens[1:]))
            if row["items"]
            else self.spell(row["input_ids"])
        )
        return f"{clip['path']} ({clip['seconds']:.1f} s)\n{spelt}"

    def probe_row(self, length: int) -> Row:
        return self.traced_row(self.max_length, min(length, self.max_target_length))

    def traced_row(self, source_size: int, target_size: int) -> Row:
        tokens = self.probe_tokens(target_size + 1, seed=target_size)
        return Row(
            input_ids=tokens[:-1],
            labels=tokens[1:],
            source_size=self.max_length,
            target_size=target_size,
            items=0,
            prompt_size=1,
            reference=None,
        )
