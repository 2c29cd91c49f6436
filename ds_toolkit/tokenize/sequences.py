"""Tokenises examples for a decoder-only model, and truncates or splits them into rows of a bounded length."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ds_toolkit.data.examples import IGNORED, Chat, Example, Pair, Text, Tokens
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.images import RowImage, moved, within
from ds_toolkit.data.rows import Row
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IS_LEARNT, REASONING
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.chat import ChatEncoder, Encoded
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN, EndToken, without_ending
from ds_toolkit.tokenize.encoder import BLANK_ANSWER, Encoder
from ds_toolkit.tokenize.prompt_format import PromptFormat
from ds_toolkit.tokenize.rendered import RENDERED

_PARTED = "Splitting parts an answer from the start of its prompt in {rows}. To keep them together, raise --max_length."


class TokenSequence(NamedTuple):
    """One tokenised sequence of an example, before it is truncated or split to fit the length limit."""

    encoded: Encoded
    # Whether the sequence ends with a prompt that has no answer.
    is_open: bool = False


@dataclass(frozen=True)
class PlainEncoder:
    """Tokenises plain texts, and prompts with answers, without a chat template. `prefix` goes before each row."""

    tokenizer: Any
    prefix: str

    def text(self, text: str) -> list[int]:
        return self._opening(without_ending(text, [self.tokenizer.eos_token])) + self._end()

    def pair(self, pair: Pair) -> tuple[list[int], list[int]]:
        """Tokenise the prompt and the answer separately, so that the prompt gets the same tokens as at inference."""
        source = pair.source if pair.is_prompt or pair.source[-1:].isspace() else pair.source + "\n"
        return self._opening(source), [] if pair.target is None else self._answer(pair.target) + self._end()

    @cached_property
    def end_token(self) -> EndToken:
        return EndToken(self.tokenizer)

    def _answer(self, text: str) -> list[int]:
        text = self.end_token.stripped_from(text)
        return self.end_token.tokens_as_text(text) if self.end_token.is_inside(text) else self.as_written(text)

    def as_written(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _opening(self, text: str) -> list[int]:
        """Tokenise `self.prefix + text` as the beginning of a row.

        If the tokenizer adds a BOS token, the result has it exactly once. If the tokenizer appends an EOS token, that
        token is removed.
        """
        text = self.prefix + text
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            return self.as_written(text)
        tokens: list[int] = self.tokenizer(text, verbose=False)["input_ids"]
        return tokens[:-1] if tokens[-1:] == self._end() and (text or len(tokens) > 1) else tokens

    def _end(self) -> list[int]:
        if self.tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token, so the model cannot learn to stop. Set its eos_token.")
        return [self.tokenizer.eos_token_id]


class SequenceEncoder:
    """Tokenises texts, prompts with answers, and chats for a decoder-only model, and fits them to a length limit."""

    def __init__(self, encoder: Encoder, stored_format: PromptFormat) -> None:
        self.encoder, self.stored_format = encoder, stored_format

    @cached_property
    def chats(self) -> ChatEncoder:
        encoder, settings = self.encoder, self.encoder.settings
        variables, added = settings.chat_template_kwargs or {}, settings.add_tokens or ()
        return ChatEncoder(encoder.tokenizer, variables, encoder.images, settings.template_date, added)

    @cached_property
    def plain(self) -> PlainEncoder:
        return PlainEncoder(self.encoder.tokenizer, self.encoder.settings.source_prefix)

    def is_document(self, example: Example) -> bool:
        """Return whether an example is plain text, and so can be split into several rows without losing a prompt."""
        return isinstance(example, Text) and not self._is_rendered(example.text)

    def _is_rendered(self, text: str) -> bool:
        return bool(self.encoder.tokenizer.chat_template) and self.chats.rendered.matches(text)

    def of(self, example: Example) -> list[TokenSequence]:
        """Tokenise an example into a list of sequences.

        Only a chat can give more than one sequence. The last sequence is then the whole conversation.
        """
        if isinstance(example, Chat):
            example = self._rendered_pair(example) or example
        sequences = self._of_chat(example) if isinstance(example, Chat) else [TokenSequence(self._encoded(example))]
        for encoded, _ in sequences:
            if self.encoder.images:
                self.encoder.images.refuse_stray_image_tokens(encoded.tokens, encoded.images)
            self.encoder.check_vocabulary(encoded.tokens, encoded.labels)
            if not encoded.tokens:
                raise BadRowError("it has no tokens. Remove the row")
        return sequences

    def _rendered_pair(self, chat: Chat) -> Pair | None:
        """Return a chat as a plain prompt and answer, if its stored prompt has the chat template applied already.

        The template must not be applied to such a prompt again. Return None for any other chat. Only chats that were
        built from a prompt column and an answer column are checked.
        """
        turns = [turn for turn in chat.messages if turn["role"] != "system"]
        if not chat.is_from_pair or len(turns) > 2 or any(IMAGE_FILES in turn for turn in turns):
            return None
        source = turns[0]["content"].removeprefix(self.encoder.settings.source_prefix)
        return Pair(source, turns[1]["content"] if turns[1:] else None) if self._is_rendered(source) else None

    def _with_prefix(self, chat: Chat) -> Chat:
        """Put --source_prefix before a chat's last user message, as the saved chat template does at inference."""
        prefix, turns = self.encoder.settings.source_prefix, list(chat.messages)
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        if not prefix or last is None:
            return chat
        content = turns[last]["content"]
        question = content.lstrip(IMAGE)
        turns[last] = turns[last] | {"content": content.removesuffix(question) + prefix + question.removeprefix(prefix)}
        return replace(chat, messages=turns)

    def _of_chat(self, chat: Chat) -> list[TokenSequence]:
        settings = self.encoder.settings
        learns_all = settings.train_on_inputs or not (settings.assistant_only_loss or chat.first_learnt)
        *earlier, whole = self.chats.encode(chat if chat.is_from_pair else self._with_prefix(chat), learns_all)
        answers = [turn for turn in chat.messages[chat.first_learnt :] if turn["role"] == "assistant"]
        texts = [
            turn["content"]
            for turn in answers
            if turn.get(IS_LEARNT, True) and not turn.keys() & {REASONING, "tool_calls"}
        ]
        if not all(map(str.strip, texts)):
            whole = whole._replace(remark=whole.remark or BLANK_ANSWER)
        return [*map(TokenSequence, earlier), TokenSequence(whole, chat.messages[-1]["role"] != "assistant")]

    def _encoded(self, example: Example) -> Encoded:
        remark = None
        match example:
            case Tokens(tokens, labels):
                if labels is not None and len(labels) != len(tokens):
                    raise BadRowError(f"{len(labels)} labels for {len(tokens)} input_ids. Give one label per token")
                tokens, answers = example.unmasked(tokens), example.unmasked(labels or tokens)
            case Text(text) if self._is_rendered(text):
                tokens = self.plain.as_written(self._closed(self.chats.rendered.as_served(text)))
                return Encoded(tokens, tokens, tokens, RENDERED)
            case Pair(source, target) if self._is_rendered(source):
                prompt, answer = self._rendered_tokens(self.chats.rendered.as_served(source), target)
                tokens, answers, remark = prompt + answer, [IGNORED] * len(prompt) + answer, RENDERED
            case Text(text):
                # If the prefix is one that the model stores for its prompts, do not put it before a plain document.
                is_for_prompts = self.stored_format.has_prompts and "source_prefix" not in self.encoder.settings.given
                tokens = (PlainEncoder(self.encoder.tokenizer, "") if is_for_prompts else self.plain).text(text)
                answers = tokens if text.strip() else [IGNORED] * len(tokens)
                return Encoded(tokens, answers, answers)
            case Pair(_, target):
                # If the model was trained with a line break after each source text, add that line break to a `prompt`
                # too.
                breaks_lines = self.stored_format.prompt_kind == "source"
                prompt, answer = self.plain.pair(replace(example, is_prompt=False) if breaks_lines else example)
                tokens, answers = prompt + answer, [IGNORED] * len(prompt) + answer
                if target is not None:
                    remark = (
                        LITERAL_CONTROL_TOKEN
                        if self.plain.end_token.is_inside(target)
                        else None
                        if target.strip()
                        else BLANK_ANSWER
                    )
            case _:
                raise TypeError(example)
        return Encoded(tokens, tokens if self.encoder.settings.train_on_inputs else answers, answers, remark)

    def _rendered_tokens(self, source: str, target: str | None) -> tuple[list[int], list[int]]:
        """Return the tokens of a prompt that a chat template has already rendered, and the tokens of its answer.

        The two texts are tokenised together, because an answer by itself may start with different tokens.
        """
        prompt = self.plain.as_written(source)
        if target is None:
            return prompt, []
        whole = self.plain.as_written(source + self._closed(target))
        is_after_prompt = whole[: len(prompt)] == prompt
        return prompt, whole[len(prompt) :] if is_after_prompt else self.plain.as_written(self._closed(target))

    def _closed(self, text: str) -> str:
        """Return a rendered chat or an answer with exactly one stop token at its end.

        If the text ends with stop tokens already, the first of them is kept. Otherwise the chat template's usual stop
        token is added.
        """
        endings = self.chats.endings
        bare = without_ending(text, endings)
        own = [ending for ending in endings if text.startswith(ending, len(bare))]
        return bare + next(iter(own + endings), "")

    def cut(self, sequence: TokenSequence, limit: int) -> Row:
        """Return a row of the sequence's first `limit` tokens. An image is kept whole or not at all."""
        tokens, labels, answers, remark, images, system = sequence.encoded
        room, limit = limit, max(1, min([limit, *(image["start"] for image in images if image["end"] > limit)]))
        # Find where generation starts: at the start of the last answer or, if there is no answer, after the whole row.
        last = max((index for index, label in enumerate(answers) if label != IGNORED), default=len(tokens))
        start = max((index for index in range(last) if answers[index] == IGNORED), default=0) + 1
        row = _row(tokens[:limit], labels[:limit], remark, system)
        row["tokens_cut"], row["images"] = len(tokens[limit:]), within([*images], 0, limit)
        if images and images[0]["start"] == 0 and not row["images"]:
            raise BadRowError(
                f"its first image has {images[0]['end']:,} tokens. Raise --max_length, or lower --max_pixels"
            )
        prompt_size = len(tokens)
        if last < len(tokens) and not sequence.is_open:
            prompt_size, row["reference"] = start, self.encoder.decode(answers[start:]).strip()
        row["prompt_size"] = min(prompt_size, row["source_size"])
        if prompt_size > limit:
            of_images = {index for image in images for index in range(image["start"], image["end"])}
            row["prompt_end"] = [tokens[index] for index in range(limit, prompt_size) if index not in of_images][-room:]
        return row

    def split(self, sequence: TokenSequence, limit: int) -> list[Row]:
        """Split a sequence into rows of at most `limit` tokens.

        The last position of each row is trained to predict the first token of the next row.
        """
        tokens, labels, _, remark, images, system = sequence.encoded
        # A sequence with images is cut and not split, because its later rows would be trained without the images.
        if len(tokens) <= limit or set(labels) == {IGNORED} or images:
            return [self.cut(sequence, limit)]
        starts = list(range(0, len(tokens), limit))
        # Give the last row at least two tokens, because a row of one token would have nothing to predict.
        starts[-1] = min(starts[-1], len(tokens) - 2)
        remark = remark or (_PARTED if IGNORED in labels else None)
        pieces = [
            _row(tokens[start:end], labels[start : end + 1], remark, system)
            for start, end in pairwise([*starts, len(tokens)])
        ]
        return [piece for piece in pieces if piece["items"]]


