"""Distillation: at each learnt position, the model's distribution is drawn to a teacher's."""

from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, PATH, TRACE, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.second_model import frozen_settings, open_second_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.loss.divergence import Divergence, FrozenHead
from ds_toolkit.ops.loss.head_loss import through_head
from ds_toolkit.tasks.base import Loss, Obstacles, StepContext
from ds_toolkit.tasks.causal_lm import CausalLM, DecoderFlags

_FLAG = "teacher_model_name_or_path"


class DistillationFlags(DecoderFlags, task="distillation"):
    accepts = (*DecoderFlags.accepts, "train_on_inputs", "packing", "dataset_text_field")

    teacher_model_name_or_path: str | None = flag(None, "the teacher model to imitate", CHECKED | PATH | TRACE)
    beta: float = flag(1.0, "0 is the forward KL, 1 the reverse KL, and between is a JSD", CHECKED | TRACE, at_least=0)
    temperature: float = flag(1.0, "divides both models' logits", CHECKED | TRACE, at_least=0)


class Teacher(CausalLM):
    """A frozen model that gives what its head would be given, so that its logits can be made a chunk at a time."""

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        if obstacle := self.obstacles["chunked_loss"]:
            raise UserError(f"The teacher's logits cannot be made in chunks: {obstacle}. Give another teacher.")

    def head_inputs(self, batch: Batch) -> Batch:
        """The states at the batch's learnt positions, and the head. A stage without the head gets neither."""
        wanted, found = self.supervision(batch), dict[str, Any]()

        def keep(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            found.update(teacher_states=wanted.pick(states), teacher_head=FrozenHead.of(weight, bias, self.tail or []))
            return states.new_zeros(())

        with self.attending(batch):
            through_head(self.model, self.model, self.model_inputs(batch), keep)
        return found


class Distillation(CausalLM):
    """Fine-tunes a decoder on what a teacher would predict in the rows, instead of their own tokens."""

    name = "distillation"
    is_deterministic = True
    flags_class = DistillationFlags
    frozen: Teacher

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        self.beta, name = DistillationFlags.of(settings).beta, DistillationFlags.of(settings).teacher_model_name_or_path
        if not name:
            raise UserError(f"distillation needs a model to learn from. Name it with --{_FLAG}.")
        if self.beta > 1 or not DistillationFlags.of(settings).temperature:
            raise UserError("distillation takes a --beta from 0 to 1, and a --temperature above 0. Correct that.")
        super().__init__(source, settings)
        frozen = frozen_settings(self.settings, name, load_in_4bit=None)
        self.frozen = Teacher(open_second_model(frozen, source, _FLAG), frozen)
        self.limit_rows_to(self.frozen.max_length)

    def verify(self, model: Any, device: torch.device) -> None:
        super().verify(model, device)
        self._follow_teacher()

    def verify_lengths(self, longest: int, tokens: int) -> None:
        super().verify_lengths(longest, tokens)
        with self.frozen.running():
            self.frozen.verify_lengths(longest, tokens)
        self._follow_teacher()

    def _follow_teacher(self) -> None:
        """Lay rows out only in ways that are exact for both models, since both read the same batches."""
        teacher = self.frozen
        if self.packs and not teacher.packs:
            self.set_packing(f"in the teacher, {teacher.obstacles['packed_rows']}")
        if not self.obstacles["shared_prefixes"] and (obstacle := teacher.obstacles["shared_prefixes"]):
            self.obstacles["shared_prefixes"] = f"in the teacher, {obstacle}"
        self.isolation_length = min(filter(None, (self.isolation_length, teacher.isolation_length)), default=None)

    def prepare_step(self, batches: list[Batch], context: StepContext) -> list[Batch]:
        """Run the teacher on the whole step, which a pipeline needs, and which lets ZeRO-3 gather it once."""
        head, taught = dict[str, Any](), []
        with self.frozen.running():
            for batch in batches:
                if found := self.frozen.head_inputs(batch):
                    head = {"teacher_head": found["teacher_head"]}
                    # On the host, so that more micro-batches take no more of the device. This rank's own device
                    # reads them back, and is ordered only with its own copies.
                    states = found["teacher_states"]
                    batch = batch | {"teacher_states": states.to("cpu", non_blocking=states.device == self.device)}
                taught.append(batch)
        return [batch | head | {"is_taught": True} for batch in taught]

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        if "is_taught" not in batch:
            with self.frozen.running():
                batch = batch | self.frozen.head_inputs(batch)
        wanted = Divergence(
            **vars(self.supervision(batch)),
            states=batch.get("teacher_states"),
            head=batch.get("teacher_head"),
            temperature=DistillationFlags.of(self.settings).temperature,
            beta=self.beta,
        )
        return self.loss_at(caller, batch, wanted)

    def probe_batch(self, rows: int, source: int, target: int) -> Batch:
        batch, config = super().probe_batch(rows, source, target), self.frozen.source.config.get_text_config()
        dtype = torch.float32 if self.settings.precision == "fp32" else torch.bfloat16
        states, weight = (
            torch.empty(count, config.hidden_size, dtype=dtype) for count in (len(batch["targets"]), config.vocab_size)
        )
        return batch | {"is_taught": True, "teacher_states": states, "teacher_head": FrozenHead(weight, None, [])}

    def fast_paths(self) -> Obstacles:
        return super().fast_paths() | {"fused_loss": "the kernel computes cross-entropy only"}

    def facts(self) -> dict[str, str]:
        kind = {0: "forward KL", 1: "reverse KL"}.get(self.beta, f"Jensen-Shannon divergence at beta {self.beta:g}")  # type: ignore[call-overload]
        teacher, temperature = (
            DistillationFlags.of(self.settings).teacher_model_name_or_path,
            DistillationFlags.of(self.settings).temperature,
        )
        return {"objective": f"{kind} to {teacher}, at temperature {temperature:g}, without dropout"}
