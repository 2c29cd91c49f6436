"""LoRA on a base in 4 bits equals plain bitsandbytes and peft in one process."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import costs, fault_injection, probes, reference, tiny
from tests.support.encoders import text_rows
from tests.support.parity import peak_over_shard, skip_without_libaio, strategy_flags
from tests.support.ranks import exhaustive, on_ranks, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
pytest.importorskip("bitsandbytes")
QLORA = {"load_in_4bit": True, "lora_rank": 4}


def check(values, rows, tolerance=reference.TOLERANCE, **options):
    """Returns the reference's trained model."""
    folder = values["model_name_or_path"]
    is_stored = "quantization_config" in read_json(folder / "config.json")
    load = partial(reference.in_4_bits, folder, **{} if is_stored else {"quantization_config": reference.nf4()})
    model = reference.with_lora(load(), 4, **options)
    reference.assert_same_adapter(values["output_dir"], model, load(), rows, tolerance)
    return model


@pytest.mark.parametrize(
    ("strategy", "kind"),
    [
        *(("single", "gpt2"), ("zero3", "llama"), ("pipeline", "phi")),
        *(exhaustive(each, "llama") for each in ("ddp", "zero1", "zero2", "zero2-offload", "zero3-offload", "mp")),
        *(exhaustive("zero3", "t5"), exhaustive("zero3-nvme", "llama"), exhaustive("pipeline", "opt")),
    ],
)
def test_qlora_equals_bitsandbytes_and_peft(strategy, kind, job, tmp_path):
    values, rows = job(kind)
    result = skip_without_libaio(toolkit("train", **values, **QLORA, **strategy_flags(strategy, tmp_path))).succeeded()
    check(values, rows)
    assert "of the parameters are in 4 bits" in result.out and result.err == ""
    paths = read_json(values["output_dir"] / "run.json")["fast_paths"]
    assert paths["chunked_loss"] and paths["packed_rows"]


@pytest.mark.parametrize("strategy", ["zero3", exhaustive("zero2"), exhaustive("ddp")])
def test_bf16_leaves_the_packed_weights_whole(strategy, job, tmp_path):
    values, rows = job()
    flags = strategy_flags(strategy, tmp_path) | {"activation_checkpointing": True}
    costs.train(bf16=True, **values, **QLORA, **flags)
    check(values, rows, tolerance=5e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero3"])
def test_dora(strategy, job, tmp_path):
    values, rows = job()
    toolkit("train", use_dora=True, **values, **QLORA, **strategy_flags(strategy, tmp_path)).succeeded()
    model = check(values, rows, use_dora=True)
    toolkit("export", values["output_dir"], output_dir=tmp_path / "merged", dtype="float32").succeeded()
    reference.assert_same_logits(tiny.load(tmp_path / "merged"), model)


@pytest.mark.exhaustive
def test_compiled(job):
    values, rows = job()
    toolkit("train", ranks=2, strategy="zero3", torch_compile=True, **values, **QLORA).succeeded()
    check(values, rows)
    assert read_json(values["output_dir"] / "run.json")["training"]["graphs_compiled"] == {"1": 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        ("llama", "zero3", {}),
        ("gpt2", "pipeline", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),
        ("llama", "single", {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}),
        ("llama", "ddp", {"bnb_4bit_quant_storage": torch.bfloat16}),
    ],
)
def test_a_checkpoint_that_is_already_quantised(kind, strategy, options, job, tmp_path):
    values, rows = job(kind)
    stored = reference.in_4_bits(values["model_name_or_path"], quantization_config=reference.nf4(**options))
    stored.save_pretrained(folder := tmp_path / "stored")
    values |= {"model_name_or_path": folder}
    toolkit("train", **values).refused("Add --lora_rank")
    toolkit("train", lora_rank=4, **values, **strategy_flags(strategy, tmp_path)).succeeded()
    model = check(values, rows)
    toolkit("export", values["output_dir"], output_dir=tmp_path / "no", base="original").refused("no original weights")
    toolkit("export", values["output_dir"], output_dir=tmp_path / "merged", dtype="float32").succeeded()
    assert "quantization_config" not in read_json(tmp_path / "merged" / "config.json")
    reference.assert_same_logits(tiny.load(tmp_path / "merged"), model)


