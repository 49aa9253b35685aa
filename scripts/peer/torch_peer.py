"""Train a case folder with PyTorch's own DDP, FSDP2 and tensor parallelism.

    python torch_peer.py CASE --layout single --out single.csv

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nproc-per-node 4 --local-addr 127.0.0.1 \\
        --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$(mktemp)" \\
        torch_peer.py CASE --layout fsdp2+tp2 --store "$(mktemp)" --out fsdp2+tp2.csv

That launch meets through files and listens on loopback only. Without --store the ranks
meet through torchrun's TCP store, which listens on every interface.

It trains as parity's built-in arms do. A layout is `single`, or terms such as
ddp2, fsdp2 and tp2 joined by `+`, the number being the count of ranks:

    ddpN          DistributedDataParallel
    fsdpN         fully_shard on each decoder layer and on the root
    ddpN+fsdpM    fully_shard on a 2-D mesh (HSDP)
    tpN           DTensor tensor parallel, no sequence or loss parallel (Llama only)
    ddpN+tpM      the composable `replicate`, which unlike DDP supports DTensor parameters

With --precision bf16, forward and backward run in bfloat16 while master weights and the
data-parallel reduction stay float32.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

# The step that --trace and --collectives observe: late enough to be past lazy initialisation.
OBSERVED_STEP = 3


@dataclass(frozen=True)
class Layout:
    ddp: int = 1
    fsdp: int = 1
    tp: int = 1

    @staticmethod
    def parse(text: str) -> Layout:
        sizes: dict[str, int] = {}
        for term in [] if text == "single" else text.split("+"):
            match = re.fullmatch(r"(ddp|fsdp|tp)([1-9]\d*)", term)
            if match is None or match[1] in sizes:
                raise argparse.ArgumentTypeError(f"bad or repeated layout term {term!r}")
            sizes[match[1]] = int(match[2])
        return Layout(**sizes)

    @property
    def data_parallel(self) -> int:
        return self.ddp * self.fsdp

    @property
    def world(self) -> int:
        return self.data_parallel * self.tp


# ---------------------------------------------------------------- parallelism


class CastWeights(nn.Module):
    """Mixed precision for layouts with no MixedPrecisionPolicy: the same casts, by autograd."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype

    def forward(self, *args: object, **kwargs: object) -> object:
        weights = {name: weight.to(self.dtype) for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, args, kwargs)


def apply_tensor_parallel(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Split heads, MLP columns and the vocabulary. Norms are replicated."""
    config = model.config
    if config.model_type != "llama" or config.num_key_value_heads % mesh.size():
        raise SystemExit("tp needs a Llama whose key/value head count it divides")
    parallelize_module(
        model,
        mesh,
        {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.gate_proj": ColwiseParallel(),
            "model.layers.*.mlp.up_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        },
    )
    if config.tie_word_embeddings:  # sharding gave each module its own copy
        model.lm_head.weight = model.model.embed_tokens.weight
    # clip_grad_norm_ cannot mix Tensors with DTensors, so the norms become DTensors too.
    for name, module in model.named_modules():
        if name.endswith("norm"):
            distribute_module(
                module,
                mesh,
                # torch annotates these hooks as returning nothing, yet uses what they return.
                input_fn=lambda _, x, mesh: DTensor.from_local(x[0], mesh),  # type: ignore[arg-type]
                output_fn=lambda _, output, mesh: output.to_local(),
            )


def parallelize(
    model: PreTrainedModel, layout: Layout, mesh: DeviceMesh, dtype: torch.dtype, reshard: bool
) -> nn.Module:
    if layout.tp > 1:
        apply_tensor_parallel(model, mesh["tp"])

    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    units = [*model.model.layers, model]
    if layout.fsdp > 1:
        shards = mesh["ddp", "fsdp"] if layout.ddp > 1 else mesh["fsdp"]
        for unit in units:
            # As in PyTorch's default, the root stays gathered: backward needs it at once.
            after_forward = reshard and unit is not model
            fully_shard(unit, mesh=shards, mp_policy=policy, reshard_after_forward=after_forward)
        return model
    if layout.ddp > 1 and layout.tp > 1:
        for unit in units:
            replicate(unit, mesh=mesh["ddp"], mp_policy=policy)
        return model

    module = model if dtype is torch.float32 else CastWeights(model, dtype)
    if layout.ddp > 1:
        return DistributedDataParallel(
            module, process_group=mesh.get_group("ddp"), broadcast_buffers=False
        )
    return module


def join_process_group(device_type: str, store: Path | None) -> torch.device:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        local, gpus = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > gpus:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank{local}"
        device, backend = torch.device("cuda", local % gpus), "nccl"
        torch.cuda.set_device(device)

    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if world == 1:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    else:
        method = store.resolve().as_uri() if store else "env://"
        dist.init_process_group(backend, init_method=method, rank=rank, world_size=world)
    return device


# ---------------------------------------------------------------- observation


class CollectiveLog(TorchDispatchMode):
    """Count collectives by phase, operator and dtype, and the elements they carry."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phase = ""
        self.calls: Counter[tuple[str, str, str]] = Counter()
        self.elements: Counter[tuple[str, str, str]] = Counter()

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if DTensor in types:
            return NotImplemented  # DTensor runs first, and we see the collectives it issues
        result = func(*args, **(kwargs or {}))
        namespace, name = str(func).split(".")[:2]
        if "c10d" in namespace and re.search("gather|reduce|broadcast|to_?all", name):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            key = (self.phase, name, str(tensors[0].dtype).removeprefix("torch."))
            self.calls[key] += 1
            self.elements[key] += max(tensor.numel() for tensor in tensors)  # unsharded size
        return result

    def report(self) -> str:
        rows = [
            f"{','.join(key)},{calls},{self.elements[key]}\n" for key, calls in self.calls.items()
        ]
        return "phase,collective,dtype,calls,elements\n" + "".join(rows)


# ---------------------------------------------------------------- training


@dataclass
class Trainer:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    max_norm: float
    log: CollectiveLog

    def phase(self, name: str) -> record_function:
        self.log.phase = name
        return record_function(name)

    def step(self, inputs: Tensor, targets: Tensor) -> tuple[float, float]:
        """Train on this rank's sequences. Return the global loss and gradient norm."""
        self.optimizer.zero_grad()
        with self.phase("forward"):
            logits = self.model(inputs, use_cache=False).logits
            loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
        with self.phase("backward"):
            loss.backward()
        with self.phase("clip"):
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
            norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        with self.phase("optimizer"):
            self.optimizer.step()
        with self.phase("metrics"):
            # Tensor-parallel peers hold equal losses, so the mean over all ranks is right.
            # Summing in float64 keeps the report from adding rounding of its own.
            total = loss.detach().double()
            dist.all_reduce(total)
        return total.item() / dist.get_world_size(), norm.item()


def load_model(case: Path, attention: str) -> PreTrainedModel:
    """Load the case's weights. A timing case has none, and starts from seeded random ones."""
    options = {
        "dtype": torch.float32,
        "attn_implementation": attention,
        "experts_implementation": "eager",
    }
    model: PreTrainedModel
    if (case / "model.safetensors").exists():
        model = AutoModelForCausalLM.from_pretrained(case, **options)
    else:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(case), **options)
    return model


