"""GRPO in one process: prompts, reward functions, advantages, and the sampler against a plain loop."""

import asyncio
import json
import math
import re
import signal
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from ds_toolkit.batching.steps import Position, StepOrder
from ds_toolkit.config.parsing import typed_values
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rollouts import advantages, weighted_rewards
from ds_toolkit.errors import UserError
from ds_toolkit.ops.decoding.requests import Completion
from ds_toolkit.rl.reward_model import RewardModel
from ds_toolkit.rl.rewards import RewardInput, Rewards
from ds_toolkit.train.step.rollouts import share_of
from tests.support import grpo, tiny
from tests.support.tasks import shown, splits_of, task_for

CPU = torch.device("cpu")
ASKED = [{"role": "user", "content": "Hi"}]


def task_with(model=None, template=tiny.TEMPLATE, **values):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    if "system_prompt" not in values:
        values = {"apply_chat_template": False} | values
    return task_for(
        model or tiny.model("llama"), tokenizer, **typed_values({"reward_funcs": "regex:a", "do_train": True} | values)
    )


def scores(functions, texts=("a", "b"), answer=None, prompt="Hi", **values):
    turns = prompt if isinstance(prompt, list) else None
    record = {"prompt": prompt, "turns": turns, "answer": answer, "columns": {"prompt": prompt, "Level": 3}}
    rewards = Rewards(Settings.of(typed_values({"reward_funcs": functions} | values)))
    for each in rewards.models:
        each.load(CPU)
    return rewards.score([RewardInput("rows, line 4", record, list(texts), [[5]] * len(texts))], None)[0]


@pytest.mark.parametrize(
    ("row", "values", "text", "prompt", "answer"),
    [
        ({"prompt": "1 + 1 =", "Answer": 2}, {}, "1 + 1 =", "1 + 1 =", 2),
        ({"question": "Hi", "answer": [1, 2]}, {}, "Hi\n", "Hi", [1, 2]),
        ({"problem": "Hi", "solution": "long", "answer": "x"}, {}, "Hi\n", "Hi", "x"),
        ({"prompt": ASKED, "messages": ASKED * 2, "solution": ""}, {}, "<s>user:Hi<pad><s>assistant:", ASKED, None),
        (
            {"messages": [*ASKED, {"role": "assistant", "content": "Yo"}]},
            {},
            "<s>user:Hi<pad><s>assistant:",
            ASKED,
            "Yo",
        ),
        ({"prompt": "Hi"}, {"apply_chat_template": True}, "<s>user:Hi<pad><s>assistant:", "Hi", None),
        ({"instruction": "Do", "input": "it", "output": "ok"}, {}, "Do\nit\n", "Do\nit", "ok"),
        ({"Task": "Hi", "Gold": "g"}, {"source_column": "Task", "target_column": "gold"}, "Hi\n", "Hi", "g"),
        ({"text": "Once"}, {}, "Once", "Once", None),
    ],
)
def test_a_row_is_its_prompt_and_keeps_its_columns(row, values, text, prompt, answer):
    task = task_with(**values)
    rows, notices = splits_of(task, train=[row])
    record = json.loads(rows["train"].values("record")[0])
    assert shown(task, rows["train"]) == [text] and task.name == "grpo"
    assert (record["prompt"], record["answer"], record["columns"]) == (prompt, answer, row)
    assert "nothing left" not in notices and not rows["train"].unread_columns


def test_a_prompt_without_room_is_left_out_and_named():
    task = task_with(max_length=20, max_completion_length=15)
    rows, notices = splits_of(task, train=[{"prompt": "12345"}, {"prompt": "123456"}])
    assert shown(task, rows["train"]) == ["12345"] and "Leaving out 1 row" in notices and "row 2" in notices


def test_by_default_a_prompt_is_whole_up_to_the_positions_that_its_completion_leaves():
    task = task_with(tiny.model("llama", max_position_embeddings=4096), max_completion_length=96)
    prompts = [*"abcdefghijklmnopqrst", "d" * 3999 + "?", "d" * 4000 + "?"]
    rows, notices = splits_of(task, train=[{"prompt": prompt} for prompt in prompts])
    assert shown(task, rows["train"]) == prompts[:-1] and "1 row" in notices and "row 22" in notices


