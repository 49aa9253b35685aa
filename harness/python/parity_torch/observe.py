"""What a run turns out to be: its wrappers, its versions, and the dtypes that it computes in."""

import math
import platform
import sys
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .layouts import is_distributed
from .model import class_names
from .reports import RankReport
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


def describe(modules: Iterable[nn.Module], slots: list[Slot], report: RankReport) -> None:
    report.versions["python"] = platform.python_version()
    for package in PACKAGES:
        if version := getattr(sys.modules.get(package), "__version__", None):
            report.versions[package] = str(version)
    for module in modules:
        classes = class_names(module)
        report.wrappers |= {name for cls, name in WRAPPER_NAMES.items() if cls in classes}
        if cast := _cast_by_wrapper(module, classes):
            report.saw_dtype("compute", cast)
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


def _cast_by_wrapper(module: nn.Module, classes: set[str]) -> object:
    if "FSDPModule" in classes:
        return module._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
    return getattr(vars(module).get("mixed_precision"), "param_dtype", None)


def describe_graph(loss: Tensor, autocasts: set[torch.dtype], report: RankReport) -> None:
    """An autocast counts only if it shows in the graph: one for evaluation alone does not."""
    dtypes, ops = _walk(loss)
    is_opaque = not dtypes or any("Compiled" in op for op in ops)
    for dtype in dtypes:
        report.saw_dtype("activations", dtype)
    for dtype in autocasts.intersection(HALVES):
        if is_opaque or dtype in dtypes:
            report.saw_dtype("compute", dtype)
    has_cudnn = is_opaque or any("Convolution" in op or "Cudnn" in op for op in ops)
    if loss.is_cuda and (_has_tf32_products() or (has_cudnn and _has_tf32_convolutions())):
        report.saw_dtype("compute", "tfloat32")


def _walk(loss: Tensor) -> tuple[set[torch.dtype], set[str]]:
    dtypes: set[torch.dtype] = set()
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            dtypes.update(output.dtype for output in getattr(node, "_input_metadata", ()))
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return {dtype for dtype in dtypes if dtype.is_floating_point}, {node.name() for node in seen}


def _has_tf32_products() -> bool:
    # From torch 2.9, the older setting cannot be read once the newer has been set.
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends.cudnn, "conv")
    return bool(matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32)


def _has_tf32_convolutions() -> bool:
    conv = getattr(torch.backends.cudnn, "conv", None)
    return bool(conv.fp32_precision == "tf32" if conv else torch.backends.cudnn.allow_tf32)
