"""Finds which characters of a rendered chat belong to each answer, whatever the chat template is.

To find where an answer starts, the turns before it are rendered with the generation prompt, as at inference. The answer
starts where that text ends. It ends with the token at which generation stops.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.schemas.chats import REASONING, turn
from ds_toolkit.tokenize.chat_template import ANOTHER_TEMPLATE, MARK, Renderer, answer_indices
from ds_toolkit.tokenize.delimiters import Span
from ds_toolkit.tokenize.reasoning import THINK_END, answer_of, opens_reasoning, reasoning_of

# A chat with more supervised answers than this is searched with the linear-time method.
_MOST_ANSWERS_RENDERED_WHOLE = 16
# Sample turns, for finding out how a template behaves.
QUESTION, ANSWER = turn("user", "Question"), turn("assistant", "Answer")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tool", "arguments": {}}}
TOOL_CALL = turn("assistant", "") | {"tool_calls": [_CALL]}
TOOL_RESULT = turn("tool", "Result") | {"name": "tool", "tool_call_id": _CALL["id"]}


class ChatText(NamedTuple):
    """The text of one training sequence, with the character spans of its supervised answers."""

    text: str
    answers: list[Span]


class _Answer(NamedTuple):
    """The rendered text of an assistant turn, split as at inference: the prompt, and the completion to generate."""

    prompt: str
    completion: str
    # The text that the template writes after the stop token.
    rest: str = ""


@dataclass(frozen=True)
class AnswerLocator:
    """Finds the character spans of a chat's turns in the text that the chat template (`render`) makes of the chat."""

    render: Renderer
    turns: list[Fields]
    # The text of each of the tokenizer's special tokens.
    special_tokens: Collection[str]

    def texts(self, supervised: set[int]) -> list[ChatText]:
        """Render the chat for training, and find the character spans of the answers with the turn indices `supervised`.

        Return a list of texts with their spans. The first text is the whole conversation, and is usually the only one.
        But some templates rewrite earlier answers, for example by dropping their reasoning. Each such answer gets an
        extra text, in which it is the last turn.
        """
        if len(supervised) > _MOST_ANSWERS_RENDERED_WHOLE and (whole := self._long_chat_text(supervised)):
            return [whole]
        return self._texts_from_whole_prompts(supervised)

    def _texts_from_whole_prompts(self, supervised: set[int]) -> list[ChatText]:
        """Render the chat and locate each supervised answer, by rendering all turns before that answer.

        This works for any chat template, but its time is quadratic in the number of turns.
        """
        turns, texts = self.turns, []
        if len(turns) - 1 not in supervised:
            texts.append(ChatText(self.render(turns, add_generation_prompt=turns[-1]["role"] != "assistant"), []))
        for index in sorted(supervised, reverse=True):
            answer, span = self._last_answer(turns[: index + 1]), None
            if texts and texts[-1].text.startswith(answer.prompt):
                span = self._span_within(texts[-1].text, len(answer.prompt), answer.completion, turns[index])
            if not span:
                texts.append(ChatText("".join(answer), []))
                span = len(answer.prompt), len(answer.prompt) + len(answer.completion)
            texts[-1].answers.append(span)
        return texts

    def _long_chat_text(self, supervised: set[int]) -> ChatText | None:
        """Render a long chat and find its answers' character spans in linear time. Return None if this shortcut fails.

        The shortcut is to render each answer in a shortened chat. That chat keeps the opening turns, such as the system
        prompt, and the last two exchanges before the answer. The shortcut fails if an answer comes out differently
        there than in the whole chat.
        """
        turns, indices = self.turns, answer_indices(self.turns)
        contexts = [turns[: indices[0]] + turns[indices[max(0, n - 2)] : index] for n, index in enumerate(indices)]
        (whole,) = self._texts_from_whole_prompts(supervised & {len(turns) - 1})
        try:
            if not (starts := self._prompt_lengths(indices, contexts, whole.text)):
                return None
            for index, start, context in zip(indices, starts, contexts, strict=True):
                if index in supervised and index < len(turns) - 1:
                    completion = self._last_answer([*context, turns[index]]).completion
                    if not (span := self._span_within(whole.text, start, completion, turns[index])):
                        return None
                    whole.answers.append(span)
        except BadRowError:
            # The template may refuse a shortened chat although it renders the whole chat.
            return None
        return whole

    def _prompt_lengths(self, indices: list[int], contexts: list[list[Fields]], text: str) -> list[int] | None:
        """Return the position at which each answer's prompt ends in the rendered chat `text`, or None on a mismatch.

        `indices` are the answers' turn indices. `contexts` has a shortened chat for each answer, with only a few of the
        turns before that answer. Prompts are rendered from these short chats, because rendering every prompt in full
        would take quadratic time. A mismatch means that a prompt is not found at its expected position in `text`.
        """
        lengths = [len(self.render.prompt(contexts[0]))]
        # Work out only the text that each prompt adds to the previous prompt. That text must come next in `text`.
        for (previous, index), context in zip(pairwise(indices), contexts[1:], strict=True):
            earlier, prompt = self.render.prompt(context[: previous - index]), self.render.prompt(context)
            if not (prompt.startswith(earlier) and text.startswith(prompt[len(earlier) :], lengths[-1])):
                return None
            lengths.append(lengths[-1] + len(prompt) - len(earlier))
        # A template could depend on turns that the short chats leave out. So also check the full prompt of answers 1,
        # 2, 4, 8 and so on, and of the last answer.
        for number in {len(indices) - 1, *(2**power - 1 for power in range(len(indices).bit_length()))}:
            if self.render.prompt(self.turns[: indices[number]]) != text[: lengths[number]]:
                return None
        return lengths

    def _last_answer(self, turns: list[Fields]) -> _Answer:
        """Render turns that end with an answer, and split the text into the prompt and the completion to generate."""
        *before, last = turns
        prompt, text = self.render.prompt(before), self.render(turns)
        completion = text[len(prompt) :] if text.startswith(prompt) else self._realigned_completion(turns)
        written, reasoning = completion.partition(THINK_END)[0], reasoning_of(last)
        if opens_reasoning(prompt) and (THINK_END not in completion or reasoning not in written):
            # The generation prompt ends with <think>, but the template drops the reasoning from a stored answer.
            completion = f"{reasoning}\n{THINK_END}\n\n{completion.rpartition(THINK_END)[2].lstrip()}"
        elif reasoning not in completion:
            if THINK_END in prompt[-20:] + completion or REASONING in last:
                raise BadRowError(f"the chat template cannot write the reasoning of this turn. {ANOTHER_TEMPLATE}")
            # The template strips the reasoning from stored answers, but the model must learn to write it.
            completion = last["content"].removesuffix(answer_of(last)).lstrip() + completion.lstrip()
        if answer_of(last).strip() not in completion:
            raise BadRowError("the chat template rewrites an answer, which then cannot be found. Give tokenised rows")
        stripped = completion.rstrip()
        if stripped.endswith(tuple(self.special_tokens)):
            return _Answer(prompt, stripped, completion[len(stripped) :])
        if opener := self._next_turn_opener(after_tool_call="tool_calls" in last):
            return _Answer(prompt, completion + opener)
        return _Answer(prompt, stripped + (self.render.tokenizer.eos_token or ""))

    def _realigned_completion(self, turns: list[Fields]) -> str:
        """Return the rendered text of a chat's last answer, for a template that renders its prompt inconsistently.

        Usually the rendered chat begins with the prompt that the answer gets at inference. Here it does not, so the
        answer is taken to start where the two texts diverge. Only the text after the previous turn's content is
        compared, because earlier turns may differ too.
        """
        marked = [*turns[:-2], turns[-2] | {"content": MARK}, turns[-1]]
        prompt, text = (whole.rpartition(MARK)[2] for whole in (self.render.prompt(marked[:-1]), self.render(marked)))
        # Two different tags may begin with the same characters, so the shared text must not end inside a tag.
        shared = re.sub(r"<[^<>]*$", "", prompt[: common_length(prompt, text)])
        return text[len(shared) :].lstrip() if prompt[-1:].isspace() else text[len(shared) :]

    def _next_turn_opener(self, after_tool_call: bool) -> str | None:
        """Return the text that the template writes after an answer, up to and including the next turn's opening token.

        This is for templates without an end-of-turn token, where generation must stop at the next turn's opening token
        instead. Return None if the next turn does not open with a special token.
        """
        render, turns = replace(self.render, tools=None), [QUESTION, TOOL_CALL if after_tool_call else ANSWER]
        answered, longer = render(turns), render([*turns, TOOL_RESULT if after_tool_call else QUESTION])
        ending = answered[-3:] if after_tool_call else answered[answered.rfind(ANSWER["content"]) :]
        rest = longer[len(answered) :] if longer.startswith(answered) else longer.partition(ending)[2]
        generation_prompt = render.prompt([turn("user", MARK)]).partition(MARK)[2]
        for token in self.special_tokens:
            if rest.lstrip().startswith(token) and token not in generation_prompt:
                return rest[: rest.index(token) + len(token)]
        return None

    def _span_within(self, text: str, start: int, completion: str, reply: Fields) -> Span | None:
        """Check that the rendered chat `text` has an answer at position `start`. Return its span, or None if not.

        `reply` is the answer's turn, and `completion` is its rendered text. Some templates put an empty
        `<think></think>` block before an answer without reasoning. The answer is also accepted if `text` lacks that
        block.
        """
        calls = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        contents = filter(None, (reply["content"].strip(), *calls))
        content_start = min((max(0, completion.rfind(content)) for content in contents), default=0)
        skippable = 0 if reasoning_of(reply) else content_start
        # Some templates add an EOS token after the end-of-turn token of the last turn only.
        shorter = completion.removesuffix(self.render.tokenizer.eos_token or "").rstrip()
        forms = [completion, shorter] if shorter.endswith(tuple(self.special_tokens)) else [completion]
        for form, skipped in product(forms, range(skippable + 1)):
            if text.startswith(form[skipped:], start):
                return start, start + len(form) - skipped
        return None

    def span_of_turn(self, index: int, text: str) -> Span:
        """Return the character span of turn `index` in the rendered chat `text`. The turn may have any role.

        The span covers the turn's content, reasoning, tool calls and end-of-turn token.
        """
        turns = self.turns
        blank = {key: value for key, value in turns[index].items() if key not in (REASONING, "tool_calls")}
        before, _, after = self.render([*turns[:index], blank | {"content": MARK}, *turns[index + 1 :]]).partition(MARK)
        start, content = common_length(before, text), answer_of(turns[index]).strip()
        if (found := text.find(content, start)) < 0:
            raise BadRowError("the chat template rewrites a weighted turn, which then cannot be found. Drop its weight")
        end = found + len(content)
        if "tool_calls" in turns[index]:
            end = max(end, common_length(self.render(turns[: index + 1]).rstrip(), text))
        closer = next((token for token in self.special_tokens if after.startswith(token)), "")
        return start, end + len(closer) if text.startswith(closer, end) else end


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the prefix that two texts or two lists share."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
