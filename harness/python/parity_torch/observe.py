"""What a run turns out to be: its wrappers, its versions, and the dtypes that it computes in."""

import math
import platform
import sys
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import graphs
from .layouts import is_distributed
from .model import class_names
from .reports import RankReport, StepReport
from .slots import Slot

PACKAGES = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "lightning",
    "deepspeed",
    "megatron.core",
)
WRAPPER_NAMES = {
    "DataParallel": "DataParallel",
    "DistributedDataParallel": "DDP",
    "FullyShardedDataParallel": "FSDP1",
    "FSDPModule": "FSDP2",
    "OptimizedModule": "torch.compile",
    "LightningModule": "Lightning",
    "PeftModel": "PEFT",
}
# A dtype that fewer of the weights have may be an accident.
LEAST_MEANT_SHARE = 0.1
HALVES = (torch.bfloat16, torch.float16)
EPSILON_NAMES = ("eps", "epsilon", "variance_epsilon", "norm_eps")
OPTIMIZER_SETTINGS = ("eps", "weight_decay", "momentum")


def describe(
    modules: Iterable[tuple[str, nn.Module]], slots: list[Slot], report: RankReport
) -> None:
    """Each module comes with what the names of its weights start with."""
    report.versions["python"] = platform.python_version()
    for package in PACKAGES:
        if version := getattr(sys.modules.get(package), "__version__", None):
            report.versions[package] = str(version)
    for prefix, module in modules:
        classes = class_names(module)
        report.wrappers |= {name for cls, name in WRAPPER_NAMES.items() if cls in classes}
        if cast := _cast_by_wrapper(module, classes):
            report.saw_dtype("compute", cast)
            report.has_coarse_weights |= cast in HALVES
        if "FullyShardedDataParallel" in classes:
            report.wrappers.add(vars(module)["sharding_strategy"].name)
        for epsilon in map(vars(module).get, EPSILON_NAMES):
            if isinstance(epsilon, float) and "norm" in type(module).__name__.lower():
                report.epsilons[prefix.removesuffix(".")] = epsilon
        frequencies = module._buffers.get("inv_freq", vars(module).get("inv_freq"))
        if type(frequencies) is Tensor and not frequencies.is_meta:
            report.frequencies[prefix.removesuffix(".")] = frequencies.flatten().tolist()
    elements = Counter[torch.dtype]()
    for slot in slots:
        if slot.unread_weight is None and not nn.parameter.is_lazy(slot.parameter):
            elements[slot.parameter.dtype] += math.prod(slot.shape())
        if slot.unread_weight is None and slot.is_trained():
            report.saw_dtype("weights", slot.weight().dtype)
        if is_distributed(slot.parameter):
            report.wrappers.add(f"DTensor over {tuple(slot.parameter.device_mesh.shape)}")
    for dtype, count in elements.items():
        is_meant = count >= LEAST_MEANT_SHARE * elements.total()
        report.saw_dtype("compute" if is_meant else "activations", dtype)
        report.has_coarse_weights |= is_meant and dtype in HALVES


def describe_optimizer(optimizer: Optimizer, step: StepReport) -> None:
    """Call before it steps."""
    for group in (group for group in optimizer.param_groups if group["params"]):
        if isinstance(group.get("lr"), int | float | Tensor):
            step.rates.append(float(group["lr"]))
        settings = {name: group.get(name) for name in OPTIMIZER_SETTINGS}
        settings.update(zip(("beta1", "beta2"), group.get("betas") or (), strict=False))
        if "beta1" in settings:
            state = optimizer.state.get(group["params"][0], {})
            settings["steps"] = state.get("step", group.get("step", 0))
        for name, value in settings.items():
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
                step.optimizer.setdefault(name, set()).add(float(value))


def _cast_by_wrapper(module: nn.Module, classes: set[str]) -> object:
    if "FSDPModule" in classes:
        return module._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
    return getattr(vars(module).get("mixed_precision"), "param_dtype", None)


def describe_graph(loss: Tensor, autocasts: set[torch.dtype], report: RankReport) -> None:
    """An autocast counts only if it shows in the graph: one for evaluation alone does not."""
    nodes = list(graphs.nodes(loss))
    dtypes = {dtype for node in nodes for dtype in graphs.dtypes_of(node)}
    ops = {node.name() for node in nodes}
    is_opaque = not dtypes or any("Compiled" in op for op in ops)
    for dtype in dtypes:
        report.saw_dtype("activations", dtype)
    for dtype in autocasts.intersection(HALVES):
        if is_opaque or dtype in dtypes:
            report.saw_dtype("compute", dtype)
            report.autocasts = True
    has_cudnn = is_opaque or any("Convolution" in op or "Cudnn" in op for op in ops)
    if loss.is_cuda and (_has_tf32_products() or (has_cudnn and _has_tf32_convolutions())):
        report.saw_dtype("compute", "tfloat32")


def _has_tf32_products() -> bool:
    # From torch 2.9, the older setting cannot be read once the newer has been set.
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends.cudnn, "conv")
    return bool(matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32)


def _has_tf32_convolutions() -> bool:
    conv = getattr(torch.backends.cudnn, "conv", None)
    return bool(conv.fp32_precision == "tf32" if conv else torch.backends.cudnn.allow_tf32)
