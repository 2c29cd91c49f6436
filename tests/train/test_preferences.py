"""Preference training and distillation equal one plain PyTorch process, on any layout."""

import copy
import json
import math
import shutil
from functools import partial

import peft
import pytest
import transformers

from ds_toolkit import Model
from ds_toolkit.errors import UserError
from tests.support import fault_injection, preferences, reference, tiny
from tests.support.parity import strategy_flags
from tests.support.preference_case import CLASSIFIER, METHODS, Case
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def case(job, model_folder, tmp_path):
    return lambda method, kind="llama", **changes: Case(method, kind, job, model_folder, tmp_path, **changes)


USUAL = {
    "dpo-sft": "pipeline",
    "simpo": "single",
    "orpo": "ddp",
    "reward": "zero3",
    "forward": "pipeline",
    "kto": "pipeline",
}


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        (method, strategy) if USUAL.get(method) == strategy else exhaustive(method, strategy)
        for method in METHODS
        for strategy in ("single", "ddp", "zero3", "pipeline")
    ]
    + [exhaustive(*each) for each in (("dpo", "zero2-offload"), ("kto", "zero3-offload"), ("mixed", "zero3-offload"))]
    + [exhaustive(*each) for each in (("dpo", "tp"), ("kto", "tp"), ("reward", "zero1"), ("reverse", "mp"))],
)
def test_a_method_equals_one_process(method, strategy, case, tmp_path):
    run = case(method, tie_word_embeddings=strategy in ("zero3", "pipeline"))
    result = toolkit("train", **run.values, **strategy_flags(strategy, tmp_path)).succeeded()
    run.check()
    record = read_json(run.values["output_dir"] / "run.json")
    assert record["training"]["shared_tokens"] and record["fast_paths"].get("chunked_loss", True) and result.err == ""


@pytest.mark.parametrize(
    ("method", "kind", "flags"),
    [
        # No packing, a head with steps after it, an adapter on the head, and experts.
        ("dpo", "bloom", {"strategy": "single", "per_device_train_batch_size": 3}),
        exhaustive("reward", "bloom", {"ranks": 2, "strategy": "ddp"}),
        exhaustive("mixed", "bloom", {"ranks": 2, "strategy": "zero3", "max_length": 128}),
        exhaustive("orpo", "gemma2", {"ranks": 3, "strategy": "zero3", "activation_checkpointing": True}),
        exhaustive("dpo", "qwen3_moe", {"ranks": 2, "strategy": "zero2", "expert_parallel": 2}),
        exhaustive("kto", "llama", {"ranks": 4, "strategy": "pipeline", "pipeline_stages": 2}),
        exhaustive("forward", "llama", {"ranks": 4, "strategy": "pipeline", "pipeline_stages": 2}),
        exhaustive("kto", "llama", {"ranks": 2, "strategy": "zero3", "coalesce_grad_reduction": True}),
        exhaustive("dpo", "llama", {"ranks": 2, "strategy": "zero3", "torch_compile": True}),
        exhaustive("dpo", "llama", {"ranks": 2, "per_device_train_batch_size": 11, "dataloader_num_workers": 1}),
    ],
)
def test_other_models_and_layouts(method, kind, flags, case):
    run = case(method, kind)
    toolkit("train", **run.values | flags).succeeded()
    run.check()


