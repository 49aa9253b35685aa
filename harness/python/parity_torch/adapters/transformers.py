"""transformers' `tp_plan`, in the releases that keep each shard as a plain tensor."""

import re
from typing import Any

from torch import Tensor

from ..layouts import Layout, Split, is_distributed
from ..model import Model
from ..reports import RankReport

# By style: the dimension that a weight is split along, and whether its bias is split too.
STYLES = {
    "colwise": (-2, True),
    "colwise_gather_output": (-2, True),
    "packed_colwise": (-2, True),
    "local_colwise": (-2, True),
    "rowwise": (-1, False),
    "rowwise_split_input": (-1, False),
    "packed_rowwise": (-1, False),
    "local_rowwise": (-1, False),
    "embedding_rowwise": (0, False),
    "embedding_colwise": (1, False),
}
# It splits the experts, which come first in weights and in biases.
EXPERT_STYLE = "grouped_gemm"
# The gate's and the up projection's.
PACKED_BLOCKS = 2


def layout(name: str, parameter: Tensor, model: Model, report: RankReport) -> Layout | None:
    """`None` for a weight that is whole, or is a DTensor."""
    owners = ((at, it) for at, it in model.modules if vars(it).get("_device_mesh") is not None)
    prefix, owner = next(((at, it) for at, it in owners if name.startswith(at)), ("", None))
    if owner is None or is_distributed(parameter):
        return None
    plan: Any = getattr(owner, "tp_plan", None) or {}
    key = re.sub(r"(?<=\.)\d+(?=\.)", "*", name.removeprefix(prefix))
    style = plan.get(key) or plan.get(key.rpartition(".")[0], "")
    mesh: Any = owner._device_mesh
    group = mesh.get_group("tp") if "tp" in (mesh.mesh_dim_names or ()) else mesh.get_group()
    report.wrappers.add(f"tp_plan over {group.size()}")
    if style == EXPERT_STYLE:
        return Split(0, group)
    if style not in STYLES:
        return None
    dim, splits_bias = STYLES[style]
    blocks = PACKED_BLOCKS if "packed" in style else 1
    if name.endswith("bias"):
        return Split(-1, group, blocks) if splits_bias else None
    return Split(dim, group, blocks)