@pytest.mark.exhaustive
def test_resuming_evaluating_and_exporting(job, tmp_path):
    values, rows = job()
    values |= QLORA | {"save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": "latest"}
    output, dying = values["output_dir"], partial(fault_injection.die_before_sealing, 4)
    assert toolkit("train", strategy="single", inject=dying, **values).status == -9
    assert all("lora_" in name for name in read_json(output / "checkpoint-2" / "state.json")["tensors"])
    toolkit("train", **values | {"load_in_4bit": None}).refused("load_in_4bit was True")
    toolkit("train", ranks=2, strategy="zero3", **values).succeeded()
    model = check(values, rows)

    # The adapter remembers its base.
    toolkit(
        "evaluate", model_name_or_path=output, validation_file=values["train_file"], output_dir=tmp_path / "e"
    ).succeeded()
    expected = reference.mean_loss(model, rows).item()
    assert read_json(tmp_path / "e" / "eval_results.json")["eval_loss"] == pytest.approx(expected, rel=1e-5)

    prompt, lengths = torch.tensor([tiny.tokenizer()("abc").input_ids]), {"max_new_tokens": 4, "do_sample": False}
    text = tiny.tokenizer().decode(model.generate(prompt, **lengths)[0, 3:], skip_special_tokens=True)
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "abc"}])
    flags = {"model_name_or_path": output, "input_file": prompts, "output_file": tmp_path / "texts.jsonl"}
    toolkit("generate", **flags, **lengths).succeeded()
    assert read_json(tmp_path / "texts.jsonl")["output"].strip() == text.strip()

    assert (
        "the dequantised one"
        in toolkit("export", output, output_dir=tmp_path / "half", dtype="bfloat16").succeeded().err
    )
    assert {each.dtype for each in load_file(tmp_path / "half" / "model.safetensors").values()} == {torch.bfloat16}
    toolkit("export", output / "checkpoint-6", output_dir=tmp_path / "exact").succeeded()
    reference.assert_same_logits(tiny.load(tmp_path / "exact"), model)
    result = toolkit("export", output, output_dir=tmp_path / "original", dtype="float32", base="original").succeeded()
    assert "the original one" in result.err
    on_original = peft.PeftModel.from_pretrained(tiny.load(values["model_name_or_path"]), output)
    reference.assert_same_logits(tiny.load(tmp_path / "original"), on_original)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("qwen3_moe", "zero3"), ("mixtral", "single"), ("deepseek_v3", "pipeline")],
)
def test_experts_are_quantised_and_adapted(kind, strategy, job, tmp_path):
    values, rows = job(kind)
    result = toolkit("train", **values, **QLORA, **strategy_flags(strategy, tmp_path)).succeeded()
    assert "are not" not in result.out
    base = partial(reference.rounded_to_4_bits, values["model_name_or_path"])
    model = reference.with_lora(base(), 4)
    reference.assert_same_adapter(values["output_dir"], model, base(), rows)
    toolkit("export", values["output_dir"], output_dir=tmp_path / "merged", dtype="float32").succeeded()
    reference.assert_same_logits(tiny.load(tmp_path / "merged"), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [{}, {"load_in_4bit": True, "bf16": True}])
