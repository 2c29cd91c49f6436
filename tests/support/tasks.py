"""Tasks around a model in this process."""

import torch

from ds_toolkit.config.settings import Settings
from ds_toolkit.models.heads import language_head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.utils import notices
from tests.support import tiny


def task_for(model, tokenizer=None, **values):
    tokenizer = tokenizer or tiny.tokenizer(appends_end=model.config.is_encoder_decoder)
    source = ModelSource("tiny", None, model.config, tokenizer, language_head(model.config))
    return choose_task(source, Settings.of(values))


def verified(model, **values):
    """The task, and the notices of its verification."""
    task = task_for(model, **values)
    with torch.no_grad(), notices.held() as found:
        task.verify(model.eval(), torch.device("cpu"))
    return task, found