@pytest.mark.parametrize(("kind", "changes"), [("llama", {"max_position_embeddings": 2**17}), ("mamba", {})])
def test_the_worst_case_rows_are_sized_by_the_prompts_and_not_by_the_positions(kind, changes):
    task = task_with(tiny.model(kind, **changes))
    rows = splits_of(task, train=[{"prompt": "a" * 3000}, {"prompt": "b"}])[0]["train"]
    assert task.sampling.worst_case_rows(rows, 2).longest()[0] == 3000 + 512
    without_data = replace(rows, table=rows.table.select_columns(["source_size", "target_size", "items"]))
    assert task.sampling.worst_case_rows(without_data, 2).longest()[0] == task.encoder.usual_length == 2048 + 512


@pytest.mark.parametrize("split", ["train", "validation"])
def test_an_answer_without_a_number_is_found_before_training(split):
    rows = [{"prompt": "a", "answer": answer} for answer in (*range(49), None, "seven", 1.5)]
    # The rows that another reward has left in the cache must not hide it.
    assert len(splits_of(task_with(reward_funcs="exact_match"), **{split: rows})[0][split]) == 52
    with pytest.raises(UserError, match="row 51: the answer 'seven' has no number"):
        splits_of(task_with(reward_funcs="final_number"), **{split: rows})
    assert len(splits_of(task_with(reward_funcs="final_number"), test=rows)[0]["test"]) == 52


@pytest.mark.parametrize("row", [{"prompt": ASKED}, {"messages": ASKED}, {"question": "Hi"}, {"instruction": "Hi"}])
def test_a_rows_tools_are_in_its_prompt_or_it_is_refused(row):
    rows = [row | {"tools": [{"type": "function", "function": {"name": "weather"}}]}]
    listing = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + tiny.TEMPLATE
    task = task_with(template=listing, apply_chat_template=True)
    assert shown(task, splits_of(task, train=rows)[0]["train"]) == ["weather;<s>user:Hi<pad><s>assistant:"]
    with pytest.raises(UserError, match=r"row 1: .*tools"):
        splits_of(task_with(apply_chat_template=True), train=rows)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_reward_sees_special_tokens_but_for_the_end_and_padding(is_truncated):
    task = task_with()
    task.encoder.tokenizer.pad_token = "<pad>"
    tokens = task.encoder.tokenizer("a<s>b<pad>c" if is_truncated else "a<s>b<pad>c</s>")["input_ids"]
    assert tiny.START in tokens and task.sampling.text_of(Completion(tokens, is_truncated, 0.0, 0.0)) == "a<s>bc"


def test_other_answers_make_another_run():
    first, second = (splits_of(task_with(), train=[{"prompt": "a", "answer": n}])[0]["train"] for n in (1, 2))
    assert first.digest() != second.digest()


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"task": "grpo", "reward_funcs": None}, "Name it with --reward_funcs"),
        ({"reward_funcs": "final_numbr"}, "final_number"),
        ({"reward_funcs": "regex:("}, "no regular expression"),
        ({"reward_funcs": grpo.FILE}, "no function in it"),
        ({"reward_funcs": f"{grpo.FILE}:breif"}, "Did you mean brief"),
        ({"reward_funcs": "absent.py:f"}, "absent.py"),
        ({"reward_funcs": "exact_match"}, "has none. Name their column"),
        ({"reward_weights": [1, 2]}, "for each of the 1"),
        ({"loss_type": "ipo"}, "Give dapo or grpo or dr_grpo"),
        ({"loss_type": "bnpo"}, "dapo or grpo or dr_grpo"),
        ({"task": "dpo", "reward_funcs": None, "loss_type": "dapo"}, "Give sigmoid or hinge"),
        ({"task": "causal_lm"}, "--reward_funcs does nothing"),
        ({"temperature": 0}, "above 0"),
        ({"top_p": 1.5}, "at most 1"),
        ({"num_generations": 1}, "at least 2"),
        ({"max_completion_length": 128}, "leaves no prompt"),
        ({"long_rows": "cut"}, "Drop --long_rows"),
        ({"metric_for_best_model": "loss"}, "no loss"),
        ({"use_vllm": True}, "vLLM"),
        ({"source_column": "absent"}, "not among them"),
    ],
)
def test_mistakes(values, phrase):
    with pytest.raises(UserError, match=phrase):
        splits_of(task_with(**values), train=[{"prompt": "a"}])


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("exact_match", 12, [" 12\n"], ["12.", ""]),
        (
            "final_number",
            "3 * 400 = 1200\n#### 1,200",
            ["It is $1,200.00.", "5, 1200"],
            ["1200 or 3", "200", "-1200", "no"],
        ),
        ("final_number", -0.5, ["x = -.5", "\N{MINUS SIGN}0.50"], ["1-0.5", "0.5"]),
        ("final_number", 1e-7, ["0.0000001"], ["7", "-7"]),
        ("regex:^<a>.*</a>$", None, ["<a>\n</a>"], ["x<a></a>"]),
    ],
)
def test_built_in_rewards(name, answer, right, wrong):
    assert scores(name, right + wrong, answer).rewards == [[1]] * len(right) + [[0]] * len(wrong)


