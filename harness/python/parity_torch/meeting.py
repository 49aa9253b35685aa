"""Ranks exchange their reports through files, which leaves the run's own collectives alone."""

import pickle
import time
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.005


def post(folder: Path, topic: str, rank: int, message: object) -> None:
    partial = folder / f".{topic}-{rank}"
    partial.write_bytes(pickle.dumps(message))
    partial.replace(folder / f"{topic}-{rank}")


def collect(folder: Path, topic: str, ranks: range, seconds: float) -> list[Any]:
    """What each of these ranks has posted. Raises TimeoutError if one has not within `seconds`."""
    deadline = time.monotonic() + seconds
    messages = []
    for rank in ranks:
        path = folder / f"{topic}-{rank}"
        # Listing the folder makes a network file system look again.
        while path not in folder.iterdir():
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} did not get as far as the others")
            time.sleep(POLL_SECONDS)
        messages.append(pickle.loads(path.read_bytes()))
    return messages
