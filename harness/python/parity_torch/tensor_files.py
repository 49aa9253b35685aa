"""A record folder's safetensors files. The `safetensors` package may not be installed."""

import ctypes
import json
import math
import os
import struct
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import NamedTuple

import torch
from torch import Tensor

GRADIENTS = "grads"
WEIGHTS = "weights"
UPDATED = "updated"

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_LENGTH = struct.Struct("<Q")
ALIGNMENT = 8
# A file is full at this size. The threads and the queue each hold so many files in memory.
FILE_BYTES = 16 << 20
MOST_THREADS = 8
MOST_WAITING_FILES = 8


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which must outlive it."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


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


class Spool:
    """Saves files on other threads, while the run goes on.

    An executor would refuse the last step's files, which may come as Python exits.
    """

    def __init__(self) -> None:
        self._waiting: Queue[tuple[dict[str, Tensor], Path]] = Queue(MOST_WAITING_FILES)
        self._threads: list[Thread] = []
        self._failure: Exception | None = None

    def save(self, tensors: dict[str, Tensor], path: Path) -> None:
        """Nothing may change these tensors afterwards."""
        while len(self._threads) < min(MOST_THREADS, os.cpu_count() or 1):
            self._threads.append(Thread(target=self._work, daemon=True))
            self._threads[-1].start()
        self._waiting.put((tensors, path))

    def wait(self) -> None:
        """Until every file is written. Raises what kept one from being so."""
        self._waiting.join()
        if self._failure is not None:
            raise self._failure

    def _work(self) -> None:
        while True:
            try:
                save(*self._waiting.get())
            except Exception as failure:
                self._failure = failure
            finally:
                self._waiting.task_done()


class StepWriter:
    """One rank's tensors of one kind and step, in as many files as they take."""

    def __init__(self, spool: Spool, out: Path, kind: str, step: int, rank: int) -> None:
        self._spool = spool
        self._stem = out / kind / f"step-{step}.rank{rank}"
        self._unsaved: dict[str, Tensor] = {}
        self._unsaved_bytes = 0
        self._parts: list[Path] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self._unsaved[name] = tensor.detach().to("cpu", copy=True)
        self._unsaved_bytes += tensor.nbytes
        if self._unsaved_bytes >= FILE_BYTES:
            self._spool.save(*self._next_file())

    def flush(self) -> None:
        """The spool may still have earlier files to write."""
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
        self._spool.wait()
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
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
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

    def get(self, name: str) -> Tensor | None:
        """The next call writes over it. New memory for each would cost more than reading does."""
        if name not in self._entries:
            return None
        path, start, dtype, shape = self._entries[name]
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._memory):
            self._memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        tensor = self._memory[:size].view(dtype).view(shape)
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(memory_of(tensor)) != size:
                raise EOFError(f"{path} ends inside {name}")
        return tensor
