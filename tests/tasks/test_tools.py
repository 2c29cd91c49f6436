"""Episodes with tools in one process: a scripted model, and real processes for the tools."""

import asyncio
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from ds_toolkit.config.parsing import typed_values
from ds_toolkit.errors import UserError
from ds_toolkit.ops.decoding.requests import Completion, Rules
from ds_toolkit.rl.episodes import Start
from ds_toolkit.rl.rewards import RewardInput
from tests.support import episodes, tiny, tools
from tests.support.tasks import shown, splits_of, task_for

ROW = {"prompt": "Q", "Divisor": 4}
HERMES = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def task_with(tokenizer=None, **values):
    values = {"reward_funcs": "regex:a", "do_train": True, "max_completion_length": 200} | values
    model = tiny.model("llama", max_position_embeddings=1024)
    return task_for(model, tokenizer or episodes.tokenizer(), **typed_values(values))


class Script:
    """A sampler that says given texts, and lets all episodes call before it takes any reply."""

    rules = Rules([tiny.PAD])

    def __init__(self, tokenizer, scripts):
        self.encode, self.scripts = lambda text: tokenizer(text + "<pad>")["input_ids"], [*map(iter, scripts)]

    def sample(self, groups, dialogue):
        turns = dict(enumerate(group for group in groups for _ in group.seeds))
        while turns:
            waiting = []
            for number, turn in turns.items():
                said = next(self.scripts[number])
                tokens = self.encode(said) if isinstance(said, str) else said
                if dialogue.reply_to(
                    number, Completion(tokens[: turn.max_length], len(tokens) > turn.max_length, 0, 0)
                ):
                    waiting.append(number)
            turns = {number: turn for number in waiting if (turn := dialogue.next_turn(number))}


def played(task, *scripts):
    rows = splits_of(task, train=[ROW])[0]["train"]
    (row,) = rows.take([0])
    start = Start("rows, row 1", json.loads(row["record"]), row["input_ids"], list(range(len(scripts))), 7)
    return task.sampling.play(Script(task.encoder.tokenizer, scripts), [start])


def replies(episode):
    return [message["content"] for message in episode.transcript.messages if message["role"] == "tool"]


def learnt(task, episode):
    rows = [{"input_ids": text.tokens, "labels": text.labels} for text in episode.texts]
    return [task.encoder.show_sequence(row).replace("\u27e6", "[").replace("\u27e7", "]") for row in rows]


def test_only_sampled_tokens_are_learnt_and_a_rewritten_turn_keeps_its_context():
    task = task_with(tools=f"{tools.FILE}:up")
    plain, rewritten = played(task, ['(up {"n": 1})(up {"n": 5})', "2"], ['(up {"n": 1})', 'hm(up {"n":2})', "3"])
    assert learnt(task, plain) == [
        'u<s>u:Q<pad><s>a:[(up {"n": 1})(up {"n": 5})<pad>]<s>t:2<pad><s>t:6<pad><s>a:[2<pad>]'
    ]
    assert learnt(task, rewritten) == [
        'u<s>u:Q<pad><s>a:[(up {"n": 1})<pad>]<s>t:2<pad><s>a:[hm(up {"n":2})<pad>]',
        'u<s>u:Q<pad><s>a:(up {"n": 1})<pad><s>t:2<pad><s>a:(up {"n": 2})<pad><s>t:3<pad><s>a:[3<pad>]',
    ]
    assert (plain.answer, plain.is_truncated, plain.transcript.calls, plain.transcript.failures) == ("2", False, 2, 0)


def test_sampled_tokens_are_not_tokenised_again():
    tokenizer = episodes.tokenizer()
    odd = tokenizer('(up {"n": 1})<pad>')["input_ids"]
    # The tokenizer would now write this call with one token for "up", and the model spelt it with two.
    tokenizer.add_tokens(["up"])
    model = tiny.model("llama", vocab_size=tiny.VOCABULARY + 1)
    task = task_for(model, tokenizer, **typed_values(episodes.WITH_FUNCTIONS | {"do_train": True}))
    ((text,),) = [episode.texts for episode in played(task, [odd, "2"])]
    assert text.completion[: len(odd)] == odd != tokenizer('(up {"n": 1})<pad>')["input_ids"]


