"""Threads for reading and writing files, of which one core moves only a few gigabytes a second."""

import os
from collections.abc import Callable
from queue import Queue
from threading import Thread

# The threads and the queue each hold so many jobs, with their memory.
MOST_THREADS = 8
MOST_WAITING_JOBS = 8


class Workers:
    """An executor would refuse the last step's jobs, which may come as Python exits."""

    def __init__(self) -> None:
        self._waiting: Queue[Callable[[], None]] = Queue(MOST_WAITING_JOBS)
        self._threads: list[Thread] = []
        self._failure: Exception | None = None

    def start(self, job: Callable[[], None]) -> None:
        while len(self._threads) < min(MOST_THREADS, os.cpu_count() or 1):
            self._threads.append(Thread(target=self._work, daemon=True))
            self._threads[-1].start()
        self._waiting.put(job)

    def wait(self) -> None:
        """Until every job is done. Raises what kept one from being so."""
        self._waiting.join()
        if self._failure is not None:
            raise self._failure

    def _work(self) -> None:
        while True:
            try:
                self._waiting.get()()
            except Exception as failure:
                self._failure = failure
            finally:
                self._waiting.task_done()
