"""The training contract on one device, in PyTorch and transformers.

This is the outside reference that parity's engine is held to, so it leaves the model, the loss,
the clipping and the optimizer to those libraries.
"""

import copy
import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter


@dataclass(frozen=True)
class Settings:
    """A scenario's data and training keys, with the same defaults."""

    steps: int
    seq_len: int
    global_batch: int
    lr: float
    warmup_steps: int = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip_norm: float = 1.0
    ignore_id: int | None = None
    load_balance_rate: float = 0.0
    aux_loss_coef: float = 0.0
    document_end: int | None = None
    initial_loss_scale: int = 2**16
    loss_scale_window: int = 2000

    @classmethod
    def from_case(cls, path: Path) -> Self:
        """Reads a case.json, whose other keys only describe how the case was made."""
        case = json.loads(path.read_text())
        if "betas" in case:
            case["betas"] = tuple(case["betas"])
        return cls(**{key.name: case[key.name] for key in fields(cls) if key.name in case})

    def to_case(self) -> dict[str, object]:
        """The settings that differ from their defaults."""
        return {
            key.name: getattr(self, key.name)
            for key in fields(self)
            if getattr(self, key.name) != key.default
        }

    def learning_rate(self, step: int) -> float:
        """The rate at a step, counted from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        progress = (step - self.warmup_steps - 1) / (self.steps - self.warmup_steps)
        factors = {
            "none": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return self.lr * factors[self.decay]


@dataclass
class Margins:
    """How close routing came to a tie. None where there was never a choice to make."""

    min_topk_margin: float | None = None
    min_group_margin: float | None = None


@dataclass
class Run:
    """What a training run leaves behind."""

    loss: list[float] = field(default_factory=list)
    grad_norm: list[float] = field(default_factory=list)
    # Before clipping, under the checkpoint's tensor names.
    grads_step1: dict[str, Tensor] = field(default_factory=dict)
    margins: Margins = field(default_factory=Margins)


class _Float64Throughout(TorchFunctionMode):
    """Turns each request for float32 into one for float64.

    transformers casts to float32 inside norms, softmax, RoPE and the router even in a float64
    model. Widening those casts keeps its code, rather than a copy of it, as the reference.
    """

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        def widen(value: object) -> object:
            return torch.float64 if value is torch.float32 else value

        if func is Tensor.float:
            func = Tensor.double
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


def _smallest_margin(so_far: float | None, scores: Tensor, keep: int) -> float | None:
    """Folds in the smallest gap between the last score kept and the first one dropped."""
    if keep >= scores.shape[-1]:
        return so_far
    best = scores.topk(keep + 1).values
    margin = float((best[:, -2] - best[:, -1]).min())
    return margin if so_far is None else min(so_far, margin)


@dataclass
class _Routed:
    """What a router of DeepSeek's did in the latest forward."""

    counts: Tensor
    affinities: Tensor


@contextmanager
def _watch_routers(
    model: nn.Module, margins: Margins
) -> Iterator[dict[DeepseekV3TopkRouter, _Routed]]:
    """Updates `margins` at every router."""
    routed: dict[DeepseekV3TopkRouter, _Routed] = {}

    def observe(router: DeepseekV3TopkRouter, _: object, output: tuple[Tensor, ...]) -> None:
        logits, _weights, chosen = output
        counts = chosen.flatten().bincount(minlength=router.num_experts)
        routed[router] = _Routed(counts, logits.sigmoid())

        # The router does not return the scores it chose by, so they are worked out again.
        scores = logits.detach().sigmoid() + router.e_score_correction_bias
        groups = scores.unflatten(-1, (router.num_group, -1))
        group_scores = groups.topk(2).values.sum(-1)
        keep = router.topk_group or 1
        kept = groups.take_along_dim(group_scores.topk(keep).indices.unsqueeze(-1), dim=1)
        margins.min_group_margin = _smallest_margin(margins.min_group_margin, group_scores, keep)
        margins.min_topk_margin = _smallest_margin(
            margins.min_topk_margin, kept.flatten(1), chosen.shape[-1]
        )

    def observe_softmax(router: Qwen3MoeTopKRouter, _: object, output: tuple[Tensor, ...]) -> None:
        scores = output[0].detach().softmax(-1)
        margins.min_topk_margin = _smallest_margin(margins.min_topk_margin, scores, router.top_k)

    hooks = []
    for module in model.modules():
        if isinstance(module, DeepseekV3TopkRouter):
            hooks.append(module.register_forward_hook(observe))
        elif isinstance(module, Qwen3MoeTopKRouter):
            hooks.append(module.register_forward_hook(observe_softmax))
    try:
        yield routed
    finally:
        for hook in hooks:
            hook.remove()


def _sigmoid_aux_loss(routed: Collection[_Routed]) -> Tensor:
    """transformers has none for DeepSeek. This is Qwen3-MoE's, with each token's shares."""
    affinities = torch.cat([it.affinities for it in routed])
    shares = affinities / affinities.sum(-1, keepdim=True)
    counts = torch.stack([it.counts for it in routed]).sum(0)
    return len(counts) * (counts * shares.mean(0)).sum() / len(shares)


def checkpoint_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies tensors, splitting transformers' stacked experts into the ones checkpoints hold."""
    named = {}
    for name, tensor in tensors.items():
        prefix, _, leaf = name.rpartition(".")
        if not prefix.endswith(".experts"):
            named[name] = tensor
            continue
        for index, expert in enumerate(tensor):
            parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                named[f"{prefix}.{index}.{part}.weight"] = weight
    return {name: tensor.detach().clone() for name, tensor in named.items()}


