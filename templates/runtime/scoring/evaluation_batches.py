"""Each rank's share of held-out data."""

import sys
from collections.abc import Iterator
from typing import Any

from runtime.core.devices import to_device
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import gather_on_main, world
from runtime.data.loading import load_samples
from runtime.data.workers import Reader, make_loader, start_loading
from runtime.guards.advice import count_samples
from runtime.slots import args, has, spec


def split_into_batches(dataset: Any) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    indices = range(count_samples(dataset) if has.full else len(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [
        indices[start:][: spec.val_batch_size]
        for start in indices[:: spec.val_batch_size]
    ]
    return batches if has.scores_whole_set else batches[: 2 if args.smoke else None]


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    if has.lockstep:
        # All ranks take equally many. One that only fills up has no indices.
        batches = batches + [range(0)] * (-len(batches) % world.size)
    if has.workers:
        own = batches[world.rank :: world.size] if has.distributed else batches
        jobs = [
            (
                f"{args.seed} evaluate {indices}",
                indices or batches[0] if has.lockstep else indices,
            )
            for indices in own
        ]
        loaded = start_loading(make_loader(Reader(dataset), jobs, spec.val_workers))
    for indices in batches[world.rank :: world.size] if has.distributed else batches:
        if has.trains:
            if has.full:
                stop.notice_orphaning()
            if any(world.gather(stop.signalled)) if has.lockstep else stop.signalled:
                break
        if has.workers:
            batch = next(loaded)
        else:
            reseed(f"{args.seed} evaluate {indices}")
            if has.lockstep:
                wanted = indices or batches[0]
                batch = spec.collate(
                    load_samples(dataset, wanted)
                    if has.full
                    else [dataset[index] for index in wanted]
                )
            else:
                batch = spec.collate(
                    load_samples(dataset, indices)
                    if has.full
                    else [dataset[index] for index in indices]
                )
        reseed(args.seed, "predict", indices.start)
        yield indices, to_device(batch, world.device)
    if has.trains:
        if any(world.gather(stop.signalled)) if has.distributed else stop.signalled:
            stop.agreed = True
            raise InterruptedError


def in_dataset_order(kept: dict[int, Any]) -> list[Any]:
    if has.distributed:
        kept = {
            k: v
            for own in (gather_on_main if has.many_ranks else world.gather)(kept)
            for k, v in own.items()
        }
    return [kept[index] for index in sorted(kept)]
