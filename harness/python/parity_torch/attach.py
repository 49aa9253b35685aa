"""Starts in every Python process of a command, and waits for it to import torch."""

import atexit
import json
import os
import time
from pathlib import Path
from types import ModuleType

from .orders import Orders
from .patching import when_imported

RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def start(site: str) -> None:
    """`site` holds the orders, so that a launcher need pass on no variable but PYTHONPATH."""
    raw = json.loads(Path(site, "orders.json").read_text(encoding="utf-8"))
    signs = Path(raw["signs"])
    if not signs.is_dir():
        # The run is over, and this process has outlived it.
        return
    (signs / "python").touch()
    _separate_output(Path(raw["output"]), signs)

    def hook(_: ModuleType) -> None:
        from . import controls, hooks
        from .run import AttachedRun

        (signs / "torch").touch()
        orders = Orders.from_json(raw)
        controls.apply(orders.controls)
        hooks.install(AttachedRun(orders, raw["steps"], Path(raw["out"]), signs))

    when_imported("torch", hook)


def _separate_output(shared: Path, signs: Path) -> None:
    """Gives a rank a log of its own, and notes when it ends, so that the first to fail is known."""
    rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "")
    if not rank.isdecimal():
        return
    # Output that the command itself sends elsewhere stays there.
    streams = [stream for stream in (1, 2) if _goes_to(stream, shared)]
    if not streams:
        return
    with shared.with_name(f"rank-{rank}.log").open("ab") as own:
        for stream in streams:
            os.dup2(own.fileno(), stream)
    process = os.getpid()

    @atexit.register
    def note_end() -> None:
        if os.getpid() == process and signs.is_dir():
            (signs / f"ended-{rank}").write_text(str(time.time_ns()))


def _goes_to(stream: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream), file.stat())
    except OSError:
        return False
