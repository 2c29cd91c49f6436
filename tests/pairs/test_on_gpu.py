"""Each task, with a mix of other features, equals one plain process on the CPU when the real command runs on one GPU.

Half precision is held to the error of a plain process in that precision, as in the test of pairs.
"""

import pytest

from ds_toolkit.utils import hardware
from tests.pairs.cases import Case
from tests.pairs.combinations import Combination
from tests.support.ranks import flags, read_json, shell

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
COMBINATIONS = [
    "causal_lm single llama lora unquantised compiled cached whole several selective uninterrupted disk bf16",
    "causal_lm zero1 gpt2 full unquantised eager cached whole token_budget selective resumed_elsewhere disk bf16",
    "causal_lm single lfm2 dora unquantised eager apart whole several kept uninterrupted disk fp16",
    "seq2seq single t5 full unquantised eager apart streamed several kept uninterrupted disk bf16",
    "classification single bert full unquantised eager apart whole one kept uninterrupted disk bf16",
    "classification zero3 llama lora unquantised eager apart whole several selective uninterrupted disk fp32",
    "embedding single bert full unquantised eager apart whole several kept uninterrupted disk bf16",
    "orpo zero2 mixtral full unquantised eager shared whole several kept uninterrupted disk bf16",
    "simpo single llama lora unquantised eager cached whole token_budget kept uninterrupted disk fp16",
    "distillation zero3 llama full unquantised eager shared streamed several kept resumed_elsewhere disk fp32",
]


@pytest.mark.parametrize("combination", [Combination(*words.split()) for words in COMBINATIONS], ids=str)
def test_equals_one_process(combination, model_folder, device, tmp_path):
    if combination.precision == "bf16" and device.type == "cuda" and not hardware.has_fast_bf16(device):
        pytest.skip("needs an Ampere GPU")
    case = Case(combination, model_folder(combination.family), tmp_path)

    def train(strategy, **options):
        values = case.flags | case.layout(strategy) | {"ranks": None, "bf16": combination.precision == "bf16"}
        return shell("python", "train.py", *flags(**values | options, devices=1), timeout=500).succeeded()

    if combination.resume == "uninterrupted":
        train(combination.strategy)
    else:
        first = tmp_path / "first"
        train("single", output_dir=first, save_strategy="steps", save_steps=4, save_total_limit=2)
        assert "Resuming from" in train(combination.strategy, resume_from_checkpoint=first / "checkpoint-4").out
    case.check()
    record = read_json(case.output / "run.json")
    assert (record["hardware"]["device_type"], record["precision"]) == (device.type, combination.precision)
    assert bool(record["fast_paths"].get("selective_checkpointing")) == (combination.checkpointing == "selective")
