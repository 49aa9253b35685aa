"""Python runs this at start-up, because `parity` puts its folder first in PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def attach() -> None:
    # A launcher may be an older Python than the one that trains.
    if sys.version_info >= (3, 10):
        from parity_torch.attach import start

        start(HERE)


def run_the_users_own() -> None:
    """Runs the `sitecustomize` that this one hides, and leaves it under that name."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


attach()
run_the_users_own()
