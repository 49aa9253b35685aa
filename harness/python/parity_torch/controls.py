"""Takes chance out of a run, in the same way whatever its layout."""

import os
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data

from .orders import Controls
from .patching import Function, when_imported, wrap

SEED = 0
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
ALPHA_DROPOUTS = ("alpha_dropout", "feature_alpha_dropout")
# Rates that modules hand to kernels of their own, or draw against themselves.
DROP_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(prob|path|rate)")
# Of `dropout_p`, in scaled_dot_product_attention.
ATTENTION_RATE_POSITION = 4


def apply(controls: Controls) -> None:
    """Call this before the script has used torch."""
    if controls.seed:
        random.seed(SEED)
        torch.manual_seed(SEED)
        when_imported("numpy.random", lambda module: module.seed(SEED))
    if controls.deterministic:
        _fix_kernels()
    if controls.no_dropout:
        _remove_dropout()
    if controls.no_shuffle:
        _remove_shuffling()


def _fix_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1")
    os.environ.setdefault("FLASH_ATTENTION_DETERMINISTIC", "1")
    # With a mere warning, attention's backward would keep its atomics.
    torch.set_deterministic_debug_mode("error")
    # It would put NaN in the padding of flat buffers, which frameworks take norms over.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _no_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Has the signature of the originals, so that TorchScript can compile it."""
    return input


def _attend(original: Function, *args: object, **kwargs: object) -> object:
    if len(args) > ATTENTION_RATE_POSITION:
        args = (*args[:ATTENTION_RATE_POSITION], 0.0, *args[ATTENTION_RATE_POSITION + 1 :])
    kwargs.pop("dropout_p", None)
    return original(*args, **kwargs)


def _remove_dropout() -> None:
    for name in DROPOUTS + ALPHA_DROPOUTS:
        setattr(nn.functional, name, _no_dropout)
    wrap(nn.functional, "scaled_dot_product_attention", _attend)


def zero_drop_rates(modules: Iterable[nn.Module]) -> set[float]:
    """Returns the rates that those in training had."""
    rates = set()
    for module in modules:
        for name, value in list(vars(module).items()):
            is_rate = DROP_RATE.search(name) or (name == "p" and "Drop" in type(module).__name__)
            if isinstance(value, float) and 0 < value < 1 and is_rate:
                rates.update([value] if module.training else [])
                setattr(module, name, 0.0)
    return rates


def _remove_shuffling() -> None:
    """The dataset's own order is the only one that every sampler can give."""

    def in_order(_: Function, sampler: data.RandomSampler) -> Iterator[int]:
        count = len(sampler.data_source)
        return (index % count for index in range(sampler.num_samples))

    def dealt_in_order(original: Function, sampler: data.DistributedSampler[Any]) -> object:
        sampler.shuffle = False
        return original(sampler)

    wrap(data.RandomSampler, "__iter__", in_order)
    wrap(data.SubsetRandomSampler, "__iter__", lambda _, sampler: iter(sampler.indices))
    wrap(data.DistributedSampler, "__iter__", dealt_in_order)