def as_one_row(branches: list[Row]) -> Row:
    """Concatenate a chat's tokenised sequences into one row.

    A chat has extra sequences if its template renders an answer differently once other turns follow it. The last member
    of `branches` must be the whole conversation.
    """
    *earlier, whole = branches
    if not earlier:
        return whole
    kept = [whole, *(branch for branch in earlier if branch["items"])]
    return whole | {
        "input_ids": [token for branch in kept for token in branch["input_ids"]],
        "labels": [label for branch in kept for label in branch["labels"]],
        "branches": [branch["source_size"] for branch in kept],
        "images": joined_images(kept),
        "source_size": sum(branch["source_size"] for branch in kept),
        "items": sum(branch["items"] for branch in kept),
        "tokens_cut": sum(branch["tokens_cut"] for branch in branches),
        "remark": whole["remark"] or earlier[0]["remark"],
    }


def joined_images(sequences: list[Row]) -> list[RowImage]:
    """Return the images of several sequences, with the token positions that they have once the sequences are joined."""
    starts = accumulate((row["source_size"] for row in sequences), initial=0)
    return [
        image for row, start in zip(sequences, starts, strict=False) for image in moved(row.get("images", []), start)
    ]


def _row(tokens: list[int], labels: list[int], remark: str | None, system: str | None) -> Row:
    return Row(
        input_ids=tokens,
        labels=labels,
        source_size=len(tokens),
        target_size=0,
        # The first label is not counted, because nothing in the row predicts the row's first token.
        items=sum(label != IGNORED for label in labels[1:]),
        prompt_size=len(tokens),
        reference=None,
        remark=remark,
        system=system,
    )
