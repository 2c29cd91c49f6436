import dataclasses
import json
import re
import sys

import pytest
from transformers import Seq2SeqTrainingArguments

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.settings import FLAGS
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.distributed.launch import RankInfo, launcher_rank_info
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices
from tests.support.ranks import ROOT, shell


def parse(*words):
    return read_settings("train", list(map(str, words)))[0]


def test_every_training_argument_is_honoured_or_refused():
    fields = {field.name for field in dataclasses.fields(Seq2SeqTrainingArguments)}
    assert fields == (fields & FLAGS.keys()) | FORWARDED.keys() | (REFUSED.keys() - {"use_vllm"}) | (
        fields & LEGACY_FLAGS.keys()
    )
    assert not (FLAGS.keys() & FORWARDED.keys() or FLAGS.keys() & REFUSED.keys() or FORWARDED.keys() & REFUSED.keys())


def test_every_setting_is_read_somewhere():
    code = "".join(
        path.read_text()
        for path in (ROOT / "ds_toolkit").rglob("*.py")
        if path.name not in ("groups.py", "settings.py")
    )
    assert {name for name in FLAGS if not re.search(rf'(settings|flags|\))\.{name}\b|"{name}"', code)} <= {"local_rank"}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_flag_gives_its_reason(name):
    harmless = REFUSED[name].harmless
    with pytest.raises(UserError, match=re.escape(REFUSED[name].reason)):
        parse(f"--{name}", not harmless if isinstance(harmless, bool) else "something")
    lines = (ROOT / "docs" / "refused-flags.md").read_text().splitlines()
    assert any(f"`--{name}`" in line and REFUSED[name].reason in line for line in lines)
    if harmless is not None:
        assert parse(f"--{name}", harmless).given == frozenset()


def test_spellings():
    settings = parse("--max-length=9", "--bf16", "--use_cpu", "False", "--no-do-eval", "--source_prefix", "a-b: ")
    assert (settings.max_length, settings.bf16, settings.use_cpu, settings.do_eval) == (9, True, False, False)
    assert settings.source_prefix == "a-b: "


def test_in_a_mapping_only_numbers_and_truth_values_are_read():
    given = {"schema": '{"Name": "X"}', "quoted": '"Yes"', "thinks": "False", "budget": "1e3"}
    found = parse("--chat_template_kwargs", json.dumps(given)).chat_template_kwargs
    assert found == given | {"thinks": False, "budget": 1000}


def test_flags_override_a_file_whose_text_stays_text(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "learning-rate: 1e-4\nseed: 1\nsave_strategy: no\nrun_name: 007\nbf16: yes\nmax_length:\n"
        "lr_scheduler_kwargs: {min_lr: 1e-6}\nreport_to: none\n"
    )
    settings = parse("--local_rank=0", path, "--seed", 2)
    assert (settings.seed, settings.bf16, settings.max_length) == (2, True, None)
    assert settings.forwarded == {
        "learning_rate": 1e-4,
        "save_strategy": "no",
        "run_name": "007",
        "lr_scheduler_kwargs": {"min_lr": 1e-6},
        "report_to": ["none"],
    }


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--learnin_rate 1", "Did you mean --learning_rate"),
        ("--learning 1", "no flag --learning"),
        ("--max_steps many", "whole number"),
        ("--learning_rate nan", "at least 0"),
        ("--global_batch_size 0", "at least 1"),
        ("--label_smoothing_factor 1", "below 1"),
        ("--pooling middle", "mean or cls"),
        ("--bf16 --fp16", "exclude each other"),
        ("--source_prefix two words", "Quote"),
        ("--seed", "expected one argument"),
    ],
)
def test_mistakes(words, phrase):
    with pytest.raises(UserError, match=phrase):
        parse(*words.split())


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("sead: 1", "Did you mean seed"), ("seed: 1\nseed: 2", "set twice"), ("- a", "must map"), ("a: [", "line 1")],
)
def test_mistakes_in_a_file(text, phrase, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=phrase):
        parse(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    "words",
    ["--help", "train --task examples/ranking_task.py --help", "evaluate --task dpo --help", "export --help", "config"],
)
def test_help_and_config_do_not_import_torch(words):
    result = shell(sys.executable, "-X", "importtime", "-m", "ds_toolkit", *words.split()).succeeded()
    assert result.out and not re.search(r"\| +(torch|transformers)$", result.err, re.MULTILINE)


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4", RankInfo(5, 8, 1, 4)),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2",
            RankInfo(1, 2, 1, 2),
        ),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x2)", RankInfo(3, 4, 1, 2)),
        (
            "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2",
            RankInfo(9, 11, 1, 3),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
    ],
)
def test_ranks_are_found_under_every_launcher(environment, place):
    assert launcher_rank_info(dict(pair.split("=") for pair in environment.split())) == place


def settings_of(*words):
    with notices.held() as said:
        return read_settings("train", [*map(str, words)])[0], " ".join(said)


def test_sources_add_up_and_a_settings_file_may_follow_them(tmp_path):
    (tmp_path / "run.json").write_text('{"seed": 7}')
    (tmp_path / "b.json").write_text('[{"text": "b"}]')
    rows = str(tmp_path / "b.json")
    for words in (["a.json", rows], ["a.json", "--train_file", rows]):
        settings, said = settings_of("--train_file", *words, tmp_path / "run.json")
        assert (settings.train_file, settings.seed, said) == (["a.json", rows], 7, "")
    assert settings_of("--train_file", rows, tmp_path / "run.json")[0].train_file == rows


def test_another_flag_that_is_given_twice_gets_a_notice():
    settings, said = settings_of("--seed", 1, "--seed", 2, "--bf16", "--bf16")
    assert settings.seed == 2 and said.count("given twice") == 1


def test_trls_and_pefts_spellings(tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.\n")
    words = (
        "--use_peft",
        "--lora_r",
        4,
        "--lora_target_modules",
        "all-linear",
        f"--system_prompt=@{tmp_path}/system.txt",
    )
    settings, said = settings_of(*words)
    assert (settings.lora_rank, settings.lora_alpha, settings.lora_target_modules, said) == (4, 32, None, "")
    assert settings.system_prompt == "Be brief." and settings.applies_chat_template


def test_unknown_flags_are_named_at_once_with_only_close_guesses():
    with pytest.raises(UserError) as refusal:
        settings_of("--val_size", 1, "--use_galore", "--lerning_rate", 1)
    assert str(refusal.value).startswith(
        "There is no flag --val_size, --use_galore, --lerning_rate. For --val_size, use --validation_split. Did you "
        "mean --learning_rate? See"
    )


@pytest.mark.parametrize(
    "text",
    ["a: &a {x: *a}", "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))],
    ids=["cycle", "bomb"],
)
def test_endless_aliases_are_refused(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match="aliases"):
        settings_of(tmp_path / "run.yaml")
