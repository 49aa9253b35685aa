"""A record folder's safetensors files. The `safetensors` package may not be installed."""

import ctypes
import json
import math
import struct
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .workers import Workers

GRADIENTS = "grads"
WEIGHTS = "weights"
UPDATED = "updated"
SAMPLES = "samples"
ROUTING = "routing"
# In a record folder: the same tensors as the trainer has them, where it exports them otherwise.
OWN_FORM = "own-form"

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_LENGTH = struct.Struct("<Q")
ALIGNMENT = 8
# A file is full at this size.
FILE_BYTES = 16 << 20
# What one thread reads at a time.
PIECE_BYTES = 2 << 20
# PyTorch keeps pinned memory for good, so the largest tensors get none.
MOST_PINNED_BYTES = 256 << 20


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which must outlive it."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _buffer(size: int) -> Tensor:
    """Bytes on the CPU. A GPU copies to and from pinned ones several times as fast."""
    is_pinned = torch.cuda.is_initialized() and size <= MOST_PINNED_BYTES
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def save(tensors: dict[str, Tensor], path: Path) -> None:
    entries = {}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end + tensor.nbytes]
        dtype = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": [*tensor.shape], "data_offsets": offsets}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % ALIGNMENT)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(HEADER_LENGTH.pack(len(header)) + header)
        for tensor in tensors.values():
            packed = tensor.detach().cpu().contiguous()
            file.write(memory_of(packed))


class StepWriter:
    """One rank's tensors of one kind and step, in as many files as they take."""

    def __init__(self, workers: Workers, out: Path, kind: str, step: int, rank: int) -> None:
        self._workers = workers
        self._stem = out / kind / f"step-{step}.rank{rank}"
        self._unsaved: dict[str, Tensor] = {}
        self._unsaved_bytes = 0
        self._parts: list[Path] = []

    def add(self, name: str, tensor: Tensor) -> None:
        copy = _buffer(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        self._unsaved[name] = copy.copy_(tensor.detach())
        self._unsaved_bytes += tensor.nbytes
        if self._unsaved_bytes >= FILE_BYTES:
            self._workers.start(partial(save, *self._next_file()))

    def flush(self) -> None:
        """The workers may still have earlier files to write."""
        if self._unsaved:
            save(*self._next_file())

    def _next_file(self) -> tuple[dict[str, Tensor], Path]:
        tensors = self._unsaved
        self._unsaved = {}
        self._unsaved_bytes = 0
        self._parts.append(Path(f"{self._stem}.part{len(self._parts)}.safetensors"))
        return tensors, self._parts[-1]

    def mark(self) -> int:
        """A point that `rewind` can go back to."""
        self.flush()
        return len(self._parts)

    def rewind(self, mark: int) -> None:
        self.flush()
        self._workers.wait()
        for part in self._parts[mark:]:
            part.unlink()
        del self._parts[mark:]


class _Entry(NamedTuple):
    path: Path
    start: int
    dtype: torch.dtype
    shape: list[int]


class StepReader:
    """All ranks' tensors of one kind and step. Each is read when it is asked for."""

    def __init__(self, workers: Workers, folder: Path, kind: str, step: int) -> None:
        self._workers = workers
        self._memory = _buffer(0)
        self._entries: dict[str, _Entry] = {}
        for path in sorted((folder / kind).glob(f"step-{step}.*")):
            with path.open("rb") as file:
                (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start = HEADER_LENGTH.size + length + entry["data_offsets"][0]
                self._entries[name] = _Entry(path, start, DTYPES[entry["dtype"]], entry["shape"])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        return list(self._entries)

    def get(self, name: str) -> Tensor | None:
        """The next call writes over it. New memory for each would cost more than reading does."""
        if name not in self._entries:
            return None
        path, start, dtype, shape = self._entries[name]
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._memory):
            self._memory = _buffer(size)
        tensor = self._memory[:size].view(dtype).view(shape)
        memory = memory_of(tensor)
        for at in range(PIECE_BYTES, size, PIECE_BYTES):
            self._workers.start(partial(_read, path, start + at, memory[at : at + PIECE_BYTES]))
        _read(path, start, memory[:PIECE_BYTES])
        self._workers.wait()
        return tensor


def _read(path: Path, start: int, memory: memoryview) -> None:
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(memory) != len(memory):
            raise EOFError(f"{path} ends inside a tensor")
