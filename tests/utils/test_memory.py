from concurrent.futures import ThreadPoolExecutor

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


def test_a_buffer_that_another_thread_frees_late_does_not_add_to_later_peaks():
    """As with the copy that gloo makes for a reduce-scatter, the ledger sees only a view of the buffer."""
    held = [torch.zeros(1000)]
    with TensorLedger() as ledger:
        held[0].chunk(2)
        later = torch.zeros(1500)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(held.clear).result()
    assert ledger.peak_bytes(without=()) == later.nbytes
    assert ledger.peak_bytes(without=storages([later])) == 4000
