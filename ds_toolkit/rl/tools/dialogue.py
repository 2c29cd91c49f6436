"""Play episodes with tools: after each turn of the model, run its calls and give it their results."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.schemas.chats import turn
from ds_toolkit.errors import UserError
from ds_toolkit.ops.decoding.draws import stream_seed
from ds_toolkit.ops.decoding.requests import Completion, Group, Sampler
from ds_toolkit.rl.episodes import Episode, Start, Transcript
from ds_toolkit.rl.tools.chat import ToolChat
from ds_toolkit.rl.tools.toolbox import Session, Toolbox, WorkerDiedError
from ds_toolkit.rl.tools.worker import TOO_LONG, Failure, Result

# A result with more characters than this for each token that is left is refused without being tokenised.
_CHARACTERS_PER_TOKEN = 64
_MALFORMED = Result.error("The tool call is malformed.")
_CRASHED = Result.error("The tool crashed or did not return.")


class Limits(NamedTuple):
    """The most tokens that may follow an episode's prompt, and the most turns that may get a reply."""

    tokens: int
    replies: float


@dataclass
class _Playing:
    """An episode that is being played."""

    start: Start
    seed: int
    transcript: Transcript
    # The tokens before the current turn.
    context: list[int]
    episode: Episode = field(default_factory=Episode)
    session: Session | None = None
    # What counts against the limits so far.
    tokens: int = 0
    replies: int = 0