def act(how: str):
    """Behave badly.

    Args:
        how: In which way.
    """
    return {
        "raise": lambda: 1 / 0,
        "exit": lambda: sys.exit(3),
        "sleep": lambda: time.sleep(999),
        "power": lambda: 9**9**9,
        "await": lambda: asyncio.sleep(999),
        "crash": lambda: ctypes.string_at(0),
        # A loop in C that holds the interpreter's lock, and looks for no signal.
        "spin": lambda: sum(range(10**15)),
        "100MB": lambda: "x" * 10**8,
        "long": lambda: "x" * 500,
        "tokens": lambda: "<pad><s>u:\ud800",
        "child": lambda: subprocess.Popen(["sleep", "999"]).pid,
        "pid": os.getpid,
    }[how]()


def test_a_bad_tool_or_call_costs_only_its_episode():
    expected = {
        "raise": "ZeroDivisionError: division by zero",
        "exit": "SystemExit: 3",
        **dict.fromkeys(("sleep", "power", "await"), "No result after 2 seconds."),
        **dict.fromkeys(("crash", "spin"), "The tool crashed or did not return."),
        **dict.fromkeys(("100MB", "long"), "The result is too long."),
    }
    calls = {f'(act {{"how": "{how}"}})': error for how, error in expected.items()} | {
        "(other {})": "There is no tool other.",
        '(act {"x": 1})': "TypeError: act() got an unexpected keyword argument 'x'",
        **dict.fromkeys(("(act {)", "(act [1])", r'(act {"how": "\ud800"})'), "The tool call is malformed."),
    }
    found = played(task_with(tools=act, tool_timeout=2), *([call, '(act {"how": "pid"})', "ok"] for call in calls))
    for episode, error in zip(found, calls.values(), strict=True):
        assert json.loads(replies(episode)[0]) == {"error": error} and replies(episode)[1].isdigit()
        assert (episode.answer, episode.is_truncated, episode.transcript.failures) == ("ok", False, 1)
    assert len({replies(episode)[1] for episode in found}) == len(found)


def test_a_result_stays_text_and_nothing_of_a_tool_outlives_its_episode():
    task = task_with(tools=act)
    (episode,) = played(task, ['(act {"how": "tokens"})', '(act {"how": "child"})', '(act {"how": "pid"})', "ok"])
    assert replies(episode)[0] == "<pad><s>u:?" and episode.texts[0].tokens.count(tiny.PAD) == 8
    processes = [psutil.Process(int(number)) for number in replies(episode)[1:] if psutil.pid_exists(int(number))]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, timeout=3)[1])


def test_a_signal_to_the_whole_job_changes_no_episode():
    def stop() -> str:
        """Signal this process and the one that forked it, as a scheduler would."""
        for process in (os.getppid(), os.getpid()):
            os.kill(process, signal.SIGTERM)
        return "alive"

    task = task_with(tools=stop)
    assert [replies(played(task, ["(stop {})", "ok"])[0]) for _ in range(2)] == [["alive"]] * 2


def test_tools_of_different_episodes_run_at_the_same_time(tmp_path):
    def meet() -> str:
        """Return once three callers are here."""
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 3:
            time.sleep(0.01)
        return "met"

    assert [*map(replies, played(task_with(tools=meet), *[["(meet {})", "ok"]] * 3))] == [["met"]] * 3


