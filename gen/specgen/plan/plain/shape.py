"""What a plain script holds, beyond what both forms ask of a spec."""

from dataclasses import dataclass

from specgen.basis.switches import Switches
from specgen.basis.traits import is_on


@dataclass(frozen=True)
class Shape(Switches):
    @property
    def whole_epochs(self) -> bool:
        """Whether nothing saves, evaluates or ends the run inside an epoch."""
        return self.saves_between_epochs and not self.user_hooks

    @property
    def named_losses(self) -> bool:
        return self.models_losses or self.keeps_outputs or self.may_name_terms

    @property
    def unpacks_batches(self) -> bool:
        """Whether the loop takes `(inputs, targets)` as they come."""
        is_pair = self.supervised and not self.takes_turns
        return is_pair and not (self.selects_inputs or self.user_hooks)

    @property
    def scores_loss(self) -> bool:
        return self.tests and "loss" in self.kinds

    @property
    def held_out_loss(self) -> bool:
        return self.val_phases or self.scores_loss

    @property
    def makes_model(self) -> bool:
        """Whether building the model takes more than one line."""
        is_changed = self.channels_last or self.compile or self.sync_bn
        return is_changed or self.imports or self.spec["prepare_model"].exists

    @property
    def loads_weights(self) -> bool:
        return self.spec["load_from"].exists

    @property
    def tests_initial_weights(self) -> bool:
        """Whether a test starts from `load_from`, which need not fill the model."""
        return not self.trains and (self.loads_parts or self.skips_weights)

    @property
    def writes_predictions(self) -> bool:
        wish = self.spec["eval.save_predictions"]
        is_usual = self.spec["data.test"].exists and "perplexity" not in self.kinds
        is_wanted = is_on(wish) if wish.written else is_usual
        return self.predicts and is_wanted

    @property
    def ends_early(self) -> bool:
        return self.early_stopping or self.user_hooks

    @property
    def finds_unused(self) -> bool:
        return is_on(self.spec["dist.find_unused_parameters"])

    @property
    def two_collates(self) -> bool:
        return self.trains and self.spec["data.val_collate"].exists

    @property
    def ends_epochs(self) -> bool:
        """Whether a hook is called after each epoch."""
        frees = any("after_epoch" in h["at"].plain() for h in self.hooks("empty_cache"))
        return frees or (self.user_hooks and self.by_epoch)

    @property
    def scores_by_class(self) -> bool:
        """Whether there may be metrics with a `/`, which are too many to print."""
        by_class = {"miou", "multilabel"} & set(self.kinds)
        has_tables = self.scores_boxes or by_class or self.user_metrics
        return self.evaluates and bool(has_tables)
