"""LoRA never silently leaves out a mixture's dense layers: peft 0.22 adapts them, and peft 0.21 is refused."""

import peft
import pytest
from peft.utils import transformers_weight_conversion

from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.lora import add_lora
from tests.support import tiny

IS_OLD = peft.__version__.startswith("0.21.")
DENSE_TARGETS = [None, ["down_proj"], ["q_b_proj", "shared_experts.down_proj"]]


def adapted_names(kind, targets):
    model = add_lora(tiny.model(kind), ModelSettings(lora_rank=2, lora_target_modules=targets), Head.CAUSAL_LM, True)
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.fixture
def old_peft(monkeypatch):
    """Under a newer peft, imitate 0.21: its version, and its conversion, which keeps no `down_proj` as a module."""
    if IS_OLD:
        return
    convert = transformers_weight_conversion._convert_peft_config_moe

    def dropping_modules(config, model):
        convert(config, model)
        config.target_modules = {name for name in config.target_modules if not name.endswith("down_proj")}

    monkeypatch.setattr(peft, "__version__", "0.21.2")
    monkeypatch.setattr(transformers_weight_conversion, "_convert_peft_config_moe", dropping_modules)


@pytest.mark.parametrize("targets", DENSE_TARGETS)
def test_old_peft_is_refused_where_it_would_drop_a_dense_layer(old_peft, targets):
    with pytest.raises(UserError, match=r"peft 0\.21\.\d+ would leave model\.\S+_proj without LoRA.*peft>=0\.22"):
        adapted_names("deepseek_v3", targets)


@pytest.mark.parametrize(("kind", "targets"), [("deepseek_v3", ["o_proj"]), ("qwen3_moe", None), ("llama", None)])
def test_old_peft_is_accepted_elsewhere(old_peft, kind, targets):
    assert adapted_names(kind, targets)


@pytest.mark.skipif(IS_OLD, reason="peft 0.21 is refused")
@pytest.mark.parametrize("targets", DENSE_TARGETS)
def test_new_peft_adapts_the_dense_layers(targets):
    assert any(".shared_experts.down_proj.lora_A" in name for name in adapted_names("deepseek_v3", targets))
