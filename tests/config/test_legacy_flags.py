import pytest

from ds_toolkit.cli.flags import read_settings
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import TYPES
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices
from tests.support import tiny
from tests.support.ranks import read_json, read_lines, toolkit

FROM_2021 = """--task summarization --adam_eps 1e-06 --do_train --do_eval --do_predict --evaluation_strategy=steps
--freeze_embeds --label_smoothing 0.1 --learning_rate 3e-5 --logging_first_step --logging_steps 1000
--max_source_length 128 --max_target_length 128 --val_max_target_length 128 --test_max_target_length 128
--num_train_epochs 1 --overwrite_output_dir --per_device_train_batch_size 4 --per_device_eval_batch_size 4
--predict_with_generate --eval_steps 25000 --save_steps 25000 --sortish_sampler --warmup_steps 1 --n_train 2 --n_val 2
--n_test 2 --model_parallel"""


def parse(text):
    return read_settings("train", text.split())[0]


def test_the_table_leads_from_no_flag_of_today_to_one():
    assert not LEGACY_FLAGS.keys() & TYPES.keys()
    assert {old.name for old in LEGACY_FLAGS.values()} <= {*TYPES, None}


def test_old_flags_become_todays_with_a_notice():
    with notices.held() as found:
        settings = parse("--warmup_ratio 0.1 --n_train -1 --eval_beams 4 --group_by_length --task translation_en_to_ro")
    assert settings.forwarded == {"warmup_steps": 0.1} and settings.generation_num_beams == 4
    assert (settings.max_train_samples, settings.source_lang, settings.target_lang) == (None, "en", "ro")
    assert len(found) == 4 and "--eval_beams is --generation_num_beams today." in found
    assert parse("--model_parallel false --warmup_ratio 0 --warmup_steps 5").given == {"warmup_steps"}


def test_a_flag_overrides_its_old_name_in_a_file(tmp_path):
    (tmp_path / "run.yaml").write_text("max_seq_length: 512")
    assert parse(f"{tmp_path}/run.yaml --max_length 128").max_length == 128


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("--max_source_length 9 --max_length 8", "both set"), ("--warmup_ratio 1", "below 1"), ("--sharded_ddp", "zero2")],
)
def test_refusals(text, phrase):
    with pytest.raises(UserError, match=phrase):
        parse(text)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_command_from_2021_runs_twice_and_loses_nothing(model_folder, tmp_path):
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.source").write_text(f"a long {split} text\nanother\nand a third\n")
        (tmp_path / f"{split}.target").write_text("short\nbrief\nthree\n")
    output = tmp_path / "out"
    values = {"model_name_or_path": model_folder("bart"), "data_dir": tmp_path, "output_dir": output}
    assert "--freeze_embeds is --freeze_embeddings" in toolkit("train", *FROM_2021.split(), **values).succeeded().out
    toolkit("train", *FROM_2021.split(), ranks=2, **values).succeeded()
    for folder, ranks in ((output / "replaced-1", 1), (output, 2)):
        record = read_json(folder / "run.json")
        assert (record["strategy"], record["world_size"], record["settings"]["adam_epsilon"]) == ("mp", ranks, 1e-6)
        assert [line["source"] for line in read_lines(folder / "predictions.jsonl")] == ["a long test text", "another"]
        assert tiny.load(folder).model.shared.weight.equal(tiny.load(model_folder("bart")).model.shared.weight)


def test_block_size_learns_all_of_a_long_text():
    assert (parse("--block_size 128").max_length, parse("--block_size 128").long_rows) == (128, "split")
    assert "long_rows" not in parse("--block_size 128 --line_by_line").given | parse("--block_size -1").given
    assert parse("--block_size 128 --long_rows drop").long_rows == "drop"
