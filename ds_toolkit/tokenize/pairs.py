"""Tokenises preference pairs. The chosen and the rejected sequence make one row, with labels on their last answers."""

from dataclasses import replace

import numpy as np

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.examples import IGNORED, Chat, Example, Preference, RowSchema, as_prompt
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name
from ds_toolkit.data.images import within
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.chats import IS_LEARNT
from ds_toolkit.data.schemas.generative import has_chosen_and_rejected
from ds_toolkit.data.schemas.preferences import pair_schema
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tokenize.answer_spans import common_length
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.sequences import TokenSequence, joined_images

OTHER_SIDE = "\n\nrejected: "


class PairEncoder(DecoderEncoder):
    """Tokenises pairs of a chosen and a rejected answer. A test file may have prompts without answers instead."""

    def __init__(self, source: ModelSource, settings: Settings, learns_prompt: bool = False) -> None:
        """Set up the encoder. `learns_prompt` says that the loss also covers the chosen answer's prompt, as in ORPO."""
        super().__init__(source, settings)
        self.learns_prompt = learns_prompt

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return self.adopt(pairs_or_prompts(self, fields, source, split))

    def encode(self, example: Example) -> Row:
        if not isinstance(example, Preference):
            # The example is a bare prompt for the model to answer, so it adds nothing to the loss.
            return super().encode(as_prompt(example)) | {"items": 0}
        row = judged_row(self, answers_in(self, example))
        if self.learns_prompt and row["items"]:
            row["learnt"] = row["branches"][0] - 1 + row["segments"][1]
        return row

    def show(self, row: Row) -> str:
        return show_pair(self, row)

    def why_unlearnt(self, is_cut: bool) -> str:
        return why_alike(self.max_length, is_cut)


def pairs_or_prompts(encoder: DecoderEncoder, fields: Fields, source: str, split: str) -> RowSchema:
    """Return the `RowSchema` for a file of preference pairs, or for a test file that has only prompts."""
    if split == "test" and not has_chosen_and_rejected(by_plain_name(fields)):
        return encoder.prompting.recognise(fields, source, split)
    return pair_schema(fields, encoder.prompting.with_prompt_column(fields), source)


def answer_in(encoder: DecoderEncoder, example: Example, prompt_turns: int | None = None) -> Encoded:
    """Tokenise a prompt with one answer, and drop everything after the last token that the loss covers.

    A chat's prompt is its first `prompt_turns` turns, or by default everything through its last user turn.
    """
    if isinstance(example, Chat):
        turns = example.messages
        if prompt_turns is None:
            prompt_turns = max((count for count, turn in enumerate(turns, 1) if turn["role"] == "user"), default=1)
        prompt = [turn | {IS_LEARNT: False} for turn in turns[:prompt_turns]]
        example = replace(example, messages=prompt + turns[prompt_turns:], first_learnt=max(1, prompt_turns))
    *others, (encoded, _) = encoder.sequences.of(example)
    if others:
        raise BadRowError("the chat template rewrites an answer of several turns. End each answer after its first")
    end = max((count for count, label in enumerate(encoded.answers, 1) if label != IGNORED), default=None)
    images = within([*encoded.images], 0, end or len(encoded.tokens))
    answers = encoded.answers[:end]
    return encoded._replace(tokens=encoded.tokens[:end], labels=answers, answers=answers, images=images)


def answers_in(encoder: DecoderEncoder, pair: Preference) -> list[Encoded]:
    """Tokenise the chosen and the rejected sequence of a preference pair.

    If the row has no separate prompt, the beginning that both sequences share is taken as the prompt.
    """
    chosen, rejected, prompt_turns = pair.chosen, pair.rejected, None
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        prompt_turns = common_length(chosen.messages, rejected.messages)
        if not prompt_turns:
            raise BadRowError("its two conversations differ from the first turn on. Give them one prompt")
    sides = [answer_in(encoder, side, prompt_turns) for side in (chosen, rejected)]
    if any(side.labels[0] == IGNORED for side in sides):
        return sides
    prompt = max(1, common_length(*(side.tokens for side in sides)))
    masked = [[IGNORED] * prompt + side.labels[prompt:] for side in sides]
    return [side._replace(labels=labels, answers=labels) for side, labels in zip(sides, masked, strict=True)]


def judged_row(encoder: DecoderEncoder, answers: list[Encoded]) -> Row:
    """Join the tokenised chosen and rejected sequence into one row. `answers` may also be one sequence, as in KTO.

    Each sequence is first truncated to the encoder's `max_length`. The row counts as one term of the loss. It is left
    out of the loss if truncation removes a whole answer, or if the two sequences end up equal.
    """
    sides = [encoder.sequences.cut(TokenSequence(answer), encoder.max_length) for answer in answers]
    are_distinct = len({tuple(side["input_ids"]) for side in sides}) == len(sides)
    is_usable = are_distinct and all(side["items"] for side in sides)
    tokens = [token for side in sides for token in side["input_ids"]]
    labels = [label if is_usable else IGNORED for side in sides for label in side["labels"]]
    lengths, learnt = [side["source_size"] for side in sides], [side["items"] if is_usable else 0 for side in sides]
    answer = (index for index, label in enumerate(sides[0]["labels"]) if index and label != IGNORED)
    images = joined_images(sides)
    image_checksums = np.array([image["checksum"] for image in images]).tobytes()
    return sides[0] | {
        "images": images,
        "input_ids": tokens,
        "labels": labels,
        "branches": lengths if len(sides) > 1 else [],
        "segments": learnt,
        "source_size": len(tokens),
        "prompt_size": next(answer, lengths[0]),
        "items": int(is_usable),
        "learnt": sum(learnt),
        "tokens_cut": sum(side["tokens_cut"] for side in sides),
        "remark": sides[0]["remark"] or sides[-1]["remark"],
        "checksum": signed_checksum(np.array(tokens + labels + lengths, "<i4").tobytes() + image_checksums),
    }


def show_pair(encoder: DecoderEncoder, row: Row) -> str:
    sides = [*map(encoder.show_sequence, branches_of(row))]
    return sides[0] if len(sides) == 1 else "chosen: " + OTHER_SIDE.join(sides)


def why_alike(limit: int, is_cut: bool) -> str:
    if is_cut:
        return f"within {limit} tokens, nothing tells the chosen answer from the rejected one. Raise --max_length."
    return "nothing tells the chosen answer from the rejected one. Check that the two differ, and that both are there."
