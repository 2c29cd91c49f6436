"""Every strategy equals one plain PyTorch process."""

from functools import partial

import pytest
import torch

from tests.support import costs, fault_injection, reference, tiny
from tests.support.parity import check, shipped_config, skip_without_libaio
from tests.support.ranks import ROOT, exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


# The first two columns have every strategy, model and count of ranks, with and without LoRA.
CASES = """
    single        1 gpt2  -    | single        1 t5    lora | single        1 bart  -    | single        1 llama lora
    ddp           2 gpt2  lora | ddp           3 bart  -    | ddp           1 llama -    | ddp           2 t5    -
    zero1         1 bart  lora | zero1         3 t5    -    | zero1         2 llama -    | zero1         3 gpt2  lora
    zero2         2 llama lora | zero2         3 gpt2  -    | zero2         1 t5    -    | zero2         2 bart  -
    zero3         1 gpt2  -    | zero3         2 t5    -    | zero3         2 gpt2  -    | zero3         3 t5    lora
    zero3         3 llama -    | zero3         2 bart  lora | zero3         3 bart  -    | zero3         2 llama lora
    zero2-offload 2 bart  -    | zero2-offload 3 t5    lora | zero2-offload 1 llama -    | zero2-offload 2 gpt2  -
    zero3-offload 1 t5    -    | zero3-offload 2 gpt2  lora | zero3-offload 2 llama -    | zero3-offload 3 bart  -
    zero3-nvme    1 bart  -    | zero3-nvme    2 llama lora | zero3-nvme    2 gpt2  -    | zero3-nvme    3 t5    -
"""
CELLS = [" ".join(case.split()) for case in CASES.strip().replace("\n", "|").split("|")]


@pytest.mark.parametrize("case", [case if at % 4 < 2 else exhaustive(case) for at, case in enumerate(CELLS)])
def test_strategy_equals_one_process(case, job, tmp_path):
    strategy, ranks, kind, lora = case.split()
    values, rows = job(kind)
    values |= {"deepspeed": shipped_config(strategy, tmp_path)} if "zero" in strategy else {"strategy": strategy}
    values["lora_rank"] = 4 if lora == "lora" else None
    result = skip_without_libaio(toolkit("train", ranks=int(ranks), **values)).succeeded()
    check(values, rows)
    record = read_json(values["output_dir"] / "run.json")
    assert (record["strategy"], record["world_size"]) == (strategy, int(ranks))
    is_decoder, gathers = kind in ("gpt2", "llama"), strategy.startswith("zero3")
    taken = {
        "chunked_loss",
        "packed_rows",
        *["packed_attention", "shared_prefixes", "prefix_cache", "shared_cache"] * is_decoder,
        *["lean_lora"] * bool(values.get("lora_rank")),
        *["block_gather"] * gathers,
    }
    assert {name for name, is_on in record["fast_paths"].items() if is_on} == taken
    assert record["fast_paths_off"].keys() == record["fast_paths"].keys() - taken
    assert result.err == ""
    assert not list(values["output_dir"].glob("nvme-swap-*"))


@pytest.mark.parametrize(
    "path",
    [path if path.stem == "zero3" else exhaustive(path) for path in sorted((ROOT / "ds_configs").glob("*.json"))],
    ids=lambda path: path.name,
)
def test_shipped_config_trains_as_it_is(path, job):
    values, rows = job("llama", tie_word_embeddings=True)
    skip_without_libaio(toolkit("train", ranks=2, deepspeed=path, plans=True, **values)).succeeded()
    assert read_json(values["output_dir"] / "run.json")["plan"]["predicted_to_fit"]
    saved = check(values, rows)
    assert saved.lm_head.weight is saved.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("strategy", "kind", "lora_rank"), [("zero3", "llama", 4), exhaustive("zero3", "t5", 0), ("ddp", "gpt2", 4)]
)
def test_activation_checkpointing(strategy, kind, lora_rank, job):
    values, rows = job(kind)
    values["lora_rank"] = lora_rank
    costs.train(ranks=2, strategy=strategy, activation_checkpointing=True, **values)
    check(values, rows)


@pytest.mark.exhaustive
def test_recomputing_some_blocks(job):
    values, rows = job("llama")
    values |= {"activation_checkpointing": True, "activation_checkpointing_kwargs": '{"every_n_layers": 2}'}
    costs.train(ranks=2, strategy="zero3", **values)
    check(values, rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("batch", "accumulation"), [(11, 1), (1, 11)])
def test_accumulation_changes_nothing(batch, accumulation, job):
    values, rows = job("t5")
    values |= {"global_batch_size": None, "per_device_train_batch_size": batch}
    toolkit("train", gradient_accumulation_steps=accumulation, **values).succeeded()
    check(values, rows)


def test_an_accelerate_config_does_not_outvote_the_flags(job):
    values, rows = job()
    environment = {"ACCELERATE_MIXED_PRECISION": "bf16", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}
    assert "mixed_precision=bf16" in toolkit("train", ranks=2, environment=environment, **values).succeeded().out
    check(values, rows)


def test_label_smoothing(job):
    values, rows = job("bart")
    toolkit("train", ranks=2, strategy="zero2", label_smoothing_factor=0.1, **values).succeeded()
    check(values, rows, smoothing=0.1)


