"""What a run saves gives the run's own last outputs in plain transformers, peft and sentence-transformers."""

from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ds_toolkit.checkpoints.export import export
from ds_toolkit.report.export_card import write_export_card
from tests.support import grpo, preferences, reference, saving, tiny
from tests.support.encoders import text_rows
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
RECIPE = {"max_steps": 2, "global_batch_size": 4, "learning_rate": 1e-2, "save_strategy": "no"}
PAIRS = [{"prompt": f"<new>{number}", "completion": "<other>"} for number in range(4)]
SAMPLING = {"reward_funcs": f"{grpo.FILE}:token_sum", "num_generations": 2, "max_completion_length": 3}
# By task: the model, the rows, and its flags.
TASKS = {
    "causal_lm": ("gpt2", PAIRS, {}),
    "seq2seq": ("t5", PAIRS, {}),
    "classification": ("bert", text_rows("text", count=8, label=["no", "yes"]), {}),
    "embedding": ("bert", text_rows("query", "positive", count=8), {}),
    "reward": ("llama", preferences.pairs(8), {}),
    "dpo": ("llama", preferences.pairs(8), {}),
    "kto": ("llama", preferences.judged(8), {}),
    "simpo": ("llama", preferences.pairs(8), {}),
    "orpo": ("llama", preferences.pairs(8), {}),
    "distillation": ("llama", PAIRS, {}),
    "grpo": ("llama", grpo.prompts(8), SAMPLING),
}
NEW_TOKENS = {"add_tokens": ["<new>", "<other>"]}
SPARE = {"vocab_size": tiny.VOCABULARY + 5}
# By kind of adapter: the model, changes to its config, and the flags.
ADAPTERS = {
    "dora": ("llama", {}, {"use_dora": True}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "modules_to_save": ("llama", {}, {"lora_modules_to_save": ["lm_head", "input_layernorm"]}),
    "target_parameters": ("gpt_oss", {}, {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "added tokens": ("gpt2", {}, NEW_TOKENS),
    "spare rows": ("llama", SPARE, NEW_TOKENS),
    "spare rows, tied": ("t5", SPARE, NEW_TOKENS),
    "adapted embeddings": ("llama", {}, NEW_TOKENS | {"lora_target_modules": ["embed_tokens", "q_proj"]}),
    "qlora": ("llama", {}, {"load_in_4bit": True}),
}


def train(tmp_path, output, rows, strategy="single", **flags):
    """Train, and return the outputs of the model in the engine."""
    flags = RECIPE | flags | {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "output_dir": output}
    flags |= strategy_flags(strategy, tmp_path)
    if flags.get("task") == "embedding":
        texts = write_lines(tmp_path / "texts.jsonl", [{"text": "abc"}])
        toolkit("train", do_predict=True, test_file=texts, **flags).succeeded()
        return torch.tensor(read_lines(output / "predictions.jsonl")[0]["prediction"])
    toolkit("train", inject=partial(saving.keep_last_logits, tmp_path / "last.pt"), **flags).succeeded()
    return torch.load(tmp_path / "last.pt")


def outputs_of(model):
    for module in model.modules():
        # On some CPUs, bitsandbytes would repack the weight for a kernel in bf16.
        module.support_avx512bf16_for_cpu = False
    return model.encode("abc", convert_to_tensor=True) if hasattr(model, "encode") else saving.logits(model)


def with_peft(folder):
    if (folder / "config.json").exists():
        config = transformers.AutoConfig.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(
            transformers.AutoModelForSequenceClassification.from_pretrained(base_of(folder), config=config), folder
        )
    model = (reference.rounded_to_4_bits if (folder / "quantization_config.json").exists() else tiny.load)(
        base_of(folder)
    )
    tokens = len(transformers.AutoTokenizer.from_pretrained(folder))
    model.resize_token_embeddings(max(tokens, model.config.vocab_size), mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder)


def base_of(adapter):
    return read_json(adapter / "adapter_config.json")["base_model_name_or_path"]


def assert_served_as_trained(folder, expected):
    """The folder, as its card and peft load it, and its export."""
    merged = folder.with_name("merged")
    export(
        str(folder),
        merged,
        "fp32",
        False,
        None,
        partial(write_export_card, origin=str(folder), title="merged", trust_remote_code=False),
    )
    assert "## Data" in (merged / "README.md").read_text()
    models = [saving.run_card(merged)["model"]]
    # bitsandbytes' own layers compute in another precision.
    if not (folder / "quantization_config.json").exists():
        models.append(saving.run_card(folder)["model"])
    if (folder / "adapter_config.json").exists() and not (folder / "modules.json").exists():
        models.append(with_peft(folder))
    for model in models:
        assert reference.distance(outputs_of(model), expected) < reference.TOLERANCE, type(model)


@pytest.mark.parametrize(("task", "lora_rank"), [exhaustive(task, lora_rank) for task in TASKS for lora_rank in (0, 2)])
def test_a_task(task, lora_rank, model_folder, tmp_path):
    kind, rows, flags = TASKS[task]
    flags = flags | {"model_name_or_path": model_folder(kind), "task": task, "lora_rank": lora_rank}
    if task == "distillation":
        flags["teacher_model_name_or_path"] = model_folder("granite")
    assert_served_as_trained(tmp_path / "out", train(tmp_path, tmp_path / "out", rows, **flags))


@pytest.mark.parametrize(
    ("adapter", "strategy"),
    [
        ("spare rows", "single"),
        *(exhaustive(adapter, "single") for adapter in ADAPTERS if adapter != "spare rows"),
        *(exhaustive("spare rows", strategy) for strategy in ("zero3", "pipeline", "tp")),
    ],
)
def test_an_adapter_that_is_trained_further(adapter, strategy, model_folder, tmp_path):
    kind, changes, flags = ADAPTERS[adapter]
    first, second = tmp_path / "first", tmp_path / "second"
    train(tmp_path, first, PAIRS, model_name_or_path=model_folder(kind, **changes), lora_rank=2, **flags)
    expected = train(tmp_path, second, PAIRS, strategy, model_name_or_path=first)
    assert_served_as_trained(second, expected)
    assert (
        load_file(second / "adapter_model.safetensors").keys() == load_file(first / "adapter_model.safetensors").keys()
    )


@pytest.mark.exhaustive
def test_inherited_embeddings_are_not_rounded_and_reach_a_checkpoints_export(model_folder, tmp_path):
    first, second, key = tmp_path / "first", tmp_path / "second", "model.embed_tokens.weight"
    train(tmp_path, first, PAIRS, model_name_or_path=model_folder("llama", **SPARE), lora_rank=2, **NEW_TOKENS)
    train(tmp_path, second, PAIRS, "zero2", model_name_or_path=first, bf16=True, save_strategy="steps")
    toolkit("export", second / "checkpoint-2", output_dir=tmp_path / "merged").succeeded()
    trained, kept = (
        load_file(each / "adapter_model.safetensors")[f"base_model.model.{key}"] for each in (first, second)
    )
    assert torch.equal(kept, trained) and torch.equal(load_file(tmp_path / "merged/model.safetensors")[key], trained)
    assert "The weights are those of step 2" in (tmp_path / "merged" / "README.md").read_text()


@pytest.mark.exhaustive
def test_a_language_models_adapter_does_not_become_a_classifier_with_a_frozen_head(model_folder, tmp_path):
    reference.with_lora(tiny.load(model_folder("llama")), 2, task_type="CAUSAL_LM").save_pretrained(tmp_path / "first")
    rows = write_lines(tmp_path / "rows.jsonl", preferences.pairs(8))
    flags = RECIPE | {"model_name_or_path": tmp_path / "first", "train_file": rows, "output_dir": tmp_path / "out"}
    toolkit("train", task="reward", **flags).refused("without a classifier's head", "ds-toolkit export")
