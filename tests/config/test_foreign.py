"""`ds-toolkit config --from`, on files written for these tests in each tool's style."""

import json

import pytest
import yaml

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.cli.main import main

LLAMA_FACTORY = {"model_name_or_path": "m", "stage": "SFT", "dataset": "notes", "template": "qwen"}
AXOLOTL = {"base_model": "m", "datasets": [{"path": "notes.jsonl", "type": "chat_template"}]}
TRL = {"model_name_or_path": "m", "dataset_name": "org/notes"}
HANDBOOK = {"model_name_or_path": "m", "dataset_mixer": {"org/chat-200k": 1.0}}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(values):
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(values))
        (tmp_path / "ours.yaml").unlink(missing_ok=True)
        assert main(["config", "--from", "theirs.yaml", "--json", "--output_file", "ours.yaml"]) == 0
        result = json.loads(capsys.readouterr().out)
        listed = {*result["carried_over"], *result["not_carried_over"], *result["not_needed"]}
        assert values.keys() <= listed, "no key is dropped in silence"
        settings = read_settings("train", ["ours.yaml"])[0]
        assert settings.given == result["settings"].keys()
        return settings, result

    return run


def test_each_tools_own_defaults_are_spelt_out(convert):
    factory, axolotl, trl = (convert(values)[0] for values in (LLAMA_FACTORY, AXOLOTL, TRL | {"use_peft": True}))
    assert (factory.lora_rank, factory.lora_alpha, factory.max_length, factory.apply_chat_template) == (
        8,
        16,
        2048,
        True,
    )
    assert (axolotl.per_device_train_batch_size, axolotl.max_length, axolotl.long_rows) == (1, 512, "drop")
    assert (axolotl.forwarded["num_train_epochs"], axolotl.forwarded["lr_scheduler_type"]) == (1, "cosine")
    assert (trl.lora_rank, trl.lora_alpha, trl.lora_target_modules) == (16, 32, ["q_proj", "v_proj"])
    assert (trl.max_length, trl.assistant_only_loss, trl.forwarded["learning_rate"]) == (1024, False, 2e-5)


@pytest.mark.parametrize(
    "values",
    [
        LLAMA_FACTORY
        | {"lora_rank": 16, "lora_alpha": 8, "use_rslora": True, "packing": True, "train_on_prompt": True},
        AXOLOTL
        | {"adapter": "lora", "lora_r": 16, "lora_alpha": 8, "peft_use_rslora": True}
        | {"sample_packing": True, "train_on_inputs": True},
        TRL
        | {"use_peft": True, "lora_r": 16, "lora_alpha": 8, "use_rslora": True}
        | {"packing": True, "completion_only_loss": False},
    ],
)
def test_the_scale_the_tokens_of_a_step_and_what_is_learnt_are_kept(convert, values):
    settings, result = convert(values)
    assert (settings.lora_rank, settings.lora_alpha, settings.use_rslora) == (16, 8, True)
    assert settings.packing and settings.train_on_inputs
    assert not result["not_carried_over"] and "With packing" in " ".join(result["differences"])


@pytest.mark.parametrize(
    "values",
    [
        LLAMA_FACTORY
        | {"quantization_bit": 4, "quantization_method": "bnb", "use_dora": True, "additional_target": "a,b"}
        | {"moe_aux_loss_coef": 0.1},
        AXOLOTL
        | {"adapter": "qlora", "load_in_4bit": True, "peft_use_dora": True, "lora_modules_to_save": ["a", "b"]}
        | {"router_aux_loss_coef": 0.1},
        TRL
        | {"use_peft": True, "load_in_4bit": True, "use_dora": True, "lora_modules_to_save": ["a", "b"]}
        | {"router_aux_loss_coef": 0.1},
    ],
)
def test_qlora_and_its_options_are_kept(convert, values):
    settings, result = convert(values | {"loraplus_lr_ratio": 16})
    assert settings.load_in_4bit and settings.use_dora and not result["not_carried_over"]
    assert (settings.lora_modules_to_save, settings.loraplus_lr_ratio, settings.router_aux_loss_coef) == (
        ["a", "b"],
        16,
        0.1,
    )
    assert ("without double quantisation" in " ".join(result["differences"])) == ("use_peft" in values)


def test_a_continued_adapter_keeps_its_second_rate(convert):
    values = {"base_model": "m", "adapter": "lora", "lora_model_dir": "a", "loraplus_lr_ratio": 16}
    assert convert(values | {"datasets": [{"path": "rows.jsonl", "type": "alpaca"}]})[0].loraplus_lr_ratio == 16


