"""Trains a transformers causal LM by parity's training contract, with DDP, FSDP2 and TP.

    torchrun --nproc-per-node={ranks} --master-port={port} trainer.py {settings}

It uses NCCL if there is a GPU for each rank, and otherwise gloo on the CPU.
"""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from parity_record import Recorder, Settings
from torch import Tensor, nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.profiler import record_function
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import disable_progress_bar

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class StayInFloat64(TorchFunctionMode):
    """transformers drops to float32 in norms, softmax and RoPE, which would spoil a reference."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        args = tuple(torch.float64 if arg is torch.float32 else arg for arg in args)
        if kwargs and kwargs.get("dtype") is torch.float32:
            kwargs = {**kwargs, "dtype": torch.float64}
        if func is Tensor.float:
            func = Tensor.double
        return func(*args, **(kwargs or {}))


def load(settings: Settings) -> PreTrainedModel:
    """The checkpoint as master weights, with dropout off."""
    if settings.checkpoint is None:
        raise SystemExit("there is no checkpoint: give the scenario a [model] or a seed_command")
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        settings.checkpoint,
        dtype=torch.float64 if settings.precision == "fp64" else torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    model: PreTrainedModel = loaded[0].eval()
    if missing := loaded[1]["missing_keys"]:
        raise SystemExit(f"{settings.checkpoint} lacks {', '.join(sorted(missing))}")
    if settings.precision == "fp64":
        for name, module in list(model.named_modules()):
            if name.endswith("rotary_emb"):
                with StayInFloat64():
                    model.set_submodule(name, type(module)(module.config))
    return model


def copy_norm(norm: nn.Module, mesh: DeviceMesh, per_head: bool) -> None:
    """Makes a norm's weight a replicated DTensor, since clipping takes no mix of tensor types."""
    activations = [Shard(2) if per_head else Replicate()]
    distribute_module(norm, mesh)
    norm.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], mesh, activations))
    norm.register_forward_hook(lambda _, args, result: result.to_local())


