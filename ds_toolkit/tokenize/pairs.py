"""Answers to be judged, as rows: the last answer of each sequence is learnt, and a pair's two sequences are one row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.examples import IGNORED, Chat, Example, Preference
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.images import within
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.chats import IS_LEARNT
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.tasks.decoder import DecoderTask
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.sequences import TokenSequence, joined_images

OTHER_SIDE = "\n\nrejected: "


def answer_in(task: DecoderTask, example: Example, prompt_turns: int | None = None) -> Encoded:
    """An example's tokens, up to the last that is learnt. A chat's prompt ends with its last question by default."""
    if isinstance(example, Chat):
        turns = example.messages
        if prompt_turns is None:
            prompt_turns = max((at + 1 for at, each in enumerate(turns) if each["role"] == "user"), default=1)
        prompt = [each | {IS_LEARNT: False} for each in turns[:prompt_turns]]
        example = replace(example, messages=prompt + turns[prompt_turns:], first_learnt=max(1, prompt_turns))
    *others, (encoded, _) = task.sequences.of(example)
    if others:
        raise BadRowError("the chat template rewrites an answer of several turns. End each answer after its first")
    end = max((at + 1 for at, label in enumerate(encoded.answers) if label != IGNORED), default=None)
    images = within([*encoded.images], 0, end or len(encoded.tokens))
    answers = encoded.answers[:end]
    return encoded._replace(tokens=encoded.tokens[:end], labels=answers, answers=answers, images=images)


def answers_in(task: DecoderTask, pair: Preference) -> list[Encoded]:
    """The two sequences of a pair. Where no prompt is set apart, it is what they have in common."""
    chosen, rejected, prompt_turns = pair.chosen, pair.rejected, None
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        prompt_turns = _common(chosen.messages, rejected.messages)
        if not prompt_turns:
            raise BadRowError("its two conversations differ from the first turn on. Give them one prompt")
    sides = [answer_in(task, each, prompt_turns) for each in (chosen, rejected)]
    if any(side.labels[0] == IGNORED for side in sides):
        return sides
    prompt = max(1, _common(*(side.tokens for side in sides)))
    masked = [[IGNORED] * prompt + side.labels[prompt:] for side in sides]
    return [side._replace(labels=labels, answers=labels) for side, labels in zip(sides, masked, strict=True)]


def _common(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False)))


def judged_row(task: DecoderTask, sides: list[Encoded], limit: int) -> Row:
    """One row of one or two sequences, each cut to the limit. It is one item, if that leaves anything to judge."""
    cut = [task.sequences.cut(TokenSequence(side), limit) for side in sides]
    is_usable = all(each["items"] for each in cut) and len({tuple(each["input_ids"]) for each in cut}) == len(cut)
    tokens = [token for each in cut for token in each["input_ids"]]
    labels = [label if is_usable else IGNORED for each in cut for label in each["labels"]]
    lengths, learnt = ([each[key] for each in cut] for key in ("source_size", "items"))
    first_learnt = next((at for at, label in enumerate(cut[0]["labels"]) if at and label != IGNORED), lengths[0])
    images = joined_images(cut)
    content = (
        np.array(tokens + labels + lengths, "<i4").tobytes() + np.array([each["checksum"] for each in images]).tobytes()
    )
    return cut[0] | {
        "images": images,
        "input_ids": tokens,
        "labels": labels,
        "branches": lengths if len(cut) > 1 else [],
        "segments": [count * is_usable for count in learnt],
        "source_size": len(tokens),
        "prompt_size": first_learnt,
        "items": int(is_usable),
        "learnt": sum(learnt) * is_usable,
        "tokens_cut": sum(each["tokens_cut"] for each in cut),
        "remark": cut[0]["remark"] or cut[-1]["remark"],
        "checksum": signed_checksum(content),
    }


def show_pair(task: DecoderTask, row: Row) -> str:
    sides = [*map(task.show_sequence, branches_of(row))]
    return sides[0] if len(sides) == 1 else "chosen: " + OTHER_SIDE.join(sides)


def why_alike(limit: int, is_cut: bool) -> str:
    if is_cut:
        return f"within {limit} tokens, nothing tells the chosen answer from the rejected one. Raise --max_length."
    return "nothing tells the chosen answer from the rejected one. Check that the two differ, and that both are there."
