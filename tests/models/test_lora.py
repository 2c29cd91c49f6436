import pytest

from ds_toolkit.config.groups import ModelSettings
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import Head
from ds_toolkit.models.lora import add_lora, note_absent_targets
from ds_toolkit.utils import notices
from tests.support import tiny


def test_a_target_that_no_layer_has_is_named():
    settings = ModelSettings(lora_rank=2, lora_target_modules=["q_proj", "v_prj"])
    with notices.held() as said:
        note_absent_targets(add_lora(tiny.model("llama"), settings, Head.CAUSAL_LM, in_fp32=True), settings)
    assert said == ["No layer is called v_prj, so LoRA is on the other --lora_target_modules only."]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_could_not_be_merged_is_refused_before_training():
    settings = ModelSettings(lora_rank=2, lora_target_modules=["lm_head"])
    with pytest.raises(UserError, match="could never be merged"):
        add_lora(tiny.model("bart"), settings, Head.SEQ2SEQ_LM, in_fp32=True)
