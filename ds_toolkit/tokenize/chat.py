"""Tokenises a conversation, with labels on exactly the tokens that the model must produce at inference.

Each answer is trained after the same prompt that it would get at inference. Its labels include the token at which
generation stops. With most chat templates, all answers lie in one sequence. Some templates rewrite an answer once other
turns follow it, for example by dropping its reasoning. Such an answer gets a separate sequence, called a branch.
`answer_spans.py` finds the answers in the rendered text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.images import RowImage, inspect_image
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IS_LEARNT, REASONING, turn
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.answer_spans import ANSWER, QUESTION, TOOL_CALL, TOOL_RESULT, AnswerLocator, ChatText
from ds_toolkit.tokenize.chat_template import MARK, Renderer, answer_indices
from ds_toolkit.tokenize.delimiters import LITERAL_CONTROL_TOKEN, Delimiters, Span, without_ending
from ds_toolkit.tokenize.images import ExpandedImage, ImageEncoder
from ds_toolkit.tokenize.reasoning import (
    THINK_END,
    THINK_START,
    THINKING_MODE,
    opens_reasoning,
    reasoning_of,
    with_reasoning_apart,
    with_reasoning_inline,
)
from ds_toolkit.tokenize.rendered import RenderedText
from ds_toolkit.utils.words import counted

_INLINED = "The chat template has no place for reasoning, so in {rows} the reasoning opens the answer, in <think> tags."
IN_THINKING_MODE = "The reasoning in {rows} is learnt in the chat template's thinking mode."
_BRANCHED = (
    "The chat template writes an answer differently once other turns follow it, so in {rows} each such answer is "
    "learnt as a branch: a separate sequence, with the context that the answer has at inference."
)


class Encoded(NamedTuple):
    """One tokenised sequence of any length, with its labels and images."""

    tokens: list[int]
    labels: list[int]
    # Like `labels`, but with only the assistant's answers unmasked.
    answers: list[int]
    remark: str | None = None
    images: Sequence[RowImage] = ()
    # The text of the chat's system turn.
    system: str | None = None


@dataclass
class ChatEncoder:
    """Tokenises chats with a tokenizer's chat template.

    `variables` are extra variables for the template, such as `enable_thinking`. If the template writes today's date,
    `date` replaces that date.
    """

    tokenizer: Any
    variables: dict[str, Any]
    images: ImageEncoder | None = None
    date: str | None = None
    # The tokens from --add_tokens. Unlike the template's control tokens, they stay tokens within a user's text.
    user_tokens: Sequence[str] = ()

    def encode(self, chat: Chat, learns_all: bool = False) -> list[Encoded]:
        """Tokenise a chat into one or more sequences, of which the last is the whole conversation.

        Some templates rewrite earlier answers, for example by dropping their reasoning. Each such answer gets an extra
        sequence. If the chat ends with a question, the generation prompt is appended. With `learns_all`, the labels
        cover the prompts as well as the answers.
        """
        turns = [self._without_end_token(message) for message in chat.messages]
        hidden = replace(chat, messages=self._delimiters.hidden(turns), tools=self._delimiters.hidden(chat.tools))
        *branches, whole = self._sequences(hidden, learns_all, self._delimiters)
        has_control_tokens = (hidden.messages, hidden.tools) != (turns, chat.tools)
        system = turns[0]["content"] if turns[0]["role"] == "system" and IMAGE not in turns[0]["content"] else None
        return [
            *branches,
            whole._replace(remark=LITERAL_CONTROL_TOKEN if has_control_tokens else whole.remark, system=system),
        ]

    def _without_end_token(self, message: Fields) -> Fields:
        """Strip any end token from the end of an answer's text, because the template adds one."""
        if message["role"] != "assistant":
            return message
        return message | {"content": without_ending(message["content"], self.endings)}

    def _sequences(self, chat: Chat, learns_all: bool = False, delimiters: Delimiters | None = None) -> list[Encoded]:
        """Render a chat with the template, and tokenise it into one or more sequences.

        A user's text may spell out a control token, such as `<|im_end|>`. To have it tokenised as ordinary text, first
        mask it with `Delimiters.hidden`, and pass the same object as `delimiters`.
        """
        turns, render, remark = self._prepare(chat)
        locator = AnswerLocator(render, turns, self._special_tokens)
        supervised = {
            index for index in answer_indices(turns) if turns[index].get(IS_LEARNT, index >= chat.first_learnt)
        }
        whole, *branches = locator.texts(supervised)
        # The answers are target tokens already. Any other turn that the row marks with a weight is added to the targets
        # or removed from them.
        added, removed = [(0, len(whole.text))] if learns_all else [], []
        for index, message in enumerate(turns):
            if message.get(IS_LEARNT) and index not in supervised:
                added.append(locator.span_of_turn(index, whole.text))
            elif learns_all and not message.get(IS_LEARNT, True):
                removed.append(locator.span_of_turn(index, whole.text))
        images = self._images_of(turns, whole.text)
        return [
            *(self._tokenise(text, [], [], images, delimiters)._replace(remark=_BRANCHED) for text in branches[::-1]),
            self._tokenise(whole, added, removed, images, delimiters)._replace(remark=remark),
        ]

    def _prepare(self, chat: Chat) -> tuple[list[Fields], Renderer, str | None]:
        """Adapt a chat to the chat template, by moving each turn's reasoning to where the template expects it.

        Return the new turns, a `Renderer` that can write them, and a notice for the user or None.
        """
        turns, variables, remark = chat.messages, self.variables, None
        if any(map(reasoning_of, turns)) and self._reasoning_variables is not None:
            turns, variables = [*map(with_reasoning_apart, turns)], self._reasoning_variables
            remark = IN_THINKING_MODE if variables != self.variables else None
        elif any(REASONING in message for message in turns):
            turns, remark = [*map(with_reasoning_inline, turns)], _INLINED
        render = self._renderer(variables, tools=chat.tools, placeholder=self._image_placeholder).suited_to(turns)
        if chat.tools and render(turns) == replace(render, tools=None)(turns):
            raise BadRowError(
                "the chat template has no place for the tools' descriptions. Put them in the system turn and drop "
                "'tools', or give another --chat_template"
            )
        return turns, render, remark

    def _renderer(self, variables: dict[str, Any], **options: Any) -> Renderer:
        if not self.tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Use an instruct model, or give --chat_template.")
        return Renderer(self.tokenizer, variables, date=self.date, **options)

    def _images_of(self, turns: list[Fields], text: str) -> list[ExpandedImage]:
        """Validate a chat's image files, and return each image with the text that the processor writes in its place."""
        if not self.images:
            return []
        files = [path for message in turns for path in message.get(IMAGE_FILES, ())]
        if (placeholders := text.count(self.images.placeholder)) != len(files):
            raise BadRowError(
                f"it has {counted(len(files), 'image')}, but after the chat template its text has "
                f"{self.images.placeholder} {counted(placeholders, 'time')}. Remove that placeholder from the row's "
                "own text, or give another --chat_template"
            )
        return self.images.expand([inspect_image(path, self.images.max_pixels) for path in files])

    def _tokenise(
        self,
        sequence: ChatText,
        added: list[Span],
        removed: list[Span],
        images: list[ExpandedImage],
        delimiters: Delimiters | None,
    ) -> Encoded:
        """Tokenise a rendered chat, and set its labels.

        The loss covers the chat's answers, and any further character spans in `added`. It does not cover image tokens,
        or the character spans in `removed`.
        """
        text, answers, image_spans = sequence.text, sequence.answers, list[Span]()
        if self.images and images:
            text, image_spans, shift = _expand_placeholders(text, self.images.placeholder, images)
            answers, added, removed = shift(answers), shift(added), shift(removed)
        tokens, offsets = self._tokens_and_offsets(text, answers, delimiters)
        answer_labels = _labels(tokens, offsets, answers, [])
        labels = _labels(tokens, offsets, answers + added, removed) if added else answer_labels
        located = []
        if self.images:
            for (image, _), (start, end) in zip(images, image_spans, strict=False):
                positions = [index for index, (first, last) in enumerate(offsets) if start < last and first < end]
                located.append(image := self.images.located(image, tokens, positions))
                labels[image["start"] : image["end"]] = [IGNORED] * (image["end"] - image["start"])
        return Encoded(tokens, labels, answer_labels, images=located)

    def _tokens_and_offsets(
        self, text: str, answers: list[Span], delimiters: Delimiters | None
    ) -> tuple[list[int], list[Span]]:
        """Return the token ids of a text, and the character span of each token."""
        # A prompt may end with "<think>\n", and an answer with empty reasoning begins with "\n". At inference the two
        # line breaks are separate tokens, so the text is cut between them.
        cuts = sorted(
            start for start, _ in answers if text.startswith(f"{THINK_START}\n\n", start - len(THINK_START) - 1)
        )
        tokens, offsets = list[int](), list[Span]()
        for start, end in pairwise([0, *cuts, len(text)]):
            piece_tokens, piece_offsets = self._run_tokenizer(text[start:end], delimiters)
            tokens += piece_tokens
            offsets += [(start + first, start + last) for first, last in piece_offsets]
        return tokens, offsets

    def _run_tokenizer(self, text: str, delimiters: Delimiters | None) -> tuple[list[int], list[Span]]:
        if delimiters and delimiters.has_aliases(text):
            return delimiters.tokenised(text)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoding:
            raise UserError("This tokenizer cannot locate the answers in a chat. Give tokenised rows instead.")
        return encoding["input_ids"], encoding["offset_mapping"]

    # The remaining methods find out how the chat template behaves, by rendering sample turns.

    def stop_tokens(self) -> list[int]:
        """Return the special tokens with which the template ends an answer or a tool call."""
        last_tokens = []
        for turns in ([QUESTION, ANSWER] * 2, [QUESTION, TOOL_CALL, TOOL_RESULT, ANSWER]):
            # Ignore a failure, because the template may not support tools.
            with suppress(BadRowError):
                for sequence in self._sequences(Chat(turns)):
                    last_tokens += [last for last, after in pairwise([*sequence.answers, IGNORED]) if after == IGNORED]
        return [token for token in dict.fromkeys(last_tokens) if token in self._special_tokens.values()]

    @cached_property
    def endings(self) -> list[str]:
        """The text of each token that can end an answer or a tool call. The token for an ordinary answer is first."""
        texts = {token: text for text, token in self._special_tokens.items()}
        ends = dict.fromkeys([*self.stop_tokens(), self.tokenizer.eos_token_id])
        return [texts[token] for token in ends if token in texts]

    @cached_property
    def rendered(self) -> RenderedText:
        return RenderedText.of(self._renderer(self.variables), self._control_tokens)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """The id of each special token, by its text."""
        special = {
            added.content: token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special
        }
        return special | ({self.tokenizer.eos_token: self.tokenizer.eos_token_id} if self.tokenizer.eos_token else {})

    @cached_property
    def _control_tokens(self) -> set[str]:
        """The tokens with which the template opens and closes turns."""
        written = ""
        for turns in ([QUESTION, ANSWER] * 2, [turn("system", "System"), QUESTION, ANSWER]):
            # Ignore a failure, because the template may not support system turns.
            with suppress(BadRowError):
                render = self._renderer(self.variables).suited_to(turns)
                written += render(turns) + render.prompt(turns[:-1])
        added = self.tokenizer.added_tokens_decoder.values()
        tags = {token.content for token in added if token.special or token.content.startswith(("<", "["))}
        tokens = {*(tag for tag in tags if tag in written), *self.endings, self.tokenizer.bos_token}
        return tokens - {THINK_START, THINK_END, None, *self.user_tokens}

    @cached_property
    def _delimiters(self) -> Delimiters:
        return Delimiters(self.tokenizer, self._control_tokens)

    @cached_property
    def _image_placeholder(self) -> str | None:
        """The placeholder text, such as `<image>`, to insert into a turn's text for each image.

        It is None if the run has no images. It is also None if the chat template inserts the placeholder by itself.
        """
        if not self.images:
            return None
        with suppress(BadRowError):
            text = self._renderer(self.variables).prompt([turn("user", IMAGE + "Question") | {IMAGE_FILES: []}])
            if self.images.placeholder in text and "'image'" not in text:
                return None
        return self.images.placeholder

    @cached_property
    def _reasoning_variables(self) -> dict[str, Any] | None:
        """The chat template variables that make the template write an answer's reasoning, or None if it never does."""
        turns = [QUESTION, ANSWER | {REASONING: MARK}]
        for variables in (self.variables, THINKING_MODE | self.variables):
            render = self._renderer(variables).suited_to([QUESTION, ANSWER])
            prompt = render.prompt([QUESTION])
            if opens_reasoning(prompt) or ((text := render(turns)).startswith(prompt) and MARK in text):
                return variables
        return None