def test_offload_keeps_an_optimizer_that_is_not_adam(job):
    values, rows = job("gpt2")
    toolkit("train", ranks=2, strategy="zero2-offload", optim="adagrad", **values).succeeded()
    check(values, rows, optimizer_class=torch.optim.Adagrad)


def test_frozen_embeddings(job):
    values, rows = job("gpt2")
    toolkit("train", ranks=2, strategy="zero3", freeze_embeddings=True, **values).succeeded()
    model = tiny.load(values["model_name_or_path"])
    for embedding in (model.transformer.wte, model.transformer.wpe):
        embedding.requires_grad_(False)
    assert torch.equal(check(values, rows, model=model).transformer.wte.weight, model.transformer.wte.weight)


@pytest.mark.parametrize("kind", ["mixtral", *map(exhaustive, ("mbart", "m2m_100", "gemma2", "lfm2", "bloom"))])
def test_other_architectures_under_zero3(kind, job):
    values, rows = job(kind)
    toolkit("train", ranks=2, strategy="zero3", **values).succeeded()
    check(values, rows)


@pytest.mark.parametrize(
    ("strategy", "lora_rank"), [("ddp", 0), ("zero2", 0), exhaustive("zero3", 4), exhaustive("pipeline", 0)]
)
def test_weights_that_text_never_reaches_stay_as_they_are(strategy, lora_rank, job):
    values, rows = job("gemma3")
    toolkit("train", ranks=2, strategy=strategy, lora_rank=lora_rank, **values).succeeded()
    saved, start = check(values | {"lora_rank": lora_rank}, rows), tiny.load(values["model_name_or_path"])
    start = reference.with_lora(start, lora_rank) if lora_rank else start
    assert torch.equal(reference.weights(saved, "vision_tower"), reference.weights(start, "vision_tower"))


@pytest.mark.exhaustive
def test_layerdrop_is_turned_off(job, model_folder):
    values, rows = job("bart", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    assert "LayerDrop is off" in toolkit("train", ranks=2, strategy="zero3", **values).succeeded().out
    check(values, rows, model=tiny.load(model_folder("bart")))


@pytest.mark.parametrize(
    ("strategy", "kind", "lora_rank"),
    [exhaustive("ddp", "llama", 4), exhaustive("zero2", "t5", 0), ("zero3", "llama", 4)],
)
def test_bf16_follows_fp32(strategy, kind, lora_rank, job):
    """bf16 keeps 8 bits, so it is held to 5% and not to 1e-4."""
    values, rows = job(kind)
    values["lora_rank"] = lora_rank
    toolkit("train", ranks=2, strategy=strategy, bf16=True, **values).succeeded()
    check(values, rows, tolerance=5e-2)
    assert read_json(values["output_dir"] / "run.json")["fast_paths"]["chunked_loss"]


def test_shuffled_steps_do_not_depend_on_the_layout(job, tmp_path):
    """With random weights, added tokens and loader workers, none of which may either."""
    values, _ = job("llama")
    values |= {"config_name": values.pop("model_name_or_path"), "train_sampling_strategy": "random"}
    values |= {"add_tokens": ["<a>", "<b>", "<c>"]}
    toolkit("train", **values).succeeded()
    other = tmp_path / "other"
    toolkit("train", ranks=3, strategy="zero3", dataloader_num_workers=1, **values | {"output_dir": other}).succeeded()

    alone, spread = (read_lines(folder / "metrics.jsonl") for folder in (values["output_dir"], other))
    for key in ("tokens", "loss", "grad_norm"):
        assert [line[key] for line in spread] == pytest.approx([line[key] for line in alone], rel=reference.TOLERANCE)
    tokens = [line["tokens"] for line in alone]
    assert tokens[:3] != tokens[3:] and sum(tokens[:3]) == sum(tokens[3:])
    first, second = (tiny.load(folder) for folder in (values["output_dir"], other))
    assert reference.distance(reference.weights(second), reference.weights(first)) < reference.TOLERANCE
    assert second.config.vocab_size == len(second.lm_head.weight) == tiny.VOCABULARY + 3


@pytest.mark.exhaustive
def test_one_row_on_three_ranks(job, tmp_path):
    values, rows = job("bart")
    write_lines(values["train_file"], rows[:1])
    toolkit("train", ranks=3, strategy="zero3", **values).succeeded()
    check(values, rows[:1])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_weighted_mixture_on_two_ranks_and_after_a_kill(job, tmp_path):
    values, rows = job()
    files = [write_lines(tmp_path / f"{at}.jsonl", part) for at, part in enumerate((rows[:6], rows[6:17]))]
    values |= {"train_file": files, "train_weights": [2, 1], "save_strategy": "steps", "save_steps": 2}
    values |= {"resume_from_checkpoint": "latest"}
    killed = toolkit("train", strategy="single", inject=partial(fault_injection.die_before_sealing, 4), **values)
    assert killed.status == -9 and "6 rows (tokenised)" in killed.out and "learnt, weight 2" in killed.out
    toolkit("train", strategy="zero3", ranks=2, **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows[:6] + rows[:17])
    sources = read_json(values["output_dir"] / "run.json")["data"]["train"]["sources"]
    assert [(each["rows"], each["weight"]) for each in sources] == [(6, 2), (11, 1)]
