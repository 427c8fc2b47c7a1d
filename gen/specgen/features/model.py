"""Building the model and the loss, and their initial weights."""

from dataclasses import dataclass

from specgen.basis.code import Builder, Code
from specgen.basis.literals import call
from specgen.basis.switches import Switches
from specgen.features.freezing import Freezing, plan_freezing
from specgen.features.losses import plan_loss
from specgen.features.recomputing import recomputed_classes
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Load:
    """One file of initial weights."""

    module: str
    path: str
    if_given: bool  # A flag may leave the path empty.
    options: str = ""


@dataclass(frozen=True)
class Model:
    scoping: str
    imports: str
    preparation: str
    placement: str
    freezing: Freezing
    initial_weights: list[Load]
    recomputed: str  # the classes whose activations are not kept
    compiling: str


def compiling(has: Switches, code: Code) -> str:
    has_mode = isinstance(has.spec["compile"].value, str)
    options = [f"mode={code.value('compile', 'COMPILE_MODE')}"] if has_mode else []
    calls_model = has.forward in ("supervised", "loss_dict") and not has.takes_turns
    if not (has.sharded or calls_model):
        return call("compile_with_children", "model", *options)
    if not has.sharded:
        return f"model.compile({''.join(options)})"
    classes = code.value("dist.shard", "SHARD", default=[])
    return f"compile_layers({', '.join(['model', classes, *options])})"


def scoping(has: Switches, code: Code) -> str:
    if not has.spec["default_scope"]:
        return ""
    function = code.imported("mmengine.registry.init_default_scope")
    return f"{function}({code.value('default_scope')})"


def plan_load(node: Node, key: str, path: str, code: Code) -> Load:
    def given(name: str) -> str:
        return code.value(f"{key}.{name}", node=node[name])

    return Load(
        module=f"submodule(model, {given('into')})" if node["into"] else "model",
        path=path or given("path"),
        if_given=bool(path or node["path"].parts),
        options="".join(f", {n}={given(n)}" for n in ("take", "skip") if node[n]),
    )


def plan_loads(has: Switches, code: Code) -> list[Load]:
    node = has.spec["load_from"]
    flag = Load("model", "args.load_from", True)
    if not isinstance(node.value, list):
        return [plan_load(node, "load_from", flag.path, code)]
    numbered = enumerate(node, 1)
    return [*(plan_load(n, f"load_from.{i}", "", code) for i, n in numbered), flag]


def plan_model(has: Switches, code: Code) -> Model:
    spec = has.spec
    model = spec["model"]
    code.builder(Builder("build_model", "model", code.call(model), "nn.Module"), model)
    if has.uses_forward:
        code.note("forward")
    if has.own_loss:
        plan_loss(has, code)
    return Model(
        scoping=scoping(has, code),
        imports=code.value("imports") if has.imports else "",
        preparation=(
            code.function("prepare_model", "preparation")
            if spec["prepare_model"]
            else ""
        ),
        placement="" if has.sharded else ".to(world.device)",
        freezing=plan_freezing(has, code),
        initial_weights=plan_loads(has, code),
        recomputed=recomputed_classes(has, code),
        compiling=compiling(has, code) if has.compile else "",
    )
