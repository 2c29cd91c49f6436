"""Convert other tools' keys for preference training, distillation and GRPO."""

import math

from ds_toolkit.config.foreign.conversion import Conversion
from ds_toolkit.config.task_flags import flags_of_task

METHODS = ("dpo", "orpo", "simpo", "reward", "kto", "distillation", "grpo")
_BETA = dict.fromkeys(("beta", "pref_beta", "rl_beta"), "beta")
_SMOOTHING = dict.fromkeys(("label_smoothing", "dpo_label_smoothing"), "label_smoothing_factor")
_REFERENCE = {"ref_model": "reference_model"}
# For each of our tasks, the keys of any of the tools, each with our flag's name.
_KEYS = {
    "dpo": _BETA | _SMOOTHING | _REFERENCE | {"dpo_beta": "beta", "pref_ftx": "sft_weight"},
    "orpo": _BETA | {"orpo_alpha": "beta"},
    "simpo": _BETA | _SMOOTHING | {"simpo_gamma": "simpo_gamma"},
    "kto": _BETA
    | _REFERENCE
    | dict.fromkeys(("desirable_weight", "kto_desirable_weight", "kto_chosen_weight"), "desirable_weight")
    | dict.fromkeys(("undesirable_weight", "kto_undesirable_weight", "kto_rejected_weight"), "undesirable_weight"),
    "reward": {"center_rewards_coefficient": "center_rewards_coefficient"},
    "distillation": {name: name for name in flags_of_task("distillation")},
    "grpo": _BETA | {name: name for name in flags_of_task("grpo")},
}


def set_method(file: Conversion, key: str, method: str, loss: str | None = None, loss_key: str = "loss_type") -> None:
    """Set --task to a training method such as dpo or grpo, and convert the other tool's keys for that method.

    `key` is the key of the other tool's file that chose the method, such as "rl". `loss` is a variant of the method's
    loss, such as "ipo". `loss_key` is the key that chose the variant.
    """
    if method == "ipo" or (method == "dpo" and loss in ("orpo", "simpo")):
        method, loss = ("dpo", method) if method == "ipo" else (str(loss), None)
    file.set(key, task=method)
    if loss and method == "dpo":
        file.set(loss_key, loss_type=loss)
    elif loss and loss != method:
        file.drop(loss_key, f"{method} has only its usual loss here")
    if method == "grpo" and isinstance(file.left.get("trl"), dict):
        # Axolotl keeps GRPO's keys in a "trl" block.
        file.left |= file.take("trl", None)
    file.rename(_KEYS.get(method, {}))
    if method == "simpo":
        file.assume(beta=0.1)
    if method == "simpo" and key != "stage" and file.take("cpo_alpha", float, 1.0):
        file.drop("cpo_alpha", "simpo has no supervised term here, as at a cpo_alpha of 0")
    file.ignore(
        {"precompute_ref_log_probs", "precompute_ref_batch_size", "disable_dropout"},
        "the reference is always computed once, and dropout is off",
    )


def drop_idle_settings(file: Conversion) -> None:
    """Remove the converted flags that this toolkit would refuse for the chosen task, and record the reasons."""
    task, settings = file.settings.get("task"), file.settings
    if task not in METHODS:
        return
    idle = dict.fromkeys(("lora_dropout", "neftune_noise_alpha"), f"{task} runs without noise")
    if task in ("reward", "distillation"):
        idle["router_aux_loss_coef"] = f"{task} has no balancing loss"
    if task != "distillation":
        idle |= dict.fromkeys(("packing", "train_on_inputs"), f"it does not apply to {task}")
    if task == "dpo" and settings.get("loss_type") != "robust":
        idle["label_smoothing_factor"] = "in dpo, only the robust loss takes it"
    for name, reason in idle.items():
        if settings.pop(name, None):
            file.drop(name, reason)
    if task == "kto":
        file.differences.append("KTO's baseline is taken over the whole step, and not over each micro-batch.")
    if task == "grpo":
        if settings.get("long_rows") == "cut":
            del settings["long_rows"]
            file.differences.append("A prompt that is too long is left out, and not cut.")
        _count_prompts(file)
    if task == "distillation":
        _choose_answers(file)


def _choose_answers(file: Conversion) -> None:
    """Set --lmbda, which says whether the student learns on its own samples. In TRL it does, at least in part."""
    settings = file.settings
    if 0 < (share := settings.get("lmbda", 1.0)) < 1:
        file.differences.append("The student learns only on its own samples, and not also on the rows' answers.")
    settings["lmbda"] = 1.0 if share else 0.0
    for name in ("packing", "train_on_inputs") if share else ("max_completion_length", "top_p"):
        if settings.pop(name, None):
            file.drop(name, f"it does not apply at an lmbda of {settings['lmbda']:g}")


def _count_prompts(file: Conversion) -> None:
    """Convert GRPO's batch size from a number of completions, as the other tools count it, to a number of prompts."""
    settings = file.settings
    size, group = settings.get("per_device_train_batch_size", 8), settings.get("num_generations", 8)
    prompts, rest = divmod(size * settings.get("gradient_accumulation_steps", 1), group)
    size = math.gcd(size, prompts := prompts + bool(rest))
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": prompts // size}
    file.differences += [
        f"Batches count prompts here, so they are divided by num_generations{', rounding up' if rest else ''}.",
        "Each of reward_funcs must be FILE.py:FUNCTION, a reward model or a built-in reward.",
    ]