class ToolDialogue:
    """Plays the episodes of one call of the sampler."""

    def __init__(
        self,
        toolbox: Toolbox,
        chat: ToolChat,
        limits: Limits,
        ends: frozenset[int],
        text_of: Callable[[Completion], str],
    ) -> None:
        self._toolbox, self._chat, self._limits, self._ends, self._text_of = toolbox, chat, limits, ends, text_of
        self._playing: list[_Playing] = []
        self._sessions = ExitStack()

    def play(self, sampler: Sampler, starts: Sequence[Start]) -> list[Episode]:
        """Return one episode for each seed of each start, in order."""
        self._playing = [
            _Playing(start, seed, Transcript(start.record["turns"]), start.prompt)
            for start in starts
            for seed in start.seeds
        ]
        with self._sessions:
            if self._toolbox.environment:
                self._reset_environments()
            by_prompt = groupby(self._playing, lambda playing: (playing.context, playing.tokens))
            groups = [
                Group(context, [playing.seed for playing in members], self._limits.tokens - spent)
                for (context, spent), members in by_prompt
            ]
            sampler.sample(groups, self)
            for playing in self._playing:
                self._take_reward(playing)
                playing.episode.transcript = playing.transcript
        return [playing.episode for playing in self._playing]

    def _open(self, playing: _Playing) -> Session:
        playing.session = session = self._toolbox.open_session()
        self._sessions.callback(session.close)
        session.ask("begin", playing.start.world_seed, playing.start.record["columns"])
        return session

    def _reset_environments(self) -> None:
        """Reset all environments side by side. An observation is appended to the prompt's last turn, as in TRL."""
        for playing, session in [(playing, self._open(playing)) for playing in self._playing]:
            try:
                answer = session.answer()
            except WorkerDiedError:
                answer = Failure("crashed, or did not return")
            observation, playing.transcript.environment = self._unless_failed(answer, "reset", playing)
            if observation:
                self._observe(playing, observation)

    def _observe(self, playing: _Playing, observation: str) -> None:
        *earlier, last = playing.transcript.prompt
        playing.transcript.prompt = [*earlier, last | {"content": last["content"] + observation}]
        playing.tokens = self._limits.tokens
        if len(observation) <= self._limits.tokens * _CHARACTERS_PER_TOKEN:
            playing.context = self._chat.prompt(playing.transcript.prompt)
            playing.tokens = max(0, len(playing.context) - len(playing.start.prompt))
        if playing.tokens >= self._limits.tokens:
            raise UserError(
                f"The text that {self._toolbox.environment}.reset returned for {playing.start.place} takes all "
                f"{self._limits.tokens} tokens of --max_completion_length. Raise that, or return less."
            )

    def _unless_failed(self, answer: Any, method: str, playing: _Playing) -> Any:
        if isinstance(answer, Failure):
            raise UserError(
                f"{self._toolbox.environment}.{method} {answer.what}, on {playing.start.place}. Correct it."
            )
        return answer

    def reply_to(self, number: int, completion: Completion) -> bool:
        playing = self._playing[number]
        transcript, text = playing.transcript, self._text_of(completion)
        message, is_malformed = self._chat.read(playing.context, completion.tokens, text, transcript.calls + 1)
        transcript.messages.append(message)
        playing.episode.add(playing.context, completion, message["content"])
        playing.tokens += len(completion.tokens)
        calls, room = message.get("tool_calls"), self._limits.tokens - playing.tokens
        if completion.is_truncated or not (calls or is_malformed):
            return self._end(playing, completion.is_truncated)
        if room <= 0 or playing.replies >= self._limits.replies:
            return self._end(playing, is_truncated=True)
        playing.replies += 1
        if calls:
            session = playing.session or self._open(playing)
            session.ask("call", [call["function"] for call in calls], room * _CHARACTERS_PER_TOKEN)
        return True

    def next_turn(self, number: int) -> Group | None:
        playing = self._playing[number]
        transcript, earlier = playing.transcript, playing.episode.texts[-1].tokens
        calls = transcript.messages[-1].get("tool_calls")
        results = self._results(playing, len(calls)) if calls else [_MALFORMED]
        transcript.calls += len(results)
        # An environment that has lost its process has also lost its state.
        can_go_on = playing.session or not self._toolbox.environment
        for attempt in (results, [Result.error(TOO_LONG)] * len(results)) if can_go_on else ():
            replies = self._as_messages(attempt, calls)
            # A template may refuse what the model wrote, such as two calls in one turn.
            with suppress(BadRowError):
                messages = [*transcript.prompt, *transcript.messages, *replies]
                context = self._chat.next_context(earlier, messages, self._ends)
                if (spent := playing.tokens + max(0, len(context) - len(earlier))) < self._limits.tokens:
                    transcript.messages += replies
                    transcript.failures += sum(result.is_error for result in attempt)
                    playing.context, playing.tokens = context, spent
                    return Group(context, [stream_seed(playing.seed, playing.replies)], self._limits.tokens - spent)
        transcript.failures += len(results)
        self._end(playing, is_truncated=True)
        return None

    def _results(self, playing: _Playing, count: int) -> list[Result]:
        assert playing.session
        try:
            return list(playing.session.answer())
        except WorkerDiedError:
            playing.session = None
            return [_CRASHED] * count

    def _as_messages(self, results: list[Result], calls: list[Fields] | None) -> list[Fields]:
        if not calls:
            return [turn(self._chat.error_role, results[0].text)]
        return [
            turn("tool", result.text) | {"name": call["function"]["name"], "tool_call_id": call["id"]}
            for call, result in zip(calls, results, strict=True)
        ]

    def _end(self, playing: _Playing, is_truncated: bool) -> bool:
        playing.episode.is_truncated = is_truncated
        if playing.session and self._toolbox.environment:
            playing.session.ask("finish")
        elif playing.session:
            playing.session.close()
        return False

    def _take_reward(self, playing: _Playing) -> None:
        """Store the environment's reward and last state. If its process has died, there is no reward."""
        if not (playing.session and self._toolbox.environment):
            return
        with suppress(WorkerDiedError):
            answer = playing.session.answer()
            if not isinstance(answer, Failure) and not math.isfinite(answer[0] or 0):
                answer = Failure(f"returned {answer[0]}")
            playing.transcript.reward, playing.transcript.environment = self._unless_failed(
                answer, "get_reward", playing
            )
