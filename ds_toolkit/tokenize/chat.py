"""A conversation as tokens, in which what is learnt is what the model must produce at inference.

An answer is learnt after the very prompt that would precede it, up to the token at which generation stops. Under most
templates all answers lie in one text. Where a template rewrites an answer once others follow it, such as by dropping
its reasoning, that answer gets a sequence of its own.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress, count, pairwise
from typing import Any, NamedTuple

from ds_toolkit.data.examples import IGNORED, Chat
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.images import RowImage
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IS_LEARNT, REASONING, turn
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.chat_template import ANOTHER_TEMPLATE, MARK, Renderer
from ds_toolkit.tokenize.delimiters import SPELT, Delimiters, Span, without_ending
from ds_toolkit.tokenize.images import ImageEncoder, Spelt
from ds_toolkit.tokenize.long_chats import nearby_turns, prompt_lengths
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

# A chat with more answers is long.
_MOST_ANSWERS_RENDERED_WHOLE = 16
_QUESTION, _ANSWER = turn("user", "Question"), turn("assistant", "Answer")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tool", "arguments": {}}}
_CALLING = turn("assistant", "") | {"tool_calls": [_CALL]}
_RESULT = turn("tool", "Result") | {"name": "tool", "tool_call_id": _CALL["id"]}

_INLINED = "The chat template has no place for reasoning, so in {rows} it opens the answer, within <think> tags."
IN_THINKING_MODE = "The reasoning in {rows} is learnt in the chat template's thinking mode."
_APART = (
    "The chat template writes an answer otherwise once others follow it, so in {rows} each such answer is learnt as "
    "a branch, in the context that it has at inference."
)


class Encoded(NamedTuple):
    """One sequence of tokens."""

    tokens: list[int]
    labels: list[int]
    # The labels of the assistant's answers alone.
    answers: list[int]
    remark: str | None = None
    images: Sequence[RowImage] = ()
    # The text of its system turn.
    system: str | None = None


class _Answer(NamedTuple):
    """An assistant's turn as it is at inference."""

    prompt: str
    completion: str
    # What the template writes after the stop token.
    rest: str = ""


@dataclass
class _Text:
    """A sequence before it is tokenised."""

    text: str
    answers: list[Span] = field(default_factory=list)
    # Those that may be hidden in it.
    delimiters: Delimiters | None = None