def train(args: argparse.Namespace, device: torch.device) -> None:
    layout: Layout = args.layout
    case = json.loads((args.case / "case.json").read_text())
    steps, seq_len, global_batch = case["steps"], case["seq_len"], case["global_batch"]
    if layout.world != dist.get_world_size():
        raise SystemExit(f"the layout needs {layout.world} ranks, not {dist.get_world_size()}")
    if global_batch % layout.data_parallel:
        raise SystemExit(f"{layout.data_parallel} ranks cannot share a batch of {global_batch}")

    # [steps, sequences of this rank, seq_len]; tp is the innermost mesh dimension.
    tokens = torch.from_numpy(np.load(args.case / "tokens.npy").astype(np.int64)).to(device)
    shape, share = (steps, layout.data_parallel, -1, seq_len), dist.get_rank() // layout.tp
    inputs, targets = tokens[:-1].view(shape)[:, share], tokens[1:].view(shape)[:, share]

    bare = load_model(args.case, "sdpa" if args.fast else "eager")
    mesh = init_device_mesh(
        device.type, (layout.ddp, layout.fsdp, layout.tp), mesh_dim_names=("ddp", "fsdp", "tp")
    )
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    model = parallelize(bare.to(device).train(), layout, mesh, dtype, args.reshard_after_forward)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=case["lr"],
        betas=(0.9, 0.95),
        eps=1e-8,
        weight_decay=0.1,
        fused=args.fast or None,
    )
    trainer = Trainer(model, optimizer, args.max_norm, CollectiveLog())

    leader = dist.get_rank() == 0
    profiler = profile(record_shapes=True) if leader and args.trace else None
    rows: list[tuple[float, float]] = []
    seconds: list[float] = []
    for step in range(1, min(steps, args.steps or steps) + 1):
        with ExitStack() as observers:
            if step == OBSERVED_STEP and args.collectives:
                observers.enter_context(trainer.log)
            if step == OBSERVED_STEP and profiler is not None:
                observers.enter_context(profiler)
            start = time.perf_counter()
            rows.append(trainer.step(inputs[step - 1], targets[step - 1]))
            seconds.append(time.perf_counter() - start)  # .item() has waited for the device

    if not leader:
        return
    lines = [f"{step},{loss!r},{norm!r}\n" for step, (loss, norm) in enumerate(rows, start=1)]
    args.out.write_text("step,loss,grad_norm\n" + "".join(lines))
    if args.collectives:
        args.collectives.write_text(trainer.log.report())
    if profiler is not None:
        profiler.export_chrome_trace(str(args.trace))
    print(f"median step time: {statistics.median(seconds) * 1e3:.3f} ms")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", type=Path, help="case.json, tokens.npy and a checkpoint")
    parser.add_argument("--out", type=Path, required=True, help="step,loss,grad_norm CSV")
    parser.add_argument("--layout", type=Layout.parse, default=Layout())
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--reshard-after-forward", action=argparse.BooleanOptionalAction, default=True
    )
    parser.add_argument("--steps", type=int, help="stop early")
    parser.add_argument("--fast", action="store_true", help="fused attention and AdamW, for timing")
    parser.add_argument("--max-norm", type=float, default=1.0, help="inf turns clipping off")
    parser.add_argument("--store", type=Path, help="an empty file for the ranks to meet through")
    parser.add_argument("--collectives", type=Path, help="CSV of one step's collectives, rank 0")
    parser.add_argument("--trace", type=Path, help="Chrome trace of one step, rank 0")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS
    torch.use_deterministic_algorithms(True)
    transformers.logging.disable_progress_bar()
    device = join_process_group(args.device, args.store)
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()
    if args.fast:
        # gloo at times aborts as Python exits, which would cost a benchmark its row.
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