def test_a_classifier_finds_the_base_that_it_was_trained_on(flags, model_folder, tmp_path):
    folder, output = model_folder("llama"), tmp_path / "out"
    if not flags:
        reference.in_4_bits(folder, quantization_config=reference.nf4()).save_pretrained(folder := tmp_path / "stored")
        tiny.tokenizer().save_pretrained(folder)
    file = write_lines(tmp_path / "rows.jsonl", text_rows("text", score=[1.5, -2.0, 3.25]))
    values = reference.RECIPE | flags | {"model_name_or_path": folder, "task": "classification", "lora_rank": 4}
    toolkit("train", train_file=file, validation_file=file, output_dir=output, **values).succeeded()
    toolkit("evaluate", model_name_or_path=output, validation_file=file, output_dir=tmp_path / "e", **flags).succeeded()
    first, later = (read_json(each / "eval_results.json")["eval_loss"] for each in (output, tmp_path / "e"))
    assert later == pytest.approx(first, rel=2e-3 if flags else 1e-5)
    assert "ds-toolkit export" in (output / "README.md").read_text(), "`from_pretrained` cannot open this folder"


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_an_encoder_in_4_bits_is_the_same_on_any_layout(task, model_folder, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", text_rows("sentence1", "sentence2", score=[1.5, -2.0, 3.25]))
    values = reference.RECIPE | QLORA | {"model_name_or_path": model_folder("bert"), "task": task, "train_file": file}
    toolkit("train", output_dir=tmp_path / "alone", **values).succeeded()
    toolkit("train", output_dir=tmp_path / "spread", **values, **strategy_flags("zero3", tmp_path)).succeeded()
    log = read_lines(tmp_path / "alone" / "metrics.jsonl")
    reference.assert_same_log(tmp_path / "spread", [{key: line[key] for key in ("loss", "grad_norm")} for line in log])
    toolkit("export", tmp_path / "spread", output_dir=tmp_path / "merged").succeeded()


@pytest.mark.exhaustive
def test_a_checkpoint_with_plain_experts_says_so(job, tmp_path):
    values, _ = job("mixtral")
    stored = reference.in_4_bits(values["model_name_or_path"], quantization_config=reference.nf4())
    stored.save_pretrained(tmp_path / "stored")
    values |= {"model_name_or_path": tmp_path / "stored", "lora_rank": 4, "max_steps": 1}
    assert "the experts, " in toolkit("train", **values).succeeded().out
    assert "the experts, " in toolkit("plan", **values).succeeded().out
    assert "the experts, " not in toolkit("train", load_in_4bit=True, replace_run=True, **values).succeeded().out


@pytest.mark.parametrize("kind", ["llama", exhaustive("mixtral")])
@pytest.mark.alone
def test_a_rank_never_holds_the_whole_base(kind, model_folder):
    folder = model_folder(kind, hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    out = on_ranks(probes.quantised_bytes, [str(folder)], ranks=2).succeeded().out
    for held, peak, largest in map(json.loads, out.splitlines()[-2:]):
        # As shares of the blocks' bytes in 16 bits. Quantising takes a few times the one weight that is whole.
        assert 1 / 8 < held < 1.1 / 8
        assert peak < held + 4 * largest


@pytest.mark.exhaustive
@pytest.mark.alone
def test_zero3_frees_gathered_weights_before_the_backward_pass(job, tmp_path):
    values, _ = job("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=12)
    # The whole base would be twice the shard, beside it.
    assert peak_over_shard(values | {"lora_rank": 1, "load_in_4bit": True}, tmp_path) < 2.2


@pytest.mark.exhaustive
@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit"])
def test_8_bit_adamw_resumes_on_other_ranks(optim, job):
    from bitsandbytes.optim import AdamW8bit

    values, rows = job("llama", intermediate_size=256)
    values |= {"optim": optim, "save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": "latest"}
    toolkit("train", ranks=2, strategy="zero2", **values).refused("ZeRO already divides")
    dying = partial(fault_injection.die_before_sealing, 4)
    assert toolkit("train", strategy="single", inject=dying, **values).status == -9
    kinds = read_json(values["output_dir"] / "checkpoint-2" / "state.json")["tensors"]
    assert kinds["model.layers.0.mlp.up_proj.weight"]["state1"][1] == "uint8"
    toolkit("train", ranks=2, strategy="ddp", **values).succeeded()
    model = tiny.load(values["model_name_or_path"])

    def optimizer(groups):
        made = AdamW8bit(groups, betas=(0.9, 0.98))
        made.mng.register_module_override(model.model.embed_tokens, "weight", {"optim_bits": 32})
        return made

    reference.assert_same_training(values["output_dir"], None, rows, model=model, optimizer_class=optimizer)