def test_a_row_without_an_answer_has_no_built_in_reward():
    assert np.isnan(scores("exact_match").rewards).all()


@pytest.mark.parametrize("prompt", ["Hi", ASKED])
def test_a_function_is_called_as_trl_calls_it(prompt):
    def judge(prompts, completions, completion_ids, log_metric, log_extra, trainer_state, **columns):
        assert (prompts, completion_ids, columns) == ([prompt] * 2, [[5]] * 2, {"Level": [3, 3]})
        assert completions[0] == ("a" if prompt == "Hi" else [{"role": "assistant", "content": "a"}])
        # As checkers of mathematics do, which only the main thread may.
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        log_metric("found", 0.5)
        log_extra("guess", "xy")
        return torch.tensor([1, 2])

    async def later(**_):
        await asyncio.sleep(0)
        return [None, True]

    verdict = scores([judge, later], prompt=prompt)
    np.testing.assert_equal(verdict.rewards, [[1, math.nan], [2, 1]])
    assert (verdict.metrics, verdict.columns) == ([("found", 0.5)], {"guess": ["x", "y"]})


async def sleeps(**_):
    await asyncio.sleep(30)


def backtracks(**_):
    re.match("(a+)+b", "a" * 99)


async def backtracks_later(**_):
    await asyncio.sleep(0)
    backtracks()


def swallows(**_):
    while True:
        try:
            time.sleep(30)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda **_: [1], "returned 1 value for 2 completions"),
        (lambda **_: 1.0, "returned a float for 2"),
        (lambda **_: [1, math.nan], "returned 'nan'"),
        (lambda **_: [1, math.inf], "returned 'inf'"),
        (lambda **_: [1, "1"], "returned '1'"),
        (lambda **_: [1, np.ones(2)], "a number or None"),
        (lambda **_: {}["x"], r"raised KeyError \('x'\) at line \d+ of .*test_grpo_parts.py"),
        (lambda completions, solution, **_: [], "'solution'.*rows must have its columns"),
        (sleeps, "no result in 0.05 s"),
        (swallows, "no result in 0.05 s"),
        (backtracks, "no result in 0.05 s"),
        (backtracks_later, "no result in 0.05 s"),
    ],
)
def test_a_failure_names_the_function_and_the_row(function, phrase):
    with pytest.raises(UserError, match=phrase) as caught:
        scores([function], reward_timeout=0.05 if "no result" in phrase else 60)
    assert function.__name__ in str(caught.value) and "rows, line 4" in str(caught.value)


def test_the_timeout_ends_a_regex_that_backtracks():
    with pytest.raises(UserError, match=r"regex gave no result in 0\.05 s"):
        scores("regex:^(a+)+$", ["a" * 99 + "b"], reward_timeout=0.05)


def test_asynchronous_rewards_run_side_by_side_also_within_a_notebooks_loop():
    started = []

    async def meets(completions, **_):
        started.append(None)
        while len(started) % 2:
            await asyncio.sleep(0)
        return [1] * len(completions)

    async def cell():
        return scores([meets, meets], reward_timeout=5)

    assert scores([meets, meets], reward_timeout=5).rewards == asyncio.run(cell()).rewards == [[1, 1], [1, 1]]


@pytest.mark.parametrize("prompt", ["Hi", ASKED])
def test_a_reward_model_scores_as_transformers_does(prompt, model_folder, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder("llama"), num_labels=1)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    form = "Hi{}" if prompt == "Hi" else "<s>user:Hi<pad><s>assistant:{}<pad>"
    expected = [model(**tokenizer(form.format(text), return_tensors="pt")).logits.item() for text in ("a", "bcd")]
    assert np.ravel(scores(str(tmp_path), ("a", "bcd"), prompt=prompt).rewards) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UserError, match="not a classifier"):
        scores(str(model_folder("llama")))


def saved_judge(folder, tokenizer, config):
    config.architectures = ["LlamaForSequenceClassification"]
    for each in (config, tokenizer):
        each.save_pretrained(folder)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return str(folder)


