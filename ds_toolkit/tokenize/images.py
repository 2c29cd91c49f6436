"""Runs a model's image processor, to get the image tokens of a row and the pixel values of a batch."""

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
from ds_toolkit.data.images import RowImage, made_up, pixels_of
from ds_toolkit.data.rows import Row
from ds_toolkit.errors import UserError, first_line

# The size of the dummy image. It is not square, because a square would hide a mix-up of width and height.
BLANK_SIZE = (64, 32)
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "text_replacement_offsets")


@dataclass(frozen=True)
class Pixels:
    """The processor's output for a batch's images.

    The output is stored as NumPy arrays rather than tensors, so that it is not moved to the device before the batch's
    forward pass begins.
    """

    arrays: dict[str, NDArray[Any]]

    def on(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Copy the arrays to a device as tensors, and cast the floating-point ones to `dtype`."""
        return {
            name: torch.from_numpy(array).to(device, dtype if array.dtype.kind == "f" else None, copy=True)
            for name, array in self.arrays.items()
        }


class ExpandedImage(NamedTuple):
    """An image, and the text of image tokens to which the processor expands its placeholder."""

    image: RowImage
    text: str


class ImageEncoder:
    """Uses a vision-language model's processor to get the tokens and the pixel values of images.

    An image's tokens depend only on its size, so tokenising a row does not need the image's pixels.
    """

    def __init__(self, processor: Any, max_pixels: int | None) -> None:
        self.processor, self.max_pixels, self.tokenizer = processor, max_pixels, processor.tokenizer
        self.placeholder = str(getattr(processor, "image_token", None) or "")
        self._cached_expansions = lru_cache(4096)(self._expand_sizes)
        self._added = set(self.tokenizer.added_tokens_decoder)
        try:
            probe = (
                self.call([[made_up(*BLANK_SIZE)]], return_text_replacement_offsets=True) if self.placeholder else {}
            )
        except ValueError as error:
            raise UserError(f"The model's processor takes no image: {first_line(error)}. Check its files.") from error
        if not any(probe.get("text_replacement_offsets", ())):
            raise self._refusal("it does not say which tokens stand for an image")
        # The token ids whose embeddings the model replaces with image features.
        self.feature_tokens = [token for token in processor.image_token_ids if token is not None]
        tokens = probe["input_ids"]
        by_token = {name for name, value in probe.items() if getattr(value, "shape", ())[:2] == tokens.shape}
        # Further per-token inputs, such as `token_type_ids`, from which the model derives separate positions or a
        # separate attention mask for image tokens.
        self.type_names = sorted(by_token - {*_TEXT_OUTPUTS})
        if unknown := [name for name, types in self.token_types(tokens).items() if not types.equal(probe[name].long())]:
            raise self._refusal(f"its {unknown[0]} hold more than a mask of the image tokens")

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{type(self.processor).__name__} cannot be used for images: {reason}. Use another model.")

    def call(self, by_row: Sequence[Sequence[RowImage]], text: str = "", **options: Any) -> Any:
        """Run the model's processor on a batch, and return its output. `by_row` lists each row's images.

        The processor needs a text for each row too. That text is one image placeholder for each image, followed by
        `text`.
        """
        texts = [self.placeholder * len(images) + text for images in by_row]
        pixels = [[*map(pixels_of, images)] for images in by_row]
        # With several texts, ask for tensors only for the pixels, because texts of different lengths cannot form a
        # tensor. Callers use only the pixels in that case.
        options |= {"return_tensors": "pt"} if len(texts) == 1 else {"images_kwargs": {"return_tensors": "pt"}}
        return self.processor(text=texts, images=pixels, add_special_tokens=False, **options)

    def expand(self, images: list[RowImage]) -> list[ExpandedImage]:
        """Return each image of one row with the text that the processor puts in place of its placeholder."""
        found = self._cached_expansions(tuple((image["width"], image["height"]) for image in images)) if images else []
        return [
            ExpandedImage(image | {"values": values}, text) for image, (text, values) in zip(images, found, strict=True)
        ]

    def _expand_sizes(self, sizes: tuple[tuple[int, int], ...]) -> list[tuple[str, int]]:
        """Given the sizes of a row's images, return each image's tokens as text, and its number of pixel values."""
        try:
            output = self.call([[made_up(*size) for size in sizes]], return_text_replacement_offsets=True)
        except ValueError as error:
            raise BadRowError(f"the processor refuses an image ({first_line(error)}). Resize or remove it") from None
        texts = [entry["replacement"] for entry in output["text_replacement_offsets"][0]]
        values = sum(array.size for array in self.pixels_in(output).arrays.values() if array.dtype.kind == "f")
        return [(text, values * len(text) // len("".join(texts))) for text in texts]

    def located(self, image: RowImage, tokens: list[int], positions: list[int]) -> RowImage:
        """Return `image` with `start` and `end` set to the range of its tokens in the row `tokens`.

        `positions` are the indices of the tokens that may belong to the image. Ordinary tokens at either end are left
        out, because they may have merged with the surrounding text. So the range begins and ends with an added token,
        such as `<image>`.
        """
        added = [position for position in positions if tokens[position] in self._added]
        return image | {"start": added[0], "end": added[-1] + 1}

    def refuse_stray_image_tokens(self, tokens: list[int], images: Sequence[RowImage]) -> None:
        """Refuse a row that has an image token outside the token range of every image."""
        is_stray = np.isin(tokens, self.feature_tokens)
        for image in images:
            is_stray[image["start"] : image["end"]] = False
        if is_stray.any():
            name = self.tokenizer.convert_ids_to_tokens(tokens[is_stray.argmax()])
            raise BadRowError(f"its text has {name}, which the model takes for a part of an image. Remove that")

    def dummy_row(self, size: tuple[int, int], after: Sequence[int] = ()) -> Row:
        """Return a row of one dummy image followed by the tokens `after`. The row adds nothing to the loss."""
        ((image, text),) = self.expand([made_up(*size)])
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        images, count = [self.located(image, tokens, [*range(len(tokens))])], len(tokens) + len(after)
        return Row(
            input_ids=[*tokens, *after],
            labels=[IGNORED] * count,
            source_size=count,
            target_size=0,
            items=0,
            prompt_size=count,
            reference=None,
            images=images,
        )

    @cached_property
    def blank_row(self) -> Row:
        """A row with one dummy image, which adds nothing to the loss.

        A rank adds this row to a batch without images, if all ranks must run the vision tower together.
        """
        return self.dummy_row(BLANK_SIZE)

    def pixels(self, by_row: Sequence[Sequence[RowImage]]) -> Pixels:
        """Return the pixels of a batch, given each row's images. Rows without images are skipped."""
        return self.pixels_in(self.call([*filter(None, by_row)]))

    def pixels_in(self, output: Any) -> Pixels:
        """Extract the image inputs from a processor's output, by leaving out the entries that describe text tokens."""
        names = output.keys() - {*_TEXT_OUTPUTS, *self.type_names}
        return Pixels({name: torch.as_tensor(output[name]).numpy().copy() for name in sorted(names)})

    def token_types(self, tokens: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.type_names, torch.isin(tokens, torch.tensor(self.feature_tokens)).long())
