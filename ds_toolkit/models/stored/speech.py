"""Read what a Whisper model stores beside its weights: its feature extractor and its generation config."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from transformers import GenerationConfig, WhisperFeatureExtractor

from ds_toolkit.models.stored.files import find_file

# Whisper's encoder has this many positions for each second of audio.
POSITIONS_PER_SECOND = 50
# A folder or a hub name, with the revision to read.
Location = tuple[str, str | None]


@dataclass(frozen=True)
class SpeechRecipe:
    """How a Whisper model turns audio into features, and how it starts and restricts a transcript."""

    extractor: Any
    generation: Any

    @classmethod
    def stored_in(cls, locations: list[Location], config: Any) -> Self:
        """Read each of the two files from the first of the `locations` that has it.

        A model that was saved without them gets the settings that follow from its config.
        """

        def read(kind: Any, files: Iterable[str]) -> Any:
            having = (at for at in locations if any(find_file(at[0], file, at[1]) for file in files))
            return next((kind.from_pretrained(name, revision=revision) for name, revision in having), None)

        seconds = config.max_source_positions // POSITIONS_PER_SECOND
        return cls(
            read(WhisperFeatureExtractor, ("preprocessor_config.json", "processor_config.json"))
            or WhisperFeatureExtractor(feature_size=config.num_mel_bins, chunk_length=seconds),
            read(GenerationConfig, ("generation_config.json",)) or GenerationConfig.from_model_config(config),
        )
