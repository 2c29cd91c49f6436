"""Wrap private attributes and functions of transformers and Liger, so that other modules need not name them."""

from operator import attrgetter
from typing import Any

# An auto class's mapping from config classes to model classes.
model_classes = attrgetter("_model_mapping")
# The class names of a model's blocks, which a device map must not split. May be None.
unsplit_class_names = attrgetter("_no_split_modules")
# The names of the modules that a model keeps in fp32, and so does not quantise.
fp32_module_names = attrgetter("_keep_in_fp32_modules")
# For each optional output of a model, such as "router_logits", the modules that produce it. May be None.
recordable_outputs = attrgetter("_can_record_outputs")
# The function through which a block runs its forward pass under activation checkpointing.
checkpointing_function = attrgetter("_gradient_checkpointing_func")


def build_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """Build a model from a config, given either an auto class or a model class.

    An auto class has the public method `from_config`, but a model class has only the private `_from_config`.
    """
    build = getattr(model_class, "from_config", None) or model_class._from_config
    return build(config, **options)


def apply_liger_kernels(model: Any) -> None:
    """Patch a built model with Liger's kernels, except for the loss kernels.

    This calls a private function of Liger, as the Hugging Face Trainer does.
    """
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=model, cross_entropy=False, fused_linear_cross_entropy=False)


def takes_experts_interface(experts: Any) -> bool:
    """Whether a module of fused experts is called with the tokens, their experts' indices and the routers' weights.

    Such a module has transformers' decorator `use_experts_implementation`, which sets this attribute.
    """
    return hasattr(experts, "has_gate")
