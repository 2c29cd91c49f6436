"""The distillation task: at each target token, the model learns to match a teacher's next-token distribution."""

from dataclasses import dataclass
from typing import NotRequired, Self

import torch
from torch import Tensor, nn

from ds_toolkit.batching.batches import Batch, TokenBatch, with_terms
from ds_toolkit.batching.collate import DecoderCollator
from ds_toolkit.config.facts import CHECKED, PATH, TRACE, flag, flags_of
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.second_model import open_second_model, second_model_settings
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.divergence import Divergence, TeacherHead
from ds_toolkit.ops.loss.head_loss import through_head
from ds_toolkit.rl.sampling import Sampling
from ds_toolkit.tasks.causal_lm import CausalLM
from ds_toolkit.tasks.parts.balancing import without_router_loss
from ds_toolkit.tasks.parts.cross_entropy import token_loss
from ds_toolkit.tasks.parts.generator import DecoderFlags, TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.tasks.parts.prompts import PromptEncoder, SamplingFlags, with_sampling_defaults
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.decoder import SupervisedEncoder

# The flags that have no meaning when only the rows' prompts are read.
_FOR_ANSWERS = (
    *("train_on_inputs", "packing", "dataset_text_field", "predict_with_generate", "generation_max_length", "metrics"),
)


class DistillationFlags(DecoderFlags, SamplingFlags, task="distillation"):
    """The flags of --task distillation, which name the teacher and choose the divergence to minimise."""

    accepts = (*DecoderFlags.accepts, "train_on_inputs", "packing", "dataset_text_field")

    teacher_model_name_or_path: str | None = flag(None, "the teacher model to imitate", CHECKED | PATH | TRACE)
    beta: float = flag(1.0, "0 is the forward KL, 1 the reverse KL, and between is a JSD", CHECKED | TRACE, at_least=0)
    temperature: float = flag(1.0, "divides both models' logits", CHECKED | TRACE, at_least=0)
    lmbda: float = flag(0.0, "1 learns on the student's own samples, and 0 on the rows' answers", CHECKED, at_least=0)


class DistillationBatch(TokenBatch):
    """A micro-batch that also holds the teacher's output layer and the hidden states that enter that layer.

    From these two, the loss computes the teacher's logits one chunk at a time.
    """

    # (targets, hidden size): the input of the teacher's head at `positions`. Both keys are absent until the teacher has
    # run, and None on a pipeline stage that does not have the head.
    teacher_states: NotRequired[Tensor | None]
    teacher_head: NotRequired[TeacherHead | None]


@dataclass(frozen=True)
class TeacherDivergence(Objective[DistillationBatch]):
    """The distillation loss: a divergence between the student's and the teacher's next-token distributions.

    A `beta` of 0 gives the forward KL, 1 the reverse KL, and a value between them a Jensen-Shannon divergence.
    """

    teacher: Task
    temperature: float
    beta: float

    def loss(self, model: LoadedModel, engine: nn.Module, batch: DistillationBatch, *, training: bool) -> Loss:
        if "teacher_head" not in batch:
            with model.second.running():
                batch = with_terms(batch, _teacher_terms(model.second, batch))
        targets = Divergence(
            **vars(model.supervision(batch)),
            states=batch.get("teacher_states"),
            head=batch["teacher_head"],
            temperature=self.temperature,
            beta=self.beta,
        )
        return token_loss(model, engine, batch, targets)

    def prepare_step(
        self, model: LoadedModel, batches: list[DistillationBatch], context: StepContext
    ) -> list[DistillationBatch]:
        """Run the teacher on all micro-batches of the step before the student runs any.

        Pipeline parallelism requires this order, because the teacher's pipeline cannot run while the student's pipeline
        is in the middle of a step.
        """
        head, states = None, list[Tensor | None]()
        with model.second.running():
            for batch in batches:
                terms = _teacher_terms(model.second, batch)
                head, own = terms["teacher_head"], terms.get("teacher_states")
                # The teacher's states are kept in host memory, so that more micro-batches take no more device memory.
                # The copy is asynchronous only if it comes from this rank's device, because that device reads the
                # states back and waits only for its own copies.
                states.append(None if own is None else own.to("cpu", non_blocking=own.device == model.device))
        pairs = zip(batches, states, strict=True)
        return [with_terms(batch, {"teacher_states": own, "teacher_head": head}) for batch, own in pairs]

    def traced_terms(self, batch: DistillationBatch) -> Batch:
        config = self.teacher.source.config.get_text_config()
        dtype = torch.float32 if self.teacher.settings.precision == "fp32" else torch.bfloat16
        states, weight = (
            torch.empty(count, config.hidden_size, dtype=dtype) for count in (len(batch["targets"]), config.vocab_size)
        )
        return {"teacher_states": states, "teacher_head": TeacherHead(weight, None, [])}

    def facts(self) -> dict[str, str]:
        kind = {0.0: "forward KL", 1.0: "reverse KL"}.get(self.beta, f"Jensen-Shannon divergence at beta {self.beta:g}")
        name = self.teacher.settings.model_name_or_path
        return {"objective": f"{kind} to {name}, at temperature {self.temperature:g}, without dropout"}


