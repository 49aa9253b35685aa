"""torchtitan 0.2.2's own trainer, on the CPU, as an arm of `parity`.

    torchrun --nproc-per-node={ranks} --master-port={port} titan_arm.py {settings} [OPTION...]

The model, its parallelism, the loss, the clipping and the optimizer are torchtitan's. This file
gives it a CPU, the contract's batches and rates, and the recorder. Further options go to
torchtitan.
"""

# mypy: disable-error-code="import-untyped"

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch.distributed as dist
from parity_record import Recorder, Settings
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.components import metrics
from torchtitan.components.lr_scheduler import LRSchedulersContainer
from torchtitan.config import ConfigManager
from torchtitan.distributed import parallel_dims
from torchtitan.distributed import utils as distributed
from torchtitan.models import llama3
from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.tools import utils
from torchtitan.tools.logging import init_logger
from torchtitan.train import Trainer

TORCH_NAMES = {"bf16": "bfloat16", "fp32": "float32"}


def pretend_cpu_is_a_device() -> None:
    """torchtitan assumes an accelerator, and several modules keep their own copy of which."""
    device = MagicMock()
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1)
    device.memory_stats.return_value = {}
    for module in (utils, metrics, distributed, parallel_dims):
        module.device_type, module.device_module = "cpu", device


def model_shape(settings: Settings) -> object:
    """The checkpoint's config.json in torchtitan's terms."""
    if settings.checkpoint is None:
        raise SystemExit("there is no checkpoint: give the scenario a [model]")
    config = json.loads((settings.checkpoint / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    width, heads = config["hidden_size"], config["num_attention_heads"]
    for problem, present in {
        f"model_type {config['model_type']}": config["model_type"] != "llama",
        "tied embeddings": config.get("tie_word_embeddings"),
        "RoPE scaling": rope.get("rope_type", "default") != "default",
        "a head_dim of its own": config.get("head_dim", width // heads) * heads != width,
    }.items():
        if present:
            raise SystemExit(f"this trainer does not implement {problem}")
    return TransformerModelArgs(
        dim=width,
        n_layers=config["num_hidden_layers"],
        n_heads=heads,
        n_kv_heads=config.get("num_key_value_heads"),
        vocab_size=config["vocab_size"],
        # The feed-forward width cannot be given, but a small one is rounded up to this.
        multiple_of=config["intermediate_size"],
        ffn_dim_multiplier=1 / width,
        norm_eps=config["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", config.get("rope_theta", 10000.0)),
        # Scaling cannot be turned off, but no wavelength reaches this threshold.
        rope_scaling_args=RoPEScalingArgs(1.0, original_max_position_embeddings=2**60),
    )


def options(settings: Settings, scratch: str) -> list[str]:
    values = {
        "job.dump_folder": scratch,
        "model.name": "parity",
        "model.flavor": "seed",
        "model.hf_assets_path": settings.checkpoint,
        "training.steps": settings.steps,
        "training.seq_len": settings.seq_len,
        "training.global_batch_size": settings.global_batch,
        "training.local_batch_size": settings.global_batch
        // (settings.ddp * settings.fsdp * settings.microbatches),
        "training.max_norm": settings.clip_norm,
        "training.mixed_precision_param": TORCH_NAMES[settings.precision],
        "training.mixed_precision_reduce": TORCH_NAMES[settings.reduce_precision],
        "optimizer.lr": settings.lr,
        "optimizer.beta1": settings.betas[0],
        "optimizer.beta2": settings.betas[1],
        "optimizer.eps": settings.eps,
        "optimizer.weight_decay": settings.weight_decay,
        "parallelism.data_parallel_replicate_degree": settings.ddp,
        "parallelism.data_parallel_shard_degree": settings.fsdp,
        "parallelism.tensor_parallel_degree": settings.tp,
        "parallelism.fsdp_reshard_after_forward": (
            "default" if settings.reshard_after_forward else "never"
        ),
        "activation_checkpoint.mode": "full" if settings.recompute else "none",
        "metrics.log_freq": 1,
        "debug.seed": 0,
    }
    switches = ["checkpoint.enable", "checkpoint.load_only", "checkpoint.initial_load_in_hf"]
    switches += ["debug.deterministic", "metrics.disable_color_printing"]
    if not settings.loss_parallel:
        switches.append("parallelism.disable_loss_parallel")
    return [f"--{key}={value}" for key, value in values.items()] + [f"--{s}" for s in switches]


def train(settings: Settings, arguments: list[str]) -> None:
    def batches(dp_rank: int, dp_world_size: int, **_: object) -> Iterator[object]:
        for step in range(1, settings.steps + 1):
            inputs, targets = settings.batch(step, dp_rank, dp_world_size)
            recorder.saw(inputs)
            count = settings.microbatches
            for x, y in zip(inputs.chunk(count), targets.chunk(count), strict=True):
                yield {"input": x}, y

    def schedule(optimizers: object, *_: object) -> object:
        peak = settings.lr or 1.0
        return LRSchedulersContainer(optimizers, lambda t: settings.learning_rate(t + 1) / peak)

    spec = replace(
        llama3.get_train_spec(),
        model_args={"seed": model_shape(settings)},
        build_tokenizer_fn=None,
        build_dataloader_fn=batches,
        build_lr_schedulers_fn=schedule,
    )
    register_train_spec("parity", spec)
    init_logger()
    trainer = Trainer(ConfigManager().parse_args(arguments))
    # to_hf also reorders the rows of the query and key weights, so renaming would not do.
    recorder = Recorder(trainer.model_parts, settings, trainer.checkpointer.sd_adapter.to_hf)
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            # gloo has no pre-multiplied sum.
            module.set_force_sum_reduction_for_comms(True)

    clip, log = distributed.clip_grad_norm_, trainer.metrics_processor.log

    def record_then_clip(*args: object, **kwargs: object) -> Tensor:
        recorder.before_clip()
        norm: Tensor = clip(*args, **kwargs)
        return norm

    def record_then_log(step: int, loss: float, worst: float, norm: float, **extra: object) -> None:
        recorder.after_update(loss, norm)
        log(step, loss, worst, norm, **extra)

    distributed.clip_grad_norm_ = record_then_clip
    trainer.metrics_processor.log = record_then_log
    # Its barrier asks for an accelerator.
    distributed.set_pg_timeouts = lambda **_: None
    trainer.train()
    trainer.close()


def main() -> None:
    settings = Settings.load(sys.argv[1] if len(sys.argv) > 1 else None)
    settings.refuse("cp", "pp", "ep", "zero", "document_end", "aux_loss_coef")
    if settings.precision in ("fp16", "fp64"):
        raise SystemExit(f"torchtitan does not implement {settings.precision}")
    if settings.precision == "bf16" and settings.tp > 1 and settings.fsdp == 1:
        raise SystemExit("torchtitan does not implement bf16 under tp without fsdp")
    if settings.reduce_precision != "fp32":
        raise SystemExit("torchtitan does not implement a reduce_precision other than fp32")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    pretend_cpu_is_a_device()
    dist.init_process_group("gloo")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            train(settings, options(settings, scratch) + sys.argv[2:])
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
