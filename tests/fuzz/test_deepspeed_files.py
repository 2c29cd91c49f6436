"""A user's DeepSpeed file gives a strategy and the engine's config, or one message."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ds_toolkit.config.deepspeed import keys, user_file
from ds_toolkit.config.deepspeed.generate import Sizing, generate
from ds_toolkit.config.deepspeed.resolve import nvme_parent, resolve
from ds_toolkit.config.defaults import choose_strategy
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.errors import UserError
from tests.fuzz.support import damaged, each_mistake, fuzzed, mistyped, outcome, replaced, saved

BLOCKS = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.99], "eps": "auto", "weight_decay": 0}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2}},
}
PRESET_NAMES = ("zero3-nvme", "zero2-offload", "pipeline", "tp")
FILES = [generate(PRESETS[name]) | BLOCKS for name in PRESET_NAMES]
KEYS = [
    tuple(dotted.strip(".").split("."))
    for dotted in (
        *(f"{section}.{key}" for section, names in keys.KNOWN.items() for key in names),
        *(f"zero_optimization.{key}" for key in (*keys.OFFLOAD_SWITCHES, "cpu_offload_use_pin_memory")),
        *(*keys.RENAMED, *keys.REMOVED, *keys.UNSUPPORTED, *keys.NO_EFFECT, "data_types.grad_accum_dtype"),
    )
]


def engine_config(path):
    """All that is done with a file before DeepSpeed sees it."""
    settings, strategy, config = choose_strategy(Settings.of({"deepspeed": str(path), "do_train": True}), 2)
    if strategy.uses_nvme:
        nvme_parent(config, settings)
    return strategy, resolve(config, settings, strategy, Sizing(32, 100), "swap")


def check(path):
    found = outcome(lambda: engine_config(path))
    if not isinstance(found, UserError):
        strategy, config = found
        assert type(strategy.zero_stage) is int and config["zero_optimization"]["stage"] in range(4)
        assert json.dumps(config, ensure_ascii=False, allow_nan=False).encode()


@fuzzed(80)
@given(mistyped(FILES, KEYS))
def test_any_value_of_a_key_gives_a_config_or_one_message(tmp_path, config):
    check(saved(tmp_path / "ds.json", json.dumps(config)))


@fuzzed(60)
@given(damaged([json.dumps(config, indent=indent) for config in FILES for indent in (None, 1)]))
@example(f'{{"train_batch_size": {"9" * 5000}}}')
@example('{"log_level": "\\u-123"}')
@example('{"log_level": 1 /* mine')
@example(f'{{"wandb": {"[" * 2000}')
def test_a_damaged_file_gives_a_config_or_one_message(tmp_path, content):
    check(saved(tmp_path / "ds.json", content))


@fuzzed(15)
@given(
    config=st.sampled_from(FILES),
    indent=st.sampled_from([0, 2, "\t"]),
    comment=st.sampled_from(["", " // mine", ' # "a": 1,', " /* } */"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    fence=st.sampled_from(["{}", "\n  ```json\n{}\n\n```\n"]),
)
def test_layout_and_comments_change_nothing(config, indent, comment, encoding, fence, tmp_path):
    text = fence.format(json.dumps(config, indent=indent).replace("\n", f"{comment}\n"))
    assert user_file.read(str(saved(tmp_path / "ds.json", text.encode(encoding)))) == config


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", FILES, ids=PRESET_NAMES)
def test_every_odd_value_at_every_key(config, tmp_path):
    for mistaken in each_mistake(config, KEYS):
        check(saved(tmp_path / "ds.json", json.dumps(mistaken)))


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("zero_optimization.stage", True, "0, 1, 2 or 3"),
        ("zero_optimization.stage", [], "0, 1, 2 or 3"),
        ("zero_optimization.offload_optimizer.nvme_path", 1, "not a path"),
        ("zero_optimization.offload_optimizer.nvme_path", "~nobody-here/a/b", "There is no folder"),
        ("optimizer.params.betas", 0.9, "not a pair"),
        ("optimizer.params.betas", [0.9], "not a pair"),
        ("optimizer.params.lr", 10**400, "more than 100 digits"),
        ("gradient_clipping", "1e999", "Set it to a number"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_value_of_the_wrong_kind_is_named(key, value, phrase, tmp_path):
    with pytest.raises(UserError, match=phrase):
        engine_config(saved(tmp_path / "ds.json", json.dumps(replaced(FILES[0], key.split("."), value))))