def _expand_placeholders(
    text: str, placeholder: str, images: list[ExpandedImage]
) -> tuple[str, list[Span], Callable[[list[Span]], list[Span]]]:
    """Replace each image placeholder in `text` with the text of that image's tokens, as the processor does.

    Return three values: the new text, the character span of each image in the new text, and a function that converts
    spans of the old text to spans of the new text.
    """
    (expanded, *rests), spans = text.split(placeholder), []
    for image, rest in zip(images, rests, strict=False):
        spans.append((len(expanded), len(expanded) + len(image.text)))
        expanded += image.text + rest
    starts = [match.start() for match in re.finditer(re.escape(placeholder), text)]
    growth = [*accumulate((len(image.text) - len(placeholder) for image in images), initial=0)]

    def shift(old: list[Span]) -> list[Span]:
        return [
            (start + growth[bisect_left(starts, start)], end + growth[bisect_left(starts, end)]) for start, end in old
        ]

    return expanded, spans, shift


def _labels(tokens: list[int], offsets: list[Span], kept: list[Span], dropped: list[Span]) -> list[int]:
    """Return one label for each token: the token itself, or -100 if it is left out of the loss.

    A token is in the loss if its characters overlap a span in `kept` and no span in `dropped`.
    """
    is_kept, is_dropped = _overlap_test(kept), _overlap_test(dropped)
    return [
        token if is_kept(span) and not is_dropped(span) else IGNORED
        for token, span in zip(tokens, offsets, strict=True)
    ]


def _overlap_test(spans: list[Span]) -> Callable[[Span], bool]:
    """Return a function that tests whether a span overlaps any of these spans, by binary search."""
    starts = sorted(start for start, _ in spans)
    furthest = [*accumulate((end for _, end in sorted(spans)), max, initial=0)]
    return lambda span: furthest[bisect_left(starts, span[1])] > span[0]
