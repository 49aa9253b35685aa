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
# For about a hundred tensors.
HEADER_ROOM = 16 << 10


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which must outlive it."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class _File:
    """Tensors go to disk as they come, and their header into room that is left before them."""

    def __init__(self, path: Path, room: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb")
        self._file.seek(HEADER_LENGTH.size + room)
        self._room = room
        self._entries: list[str] = []
        self._used = len("{}")
        self._end = 0

    def add(self, name: str, tensor: Tensor) -> bool:
        """Returns whether the header had room for it."""
        entry = _header_entry(name, tensor, self._end)
        if self._used + len(entry) + 1 > self._room:
            return False
        packed = tensor.detach().cpu().contiguous()
        self._file.write(memory_of(packed))
        self._entries.append(entry)
        self._used += len(entry) + 1
        self._end += tensor.nbytes
        return True

    def close(self) -> None:
        header = "{" + ",".join(self._entries) + "}"
        self._file.seek(0)
        self._file.write(HEADER_LENGTH.pack(self._room) + header.ljust(self._room).encode())
        self._file.close()


def _header_entry(name: str, tensor: Tensor, start: int) -> str:
    offsets = [start, start + tensor.nbytes]
    entry = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": [*tensor.shape], "data_offsets": offsets}
    return f"{json.dumps(name)}:{json.dumps(entry)}"


def _room_for(tensors: dict[str, Tensor]) -> int:
    """For their header, wherever each lies in the file. It keeps what follows aligned."""
    length = sum(len(_header_entry(name, it, 1 << 60)) + 1 for name, it in tensors.items())
    return (length // 8 + 2) * 8


def save(tensors: dict[str, Tensor], path: Path) -> None:
    file = _File(path, _room_for(tensors))
    for name, tensor in tensors.items():
        file.add(name, tensor)
    file.close()


class StepWriter:
    """One rank's tensors of one kind and step, in as many files as they take."""

    def __init__(self, out: Path, kind: str, step: int, rank: int) -> None:
        self._stem = out / kind / f"step-{step}.rank{rank}"
        self._file: _File | None = None
        self._parts: list[Path] = []

    def add(self, name: str, tensor: Tensor) -> None:
        if self._file is not None and self._file.add(name, tensor):
            return
        self.flush()
        self._parts.append(Path(f"{self._stem}.part{len(self._parts)}.safetensors"))
        self._file = _File(self._parts[-1], max(HEADER_ROOM, _room_for({name: tensor})))
        self._file.add(name, tensor)

    def flush(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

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