def test_all_that_is_not_carried_over_is_listed(convert):
    dataset = {"path": "a.jsonl", "type": "alpaca", "shards": 4}
    extra = {"load_in_8bit": True, "gptq": False, "made_up": 1, "learning_rate": "fast", "max_length": 9}
    settings, result = convert(AXOLOTL | extra | {"datasets": [dataset], "special_tokens": {"eos_token": "x"}})
    lost = {"load_in_8bit", "made_up", "learning_rate", "max_length", "datasets[0].shards", "special_tokens.eos_token"}
    assert result["not_carried_over"].keys() == lost and settings.max_length == 512


def test_llama_factorys_index_names_the_files_and_columns(convert, tmp_path):
    (tmp_path / "data").mkdir()
    index = {"notes": {"file_name": "n.json", "columns": {"prompt": "ask", "response": "say"}}}
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(index))
    settings, _ = convert(LLAMA_FACTORY | {"val_size": 0.1})
    assert (settings.train_file, settings.source_column, settings.target_column) == ("data/n.json", "ask", "say")
    assert settings.validation_split == 0.1


def test_another_method_never_becomes_supervised(convert):
    files = (LLAMA_FACTORY | {"stage": "dpo"}, AXOLOTL | {"rl": "dpo"}, TRL | {"beta": 0.1})
    assert [convert(values)[0].task for values in files] == ["dpo"] * 3


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            LLAMA_FACTORY | {"stage": "dpo", "pref_loss": "ipo", "pref_beta": 0.2, "pref_ftx": 0.5},
            {"task": "dpo", "loss_type": "ipo", "beta": 0.2, "sft_weight": 0.5},
        ),
        (LLAMA_FACTORY | {"stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 1}, {"task": "simpo", "simpo_gamma": 1}),
        (LLAMA_FACTORY | {"stage": "rm"}, {"task": "reward"}),
        (LLAMA_FACTORY | {"stage": "kto", "kto_rejected_weight": 2}, {"task": "kto", "undesirable_weight": 2}),
        (AXOLOTL | {"rl": "ipo", "rl_beta": 0.3}, {"task": "dpo", "loss_type": "ipo", "beta": 0.3}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, {"task": "orpo", "beta": 0.3}),
        (TRL | {"beta": 0.3, "loss_type": ["hinge"]}, {"task": "dpo", "loss_type": "hinge", "beta": 0.3}),
        (TRL | {"loss_type": "ipo"}, {"task": "dpo", "loss_type": "ipo"}),
        (TRL | {"precompute_ref_log_probs": True}, {"task": "dpo"}),
        (TRL | {"loss_type": "kto", "beta": 0.2}, {"task": "kto", "beta": 0.2}),
        (TRL | {"loss_type": "dr_grpo", "beta": 0.2}, {"task": "grpo", "loss_type": "dr_grpo"}),
        (TRL | {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2}, {"task": "simpo", "beta": 2}),
        (
            TRL
            | {
                "reward_funcs": ["r.py:f"],
                "num_generations": 4,
                "per_device_train_batch_size": 16,
                "loss_type": "grpo",
            },
            {"task": "grpo", "reward_funcs": ["r.py:f"], "per_device_train_batch_size": 4, "loss_type": "grpo"},
        ),
        (AXOLOTL | {"rl": "grpo", "trl": {"beta": 0.01, "top_p": 0.9}}, {"task": "grpo", "beta": 0.01, "top_p": 0.9}),
    ],
)
def test_a_method_keeps_its_options(convert, values, expected):
    settings, result = convert(values)
    assert {name: settings.value(name) for name in expected} == expected and not result["not_carried_over"]
    assert "refuses" not in " ".join(result["differences"]) and settings.forwarded.get("learning_rate") != 2e-5


@pytest.mark.parametrize(
    ("values", "task", "key"),
    [
        (TRL | {"desirable_weight": 1.0, "loss_type": "apo_zero_unpaired"}, "kto", "loss_type"),
        (TRL | {"cpo_alpha": 0, "loss_type": "sigmoid"}, "simpo", "loss_type"),
        (TRL | {"loss_type": "discopop"}, "dpo", "loss_type"),
        (TRL | {"loss_type": "dft"}, None, "loss_type"),
        (LLAMA_FACTORY | {"stage": "dpo", "pref_loss": "kto_pair"}, "dpo", "pref_loss"),
    ],
)
def test_a_loss_that_is_not_here_is_listed(convert, values, task, key):
    settings, result = convert(values)
    assert settings.task == task and result["not_carried_over"].keys() == {key} and key not in result["carried_over"]


