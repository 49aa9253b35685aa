"""Patches PyTorch, so that a listener hears of each forward and backward pass.

No hook is put on a module, since that would split a compiled graph.
"""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from . import graphs
from .patching import Function, wrap
from .watch import Watch


class Listener(Protocol):
    # Receives the dtype of each autocast that is made.
    autocasts: set[torch.dtype]

    def is_training(self) -> bool: ...

    def forward(
        self, entry: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None: ...

    def backward(self, output: Tensor, is_loss: bool) -> None: ...

    def watch(self) -> Watch | None: ...


def uncompiled(function: Function) -> Function:
    """Keeps dynamo out of it, without importing dynamo before it is called."""

    # It needs a plain function, and not a bound method.
    def call(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    disabled: Function = _disable_dynamo(call)
    return disabled


class Passes:
    def __init__(self, run: Listener) -> None:
        self._run = run
        self._forward = uncompiled(run.forward)
        self._backward = uncompiled(run.backward)
        self._plain_call = nn.Module.__call__
        self._watched_call = self._plain_call
        self._is_inside = False

    def install(self) -> None:
        wrap(nn.Module, "__call__", self._call_module)
        self._watched_call = nn.Module.__call__
        wrap(torch, "compile", self._compile)
        wrap(torch.autograd, "backward", self.around_backward)
        wrap(torch.autocast, "__init__", self._build_autocast)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Inner calls, and the compiler, find PyTorch as it was."""
        is_ours = nn.Module.__call__ is self._watched_call
        self._is_inside = True
        if is_ours:
            nn.Module.__call__ = self._plain_call  # type: ignore[method-assign]
        try:
            yield
        finally:
            self._is_inside = False
            if is_ours:
                nn.Module.__call__ = self._watched_call  # type: ignore[method-assign]

    def _enter(self, entry: object, call: Function, args: tuple[Any, ...], kwargs: Any) -> object:
        # Other threads load data, or run replicas of the model.
        if self._is_inside or threading.current_thread() is not threading.main_thread():
            return call(*args, **kwargs)
        watch = None
        if torch.is_grad_enabled() and self._run.is_training():
            self._forward(entry, args, kwargs)
            watch = self._run.watch()
        with self._inside():
            if watch is None or not isinstance(entry, nn.Module):
                with watch.looking_away() if watch else nullcontext():
                    return call(*args, **kwargs)
            with watch.watching():
                return watch.call(self._plain_call, entry, *args, **kwargs)

    def _call_module(
        self, original: Function, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return original(module, *args, **kwargs)
        return self._enter(module, functools.partial(original, module), args, kwargs)

    def _compile(self, original: Function, /, *args: object, **kwargs: object) -> object:
        """A compiled function may call the model where no patch can be, inside its graph."""
        compiled = original(*args, **kwargs)
        target = args[0] if args else kwargs.get("model")
        if target is None or isinstance(compiled, nn.Module) or not _is_users(target):
            return compiled

        @functools.wraps(compiled)
        def entry(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_dynamo_compiling():
                return compiled(*args, **kwargs)
            watch = self._run.watch()
            with watch.looking_away() if watch else nullcontext():
                return self._enter(entry, compiled, args, kwargs)

        return entry

    def around_backward(self, original: Function, /, *args: Any, **kwargs: Any) -> object:
        # Recomputation calls modules, and backward, from inside a backward pass.
        if not graphs.is_in_backward():
            outputs = args[0] if args else kwargs["tensors"]
            for output in [outputs] if isinstance(outputs, Tensor) else outputs:
                if isinstance(output, Tensor):
                    self._backward(output, output.numel() == 1)
        if self._is_inside:
            return original(*args, **kwargs)
        watch = self._run.watch()
        # A recomputed router must choose as it did before.
        with self._inside(), watch.watching() if watch else nullcontext():
            result = original(*args, **kwargs)
        if watch is not None:
            watch.after_backward()
        return result

    def _build_autocast(
        self, original: Function, autocast: Any, /, *args: object, **kwargs: object
    ) -> None:
        original(autocast, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and getattr(autocast, "_enabled", False):
            self._run.autocasts.add(autocast.fast_dtype)


def _is_users(function: object) -> bool:
    """PyTorch compiles functions of its own, which are no step's start."""
    return isinstance(getattr(function, "__self__", None), nn.Module) or not str(
        getattr(function, "__module__", "")
    ).startswith("torch.")
