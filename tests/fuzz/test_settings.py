"""Settings files, suites and other tools' files: each gives settings or one message."""

import json
import math

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from ds_toolkit.bench.suite import OPTIONS, as_record
from ds_toolkit.cli import benchmark
from ds_toolkit.cli.flags import settings_from
from ds_toolkit.config import foreign_keys as names
from ds_toolkit.config.defaults import complete
from ds_toolkit.config.foreign.convert import as_yaml, convert_file
from ds_toolkit.config.parsing import KNOWN
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.settings_file import read_mapping
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices
from tests.fuzz.support import (
    YAML_SCRAPS,
    damaged,
    each_mistake,
    fuzzed,
    mistyped,
    nested,
    outcome,
    replaced,
    saved,
)

RUN = {"model_name_or_path": "m", "learning_rate": 1e-4, "train_file": ["a", "b"], "lr_scheduler_kwargs": {"n": 1}}
RUN_FILES = [
    "model_name_or_path: m\nlearning-rate: 1e-4  # mine\ntrain_file:\n  - a\n  - 'b'\nbf16: yes\n",
    'lr_scheduler_kwargs: &a {min_lr: 1e-6}\nchat_template_kwargs:\n  <<: *a\n  x: [1, "two"]\nrun_name: |\n  one\n',
    "```yaml\ndevice_map: {0: [0, 1], 1: [2]}\nseed: !!int 3\n```\n",
]
SUITE = {
    "strategies": ["ddp", "mp"],
    "devices": [1, 2],
    "steps": 3,
    "workloads": {"a": {"config_name": "m", "max_length": 8}, "b": {"config_name": "m", "pipeline_stages": 2}},
}
TOOLS = [
    {"model_name_or_path": "m", "stage": "dpo", "dataset": "notes", "template": "qwen", "lora_target": "all"},
    {
        "base_model": "m",
        "adapter": "qlora",
        "rl": "grpo",
        "trl": {"num_generations": 4, "reward_funcs": ["f"]},
        "datasets": [{"path": "org/a", "type": "chat_template", "name": "n", "split": "s", "field_messages": "turns"}],
        "test_datasets": [{"path": "json", "data_files": ["a.json"], "split": "train"}],
        "special_tokens": {"pad_token": "<pad>"},
        "evals_per_epoch": 2,
        "saves_per_epoch": 2,
        "num_epochs": 2,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
    },
    {
        "model_name_or_path": "m",
        "use_peft": True,
        "beta": 0.1,
        "loss_type": ["sigmoid"],
        "dataset_mixture": {
            "datasets": [{"id": "a", "config": "c", "split": "s", "weight": 0.5}],
            "test_split_size": 9,
        },
    },
    {
        "model_name_or_path": "m",
        "dataset_mixer": {"org/a": 0.5},
        "dataset_splits": ["train_sft", "test_sft"],
        "dataset_configs": ["c"],
        "do_eval": True,
    },
]
TOOL_KEYS = sorted(
    {*KNOWN, *names.RENAMED, *names.UNSUPPORTED, "datasets", "pretraining_dataset", "plugins", "fsdp_config"}
    | {"finetuning_type", "dataset_dir", "eval_dataset", "adapter_name_or_path", "lora_model_dir", "pref_loss"}
)
INDEX = {
    "notes": {"hf_hub_url": "org/a", "subset": "s", "split": "train", "columns": {"prompt": "q", "system": "s"}},
    "more": {"file_name": "more.json", "columns": {"query": "q"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "_gpu_count", lambda flags: 0)


def settings_of(path):
    return settings_from({"file": str(path)})


def check_settings(path):
    """A refusal names the file or the flag. What is accepted can be recorded, and has no NaN for a number."""
    found = outcome(lambda: settings_of(path), path.name, "--")
    if not isinstance(found, UserError):
        assert json.dumps(found.as_dict(), ensure_ascii=False).encode()
        assert not any(math.isnan(value) for value in found.as_dict().values() if isinstance(value, int | float))


def check_suite(path):
    found = outcome(lambda: benchmark._suite({"file": str(path)}))
    if not isinstance(found, UserError):
        assert json.dumps(as_record(found), ensure_ascii=False).encode()
        assert all(found.flags(cell) and found.ranks(cell) >= 1 for cell in found.cells())


def check_conversion(path):
    """What is converted is a file that `train` reads, with the same flags."""
    found = outcome(lambda: convert_file(str(path)), path.name, "dataset_info.json")
    if not isinstance(found, UserError):
        ours = saved(path.with_name("ours.yaml"), as_yaml(found).encode())
        assert read_mapping(str(ours)).keys() == found.settings.keys()


def check_index(index, folder):
    (folder / "data").mkdir(exist_ok=True)
    saved(folder / "data" / "dataset_info.json", json.dumps(index))
    for datasets in ("notes", "notes,more"):
        check_conversion(saved(folder / "theirs.json", json.dumps(TOOLS[0] | {"dataset": datasets})))


TEXTS = st.text(st.sampled_from("-:#&*!?[{'\"\n \t`") | st.characters(codec="utf-8", min_codepoint=1), max_size=6).map(
    # At the start of a line it is taken for a space.
    lambda text: text.replace("\xa0", "")
)
KEYS = st.text("abc_", min_size=1, max_size=3)
TREES = st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5)


@fuzzed(30)
@given(values=st.dictionaries(KEYS, TREES, min_size=1, max_size=3), is_flow=st.booleans(), is_unicode=st.booleans())
def test_what_yaml_or_json_wrote_comes_back(values, is_flow, is_unicode, tmp_path):
    # PyYAML writes a list or a mapping that occurs twice as an alias.
    values = values | {"again": list(values.values())}
    as_json = saved(tmp_path / "run.json", json.dumps(values, ensure_ascii=not is_unicode))
    assert read_mapping(str(as_json)) == values
    text = yaml.safe_dump(values, default_flow_style=is_flow, allow_unicode=is_unicode)
    assert read_mapping(str(saved(tmp_path / "run.yaml", text))) == yaml.safe_load(text)


@fuzzed(80)
@given(damaged(RUN_FILES, YAML_SCRAPS))
@example("seed: !!int ''")
@example("bf16: !!bool maybe")
@example("run_name: !!timestamp today")
@example("seed: !!set [1]")
@example("seed: !!map 1")
@example("lr_scheduler_kwargs: {a: !!binary YQ==}")
@example(f"seed: !!int 0x{'f' * 5000}")
@example('run_name: "\\UFFFFFFFF"')
@example('run_name: "\\ud800"')
def test_damaged_yaml_gives_settings_or_one_message(tmp_path, content):
    check_settings(saved(tmp_path / "run.yaml", content))


@fuzzed(80)
@given(mistyped([RUN], [(name,) for name in sorted(KNOWN)]).map(json.dumps) | damaged([json.dumps(RUN)]))
@example(json.dumps({"lr_scheduler_kwargs": "[" * 2000}))
@example(json.dumps({"lr_scheduler_kwargs": {"a": "[" * 2000}}))
@example(json.dumps({"memory_limit": "9" * 400 + "GB"}))
@example(json.dumps({"seed": "9" * 400}))
@example(json.dumps({"neftune_noise_alpha": "nan"}))
@example(json.dumps({"system_prompt": "@" + "x" * 5000}))
def test_any_value_of_a_flag_gives_settings_or_one_message(tmp_path, content):
    check_settings(saved(tmp_path / "run.json", content))


@fuzzed(50)
@given(
    mistyped([SUITE], [*((name,) for name in OPTIONS), *(("workloads", "a", name) for name in sorted(KNOWN))]).map(
        yaml.safe_dump
    )
    | damaged([yaml.safe_dump(SUITE)], YAML_SCRAPS)
)
def test_any_suite_gives_cells_or_one_message(tmp_path, content):
    check_suite(saved(tmp_path / "suite.yaml", content))


@fuzzed(60)
@given(
    st.tuples(st.just("json"), mistyped(TOOLS, [(name,) for name in TOOL_KEYS]).map(json.dumps))
    | st.tuples(st.just("yaml"), damaged([yaml.safe_dump(each) for each in TOOLS], YAML_SCRAPS))
)
def test_any_file_of_another_tool_is_converted_or_gives_one_message(tmp_path, file):
    check_conversion(saved(tmp_path / f"theirs.{file[0]}", file[1]))


@fuzzed(15)
@given(mistyped([INDEX]))
@example(replaced(INDEX, ("notes", "columns"), "prompt"))
@example(replaced(INDEX, ("notes", "columns", "system"), ["a"]))
@example(replaced(INDEX, ("notes", "subset"), ["a"]))
def test_any_index_of_datasets_is_converted_or_gives_one_message(tmp_path, index):
    check_index(index, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("check", "document", "keys"),
    [
        (check_settings, RUN, KNOWN),
        (check_suite, SUITE, {*KNOWN, *OPTIONS}),
        *((check_conversion, document, TOOL_KEYS) for document in TOOLS),
    ],
    ids=["settings", "suite", "llama-factory", "axolotl", "trl", "handbook"],
)
def test_every_odd_value_at_every_key(check, document, keys, tmp_path):
    for mistaken in each_mistake(document, [(key,) for key in sorted(keys)]):
        check(saved(tmp_path / "file.json", json.dumps(mistaken)))


@pytest.mark.parametrize(
    ("document", "place", "phrase"),
    [
        (TOOLS[1], ("datasets", 0, "name"), "datasets[0].name is [[]]"),
        (TOOLS[1], ("test_datasets", 0, "data_files"), "test_datasets[0].data_files is []"),
        (TOOLS[2], ("dataset_mixture", "datasets", 0, "split"), "datasets[0].split is [[]]"),
    ],
)
def test_a_wrong_type_inside_a_dataset_is_named(document, place, phrase, tmp_path):
    path = saved(tmp_path / "theirs.yaml", yaml.safe_dump(replaced(document, place, [[]])))
    assert phrase in str(outcome(lambda: convert_file(str(path))))


def test_a_null_key_of_another_tool_is_listed(tmp_path):
    path = saved(tmp_path / "theirs.yaml", yaml.safe_dump(TOOLS[1] | {"trl": {None: 1}}))
    assert "None" in convert_file(str(path)).dropped


@pytest.mark.parametrize("name", ["~nobody-here", "x" * 5000], ids=["tilde", "long"])
def test_a_name_that_no_file_has_is_refused(name):
    assert "there is no file" in str(outcome(lambda: complete(Settings(train_file=name), trains=True)))


def test_a_key_may_override_a_merged_one_wherever_it_is_merged_again(tmp_path):
    text = "a: &a {x: 1}\ndeep: {b: &b {<<: *a, x: 2}}\nc: {<<: *b}\n"
    assert read_mapping(str(saved(tmp_path / "run.yaml", text)))["deep"] == {"b": {"x": "2"}}


def test_a_key_that_json_sets_twice_gets_a_notice(tmp_path):
    with notices.held() as found:
        assert settings_of(saved(tmp_path / "run.json", '{"seed": 1, "seed": 2}')).seed == 2
    assert "sets seed twice" in found[0]


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_settings_may_have_fifty_levels(suffix, tmp_path):
    path = tmp_path / f"run.{suffix}"
    assert read_mapping(str(saved(path, json.dumps({"a": nested(49, "x")})))) == {"a": nested(49, "x")}
    with pytest.raises(UserError, match="nested more than 50 levels"):
        read_mapping(str(saved(path, json.dumps({"a": nested(50, "x")}))))


def test_aliases_do_not_get_round_the_limit_of_levels(tmp_path):
    text = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} {'[' * 40}*a{n}{']' * 40}\n" for n in range(2))
    with pytest.raises(UserError, match="nested more than 50 levels"):
        read_mapping(str(saved(tmp_path / "run.yaml", text)))