@pytest.mark.parametrize("method", ["dpo", *map(exhaustive, ("kto", "mixed", "reward"))])
def test_evaluation_and_a_resume_without_the_cache(method, case, tmp_path):
    """The weights that a resume reads are never taken for the reference."""
    run = case(method)
    held_out = {"kto": preferences.judged, "distillation": partial(tiny.token_rows, "llama")}.get(
        run.task, preferences.pairs
    )(7)
    run.values |= {"validation_file": write_lines(tmp_path / "held.jsonl", held_out), "per_device_eval_batch_size": 2}
    run.values |= {"save_strategy": "steps", "save_steps": 3, "resume_from_checkpoint": "latest"}
    output, cache = run.values["output_dir"], tmp_path / "cache"
    dying = partial(
        fault_injection.together,
        partial(fault_injection.cache_in, cache),
        partial(fault_injection.die_before_sealing, 6),
    )
    assert toolkit("train", strategy="single", inject=dying, **run.values).status == -9
    shutil.rmtree(cache)
    result = toolkit("train", **run.values, **strategy_flags("zero3", tmp_path)).succeeded()
    assert "Resuming from" in result.out and "from the cache" not in result.out
    loss, metrics = run.loss(run.check(), run.with_partners(held_out))
    scores, expected = read_json(output / "eval_results.json"), metrics | {"loss": loss.item()}
    assert {name: scores[f"eval_{name}"] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    if method == "dpo":
        assert read_lines(output / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
        flags = {"model_name_or_path": output, "validation_file": tmp_path / "held.jsonl", "beta": preferences.BETA}
        toolkit("evaluate", **flags).refused("--reference_model")
        toolkit("evaluate", reference_model=run.folder, output_dir=tmp_path / "e", **flags).succeeded()
        assert read_json(tmp_path / "e" / "eval_results.json") == pytest.approx(scores, rel=1e-4)


@pytest.mark.exhaustive
def test_the_cache_is_for_the_same_weights_and_precision(case, tmp_path):
    run = case("dpo")
    run.values |= {"model_name_or_path": shutil.copytree(run.folder, tmp_path / "model"), "replace_run": True}

    def is_cached(**flags):
        result = toolkit(
            "train",
            inject=partial(fault_injection.cache_in, tmp_path / "cache"),
            **run.values | {"max_steps": 1, "strategy": "single"} | flags,
        )
        return "from the cache" in result.succeeded().out

    assert not is_cached() and is_cached(lora_rank=2, beta=0.1)
    assert not is_cached(max_steps=2), "only the rows that a run takes are scored"
    assert not is_cached(bf16=True)
    for path in (tmp_path / "cache" / "ds_toolkit-references").iterdir():
        path.write_bytes(path.read_bytes()[:300] + bytes(40) + path.read_bytes()[340:])
    assert not is_cached()
    changed = run.load()
    changed.model.layers[0].mlp.up_proj.weight.data *= 2
    changed.save_pretrained(tmp_path / "model")
    assert not is_cached()
    assert read_lines(run.values["output_dir"] / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)


def train_in_bf16(run, tmp_path, **flags):
    """Train on one rank, with a cache that all runs of the test share. Returns whether the reference came from it."""
    values = run.values | {"bf16": True, "max_steps": 1, "replace_run": True} | flags
    result = toolkit("train", inject=partial(fault_injection.cache_in, tmp_path / "cache"), **values)
    return "from the cache" in result.succeeded().out


@pytest.mark.parametrize(
    ("method", "order"),
    [
        ("dpo", "single zero2"),
        exhaustive("dpo", "zero3 single+lora single zero3+lora"),
        exhaustive("kto", "zero2+lora single+lora single zero2"),
    ],
)
def test_in_bf16_rewards_start_at_zero_whatever_ran_before(method, order, case, tmp_path):
    run = case(method)
    for strategy, _, lora in (each.partition("+") for each in order.split()):
        assert not train_in_bf16(run, tmp_path, strategy=strategy, lora_rank=2 if lora else 0)
        (line,) = read_lines(run.values["output_dir"] / "metrics.jsonl")
        assert line["rewards/chosen"] == line["rewards/rejected"] == 0, (strategy, lora)


@pytest.mark.exhaustive
def test_a_resume_under_another_strategy_rounds_its_reference_as_that_does(case, tmp_path):
    """The rate is too small to move a weight, so any reward would come from the reference."""
    run = case("dpo")
    run.values |= {"learning_rate": 1e-30, "save_strategy": "steps", "save_steps": 2}
    output = run.values["output_dir"]
    train_in_bf16(run, tmp_path, strategy="single", max_steps=3)
    resuming = {"max_steps": 3, "replace_run": None, "resume_from_checkpoint": "latest"}
    for strategy, is_cached in (("single", True), ("zero3", False)):
        shutil.rmtree(output / "checkpoint-3")
        (output / "run.json").unlink()
        assert train_in_bf16(run, tmp_path, strategy=strategy, **resuming) == is_cached
        last = read_lines(output / "metrics.jsonl")[-1]
        assert (last["step"], last["rewards/chosen"], last["rewards/rejected"]) == (3, 0, 0)


@pytest.mark.parametrize(
    ("method", "strategy"), [("kto", "zero3"), exhaustive("dpo", "pipeline"), exhaustive("dpo", "ddp")]
)
@pytest.mark.alone
def test_another_reference_is_gone_before_training(method, strategy, case, model_folder, tmp_path):
    run = case(method)
    # Its logits are close to the model's own, and it has fifty times the weights.
    run.second = model_folder("llama", hidden_size=256, intermediate_size=512, initializer_range=0.01)
    toolkit("train", reference_model=run.second, **run.values, **strategy_flags(strategy, tmp_path)).succeeded()
    run.check()
    peak = read_json(run.values["output_dir"] / "run.json")["ranks"][0]["peak_bytes"]
    assert peak < 4 * tiny.load(run.second).num_parameters() / 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["zero3", "pipeline"])
@pytest.mark.alone
def test_a_teacher_is_sharded(strategy, case, model_folder, tmp_path):
    run = case("reverse")
    teacher = model_folder("llama", hidden_size=128, intermediate_size=1024, num_hidden_layers=12)
    # By default, DeepSpeed keeps whole every weight as small as this teacher's attention.
    kept_whole = ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold")
    zero = {f"stage3_{name}": 0 for name in kept_whole}
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": zero | {"stage": 3, "reduce_bucket_size": 1000}})
    )
    run.values |= {"deepspeed": tmp_path / "ds.json"} if strategy == "zero3" else {"strategy": strategy}
    toolkit("train", ranks=2, **run.values | {"teacher_model_name_or_path": teacher, "max_steps": 2}).succeeded()
    for rank in read_json(run.values["output_dir"] / "run.json")["ranks"]:
        assert 0.4 < rank["peak_bytes"] / (4 * tiny.load(teacher).num_parameters()) < 0.8


