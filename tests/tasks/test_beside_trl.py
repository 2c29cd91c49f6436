"""On the same tokens in one process, each loss and its gradient are TRL's."""

import copy

import datasets
import pytest
import torch
import transformers
import trl

from tests.support import grpo, grpo_case, preferences, reference, tiny
from tests.support.preference_case import METHODS, Case
from tests.support.ranks import read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
ROWS = 7


def trainer_of(kind, config, model, rows, folder, second=None, **options):
    """A trainer that takes the rows' tokens as they are."""
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<pad>"
    arguments = config(folder, use_cpu=True, bf16=False, report_to="none", activation_checkpointing=False, **options)
    as_given = type("AsGiven", (kind,), {"_prepare_dataset": lambda _, table, *__: table})
    second = {"ref_model": second} if second else {}
    return as_given(
        model, **second, args=arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )


def odds_loss(run, model, rows, folder):
    """ORPO and SimPO have trainers of an older kind, which are given text and batches of their own form."""
    from trl.experimental import cpo, orpo

    kind, config, options = orpo.ORPOTrainer, orpo.ORPOConfig, {}
    if run.task == "simpo":
        kind, config, options = cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0, **run.options}
    texts = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    trainer = trainer_of(kind, config, model, texts, folder, beta=preferences.BETA, **options)
    features = [{} for _ in rows]
    for feature, row in zip(features, rows, strict=True):
        for side in ("chosen", "rejected"):
            prompt, answer = row["prompt_ids"], row[f"{side}_ids"]
            feature[f"{side}_input_ids"], feature[f"{side}_labels"] = prompt + answer, [-100] * len(prompt) + answer
            feature[f"{side}_attention_mask"] = [1] * len(prompt + answer)
    return trainer.compute_loss(model, trainer.data_collator(features))


def divergence(run, model, rows):
    """TRL's trainer samples its answers, so this calls the loss that it gives them to."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    teacher, learnt = tiny.load(run.second), torch.cat([torch.tensor(row["labels"][1:]) != -100 for row in rows])
    states = [
        torch.cat([each.model(torch.tensor([row["input_ids"]])).last_hidden_state[:, :-1] for row in rows], dim=1)
        for each in (model, teacher)
    ]
    heads = (model.lm_head.weight, teacher.lm_head.weight[: tiny.VOCABULARY].detach())
    options = {"beta": 1.0, "teacher_logit_scale": 1 / teacher.config.logits_scaling} | run.options
    return _chunked_divergence_loss(states[0], states[1].detach(), *heads, learnt[None], **options)[0]


def trl_loss(run, model, start, rows, folder):
    if run.task == "distillation":
        return divergence(run, model, rows)
    if run.task in ("orpo", "simpo"):
        return odds_loss(run, model, rows, folder)
    options = dict(run.options)
    if run.task == "reward":
        rows = [row | {side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in rows]
        trainer = trainer_of(trl.RewardTrainer, trl.RewardConfig, model, rows, folder, **options)
    elif run.task == "kto":
        rows = [row | {"KL_completion_ids": row["other"]} for row in preferences.with_partners(rows)]
        trainer = trainer_of(
            trl.KTOTrainer, trl.KTOConfig, model, rows, folder, start, beta=preferences.BETA, **options
        )
    else:
        options["label_smoothing"] = options.pop("label_smoothing_factor", 0.0)
        if weight := options.pop("sft_weight", None):
            options |= {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, weight]}
        trainer = trainer_of(
            trl.DPOTrainer, trl.DPOConfig, model, rows, folder, start, beta=preferences.BETA, **options
        )
    return trainer.compute_loss(model, trainer.data_collator(rows))


@pytest.mark.parametrize("method", METHODS)
def test_loss_and_gradient(method, job, model_folder, tmp_path):
    run = Case(method, "llama", job, model_folder, tmp_path)
    rows, model, start = run.rows[:ROWS], run.load(), None
    write_lines(run.values["train_file"], rows)
    if run.task in ("dpo", "kto"):
        # Away from the reference, where the losses differ. Sharper logits make KTO's baseline positive.
        start = tiny.load(run.folder)
        start.lm_head.weight.data *= 1.3
        start.save_pretrained(tmp_path / "reference")
        run.values["reference_model"] = tmp_path / "reference"
    toolkit("train", **run.values | {"strategy": "single", "max_steps": 1}).succeeded()
    transformers.set_seed(0)
    (loss := trl_loss(run, model, start, rows, tmp_path / "trl")).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    (line,) = read_lines(run.values["output_dir"] / "metrics.jsonl")
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=reference.TOLERANCE)
    assert line.get("kl", 1) > 0


@pytest.mark.parametrize("method", grpo_case.METHODS)
def test_grpo_on_the_logged_completions(method, job, tmp_path):
    """TRL computes the advantages, the old and the reference's log-probabilities, and the loss of every step."""
    run, logged, batch = grpo_case.Case(method, "llama", job), [], {}
    toolkit("train", **run.values, strategy="single").succeeded()
    model, options = tiny.load(run.folder), run.options | {"num_generations": grpo.GROUP}
    options |= {"max_completion_length": grpo.LENGTH, "per_device_train_batch_size": grpo.GROUP}

    def rewards(**_):
        return [line["reward"] for line in logged]

    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<pad>"
    arguments = trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, activation_checkpointing=False, **options)
    table = datasets.Dataset.from_list(grpo.prompts())
    trainer = trl.GRPOTrainer(copied := copy.deepcopy(model), rewards, arguments, table, processing_class=tokenizer)
    trainer._generate_single_turn = lambda *_, **__: ([line["completion_ids"] for line in logged], None, None)
    trainer.current_gradient_accumulation_steps = 1

    def loss(network, lines, iteration):
        copied.train().load_state_dict(network.state_dict())
        if not iteration:
            logged[:] = lines
            batch.update(trainer._generate_and_score_completions([{"prompt": line["prompt"]} for line in lines]))
        value = trainer.compute_loss(copied, batch)
        slopes = torch.autograd.grad(value, [*copied.parameters()])
        # The same value and gradient, as a function of the plain model's weights.
        return value.detach() + sum(
            (s * (p - p.detach())).sum() for s, p in zip(slopes, network.parameters(), strict=True)
        )

    run.check(model, peer=loss)
