"""Each rank's share of held-out data."""

import itertools
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from runtime.core.devices import to_device
from runtime.core.names import warn_once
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


def collate_present(collate: Any, samples: list[Any]) -> tuple[list[bool], Any]:
    """A dataset may give None for what it cannot read, for `collate` to drop."""
    present = [sample is not None for sample in samples]
    return present, collate(samples) if any(present) else None


def warn_of_mixed_labels(batch: Any) -> None:
    labels = batch[1] if isinstance(batch, (list, tuple)) and len(batch) > 1 else None
    if isinstance(labels, Tensor) and labels.dim() == 2 and labels.is_floating_point():
        is_shared_out = ((labels.sum(1) - 1).abs() < 1e-3).all()
        if is_shared_out and (labels.amax(1) < 1).any():
            warn_once(
                "`data.collate` mixes held-out labels too. Set `data.val_collate`."
            )


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    if has.lockstep:
        # All ranks take equally many. One that only fills up has no indices.
        batches = batches + [range(0)] * (-len(batches) % world.size)
    if has.own_val_collate:
        collate = partial(collate_present, spec.val_collate)
    if has.workers:
        own = batches[world.rank :: world.size] if has.distributed else batches
        jobs = [
            (
                f"{args.seed} evaluate {indices}",
                indices or batches[0] if has.lockstep else indices,
            )
            for indices in own
        ]
        loaded = start_loading(
            make_loader(
                Reader(dataset),
                jobs,
                collate if has.own_val_collate else spec.val_collate,
                spec.val_workers,
            )
        )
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
                batch = (collate if has.own_val_collate else spec.val_collate)(
                    load_samples(dataset, wanted)
                    if has.full
                    else [dataset[index] for index in wanted]
                )
            else:
                batch = (collate if has.own_val_collate else spec.val_collate)(
                    load_samples(dataset, indices)
                    if has.full
                    else [dataset[index] for index in indices]
                )
        reseed(args.seed, "predict", indices.start)
        if has.own_val_collate:
            present, batch = batch
            if has.lockstep:
                if not any(present):
                    raise ValueError(
                        f"No sample of {indices} is left, and all ranks need one."
                    )
            if has.shares_collate:
                warn_of_mixed_labels(batch)
            if any(present):
                yield list(itertools.compress(indices, present)), to_device(
                    batch, world.device
                )
        else:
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