def test_the_reference_of_a_trained_adapter_includes_it(case, tmp_path):
    """Its dropout is off too."""
    run = case("dpo", attention_dropout=0.3)
    start = reference.with_lora(run.load(), 4, lora_dropout=0.2, init_lora_weights=False)
    start.save_pretrained(tmp_path / "adapter")
    toolkit(
        "train", **run.values | {"model_name_or_path": tmp_path / "adapter"}, **strategy_flags("zero3", tmp_path)
    ).succeeded()
    model = copy.deepcopy(start).eval()
    model.train = lambda *_: model
    run.check(model, start.eval(), lambda output: peft.PeftModel.from_pretrained(run.load(), output))
    assert read_json(run.values["output_dir"] / "adapter_config.json")["lora_dropout"] == 0.2


@pytest.mark.exhaustive
@pytest.mark.parametrize("targets", [["q_proj", "lm_head"], None])
def test_qlora_and_an_adapted_head(targets, case, tmp_path):
    pytest.importorskip("bitsandbytes")
    run, flags = case("dpo"), {"lora_rank": 4, "load_in_4bit": True, "lora_target_modules": targets}
    toolkit("train", **run.values, **flags, **strategy_flags("zero3", tmp_path)).succeeded()
    base = partial(reference.in_4_bits, run.folder, quantization_config=reference.nf4())
    model = reference.with_lora(base(), 4, target_modules=targets or "all-linear")
    run.check(model, base(), lambda output: peft.PeftModel.from_pretrained(base(), output))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "strategy"), [("simpo", "zero3"), ("mixed", "zero3"), ("mixed", "ddp"), ("orpo", "ddp")]
)
def test_bf16_follows_fp32(method, strategy, case, tmp_path):
    run = case(method)
    toolkit("train", bf16=True, **run.values, **strategy_flags(strategy, tmp_path)).succeeded()
    run.check(tolerance=5e-2)


@pytest.mark.exhaustive
def test_rows_are_laid_out_as_the_teacher_can_read_them(case, model_folder):
    run = case("mixed")
    run.second = run.values["teacher_model_name_or_path"] = model_folder("gemma2")
    assert "in the teacher" in toolkit("train", ranks=2, strategy="ddp", **run.values).succeeded().out
    run.check()


