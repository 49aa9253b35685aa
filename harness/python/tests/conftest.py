import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT / "harness/python"))


class Folder:
    """A user's folder, with the training scripts in it."""

    def __init__(self, path):
        self.path = path
        self.binary = Path(os.environ.get("PARITY", ROOT / "target/debug/parity")).resolve()
        self.env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        for script in (ROOT / "fixtures/compare").glob("*.py"):
            shutil.copy(script, path)

    def write(self, name, text):
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(text)

    def run(self, *words):
        return subprocess.run(words, cwd=self.path, env=self.env, capture_output=True, text=True)

    def parity(self, code, *words):
        """The first pair of a command that exits with `code`."""
        run = self.run(self.binary, *words, "--json")
        assert run.stdout, run.stderr
        pair = json.loads(run.stdout)["pairs"][0]
        assert run.returncode == code, (pair["reason"], pair["findings"], pair["notes"])
        return pair

    def compare(self, code, *words):
        return self.parity(code, "compare", *words)

    def outputs(self):
        """What each run of a command has printed, in order."""
        logs = self.path.glob("parity-out/trainers/*/*/output.log")
        return [log.read_text() for log in sorted(logs, key=lambda log: log.stat().st_mtime)]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
