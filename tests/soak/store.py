"""Runs whose folder is in a real object store, behind a bad network, and that are killed while they save."""

import os
import sys
from collections import Counter
from functools import partial
from itertools import count

from ds_toolkit.checkpoints import folders
from ds_toolkit.train.saving import checkpointer
from ds_toolkit.utils.urls import at_url
from tests.soak import faults
from tests.soak.runs import STEPS, TOLERANCE
from tests.support import fault_injection, object_store, reference, tiny
from tests.support.ranks import read_lines, toolkit, write_lines

_LAYOUTS = [("single", 1), ("ddp", 2), ("zero2", 2), ("zero3", 2), ("zero3", 3), ("pipeline", 2)]
_SPOILT_SHARE, _KILLS_IN_A_RUN = 0.4, 3


def _inject(fault, notes):
    fault_injection.with_short_lease()
    # Short pauses between retries, so that the faults come often.
    from botocore.retries import standard

    standard.ExponentialBackoff.delay_amount = lambda *_: 0.01
    if fault and fault.rank == int(os.environ.get("RANK", 0)):
        faults.watch("saving", checkpointer, "write_checkpoint", "write_checkpoint", fault, notes)


def _manifests(url):
    files = at_url(url).fs
    listed = files.find(url, detail=True)
    manifests = {name: files.cat_file(name)[:80] for name in listed if name.endswith("checkpoint.json")}
    return f"{ ({name: details['size'] for name, details in listed.items()}) }\n{manifests}"


def soak(scratch, total, chance):
    """Go on until `total` faults have struck. Return their counts, and each run's distance from an undisturbed one."""
    tiny.model("llama").save_pretrained(scratch / "model")
    values = {"model_name_or_path": scratch / "model", "max_steps": STEPS, "global_batch_size": 5, "logging_steps": 1}
    values |= {"train_file": write_lines(scratch / "train.jsonl", tiny.token_rows("llama")), "learning_rate": 3e-4}
    values |= {"save_steps": 2, "save_total_limit": 1, "resume_from_checkpoint": "latest"}
    toolkit("train", **values, output_dir=scratch / "undisturbed").succeeded()
    distances, kills = [], Counter()
    with (
        object_store.serving(scratch / "store") as port,
        object_store.spoiling(port, _SPOILT_SHARE, chance.random()) as (bad_port, struck),
    ):
        os.environ |= object_store.environment(port)
        while struck.total() + kills.total() < total:
            url = f"s3://{object_store.BUCKET}/{len(distances)}"
            for attempt in count():
                (strategy, ranks), before = chance.choice(_LAYOUTS), folders.steps_in(at_url(url))[-1:]
                (notes := scratch / f"notes-{len(distances)}-{attempt}").mkdir()
                kill = faults.Fault(
                    "kill", "saving", chance.randrange(ranks), chance.randint(1, 2), chance.random() / 2, None
                )
                inject = partial(_inject, kill if attempt < _KILLS_IN_A_RUN else None, notes)
                options = {"ranks": ranks, "inject": inject, "environment": object_store.environment(bad_port)}
                result = toolkit("train", strategy=strategy, output_dir=url, **options, **values)
                shown, after = result.out + result.err, folders.steps_in(at_url(url))[-1:]
                print(
                    f"store: {strategy} x{ranks}, checkpoint {before} to {after}, {struck.total()} faults",
                    file=sys.stderr,
                    flush=True,
                )
                is_sound = after >= before and not any(text in shown for text in ("Traceback", "Passing", "Cannot"))
                assert is_sound, shown + _manifests(url)
                if not (notes / "struck").exists():
                    result.succeeded()
                    break
                kills["kill"] += 1
            folder = object_store.fetch(url, scratch / f"fetched-{len(distances)}")
            assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == [*range(1, STEPS + 1)]
            # A kill between the last save and its pruning leaves the checkpoint before, since no later save prunes it.
            kept = {path.parent.name for path in folder.glob("*/*")} - {f"checkpoint-{STEPS - 2}"}
            assert kept == {f"checkpoint-{STEPS}"}, kept
            weights = (reference.weights(tiny.load(each)) for each in (folder, scratch / "undisturbed"))
            distances.append(reference.distance(*weights))
            assert distances[-1] < TOLERANCE
    return struck + kills, distances