@pytest.mark.parametrize("lora_rank", [0, exhaustive(4)])
def test_a_new_reward_model_loads_as_a_classifier(lora_rank, model_folder, tmp_path):
    """The tokenizer has no pad token, so its end token becomes one, and the score is read before that."""
    rows = [{"prompt": f"Q{at}", "chosen": "yes " * (1 + at), "rejected": "no"} for at in range(6)]
    file, output = write_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "out"
    values = {
        "model_name_or_path": model_folder("llama"),
        "task": "reward",
        "output_dir": output,
        "lora_rank": lora_rank,
    }
    values |= {
        "train_file": file,
        "validation_file": file,
        "test_file": file,
        "do_predict": True,
        "learning_rate": 0.01,
    }
    values |= {"metric_for_best_model": "rewards/margins", "early_stopping_patience": 1, "early_stopping_threshold": 99}
    assert "early" in toolkit("train", num_train_epochs=5, **values).succeeded().out
    if lora_rank:
        toolkit("export", output, output_dir=tmp_path / "merged").succeeded()
    folder = tmp_path / "merged" if lora_rank else output
    model, tokenizer = CLASSIFIER.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for row in read_lines(output / "predictions.jsonl"):
        texts = [row["prompt"] + row[side] + tokenizer.eos_token for side in ("chosen", "rejected")]
        scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
        assert scores == pytest.approx(row["prediction"], abs=1e-4) and scores[0] > scores[1]


@pytest.mark.exhaustive
def test_a_reward_model_is_known_for_one_and_prompted_as_in_training(model_folder, tmp_path):
    rows = [{"ask": f"Q{at}", "chosen": "yes", "rejected": "no"} for at in range(4)]
    file, output = write_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "out"
    scoring = {"test_file": file, "do_predict": True}
    prompting = {"source_column": "ask", "chat_template": tiny.TEMPLATE, "system_prompt": "Be kind."}
    values = {"model_name_or_path": model_folder("llama"), "task": "reward", "train_file": file, "max_steps": 1}
    toolkit("train", output_dir=output, **values, **prompting, **scoring).succeeded()
    toolkit("evaluate", model_name_or_path=output, output_dir=tmp_path / "e", **scoring).succeeded()
    first, later = (read_lines(each / "predictions.jsonl")[0]["prediction"] for each in (output, tmp_path / "e"))
    assert len(first) == 2 and later == pytest.approx(first, abs=1e-5)


def test_the_best_model_needs_the_labels_that_its_metric_is_of(case, tmp_path):
    held_out = write_lines(tmp_path / "held.jsonl", [row | {"label": True} for row in preferences.judged(4)])
    flags = {"validation_file": held_out, "metric_for_best_model": "rewards/margins", "eval_strategy": "epoch"}
    toolkit("train", **case("kto").values, **flags).refused("no validation row is undesirable")


@pytest.mark.exhaustive
def test_model_resumes_only_from_the_starting_weights(model_folder, tmp_path):
    network, rows = tiny.load(model_folder("llama")), preferences.pairs(4)
    flags = {"output_dir": tmp_path / "out", "resume_from_checkpoint": "latest", "verbose": False}
    with Model(network, **flags) as model:
        model.fit(rows, learning_rate=3e-3)
    with Model(network, **flags) as model, pytest.raises(UserError, match="starting weights"):
        model.fit(rows, epochs=2, learning_rate=3e-3)
    with Model(tiny.load(model_folder("llama")), **flags) as model:
        assert model.fit(rows, epochs=2, learning_rate=3e-3)["loss"][-1] < math.log(2) - 0.01


def test_a_pair_that_the_model_cannot_keep_apart_is_refused(case):
    toolkit("train", strategy="single", **case("dpo", "phi3").values).refused("--max_length to 24")


@pytest.mark.parametrize("flags", [{}, exhaustive({"devices": 2, "strategy": "zero3"})])
@pytest.mark.alone
def test_model_keeps_its_first_weights_as_the_reference(flags, model_folder):
    network, start, rows = tiny.load(model_folder("llama")), tiny.load(model_folder("llama")), preferences.pairs(12)
    with Model(network, beta=preferences.BETA, verbose=False, **flags) as model:
        assert model.fit(rows[:4], epochs=3, learning_rate=3e-3)["loss"][0] == pytest.approx(math.log(2), rel=1e-5)
        expected = [preferences.dpo(network, start, part)[0].item() for part in (rows[4:8], rows[8:])]
        assert abs(expected[1] - math.log(2)) > 2e-3
        assert model.evaluate(rows[4:8])["loss"] == pytest.approx(expected[0], rel=1e-4)
        assert model.fit(rows[8:])["loss"] == pytest.approx(expected[1:], rel=1e-4)
    before = reference.weights(network)
    with Model(network, verbose=False, **flags) as model:
        model.fit(rows[8:])
    assert 0 < (reference.weights(network) - before).abs().max() < 5e-6, "DPO has a learning rate of its own"
