"""Images as a model's own processor gives them: as tokens in a row, and as pixels when the row's step comes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.images import RowImage, inspected, made_up, pixels_of
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError, first_line

# Small, and not square, which would hide a mix-up of rows and columns.
BLANK_SIZE = (64, 32)
_OF_THE_TEXT = ("input_ids", "attention_mask", "text_replacement_offsets")


@dataclass(frozen=True)
class Pixels:
    """What a processor makes of a batch's images. As arrays, they reach the device only when their pass begins."""

    arrays: dict[str, NDArray[Any]]

    def on(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(each) for name, each in self.arrays.items()}
        return {
            name: each.to(device, dtype if each.is_floating_point() else None, copy=True)
            for name, each in tensors.items()
        }


class Spelt(NamedTuple):
    """An image, and the text that takes the place of its placeholder."""

    image: RowImage
    text: str


class ImageEncoder:
    """Runs a processor. Tokens depend on an image's size alone, so rows are tokenised without its pixels."""

    def __init__(self, processor: Any, max_pixels: int | None) -> None:
        self.processor, self.max_pixels, self.tokenizer = processor, max_pixels, processor.tokenizer
        self.placeholder = str(getattr(processor, "image_token", None) or "")
        self._of_sizes = lru_cache(4096)(self._spell)
        self._added = set(self.tokenizer.added_tokens_decoder)
        try:
            probe = (
                self.call([[made_up(*BLANK_SIZE)]], return_text_replacement_offsets=True) if self.placeholder else {}
            )
        except ValueError as error:
            raise UserError(f"The model's processor takes no image: {first_line(error)}. Check its files.") from error
        if not any(probe.get("text_replacement_offsets", ())):
            raise self._refusal("it does not say which tokens stand for an image")
        # The tokens in whose place the model puts an image's features.
        self.feature_tokens = [token for token in processor.image_token_ids if token is not None]
        tokens = probe["input_ids"]
        by_token = {name: each for name, each in probe.items() if getattr(each, "shape", ())[:2] == tokens.shape}
        # Such as `token_type_ids`, by which a model gives an image's tokens positions or a mask of their own.
        self.type_names = sorted(by_token.keys() - {*_OF_THE_TEXT})
        if unknown := [name for name, each in self.token_types(tokens).items() if not each.equal(probe[name].long())]:
            raise self._refusal(f"its {unknown[0]} say more than which tokens are an image's")

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{type(self.processor).__name__} cannot be used for images: {reason}. Use another model.")

    def call(self, by_row: Sequence[Sequence[RowImage]], text: str = "", **options: Any) -> Any:
        """What the processor makes of each row's images, and of a text after them."""
        texts = [self.placeholder * len(images) + text for images in by_row]
        pixels = [[*map(pixels_of, images)] for images in by_row]
        # Several texts may differ in length, and are of no use then.
        options |= {"return_tensors": "pt"} if len(texts) == 1 else {"images_kwargs": {"return_tensors": "pt"}}
        return self.processor(text=texts, images=pixels, add_special_tokens=False, **options)

    def spelt(self, paths: Sequence[str]) -> list[Spelt]:
        """Check a row's images, and find their texts."""
        return self._spelt([inspected(path, self.max_pixels) for path in paths]) if paths else []

    def _spelt(self, images: list[RowImage]) -> list[Spelt]:
        found = self._of_sizes(tuple((each["width"], each["height"]) for each in images))
        return [Spelt(image | {"values": values}, text) for image, (text, values) in zip(images, found, strict=True)]

    def _spell(self, sizes: tuple[tuple[int, int], ...]) -> list[tuple[str, int]]:
        try:
            output = self.call([[made_up(*size) for size in sizes]], return_text_replacement_offsets=True)
        except ValueError as error:
            raise BadRowError(f"the processor refuses an image ({first_line(error)}). Resize or remove it") from None
        texts = [each["replacement"] for each in output["text_replacement_offsets"][0]]
        values = sum(each.size for each in self.pixels_in(output).arrays.values() if each.dtype.kind == "f")
        return [(text, values * len(text) // len("".join(texts))) for text in texts]

    def located(self, image: RowImage, tokens: list[int], places: list[int]) -> RowImage:
        """The image with its tokens, from those that its text touches. Plain ones at the ends may have merged."""
        own = [at for at in places if tokens[at] in self._added]
        return image | {"start": own[0], "end": own[-1] + 1}

    def require_placed(self, tokens: list[int], images: Sequence[RowImage]) -> None:
        is_stray = np.isin(tokens, self.feature_tokens)
        for image in images:
            is_stray[image["start"] : image["end"]] = False
        if is_stray.any():
            name = self.tokenizer.convert_ids_to_tokens(tokens[is_stray.argmax()])
            raise BadRowError(f"its text has {name}, which the model takes for a part of an image. Remove that")

    def made_up_row(self, size: tuple[int, int], after: Sequence[int] = ()) -> Row:
        """A row of one made-up image and these tokens, from which nothing is learnt."""
        ((image, text),) = self._spelt([made_up(*size)])
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        images, count = [self.located(image, tokens, [*range(len(tokens))])], len(tokens) + len(after)
        sizes = Row(
            input_ids=[*tokens, *after],
            labels=[IGNORED] * count,
            source_size=count,
            target_size=0,
            items=0,
            prompt_size=count,
            reference=None,
        )
        return sizes | {"images": images}

    @cached_property
    def blank_row(self) -> Row:
        """What a rank without an image adds to its batch, where all must run the tower together."""
        return self.made_up_row(BLANK_SIZE)

    def pixels(self, by_row: Sequence[Sequence[RowImage]]) -> Pixels:
        """The pixels of the rows that have images."""
        return self.pixels_in(self.call([*filter(None, by_row)]))

    def pixels_in(self, output: Any) -> Pixels:
        """All that the processor has returned but the tokens, whatever its names."""
        names = output.keys() - {*_OF_THE_TEXT, *self.type_names}
        return Pixels({name: torch.as_tensor(output[name]).numpy().copy() for name in sorted(names)})

    def token_types(self, tokens: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.type_names, torch.isin(tokens, torch.tensor(self.feature_tokens)).long())