def _teacher_terms(teacher: LoadedModel, batch: TokenBatch) -> Batch:
    """Run the teacher on a batch, without computing its logits, and return two new entries for the batch.

    "teacher_head" is the teacher's output layer. "teacher_states" is that layer's input at the target positions.
    """
    terms: dict[str, object] = {"teacher_head": None}

    def keep(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        head = TeacherHead.of(weight, bias, teacher.paths.logit_transform or [])
        terms.update(teacher_states=teacher.supervision(batch).pick(states), teacher_head=head)
        return states.new_zeros(())

    with teacher.attending(batch):
        through_head(teacher.module, teacher.module, teacher.inputs(batch), keep)
    return terms


class Distillation(Task):
    """Fine-tunes a decoder to match a teacher's next-token distributions, instead of the data's actual next tokens."""

    name = "distillation"
    flags_class = DistillationFlags
    head = Head.CAUSAL_LM
    loss_metrics = ("mean_token_accuracy",)
    is_causal = can_pack = splits_rows = is_deterministic = True

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> "Distillation":
        flags = DistillationFlags.of(settings)
        if not flags.teacher_model_name_or_path:
            raise UserError("distillation needs a model to learn from. Name it with --teacher_model_name_or_path.")
        if flags.beta > 1 or not flags.temperature:
            raise UserError("distillation takes a --beta from 0 to 1, and a --temperature above 0. Correct that.")
        if flags.lmbda not in (0, 1):
            raise UserError(
                "--lmbda is 0 or 1, since a run does not mix the rows' answers with the student's samples. Train with "
                "--lmbda 0 first, and go on from its output with --lmbda 1."
            )
        source = without_router_loss(source, cls.name)
        if flags.lmbda:
            return OnPolicyDistillation.on_prompts(source, settings)
        if idle := settings.given & flags_of(SamplingFlags).keys():
            raise UserError(f"--{min(idle)} is for the student's own samples. Drop it, or add --lmbda 1.")
        encoder = SupervisedEncoder(source, settings)
        objective = _divergence(source, encoder.settings)
        encoder.max_length = min(encoder.max_length, objective.teacher.encoder.max_length)
        return cls(encoder, DecoderCollator(encoder), objective, TextGenerator(encoder), teacher=objective.teacher)


class OnPolicyDistillation(Distillation):
    """Distillation with --lmbda 1: the student answers each prompt, and learns the teacher's view of its own tokens."""

    has_loss_pass = splits_rows = False

    @classmethod
    def on_prompts(cls, source: ModelSource, settings: Settings) -> Self:
        if idle := [name for name in _FOR_ANSWERS if name in settings.given and settings.value(name)]:
            raise UserError(f"--{idle[0]} needs the rows' answers, and --lmbda 1 reads only their prompts. Drop it.")
        encoder = PromptEncoder(source, with_sampling_defaults(settings, "--lmbda 1", source.position_limit))
        objective, length = _divergence(source, encoder.settings), encoder.completion_length
        encoder.limit_rows(objective.teacher.encoder.max_length)
        parts = DecoderCollator(encoder), objective, TextGenerator(encoder, length)
        return cls(encoder, *parts, teacher=objective.teacher, sampling=Sampling(encoder, length))


def _divergence(student: ModelSource, settings: Settings) -> TeacherDivergence:
    flags = DistillationFlags.of(settings)
    teacher_settings = second_model_settings(settings, str(flags.teacher_model_name_or_path), load_in_4bit=None)
    source = open_second_model(teacher_settings, student, "teacher_model_name_or_path")
    return TeacherDivergence(CausalLM.build(source, teacher_settings, None), flags.temperature, flags.beta)
