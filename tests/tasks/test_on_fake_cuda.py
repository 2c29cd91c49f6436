"""Each task's step on fake CUDA tensors, which finds a tensor that is left on the host.

A task is verified on the CPU, since its checks read values. Its step then runs on the fake GPU: collation, the step's
terms, the loss and the backward pass. Kernels are not run, and an operator of our own counts as one kernel.
"""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device

from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.checks.module import checked_loss
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.data.tensors import ExampleRows, Examples
from ds_toolkit.distributed.world import World
from ds_toolkit.models.load.build import build_model
from ds_toolkit.ops.loss import head_loss
from ds_toolkit.setup.job import build_job
from ds_toolkit.tasks.module import ModuleTask
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import StepContext
from ds_toolkit.tasks.registry import built_in_tasks
from ds_toolkit.train.verification import verify_fast_paths
from ds_toolkit.utils.hardware import CPU
from tests.support import encoders, grpo, labelled, preferences, speech, tiny, vision
from tests.support.fake_cuda import GPU, fake_gpu, gradients, move
from tests.support.ranks import exhaustive, write_lines

ROWS = 3
AMPERE, TURING = ((8, 0), torch.bfloat16), ((7, 5), torch.float16)
TEXTS = ("sentence1", "sentence2")
# By name, which starts with the task's: the kind of model, its rows and the flags.
CASES = {
    "causal_lm": ("llama", tiny.tree_rows()[:ROWS], {"label_smoothing_factor": 0.1}),
    "causal_lm padded": ("bloom", tiny.token_rows("bloom", ROWS), {}),
    "causal_lm with a soft cap and LoRA": ("gemma2", tiny.token_rows("gemma2", ROWS), {"lora_rank": 2}),
    "causal_lm with sinks": ("gpt_oss", tiny.tree_rows()[:ROWS], {}),
    "causal_lm of a delta rule": ("qwen3_next", tiny.tree_rows()[:ROWS], {}),
    "causal_lm of Mamba-2": ("falcon_h1", tiny.tree_rows()[:ROWS], {}),
    "causal_lm with a balancing loss": ("qwen3_moe", tiny.token_rows("qwen3_moe", ROWS), {"router_aux_loss_coef": 1}),
    "seq2seq": ("t5", tiny.token_rows("t5", ROWS), {}),
    "classification": ("bert", encoders.text_rows("text", count=ROWS, label=["a", "b"]), {}),
    "classification of scores": ("bert", encoders.text_rows("text", count=ROWS, label=[0.1, 0.7]), {}),
    "embedding": ("bert", encoders.text_rows(*TEXTS, count=ROWS), {}),
    "embedding with scores": ("bert", encoders.text_rows(*TEXTS, count=ROWS, score=[0.1, 0.9]), {}),
    "embedding with classes": ("bert", encoders.text_rows(*TEXTS, count=ROWS, label=["a", "b"]), {}),
    "reranking": ("bert", labelled.ranked_rows(ROWS), {}),
    "token_classification": ("bert", labelled.tagged_rows(ROWS), {}),
    "speech_recognition": ("whisper", None, {}),
    "dpo": ("llama", preferences.pairs(ROWS), {"sft_weight": 0.5}),
    "simpo": ("llama", preferences.pairs(ROWS), {}),
    "orpo": ("llama", preferences.pairs(ROWS), {}),
    "kto": ("llama", preferences.judged(ROWS), {}),
    "reward": ("llama", preferences.pairs(ROWS), {"center_rewards_coefficient": 0.1}),
    "distillation": ("llama", tiny.token_rows("llama", ROWS), {"beta": 0.3}),
    "grpo": ("llama", grpo.prompts(ROWS), {"reward_funcs": [f"{grpo.FILE}:brief"], "beta": 0.1, "num_generations": 2}),
}
GRPO_LENGTH = 4


@pytest.fixture
def job_of(model_folder, tmp_path):
    """Makes a case's job, with its task verified on the CPU."""

    def make(name):
        kind, rows, flags = CASES[name]
        flags = flags | {"task": name.split()[0], "model_name_or_path": str(model_folder(kind))}
        if name == "distillation":
            flags["teacher_model_name_or_path"] = flags["model_name_or_path"]
        if name == "grpo":
            flags["max_completion_length"] = GRPO_LENGTH
        return verified_job(flags, rows or speech.rows(tmp_path, ROWS), tmp_path)

    return make