def split_tensors(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Splits heads, feed-forward columns and the vocabulary of a model named as Llama is."""
    heads = getattr(model.config, "num_key_value_heads", mesh.size())
    if heads % mesh.size():
        raise SystemExit(f"tp{mesh.size()} does not divide {heads} key/value heads")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    for name, module in list(model.named_modules()):
        leaf = name.rpartition(".")[2]
        if module is embedding:
            parallelize_module(module, mesh, RowwiseParallel(input_layouts=Replicate()))
        elif module is head:
            parallelize_module(module, mesh, ColwiseParallel(output_layouts=Replicate()))
        elif leaf in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            parallelize_module(module, mesh, ColwiseParallel())
        elif leaf in ("o_proj", "down_proj"):
            parallelize_module(module, mesh, RowwiseParallel())
        elif leaf.endswith("norm"):
            copy_norm(module, mesh, per_head=leaf in ("q_norm", "k_norm"))
    if tied:
        head.weight = embedding.weight
    for name, weight in model.named_parameters():
        if not isinstance(weight, DTensor):
            raise SystemExit(f"this trainer does not implement tp for {name}")


def spread(model: PreTrainedModel, settings: Settings, mesh: DeviceMesh) -> nn.Module:
    """Applies the layout and the precision."""
    if settings.tp > 1:
        split_tensors(model, mesh["tp"])
    compute = DTYPES[settings.precision]
    reduce = compute if settings.precision == "fp64" else DTYPES[settings.reduce_precision]
    if settings.fsdp == 1 and torch.bfloat16 not in (compute, reduce):
        if settings.ddp == 1:
            return model
        if settings.tp == 1:
            return DistributedDataParallel(model, broadcast_buffers=False)

    # DistributedDataParallel takes neither DTensors nor a precision policy; `replicate` does.
    if reduce is torch.bfloat16 and settings.microbatches > 1:
        # FSDP2 would also accumulate in bf16, and the contract accumulates in fp32.
        raise SystemExit("this trainer does not implement microbatches with a bf16 reduction")
    policy = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=reduce)
    block_types = model._no_split_modules or ()
    blocks = [module for module in model.modules() if type(module).__name__ in block_types]
    for unit in [*blocks, model]:
        if settings.fsdp == 1:
            replicate(unit, mesh=mesh["ddp"], mp_policy=policy)
        else:
            fully_shard(
                unit,
                mesh=mesh["ddp", "fsdp"] if settings.ddp > 1 else mesh["fsdp"],
                mp_policy=policy,
                reshard_after_forward=settings.reshard_after_forward and unit is not model,
            )
    return model


def reducing(model: nn.Module, now: bool) -> AbstractContextManager[object]:
    """Holds back the reduction of gradients until the last microbatch."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(now)
    if isinstance(model, DistributedDataParallel) and not now:
        return model.no_sync()
    return nullcontext()


def train(settings: Settings, device: torch.device, halved: str | None) -> None:
    shape = (settings.ddp, settings.fsdp, settings.tp)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("ddp", "fsdp", "tp"))
    dp_rank, dp_size = dist.get_rank() // settings.tp, settings.ddp * settings.fsdp
    if settings.global_batch % (dp_size * settings.microbatches):
        raise SystemExit("ddp x fsdp x microbatches must divide the batch")

    bare = load(settings)
    if halved is not None and halved not in dict(bare.named_parameters()):
        raise SystemExit(f"--halve-gradient: the model has no parameter {halved}")
    nn.Module.to(bare, device)
    model = spread(bare, settings, mesh)
    weights = dict(bare.named_parameters())
    optimizer = torch.optim.AdamW(
        weights.values(), betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
    )
    recorder = Recorder(model, settings, lambda tensors: revert_weight_conversion(bare, tensors))
    widened = StayInFloat64 if settings.precision == "fp64" else nullcontext

    for step in range(1, settings.steps + 1):
        inputs, targets = (t.to(device) for t in settings.batch(step, dp_rank, dp_size))
        recorder.saw(inputs)
        # Gradients and losses are averaged over ranks, so each divides by its even share.
        share = settings.counted_targets(step) / dp_size
        loss, count = 0.0, settings.microbatches
        for index, (x, y) in enumerate(zip(inputs.chunk(count), targets.chunk(count), strict=True)):
            with reducing(model, now=index == count - 1):
                with record_function("forward"), widened():
                    # Where positions start again, transformers keeps attention within documents.
                    output = model(input_ids=x, position_ids=settings.positions(x), use_cache=False)
                    logits = output.logits.float().flatten(0, 1)
                    part = nn.functional.cross_entropy(logits, y.flatten(), reduction="sum") / share
                with record_function("backward"):
                    part.backward()
            loss += part.item()

        with record_function("backward"):
            for name, weight in weights.items():
                if weight.grad is None:
                    # An unused weight still decays, and its moments still move.
                    weight.grad = torch.zeros_like(weight)
                if isinstance(weight, DTensor) and isinstance(weight.grad, DTensor):
                    # A per-head norm's gradient is still a partial sum.
                    weight.grad = weight.grad.redistribute(placements=weight.placements)
                if name == halved:
                    weight.grad /= 2
        recorder.before_clip()
        with record_function("clip"):
            grad_norm = nn.utils.clip_grad_norm_(weights.values(), settings.clip_norm)
        optimizer.param_groups[0]["lr"] = settings.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        recorder.after_update(loss, grad_norm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="?", help="a JSON file; by default $PARITY_SETTINGS")
    parser.add_argument("--halve-gradient", metavar="NAME", help="plant a bug in this parameter")
    args = parser.parse_args()
    settings = Settings.load(args.settings)
    settings.refuse("cp", "pp", "ep", "sequence_parallel", "loss_parallel", "recompute")
    settings.refuse("zero", "aux_loss_coef")
    if settings.precision == "fp16":
        raise SystemExit("this trainer does not implement fp16's loss scale")
    if os.environ.get("WORLD_SIZE") != str(settings.ranks):
        raise SystemExit(f"{settings.layout} needs torchrun --nproc-per-node={settings.ranks}")

    disable_progress_bar()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    if here == settings.ranks and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= here:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(settings, device, args.halve_gradient)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
