"""Each rank's share of held-out data."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from parts.base.devices import to_device
from parts.base.warning import warn_once
from runtime.core.randomness import reseed
from runtime.core.stopping import stop
from runtime.core.world import gather_on_main, world
from runtime.data.loading import load_samples
from runtime.data.workers import Reader, make_loader, start_loading
from runtime.guards.advice import count_samples
from runtime.scoring.held_out_streams import stream_batches
from runtime.slots import args, has, spec


def split_into_batches(dataset: Any) -> list[range]:
    """The same batches for any process count, so the score is the same too."""
    if has.may_score_streams:
        if isinstance(dataset, IterableDataset):
            return []  # They are known as they come.
    indices = range(count_samples(dataset))
    if not indices:
        sys.exit("There is nothing to evaluate: the dataset is empty.")
    batches = [
        indices[start:][: spec.val_batch_size]
        for start in indices[:: spec.val_batch_size]
    ]
    return batches if has.scores_whole_set else batches[: 2 if args.smoke else None]


def collate_present(collate: Any, samples: Any) -> tuple[list[int], Any]:
    """A dataset may give None for what it cannot read, for `collate` to drop."""
    missing = [place for place, sample in enumerate(samples) if sample is None]
    return missing, collate(samples) if len(missing) < len(samples) else None


def warn_of_mixed_labels(batch: Any) -> None:
    labels = batch[1] if isinstance(batch, (list, tuple)) and len(batch) > 1 else None
    if isinstance(labels, Tensor) and labels.dim() == 2 and labels.is_floating_point():
        is_shared_out = ((labels.sum(1) - 1).abs() < 1e-3).all()
        if is_shared_out and (labels.amax(1) < 1).any():
            warn_once(
                "`data.collate` mixes held-out labels too. Set `data.val_collate`."
            )


VAL_LOADERS = dict[int, Any]()


def load_held_out(dataset: Any, jobs: list[Any], collate: Any) -> Iterator[Any]:
    """With the workers of the evaluation before, where they may stay."""
    workers, persistent = spec.val_workers, spec.keeps_workers
    loader = make_loader(Reader(dataset), [], collate, workers, persistent)
    loader = VAL_LOADERS.setdefault(id(dataset), loader)
    loader.sampler[:] = jobs
    yield from start_loading(loader)


def val_batches(dataset: Any, batches: list[range]) -> Iterator[Any]:
    """This rank's share of `batches`, each with its indices."""
    if has.may_score_streams:
        if isinstance(dataset, IterableDataset):
            yield from stream_batches(dataset)
    if has.lockstep:
        # All ranks take equally many. One that only fills up has no indices.
        batches = batches + [range(0)] * (-len(batches) % world.size)
    if has.own_val_collate:
        collate = partial(collate_present, spec.val_collate)
    own = batches[world.rank :: world.size] if has.distributed else batches
    if has.val_loader:
        jobs = [
            (
                f"{args.seed} evaluate {indices}",
                indices or batches[0] if has.lockstep else indices,
            )
            for indices in own
        ]
        loaded = load_held_out(
            dataset, jobs, collate if has.own_val_collate else spec.val_collate
        )
    for indices in own:
        if has.trains:
            stop.notice_orphaning()
            if any(world.gather(stop.signalled)) if has.lockstep else stop.signalled:
                break
        if has.val_loader:
            batch = next(loaded)
        else:
            seed = f"{args.seed} evaluate {indices}"
            batch = (collate if has.own_val_collate else spec.val_collate)(
                load_samples(
                    dataset, seed, indices or batches[0] if has.lockstep else indices
                )
            )
        reseed(args.seed, "predict", indices.start)
        if has.own_val_collate:
            missing, batch = batch
            if has.lockstep:
                if batch is None:
                    raise ValueError(
                        f"No sample of {indices} is left, and all ranks need one."
                    )
            if has.shares_collate:
                warn_of_mixed_labels(batch)
            if batch is not None:
                present = [i for place, i in enumerate(indices) if place not in missing]
                yield present, to_device(batch, world.device)
        else:
            yield indices, to_device(batch, world.device)
    if has.trains:
        if any(world.gather(stop.signalled)) if has.distributed else stop.signalled:
            stop.agreed = True
            raise InterruptedError


def in_dataset_order(kept: dict[int, Any]) -> list[Any]:
    if has.distributed:
        kept = {k: v for own in gather_on_main(kept) for k, v in own.items()}
    return [kept[index] for index in sorted(kept)]