def verified_job(flags, rows, folder):
    flags = flags | {"train_file": [str(write_lines(folder / "rows.jsonl", rows))], "global_batch_size": len(rows)}
    settings = defaults.complete(Settings.of(flags | {"per_device_train_batch_size": 1}), trains=True)
    job = build_job(settings, PRESETS["single"], World(CPU))
    for owner in filter(None, (job.second_model, job)):
        owner.loaded.running = torch.no_grad
        model = build_model(owner.source, owner.task.settings, engine_keeps_masters=False)
        with torch.no_grad():
            verify_fast_paths(owner, model.eval())
    if (references := job.task.objective.references) is not None:
        checksums = np.concatenate([table.column("checksum") for table in job.task.objective.scored_rows(job.rows)])
        references.add(checksums, np.zeros((len(checksums), references.scores.shape[1])))
    return job.with_training_rows()


def with_rollout_terms(batch):
    """What GRPO's engine adds to a batch from the rewards and the reference."""
    members, tokens = len(batch["members"]), len(batch["picks"])
    terms = {"advantages": torch.ones(members), "weights": torch.ones(members), "per_token": 1.0}
    return batch | terms | {"reference": torch.zeros(tokens), "old": torch.zeros(tokens)}


def run_step(job, capability, dtype):
    """Run a step of all rows, and then an idle rank's batch, as the engine does."""
    task, loaded, indices = job.task, job.loaded, np.arange(len(job.rows))
    layout = job.layout(2 * job.token_budget(job.rows))

    def batches_of(rows):
        return StepBuilder(rows, job.collate, lambda: layout, 0)[indices]["micro_batches"]

    batches = [*batches_of(job.rows), job.collate([])]
    if task.name == "grpo":
        batches = [with_rollout_terms(batch) for batch in batches[:-1]]
    with fake_gpu(capability):
        for owner in filter(None, (job.second_model, job)):
            move(owner.loaded.module, dtype)
            owner.loaded.device = GPU
        trained = [parameter for parameter in loaded.module.train().parameters() if parameter.requires_grad]
        most_reached, context = 0, StepContext(World(GPU), job.rows, indices, torch.no_grad, batches_of)
        for batch in task.objective.prepare_step(loaded, batches, context):
            loss = task.objective.loss(loaded, loaded.module, send_to_device(batch, GPU), training=True)
            found = [gradient for gradient in gradients(loss.total, trained) if gradient is not None]
            most_reached = max(most_reached, len(found))
            results = chain([loss.total], loss.metrics.values(), loss.counts.values(), found)
            assert {tensor.device for tensor in results} == {GPU}
    assert most_reached > len(trained) / 2


def test_every_task_has_a_case():
    assert {name.split()[0] for name in CASES} == built_in_tasks().keys()


@pytest.mark.parametrize("card", [AMPERE, exhaustive(TURING)], ids=["ampere", "turing"])
@pytest.mark.parametrize("name", [exhaustive(name) if " " in name else name for name in CASES])
def test_a_step_leaves_nothing_on_the_host(name, card, job_of):
    run_step(job_of(name), *card)


@pytest.mark.exhaustive
def test_a_step_with_images(tmp_path):
    flags = {"model_name_or_path": str(vision.save(tmp_path / "model", "llava")), "freeze_vision_tower": False}
    run_step(verified_job(flags, vision.chats(tmp_path)[:ROWS], tmp_path), *AMPERE)


def test_a_step_of_a_plain_module():
    """Its loss is a module with a tensor of its own."""
    model, loss = torch.nn.Linear(4, 2), torch.nn.BCEWithLogitsLoss(pos_weight=torch.ones(2))
    columns = (torch.randn(ROWS, 4), torch.rand(ROWS, 2))
    rows = ExampleRows.of(Examples(columns, ROWS, True, None, None, None), "rows")
    items = rows.take(range(ROWS))
    task = ModuleTask.of(model, checked_loss(model, loss, rows, CPU), items[0], {}, Settings())
    batch = task.collator(items, BatchFormat())
    with fake_gpu(AMPERE[0]):
        move(model, torch.bfloat16)
        objective = replace(task.objective, device=GPU)
        total = objective.loss(LoadedModel(model, GPU), model, send_to_device(batch, GPU), training=True).total
        assert [gradient.device for gradient in gradients(total, list(model.parameters()))] == [GPU, GPU]


def test_a_host_tensor_in_the_forward_pass_is_found(job_of, monkeypatch):
    def pick(self, states):
        return states.flatten(0, -2).index_select(0, torch.arange(len(self.positions)))

    job = job_of("causal_lm")
    monkeypatch.setattr(head_loss.Supervision, "pick", pick)
    with pytest.raises(RuntimeError, match="same device"):
        run_step(job, *AMPERE)


def test_a_host_tensor_in_the_backward_pass_is_found(job_of, monkeypatch):
    job, backward = job_of("causal_lm"), head_loss._HeadLoss.backward
    monkeypatch.setattr(head_loss._HeadLoss, "backward", staticmethod(lambda ctx, _: backward(ctx, torch.ones(1))))
    with pytest.raises(RuntimeError, match="same device"):
        run_step(job, *AMPERE)
