"""Flags that cannot be used together are refused from one table, before any rank starts."""

import pytest

from ds_toolkit.config import exclusions
from ds_toolkit.config.defaults import SAMPLE, choose_strategy, complete
from ds_toolkit.config.settings import ALL_FLAGS, Settings
from ds_toolkit.errors import UserError


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"add_tokens": ["a"], "freeze_embeddings": True}, "--add_tokens and --freeze_embeddings exclude each other"),
        ({"activation_offloading": True, "gradient_checkpointing": False}, "needs activation checkpointing"),
        ({"use_dora": True}, "--use_dora does nothing without --lora_rank"),
        ({"do_train": False, "lora_rank": 2}, "--lora_rank is for training.*--model_name_or_path"),
        ({"early_stopping_patience": 1, "eval_strategy": "no"}, "counts evaluations. Drop --eval_strategy no"),
        ({"strategy": "single", "pipeline_stages": 2}, "keeps the model on one device"),
    ],
)
def test_refusals(values, phrase):
    values = {"model_name_or_path": "model", "train_file": str(SAMPLE / "train.jsonl")} | values
    with pytest.raises(UserError, match=phrase):
        choose_strategy(complete(Settings.of(values), trains=True), ranks=2)


@pytest.mark.parametrize(
    ("features", "remedy"),
    [
        ((exclusions.ZERO_3, exclusions.TOWER_PER_IMAGE), "Use --strategy zero2"),
        ((exclusions.LORA, exclusions.CHECKPOINT_BASE), "ds-toolkit export"),
        ((exclusions.FOUR_BITS, exclusions.ALL_REDUCE_FETCH), "Remove the key"),
    ],
)
def test_conflicts_that_show_only_when_the_model_is_set_up(features, remedy):
    with pytest.raises(UserError, match=remedy):
        exclusions.refuse_conflicts({feature: feature.name for feature in features})


def test_the_requirements_name_real_flags():
    named = {name for required, names in exclusions.REQUIREMENTS.items() for name in (required, *names)}
    assert named | exclusions.TRAINING_ONLY.keys() <= ALL_FLAGS.keys()
