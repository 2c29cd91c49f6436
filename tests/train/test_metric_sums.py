from types import SimpleNamespace

import torch

from ds_toolkit.config.strategy import ParallelDims
from ds_toolkit.distributed.world import World
from ds_toolkit.train.evaluation.metric_sums import MetricSums


def test_metrics_that_are_not_logged_yet_outlast_a_checkpoint():
    job = SimpleNamespace(world=World(torch.device("cpu")), dims=ParallelDims(1, 1, 1, 0))
    job.task = SimpleNamespace(objective=SimpleNamespace(derived_metrics=lambda means: {}))
    before = MetricSums(3)
    before.add({"margin": torch.tensor(-6.0), "rare": torch.tensor(5.0)}, {"rare": torch.tensor(1)})
    after = MetricSums(**before.totals(job))
    after.items += 1
    after.add({"margin": torch.tensor(2.0), "rare": torch.tensor(1.0)}, {"rare": torch.tensor(1)})
    assert after.means(job) == {"margin": -1.0, "rare": 3.0}
