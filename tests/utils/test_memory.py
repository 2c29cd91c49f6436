import torch

from ds_toolkit.compat.torch.tensor_memory import TensorLedger, storages


def test_views_count_once():
    whole = torch.zeros(100)
    assert sum(storages([whole, whole[:10], whole.view(10, 10), torch.zeros(5)]).values()) == 420


def test_the_ledger_follows_allocation_and_release():
    with TensorLedger() as ledger:
        kept = torch.zeros(1000)
        for _ in range(3):
            passing = (kept + 1).view(10, 100)
            del passing
        host = torch.zeros(500)
        kept.add_(1)
    assert ledger.peak_bytes(without=()) == 8000
    assert ledger.peak_bytes(without=storages([kept, host])) == 4000
