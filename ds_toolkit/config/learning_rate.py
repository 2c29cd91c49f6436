"""The learning rate of a run that is given none."""

from ds_toolkit.config.settings import Settings

# An adapter starts at zero and has few weights, so it needs a higher rate than a whole model. TRL's manual advises
# 2e-4 for supervised training, and ten times the whole model's rate for DPO, GRPO and reward models.
_SUPERVISED_RATE, _SUPERVISED_ADAPTER_RATE = 5e-5, 2e-4
_ADAPTER_FACTOR = 10


def with_learning_rate(settings: Settings, whole_model_rate: float, continues_adapter: bool) -> Settings:
    """Fill in the default learning rate, from the rate at which the task trains a whole model.

    A rate that the settings already have stays, whether a flag, a DeepSpeed file or a checkpoint gave it.
    """
    if "learning_rate" in settings.forwarded:
        return settings
    if not (continues_adapter or settings.lora_rank or settings.use_peft):
        rate = whole_model_rate
    elif whole_model_rate == _SUPERVISED_RATE:
        rate = _SUPERVISED_ADAPTER_RATE
    else:
        # In binary, 10 * 1e-6 is 9.999999999999999e-06, which a resume with `--learning_rate 1e-5` would not match.
        rate = float(f"{_ADAPTER_FACTOR * whole_model_rate:g}")
    return settings.updated({"learning_rate": rate})
