"""A record folder's safetensors files. The `safetensors` package may not be installed."""

import ctypes
import json
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

GRADIENTS = "grads"
WEIGHTS = "weights"
UPDATED = "updated"

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_LENGTH = struct.Struct("<Q")
# Tensors wait in memory until a file of this size can be written.
PART_BYTES = 256 << 20


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which must outlive it."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def save(tensors: dict[str, Tensor], path: Path) -> None:
    # Wider types come first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header = {}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end + tensor.nbytes]
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        end = offsets[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(HEADER_LENGTH.pack(len(text)) + text)
        for _, tensor in ordered:
            packed = tensor.detach().cpu().contiguous()
            file.write(memory_of(packed))


class StepWriter:
    """One rank's tensors of one kind and step, in as many files as they take."""

    def __init__(self, out: Path, kind: str, step: int, rank: int) -> None:
        self._stem = out / kind / f"step-{step}.rank{rank}"
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._parts: list[Path] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self._waiting[name] = tensor.detach().to("cpu", copy=True)
        self._waiting_bytes += tensor.nbytes
        if self._waiting_bytes >= PART_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._parts.append(Path(f"{self._stem}.part{len(self._parts)}.safetensors"))
            save(self._waiting, self._parts[-1])
        self._waiting = {}
        self._waiting_bytes = 0

    def mark(self) -> int:
        """A point that `rewind` can go back to."""
        self.flush()
        return len(self._parts)

    def rewind(self, mark: int) -> None:
        self.flush()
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

    def __init__(self, folder: Path, kind: str, step: int) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in sorted((folder / kind).glob(f"step-{step}.*")):
            with path.open("rb") as file:
                (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start = HEADER_LENGTH.size + length + entry["data_offsets"][0]
                self._entries[name] = _Entry(path, start, DTYPES[entry["dtype"]], entry["shape"])

    def get(self, name: str) -> Tensor | None:
        if name not in self._entries:
            return None
        entry = self._entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            if file.readinto(memory_of(tensor)) != tensor.nbytes:
                raise EOFError(f"{entry.path} ends inside {name}")
        return tensor
