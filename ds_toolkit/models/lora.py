"""Adding a LoRA adapter to a model."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.heads import Head
from ds_toolkit.models.new_layers import label_layer

logger = logging.getLogger(__name__)


def add_lora(
    model: PreTrainedModel, settings: ModelSettings, head: Head, in_fp32: bool, new_layers: Sequence[str] = ()
) -> Any:
    """Wrap the model in a new adapter. A classifier's head, and any other new layer of it, is trained whole."""
    whole = []
    if head is Head.CLASSIFIER:
        top = label_layer(model).partition(".")[0]
        whole = [top, *(path for path in new_layers if path.partition(".")[0] != top)]
    config = LoraConfig(
        task_type=head.peft_task_type,
        modules_to_save=whole or None,
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_target_modules or "all-linear",
    )
    try:
        adapted = get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {first_line(error)}. Check --lora_target_modules.") from error
    if model.config.is_encoder_decoder and adapts_tied_weights(adapted):
        raise UserError(
            "This model shares its embeddings among several layers, so an adapter on them could never be merged. "
            "Leave them and the head out of --lora_target_modules."
        )
    return adapted


def note_absent_targets(adapted: Any, settings: ModelSettings) -> None:
    """Name the targets that no layer has. peft passes over them as long as one other is found."""
    paths = [f".{path}" for path, module in adapted.named_modules() if isinstance(module, BaseTunerLayer)]
    if absent := [
        name for name in settings.lora_target_modules or () if not any(p.endswith(f".{name}") for p in paths)
    ]:
        logger.info(f"No layer is called {' or '.join(absent)}, so LoRA is on the other --lora_target_modules only.")


def adapts_tied_weights(adapted: Any) -> bool:
    """Whether some adapted layer shares its weight with another layer."""
    uses = Counter(parameter for _, parameter in adapted.named_parameters(remove_duplicate=False))
    layers = (module.get_base_layer() for module in adapted.modules() if isinstance(module, BaseTunerLayer))
    return any(uses[layer.weight] > 1 for layer in layers if hasattr(layer, "weight"))