@dataclass
class ChatEncoder:
    """Encodes chats with a tokenizer's template. `variables` go to the template, and `date` stands for today."""

    tokenizer: Any
    variables: dict[str, Any]
    images: ImageEncoder | None = None
    date: str | None = None
    # Tokens that the user has added, and so means wherever a text spells them.
    own_tokens: Sequence[str] = ()

    def encode(self, chat: Chat, learns_all: bool = False) -> list[Encoded]:
        """The chat's sequences, the whole conversation last. If it ends with a question, so does that, with the cue."""
        self._require_template()
        turns = [self._without_end_token(each) for each in chat.messages]
        hidden = replace(chat, messages=self._delimiters.hidden(turns), tools=self._delimiters.hidden(chat.tools))
        *apart, whole = self._encoded(hidden, learns_all, self._delimiters)
        is_spelt = (hidden.messages, hidden.tools) != (turns, chat.tools)
        has_system = turns[0]["role"] == "system" and IMAGE not in turns[0]["content"]
        system = turns[0]["content"] if has_system else None
        return [*apart, whole._replace(remark=SPELT if is_spelt else whole.remark, system=system)]

    def _require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Use an instruct model, or give --chat_template.")

    def _without_end_token(self, message: Fields) -> Fields:
        """A turn without an end token that its text closes with, since the template writes one."""
        if message["role"] != "assistant":
            return message
        return message | {"content": without_ending(message["content"], self.endings)}

    @cached_property
    def endings(self) -> list[str]:
        """The tokens that end an answer, as text. The first ends an ordinary one."""
        texts = {token: text for text, token in self._markers.items()}
        ends = dict.fromkeys([*self.stop_tokens(), self.tokenizer.eos_token_id])
        return [texts[token] for token in ends if token in texts]

    @cached_property
    def _control_tokens(self) -> set[str]:
        """The tokens with which the template opens and closes turns."""
        written = ""
        for turns in ([_QUESTION, _ANSWER] * 2, [turn("system", "System"), _QUESTION, _ANSWER]):
            # A template need not know of system turns.
            with suppress(BadRowError):
                render = self._renderer(self.variables).suited_to(turns)
                written += render(turns) + render(turns[:-1], cue=True)
        added = self.tokenizer.added_tokens_decoder.values()
        tags = {each.content for each in added if each.special or each.content.startswith(("<", "["))}
        tokens = {*(tag for tag in tags if tag in written), *self.endings, self.tokenizer.bos_token}
        return tokens - {THINK_START, THINK_END, None, *self.own_tokens}

    @cached_property
    def _delimiters(self) -> Delimiters:
        return Delimiters(self.tokenizer, self._control_tokens)

    @cached_property
    def rendered(self) -> RenderedText:
        return RenderedText.of(self._renderer(self.variables), self._control_tokens)

    def _renderer(self, variables: dict[str, Any], **options: Any) -> Renderer:
        return Renderer(self.tokenizer, variables, date=self.date, **options)

    def _encoded(self, chat: Chat, learns_all: bool = False, delimiters: Delimiters | None = None) -> list[Encoded]:
        """Encode a chat in whose turns these `delimiters` are hidden."""
        turns, render, remark = self._prepared(chat)
        replies = [at for at, each in enumerate(turns) if each["role"] == "assistant" and at]
        learnt = {at for at in replies if turns[at].get(IS_LEARNT, at >= chat.first_learnt)}
        texts = self._long_text(render, turns, replies, learnt) or self._texts(render, turns, learnt)
        for text in texts:
            text.delimiters = delimiters
        whole, *others = texts
        weighted = [at for at, each in enumerate(turns) if IS_LEARNT in each and at not in learnt]
        spans = {
            at: self._span_of_turn(render, turns, at, whole.text)
            for at in weighted
            if learns_all or turns[at][IS_LEARNT]
        }
        added = [(0, len(whole.text))] if learns_all else [span for at, span in spans.items() if turns[at][IS_LEARNT]]
        removed = [span for at, span in spans.items() if not turns[at][IS_LEARNT]]
        spelt = self._images_of(turns, whole.text)
        apart = [self._with_images(text, [], [], spelt)._replace(remark=_APART) for text in reversed(others)]
        return [*apart, self._with_images(whole, added, removed, spelt)._replace(remark=remark)]

    def _texts(self, render: Renderer, turns: list[Fields], learnt: set[int]) -> list[_Text]:
        """The texts that hold the learnt answers, the whole conversation first."""
        texts = []
        if len(turns) - 1 not in learnt:
            texts.append(_Text(render(turns, cue=turns[-1]["role"] != "assistant")))
        for at in sorted(learnt, reverse=True):
            answer, span = self._answer(render, turns[: at + 1]), None
            if texts and texts[-1].text.startswith(answer.prompt):
                span = self._span_within(texts[-1].text, len(answer.prompt), answer.completion, turns[at])
            if not span:
                texts.append(_Text("".join(answer)))
                span = len(answer.prompt), len(answer.prompt) + len(answer.completion)
            texts[-1].answers.append(span)
        return texts

    def _long_text(self, render: Renderer, turns: list[Fields], replies: list[int], learnt: set[int]) -> list[_Text]:
        """What `_texts` gives for a long chat whose answers all lie in one text, in linear time. Otherwise nothing."""
        if len(learnt) <= _MOST_ANSWERS_RENDERED_WHOLE:
            return []
        (whole,) = self._texts(render, turns, learnt & {len(turns) - 1})
        try:
            if not (starts := prompt_lengths(render, turns, replies, whole.text)):
                return []
            for at, start, before in zip(replies, starts, nearby_turns(turns, replies), strict=True):
                if at in learnt and at < len(turns) - 1:
                    completion = self._answer(render, [*before, turns[at]]).completion
                    if not (span := self._span_within(whole.text, start, completion, turns[at])):
                        return []
                    whole.answers.append(span)
        except BadRowError:
            # The template may refuse a part of the chat, and still write the whole.
            return []
        return [whole]

    def _images_of(self, turns: list[Fields], text: str) -> list[Spelt]:
        files = [path for each in turns for path in each.get(IMAGE_FILES, ())]
        if self.images and (places := text.count(self.images.placeholder)) != len(files):
            raise BadRowError(
                f"its images are {len(files)}, and its text has {self.images.placeholder} {places} times as the chat "
                "template writes it. Remove any that the row itself has, or give another --chat_template"
            )
        return self.images.spelt(files) if self.images else []

    @cached_property
    def _placeholder(self) -> str | None:
        """What must stand for an image in a turn's text, if the template does not write that for an image part."""
        assert self.images
        turns: list[Fields] = [turn("user", IMAGE + _QUESTION["content"]) | {IMAGE_FILES: []}]
        with suppress(BadRowError):
            text = self._renderer(self.variables)(turns, cue=True)
            if self.images.placeholder in text and "'image'" not in text:
                return None
        return self.images.placeholder

    def _with_images(self, sequence: _Text, added: list[Span], removed: list[Span], spelt: list[Spelt]) -> Encoded:
        """Tokenise a text with each placeholder spelt out, as the processor does. No token of an image is learnt."""
        if not (self.images and spelt):
            return self._tokenised(sequence, added, removed)[0]
        mark, (text, *rests) = self.images.placeholder, sequence.text.split(self.images.placeholder)
        starts, spans = [found.start() for found in re.finditer(re.escape(mark), sequence.text)], []
        for each, rest in zip(spelt, rests, strict=False):
            spans.append((len(text), len(text) + len(each.text)))
            text += each.text + rest
        growths = [*accumulate((len(each.text) - len(mark) for each in spelt), initial=0)]

        def moved(own: list[Span]) -> list[Span]:
            return [
                (start + growths[bisect_left(starts, start)], end + growths[bisect_left(starts, end)])
                for start, end in own
            ]

        spelt_out = replace(sequence, text=text, answers=moved(sequence.answers))
        encoded, offsets = self._tokenised(spelt_out, moved(added), moved(removed))
        touched = ([*compress(count(), map(_meeting([span]), offsets))] for span in spans)
        images = [
            self.images.located(each.image, encoded.tokens, own) for each, own in zip(spelt, touched, strict=False)
        ]
        for image in images:
            encoded.labels[image["start"] : image["end"]] = [IGNORED] * (image["end"] - image["start"])
        return encoded._replace(images=images)

    def stop_tokens(self) -> list[int]:
        """The tokens with which the template ends an answer or a tool call."""
        self._require_template()
        found = []
        for turns in ([_QUESTION, _ANSWER] * 2, [_QUESTION, _CALLING, _RESULT, _ANSWER]):
            # A template need not know of tools.
            with suppress(BadRowError):
                for sequence in self._encoded(Chat(turns)):
                    found += [last for last, after in pairwise([*sequence.answers, IGNORED]) if after == IGNORED]
        return [token for token in dict.fromkeys(found) if token in self._markers.values()]

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The special tokens, by their text."""
        special = {
            added.content: token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special
        }
        return special | ({self.tokenizer.eos_token: self.tokenizer.eos_token_id} if self.tokenizer.eos_token else {})

    @cached_property
    def _reasoning_mode(self) -> dict[str, Any] | None:
        """The variables with which an answer can reason after its prompt, or None if the template has no place."""
        turns = [_QUESTION, _ANSWER | {REASONING: MARK}]
        for variables in (self.variables, THINKING_MODE | self.variables):
            render = self._renderer(variables).suited_to([_QUESTION, _ANSWER])
            prompt = render(turns[:1], cue=True)
            if opens_reasoning(prompt) or ((text := render(turns)).startswith(prompt) and MARK in text):
                return variables
        return None

    def _prepared(self, chat: Chat) -> tuple[list[Fields], Renderer, str | None]:
        """The turns with their reasoning where the template looks for it, their renderer, and any notice."""
        turns, variables, remark = chat.messages, self.variables, None
        if any(map(reasoning_of, turns)) and (mode := self._reasoning_mode) is not None:
            turns, variables = [with_reasoning_apart(each) for each in turns], mode
            remark = IN_THINKING_MODE if mode != self.variables else None
        elif any(REASONING in each for each in turns):
            turns, remark = [*map(with_reasoning_inline, turns)], _INLINED
        placeholder = self._placeholder if self.images else None
        render = self._renderer(variables, tools=chat.tools, placeholder=placeholder).suited_to(turns)
        if chat.tools and render(turns) == replace(render, tools=None)(turns):
            raise BadRowError(
                "the chat template has no place for the tools' descriptions. Put them in the system turn and drop "
                "'tools', or give another --chat_template"
            )
        return turns, render, remark

    def _answer(self, render: Renderer, turns: list[Fields]) -> _Answer:
        """The last of these turns: its prompt, and what the model must write after that."""
        *before, last = turns
        prompt, text = render(before, cue=True), render(turns)
        completion = text[len(prompt) :] if text.startswith(prompt) else _realigned(render, turns)
        written, reasoning = completion.partition(THINK_END)[0], reasoning_of(last)
        if opens_reasoning(prompt) and (THINK_END not in completion or reasoning not in written):
            # The template opens the reasoning for the model, and leaves it out of a stored answer.
            completion = f"{reasoning}\n{THINK_END}\n\n{completion.rpartition(THINK_END)[2].lstrip()}"
        elif reasoning not in completion:
            if THINK_END in prompt[-20:] + completion or REASONING in last:
                raise BadRowError(f"the chat template cannot write the reasoning of this turn. {ANOTHER_TEMPLATE}")
            # The template strips it from stored answers, though the model writes it.
            plain = with_reasoning_apart(last)["content"]
            completion = last["content"].removesuffix(plain).lstrip() + completion.lstrip()
        if with_reasoning_apart(last)["content"].strip() not in completion:
            raise BadRowError("the chat template rewrites an answer, which then cannot be found. Give tokenised rows")
        closed = completion.rstrip()
        if closed.endswith(tuple(self._markers)):
            return _Answer(prompt, closed, completion[len(closed) :])
        if opener := self._next_opener(render, calls="tool_calls" in last):
            return _Answer(prompt, completion + opener)
        return _Answer(prompt, closed + (self.tokenizer.eos_token or ""))

    def _next_opener(self, render: Renderer, calls: bool) -> str | None:
        """The next role's own token, for templates whose turns have no closing one. Generation then stops at that."""
        render, turns = replace(render, tools=None), [_QUESTION, _CALLING if calls else _ANSWER]
        through, longer = render(turns), render([*turns, _RESULT if calls else _QUESTION])
        ending = through[-3:] if calls else through[through.rfind(_ANSWER["content"]) :]
        rest = longer[len(through) :] if longer.startswith(through) else longer.partition(ending)[2]
        asked = render([turn("user", MARK)], cue=True).partition(MARK)[2]
        openers = [marker for marker in self._markers if rest.lstrip().startswith(marker) and marker not in asked]
        return rest[: rest.index(openers[0]) + len(openers[0])] if openers else None

    def _span_within(self, text: str, start: int, completion: str, reply: Fields) -> Span | None:
        """Where a longer text has an answer whose prompt ends at `start`: whole, or without an empty reasoning."""
        calls = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        words = filter(None, (reasoning_of(reply), reply["content"].strip(), *calls))
        frame = min((max(0, completion.rfind(word)) for word in words), default=0)
        # Some templates put an end token after the last turn's own.
        shorter = completion.removesuffix(self.tokenizer.eos_token or "").rstrip()
        for form in (completion, *[shorter] * shorter.endswith(tuple(self._markers))):
            for skipped in range(1 if reasoning_of(reply) else frame + 1):
                if text.startswith(form[skipped:], start):
                    return start, start + len(form) - skipped
        return None

    def _span_of_turn(self, render: Renderer, turns: list[Fields], at: int, text: str) -> Span:
        """Where a turn's own words lie, with its reasoning, its calls and the marker that closes it."""
        blank = {key: value for key, value in turns[at].items() if key not in (REASONING, "tool_calls")}
        before, _, after = render([*turns[:at], blank | {"content": MARK}, *turns[at + 1 :]]).partition(MARK)
        start, content = _shared(before, text), with_reasoning_apart(turns[at])["content"].strip()
        if (found := text.find(content, start)) < 0:
            raise BadRowError("the chat template rewrites a weighted turn, which then cannot be found. Drop its weight")
        end = max(
            found + len(content),
            _shared(render(turns[: at + 1]).rstrip(), text) * ("tool_calls" in turns[at]),
        )
        closer = next((marker for marker in self._markers if after.startswith(marker)), "")
        return start, end + len(closer) * text.startswith(closer, end)

    def _tokenised(self, sequence: _Text, added: list[Span], removed: list[Span]) -> tuple[Encoded, list[Span]]:
        """The sequence, and where each token lies in its text."""
        text, tokens, offsets = sequence.text, list[int](), list[Span]()
        # A prompt that opens the reasoning ends in a line break, which would merge with that of an empty reasoning.
        cuts = sorted(
            start
            for start, _ in sequence.answers
            if text.startswith(f"{THINK_START}\n\n", start - len(THINK_START) - 1)
        )
        for start, end in pairwise([0, *cuts, len(text)]):
            own_tokens, own_offsets = self._tokens_of(text[start:end], sequence.delimiters)
            tokens += own_tokens
            offsets += [(start + first, start + last) for first, last in own_offsets]

        def labels(kept: list[Span], dropped: list[Span]) -> list[int]:
            pairs, is_kept, is_dropped = zip(tokens, offsets, strict=True), _meeting(kept), _meeting(dropped)
            return [token if is_kept(at) and not is_dropped(at) else IGNORED for token, at in pairs]

        answers = labels(sequence.answers, [])
        return Encoded(tokens, labels(sequence.answers + added, removed) if added else answers, answers), offsets

    def _tokens_of(self, text: str, delimiters: Delimiters | None) -> tuple[list[int], list[Span]]:
        if delimiters and delimiters.has_aliases(text):
            return delimiters.tokenised(text)
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise UserError("This tokenizer cannot locate the answers in a chat. Give tokenised rows instead.")
        return found["input_ids"], found["offset_mapping"]


def _shared(one: str, other: str) -> int:
    """The length of the start that two texts have in common."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are texts)


def _meeting(spans: list[Span]) -> Callable[[Span], bool]:
    """A test of whether a span overlaps any of these."""
    starts = sorted(start for start, _ in spans)
    furthest = [*accumulate((end for _, end in sorted(spans)), max, initial=0)]
    return lambda span: furthest[bisect_left(starts, span[1])] > span[0]


def _realigned(render: Renderer, turns: list[Fields]) -> str:
    """The last turn's text, where the conversation with it does not begin as its prompt does.

    The two are compared from the turn before it on, since a template may write earlier ones otherwise too.
    """
    marked = [*turns[:-2], turns[-2] | {"content": MARK}, turns[-1]]
    cue, text = (each.rpartition(MARK)[2] for each in (render(marked[:-1], cue=True), render(marked)))
    # Two tags that differ may begin alike.
    shared = re.sub(r"<[^<>]*$", "", cue[: _shared(cue, text)])
    return text[len(shared) :].lstrip() if cue[-1:].isspace() else text[len(shared) :]