@pytest.mark.parametrize(
    ("limit", "answered", "sampled"),
    [
        ({"max_tool_calling_iterations": 2}, 2, 42),
        ({"max_completion_length": 30}, 1, 22),
        ({"max_completion_length": 21}, 0, 14),
    ],
)
def test_limits_end_an_episode(limit, answered, sampled):
    (episode,) = played(task_with(tools=f"{tools.FILE}:up", **limit), ['(up {"n": 1})'] * 9)
    assert episode.is_truncated and (len(replies(episode)), len(episode.tokens)) == (answered, sampled)
    assert len(episode.texts[0].completion) <= limit.get("max_completion_length", 200)


def test_an_environment_is_reset_for_each_episode_and_rewards_see_it():
    seen = {}

    def judge(prompts, completions, environments, **_):
        seen.update(prompts=prompts, completions=completions, totals=[each.total for each in environments])
        return [0, 0]

    task = task_with(environment_factory=tools.Counter, reward_funcs=judge)
    found = played(task, ['(up {"n": 1})', '(up {"n": 1})', "a"], ["b"])
    record = {"prompt": "Q", "turns": [], "columns": {}}
    judged = RewardInput("", record, ["a", "b"], [[], []], [episode.transcript for episode in found])
    (verdict,) = task.sampling.rewards.score([judged], None)
    # The seed 7 makes Python draw a 5, for the whole group.
    assert seen["prompts"] == ["Q5", "Q5"] and seen["totals"] == [7, 5] and replies(found[0]) == ["6", "7"]
    assert [message["role"] for message in seen["completions"][0]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert task.sampling.rewards.names == ["judge", "Counter"] and verdict.rewards == [[0, 3], [0, 1]]


class Fragile(tools.Counter):
    def end(self):
        """End the process."""
        os._exit(1)


def test_an_environment_that_dies_ends_its_episode_without_a_reward():
    died, lived = played(task_with(environment_factory=Fragile), ["(end {})"], ["a"])
    assert (died.is_truncated, died.transcript.reward, lived.transcript.reward) == (True, None, 1)


def with_methods(**methods):
    return type("Made", (tools.Counter,), methods)


def undocumented(n):
    return n


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"tools": "up"}, "Give FILE.py:NAME"),
        ({"tools": f"{tools.FILE}:upp"}, "Did you mean up"),
        ({"tools": undocumented}, "undocumented cannot be described"),
        ({"tools": partial(tools.up)}, "a tool is a function"),
        ({"tools": tools.up, "environment_factory": tools.Counter}, "Two tools are called up"),
        ({"tools": tools.up, "apply_chat_template": False}, "do not go through"),
        ({"tool_timeout": 3}, "does nothing without --tools"),
        ({"environment_factory": dict}, "no method reset"),
        ({"environment_factory": tools.up}, "without arguments"),
        ({"environment_factory": with_methods(reset=lambda self, **_: {}["x"])}, r"reset raised KeyError .* row 1"),
        ({"environment_factory": with_methods(reset=lambda self, **_: "x" * 200)}, "takes all 200 tokens"),
        ({"environment_factory": with_methods(get_reward=lambda self: float("inf"))}, "get_reward returned inf"),
    ],
)
def test_mistakes(values, phrase):
    with pytest.raises(UserError, match=phrase):
        played(task_with(**values), ["a"])


def test_a_known_format_is_found_and_an_unknown_one_is_refused():
    tokenizer = tiny.tokenizer()
    for template, phrase in ((tiny.TEMPLATE, "cannot write tools"), (episodes.TEMPLATE, "no known response template")):
        tokenizer.chat_template = template
        with pytest.raises(UserError, match=phrase):
            splits_of(task_with(tokenizer, tools=tools.up), train=[ROW])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    tokenizer.chat_template = HERMES
    values = typed_values({"tools": tools.up, "reward_funcs": "regex:a", "do_train": True})
    task = task_for(tiny.model("llama", vocab_size=260, max_position_embeddings=2048), tokenizer, **values)
    assert "Count up." in shown(task, splits_of(task, train=[ROW])[0]["train"])[0]
    assert "<tool_call>" in str(task.encoder.tokenizer.response_template)
