"""LoRA never silently leaves out a mixture's dense layers: peft 0.22 adapts them, and peft 0.21 is refused."""

import peft
import pytest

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
    if not IS_OLD:
        monkeypatch.setattr(peft, "__version__", "0.21.2")


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe"])
def test_old_peft_is_refused_on_a_mixture(old_peft, kind):
    with pytest.raises(UserError, match=r"peft 0\.21\.\d+ can put LoRA on the wrong layers.*peft>=0\.22"):
        adapted_names(kind, None)


def test_old_peft_is_accepted_on_a_dense_model(old_peft):
    assert adapted_names("llama", None)


@pytest.mark.skipif(IS_OLD, reason="peft 0.21 is refused")
@pytest.mark.parametrize("targets", DENSE_TARGETS)
def test_new_peft_adapts_the_dense_layers(targets):
    assert any(".shared_experts.down_proj.lora_A" in name for name in adapted_names("deepseek_v3", targets))