def test_a_method_that_is_not_here_is_named(convert):
    assert "for ppo, which `train` refuses" in " ".join(convert(LLAMA_FACTORY | {"stage": "ppo"})[1]["differences"])


@pytest.mark.parametrize(("config", "split", "file"), [("main", "test", None), ("socratic", None, "org/sums")])
def test_validation_data_leaves_the_training_config(convert, config, split, file):
    training, validation = {"path": "org/sums", "name": "main"}, {"path": "org/sums", "name": config, "split": "test"}
    settings, _ = convert(AXOLOTL | {"datasets": [training], "test_datasets": [validation]})
    assert (settings.dataset_config_name, settings.dataset_test_split, settings.validation_file) == (
        "main",
        split,
        file,
    )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("column", ["dialog", "messages", "other"])
def test_validation_data_leaves_the_training_columns(convert, tmp_path, column, count):
    validation = [{"path": "v.jsonl", "field_messages": column, "type": "completion"}] * count
    axolotl = AXOLOTL | {"datasets": [{"path": "t.jsonl", "field_messages": "dialog"}], "test_datasets": validation}
    names = ["first", "second"][:count]
    columns = {"notes": "dialog"} | dict.fromkeys(names, column)
    index = {name: {"file_name": f"{name}.json", "columns": {"messages": each}} for name, each in columns.items()}
    (tmp_path / "dataset_info.json").write_text(json.dumps(index))
    for values in (axolotl, LLAMA_FACTORY | {"dataset_dir": ".", "eval_dataset": ",".join(names)}):
        settings, result = convert(values)
        assert settings.source_column == "dialog" and settings.long_rows != "split"
        assert len(result["not_carried_over"]) == count * (column != "dialog")


def test_what_a_method_would_refuse_is_listed(convert):
    settings, result = convert(AXOLOTL | {"rl": "simpo", "adapter": "lora", "lora_dropout": 0.1})
    assert not settings.lora_dropout and result["not_carried_over"].keys() == {"lora_dropout", "cpo_alpha"}


def test_counts_for_each_epoch_become_shares_of_the_run(convert):
    settings, _ = convert(
        AXOLOTL | {"num_epochs": 2, "evals_per_epoch": 4, "val_set_size": 0.1, "fsdp": ["full_shard"]}
    )
    assert (settings.forwarded["eval_steps"], settings.forwarded["save_strategy"]) == (1 / 8, "epoch")
    assert settings.strategy == "zero3"