def record_of(row, **values):
    return json.loads(splits_of(task_with(**values), train=[row])[0]["train"].values("record")[0])


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "Hi"}, {}),
        ({"question": "Hi"}, {}),
        ({"question": "Hi"}, {"source_prefix": "Q: "}),
        ({"question": "Hi"}, {"source_prefix": "Q: ", "system_prompt": "Judge", "chat_template_kwargs": {"mode": "m"}}),
        ({"prompt": ASKED}, {"system_prompt": "Judge"}),
    ],
)
def test_a_reward_model_gets_the_tokens_of_its_training(row, flags, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ mode }}" + tiny.TEMPLATE
    training = task_for(tiny.model("llama"), tokenizer, task="reward", do_train=True, **flags)
    (pair,) = splits_of(training, train=[row | {"chosen": "Yo", "rejected": "No"}])[0]["train"].take([0])
    judge = RewardModel(saved_judge(tmp_path, training.encoder.tokenizer, training.source.config), Settings.of({}))
    # The policy may be prompted otherwise than the reward model was.
    for own in [{}, flags, *[{"apply_chat_template": True}] * (row != {"prompt": "Hi"})]:
        assert judge._tokens(record_of(row, **own), "Yo") == pair["input_ids"][: pair["branches"][0]]


def test_a_reward_model_from_elsewhere_reads_what_the_policy_did(tmp_path):
    config = tiny.model("llama").config
    config.num_labels = 1
    judge = RewardModel(name := saved_judge(tmp_path, tiny.tokenizer(), config), Settings.of({}))
    for row, text in (({"question": "Hi"}, "Hi\nYo"), ({"Prompt": "Hi"}, "HiYo"), ({"text": "Hi"}, "HiYo")):
        assert judge._tokens(record_of(row), "Yo") == tiny.tokenizer()(text)["input_ids"]
    with pytest.raises(UserError, match="has them as input_ids"):
        record_of({"input_ids": [5, 6]}, reward_funcs=name)


def test_a_prompt_that_a_reward_model_has_no_room_for_is_found_before_training(tmp_path):
    config = tiny.model("llama", max_position_embeddings=16, num_labels=1).config
    values = {"reward_funcs": saved_judge(tmp_path, tiny.tokenizer(), config), "max_completion_length": 4}
    rows = [{"prompt": "a" * 12}] * 19 + [{"prompt": "a" * 16}]
    with pytest.raises(UserError, match="16 positions, too few for the prompt of rows, row 20"):
        splits_of(task_with(**values), train=rows)
    assert len(splits_of(task_with(max_length=16, **values), train=rows)[0]["train"]) == 19


def test_a_text_prompt_goes_through_the_template_by_default_and_a_rendered_one_stays():
    tokenizer, rendered = tiny.tokenizer(), "<s>user:Hi<pad><s>assistant:"
    tokenizer.chat_template = tiny.TEMPLATE
    task = task_for(tiny.model("llama"), tokenizer, **typed_values({"reward_funcs": "regex:a", "do_train": True}))
    rows, said = splits_of(task, train=[{"prompt": "Hi"}, {"prompt": rendered}])
    assert shown(task, rows["train"]) == [rendered] * 2 and "markers are in 1 row" in said


def test_an_unscored_completion_is_not_a_zero():
    by_function = np.array([[[1, math.nan], [math.nan, 2], [math.nan, math.nan], [0.5, 1]]])
    rewards = weighted_rewards(by_function, [1, 0.5])
    np.testing.assert_equal(rewards, [[1, 1, math.nan, 1]])
    assert not advantages(rewards, "group").any() and not advantages(np.full((1, 3), 0.1), "none").any()
    assert advantages(np.array([[1, math.nan, 3]]), "group")[0] == pytest.approx(np.array([-1, 0, 1]) / (2**0.5 + 1e-4))


@pytest.mark.parametrize(("groups", "size", "ranks"), [(1, 8, 3), (3, 4, 2), (16, 8, 4), (1, 2, 5)])
def test_ranks_get_equal_shares_and_divide_few_groups(groups, size, ranks):
    shares = [share_of([*range(groups)], size, rank, ranks) for rank in range(ranks)]
    members = Counter((group, member) for share in shares for group in share for member in share[group])
    counts = [sum(map(len, share.values())) for share in shares]
    assert len(members) == members.total() == groups * size and max(counts) - min(counts) <= 1
    assert sum(map(len, shares)) < groups + ranks


def test_steps_that_repeat_their_rows_resume_in_between():
    order = StepOrder(5, 2, None, repeats=3)
    whole, position = [step.tolist() for step in order], Position()
    assert whole == [[0, 1]] * 3 + [[2, 3]] * 3 + [[4]] * 3
    for done, step in enumerate(whole):
        assert [each.tolist() for each in StepOrder(5, 2, None, start=position, repeats=3)] == whole[done:]
        position = order.after(position, len(step))
    assert position == Position(epoch=1)
