"""`data.balance`: drawing rare classes more often."""

from specgen.basis.code import Code
from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.traits import Traits, dataset_type
from specgen.language.nodes import Node


def balanced_order(code: Code) -> str:
    return f"BalancedOrder(train_set, {code.value('data.balance')}, args.seed)"


@rule
def classes_can_be_balanced(spec: Node, traits: Traits) -> Problems:
    if not (traits.trains and traits.balances):
        return
    balance = spec["data.balance"]
    yield from idle(
        spec, "data.shuffle", "beside `data.balance`, which draws the order"
    )
    for key in ("data.sampler", "data.group_by", "data.split"):
        if spec[key]:
            yield exclusive("data.balance", key, balance, spec[key])
    has_labels = all(dataset_type(part) in ("", "csv") for part in spec["data.train"])
    if "regression" in traits.kinds or not has_labels:
        message = "`data.balance` needs samples with class labels, as in classification"
        yield conflict(message, balance, spec["data.train"])