def test_a_key_stays_inside_its_comment(convert):
    assert convert(TRL | {"x\ntrust_remote_code: true\u2028use_cpu: true #": 1})[0].given.isdisjoint(
        {"trust_remote_code", "use_cpu"}
    )


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("model_name_or_path: m", "no training data"),
        ("learning_rate: 1", "no model"),
        ("base_model: m\ndatasets: [a]", "list of mappings"),
        ("model_name_or_path: m\ndataset_mixer: [a]", "each dataset to its share"),
        ("model_name_or_path: m\ndataset_mixer: {a: -1}", "from 0 to 1"),
        ("model_name_or_path: m\ndataset_mixer: {a: 1}\ndataset_splits: [dev]", "neither train nor test"),
        ("model_name_or_path: m\ndataset_mixer: {a: 1}\ndataset_configs: [b, c]", "one config for each"),
        ("stage: sft\nlora_rank: many", "lora_rank is 'many'"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused(tmp_path, capsys, text, phrase):
    (tmp_path / "theirs.yaml").write_text(text)
    assert main(["config", "--from", str(tmp_path / "theirs.yaml")]) == 2
    assert phrase in capsys.readouterr().err


def axolotl_with(*types, **values):
    return AXOLOTL | {"datasets": [{"path": f"{at}.jsonl", "type": kind} for at, kind in enumerate(types)]} | values


@pytest.mark.parametrize(
    ("values", "template", "length", "long_rows", "rate"),
    [
        (LLAMA_FACTORY, True, 2048, "cut", 5e-5),
        (LLAMA_FACTORY | {"template": None}, None, 2048, "cut", 5e-5),
        (LLAMA_FACTORY | {"template": "empty"}, False, 2048, "cut", 5e-5),
        (LLAMA_FACTORY | {"stage": "dpo", "cutoff_len": 99}, True, 99, "cut", 5e-5),
        (LLAMA_FACTORY | {"stage": "pt"}, False, 2048, "split", 5e-5),
        (LLAMA_FACTORY | {"stage": "pt", "packing": False}, False, 2048, "cut", 5e-5),
        # Axolotl has no default rate.
        (axolotl_with("alpaca", learning_rate=3e-4), False, 512, "drop", 3e-4),
        (axolotl_with("alpaca", "chat_template", excess_length_strategy="truncate"), False, 512, "cut", None),
        (axolotl_with("chatml.intel", rl="dpo"), True, 512, "drop", None),
        (axolotl_with("completion"), False, 512, "split", None),
        (axolotl_with("own.rows", rl="grpo", excess_length_strategy="truncate"), False, 512, None, None),
        (TRL | {"use_peft": True}, False, 1024, "cut", 2e-5),
        (TRL | {"max_seq_length": 99}, False, 99, "cut", 2e-5),
        (TRL | {"max_length": None}, False, None, None, 2e-5),
        (TRL | {"packing": True, "packing_strategy": "wrapped"}, False, 1024, "split", 2e-5),
        (TRL | {"use_peft": True, "beta": 0.1}, False, 1024, "cut", 1e-6),
        (TRL | {"center_rewards_coefficient": 0.01}, False, 1024, "drop", 1e-4),
        (TRL | {"num_generations": 4}, False, None, None, 1e-6),
        (HANDBOOK | {"use_peft": True}, None, 1024, "split", 5e-5),
        (HANDBOOK | {"beta": 0.1, "max_length": 99}, None, 99, "cut", 5e-5),
    ],
)
def test_the_template_the_length_and_the_rate_are_the_tools_own(convert, values, template, length, long_rows, rate):
    found = convert(values)[1]["settings"]
    names = ("apply_chat_template", "max_length", "long_rows", "learning_rate")
    assert [found.get(name) for name in names] == [template, length, long_rows, rate]


def test_a_handbook_file_keeps_its_splits_its_share_and_its_packing(convert):
    values = {"dataset_mixer": {"org/chat-200k": 0.25}, "dataset_splits": ["train_sft", "test_sft"], "do_eval": True}
    values |= {"dataset_configs": ["small"], "evaluation_strategy": "epoch", "max_seq_length": 2048}
    settings, result = convert(HANDBOOK | values | {"use_flash_attention_2": True, "text_column": "body"})
    assert (settings.dataset_name, settings.dataset_config_name) == ("org/chat-200k", "small")
    assert (settings.dataset_train_split, settings.dataset_test_split) == ("train_sft[:25%]", "test_sft")
    assert settings.packing and not settings.assistant_only_loss and not settings.train_weights
    assert (settings.max_length, settings.dataset_text_field) == (2048, "body")
    assert settings.forwarded["eval_strategy"] == "epoch" and not settings.recomputes
    assert result["tool"] == "alignment-handbook" and not result["not_carried_over"]
    assert "no empty one" in " ".join(result["differences"])


def test_what_a_mixer_says_that_settings_cannot_is_named(convert):
    settings, result = convert(HANDBOOK | {"dataset_mixer": {"org/a": 0.125}, "dataset_splits": ["train"]})
    assert (settings.dataset_train_split, settings.do_eval) == ("train[:12%]", False)
    assert "12% of org/a is read, and not 0.125" in " ".join(result["differences"])

    mixer = {"org/a": 1.0, "org/b": 0.5, "org/c": 0.0}
    values = {"dataset_mixer": mixer, "dataset_splits": ["train_prefs", "test_prefs"], "do_eval": True, "beta": 0.01}
    settings, result = convert(HANDBOOK | values)
    assert (settings.train_file, settings.train_weights) == (["org/a", "org/b"], [1, 0.5])
    assert (settings.validation_file, settings.task, settings.packing) == ([*mixer], "dpo", False)
    for phrase in ("org/a is named as a folder", "and not only train_prefs", "another 0.5 of org/b"):
        assert phrase in " ".join(result["differences"])


def test_a_mixture_of_one_datasets_splits_stays_that_dataset(convert):
    shares = {"a": 1.0, "b": 0.3, "c": 0}
    entry = {"id": "org/talk", "config": "SFT", "columns": ["chosen", "rejected"]}
    entries = [entry | {"split": split, "weight": share} for split, share in shares.items()]
    mixture = {"datasets": entries, "test_split_size": 100, "seed": 0}
    settings, result = convert({"model_name_or_path": "m", "dataset_mixture": mixture, "beta": 0.1})
    assert (settings.dataset_name, settings.dataset_train_split) == ("org/talk", "a+b[:30%]")
    assert settings.validation_split == 100 and result["not_carried_over"].keys() == {"dataset_mixture.seed"}
    assert "not a random sample" in " ".join(result["differences"])


def test_trls_older_key_for_evaluation_keeps_the_validation_rows(convert):
    settings, _ = convert(TRL | {"evaluation_strategy": "epoch"})
    assert (settings.dataset_test_split, settings.do_eval) == ("test", None)