def load_model(checkpoint: Path, dtype: torch.dtype) -> nn.Module:
    """Opens a Hugging Face folder for training in `dtype`, whatever it is stored as."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    model, report = loaded
    if getattr(model.config, "num_nextn_predict_layers", 0):
        predictor = f"model.layers.{model.config.num_hidden_layers}."
        unexpected = report["unexpected_keys"]
        report["unexpected_keys"] = [name for name in unexpected if not name.startswith(predictor)]
    # transformers would carry on with freshly drawn weights.
    if any(report.values()):
        raise ValueError(f"{checkpoint} does not match its config: {report}")
    if dtype is torch.float64:
        # The router's bias and the RoPE frequencies are float32 whatever was asked for.
        model.double()
        with _Float64Throughout():
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    trainable: nn.Module = model.train()
    return trainable


def batch(tokens: Tensor, settings: Settings, step: int) -> tuple[Tensor, Tensor]:
    """The inputs and targets of a step, counted from 1."""
    if len(tokens) <= settings.seq_len:
        raise ValueError(f"{len(tokens)} tokens do not fill a sequence of {settings.seq_len}")
    sequences = tokens.unfold(0, settings.seq_len + 1, settings.seq_len)
    rows = torch.arange((step - 1) * settings.global_batch, step * settings.global_batch)
    chosen = sequences[rows % len(sequences)]
    return chosen[:, :-1], chosen[:, 1:]


def _positions(inputs: Tensor, document_end: int | None) -> Tensor:
    """Where positions start again, transformers keeps attention within each document."""
    places = torch.arange(inputs.shape[1]).expand_as(inputs)
    if document_end is None:
        return places
    follows_an_end = inputs.roll(1, dims=1) == document_end
    return places - (places * follows_an_end).cummax(dim=1).values


def _loss(
    model: Any,  # noqa: ANN401
    tokens: Tensor,
    settings: Settings,
    step: int,
    routed: Collection[_Routed] = (),
) -> Tensor:
    inputs, targets = batch(tokens, settings, step)
    has_own_aux_loss = bool(settings.aux_loss_coef) and hasattr(model, "router_aux_loss_coef")
    with _Float64Throughout() if model.dtype is torch.float64 else nullcontext():
        output = model(
            input_ids=inputs,
            position_ids=_positions(inputs, settings.document_end),
            use_cache=False,
            **({"output_router_logits": True} if has_own_aux_loss else {}),
        )
        logits = output.logits.float()
    ignore_index = -1 if settings.ignore_id is None else settings.ignore_id
    loss = nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=ignore_index
    )
    if settings.aux_loss_coef:
        aux_loss = output.aux_loss if has_own_aux_loss else _sigmoid_aux_loss(routed)
        loss = loss + settings.aux_loss_coef * aux_loss
    return loss


def _adamw(model: nn.Module, settings: Settings) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(),
        betas=settings.betas,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )


def train(
    checkpoint: Path,
    tokens: Tensor,
    settings: Settings,
    dtype: torch.dtype,
    skipped: Collection[int] = (),
) -> Run:
    """Trains a checkpoint on a 1-D int64 token stream, in float32 or float64, on the CPU."""
    model = load_model(checkpoint, dtype)
    optimizer = _adamw(model, settings)
    run = Run()
    with _watch_routers(model, run.margins) as routed:
        for step in range(1, settings.steps + 1):
            loss = _loss(model, tokens, settings, step, routed.values())
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            if step == 1:
                run.grads_step1 = checkpoint_names(
                    {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
                )
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
            run.loss.append(loss.item())
            run.grad_norm.append(grad_norm.item())
            if step in skipped:
                continue
            optimizer.param_groups[0]["lr"] = settings.learning_rate(step)
            optimizer.step()
            for router, seen in routed.items():
                shortfall = seen.counts.to(dtype).mean() - seen.counts
                router.e_score_correction_bias.add_(settings.load_balance_rate * shortfall.sign())
    return run


@dataclass
class Scaling:
    """What PyTorch's GradScaler does to a run in fp16."""

    loss_scales: list[float] = field(default_factory=list)
    skipped_steps: list[int] = field(default_factory=list)
    # Whether some step would have gone the other way at a slightly different scale.
    is_near_an_edge: bool = False


def train_in_fp16(checkpoint: Path, tokens: Tensor, settings: Settings, margin: float) -> Scaling:
    """With fp32 master weights. `margin` is the factor that counts as slightly different."""
    master = load_model(checkpoint, torch.float32)
    optimizer = _adamw(master, settings)
    scaler = GradScaler(
        "cpu", init_scale=settings.initial_loss_scale, growth_interval=settings.loss_scale_window
    )
    scaling = Scaling()

    def gradients(step: int, factor: float) -> list[Tensor]:
        half = copy.deepcopy(master).half()
        # A GPU adds up the embedding's gradient in fp32. A CPU's sum in fp16 overflows on its way.
        embedding = half.get_submodule("model.embed_tokens").float()
        embedding.register_forward_hook(lambda _module, _inputs, rows: rows.half())
        loss = scaler.scale(factor * _loss(half, tokens, settings, step))
        return [grad.half().float() for grad in torch.autograd.grad(loss, list(half.parameters()))]

    def overflows(step: int, factor: float) -> bool:
        return not all(grad.isfinite().all() for grad in gradients(step, factor))

    for step in range(1, settings.steps + 1):
        scale = scaler.get_scale()
        scaling.loss_scales.append(scale)
        scaling.is_near_an_edge |= overflows(step, margin) != overflows(step, 1 / margin)
        for weight, grad in zip(master.parameters(), gradients(step, 1.0), strict=True):
            weight.grad = grad
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(master.parameters(), settings.clip_norm)
        optimizer.param_groups[0]["lr"] = settings.learning_rate(step)
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            scaling.skipped_steps.append(step)
    return scaling
