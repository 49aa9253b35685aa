"""What the check scripts share: writing a scenario, running parity, and reading its result."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA_KEYS = "seq_len global_batch ignore_id document_end"
TRAIN_KEYS = (
    "steps lr warmup_steps decay betas eps weight_decay clip_norm load_balance_rate "
    "aux_loss_coef initial_loss_scale loss_scale_window"
)

Table = Mapping[str, object]
Json = dict[str, Any]


def toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def write_scenario(path: Path, sections: Mapping[str, Table], pairs: Sequence[Table]) -> Path:
    tables = {**sections, "pair": pairs}
    path.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
    return path


def case_sections(case: Path) -> dict[str, Table]:
    """The model, data and settings of a fixture, or of a timing case, which has no weights."""
    settings = json.loads((case / "case.json").read_text())
    has_weights = any(case.glob("model*.safetensors"))

    def given(keys: str) -> Json:
        return {key: settings[key] for key in keys.split() if key in settings}

    return {
        "model": {"checkpoint": case} if has_weights else {"config": case / "config.json"},
        "data": {"tokens": case / "tokens.npy"} | given(DATA_KEYS),
        "train": given(TRAIN_KEYS),
    }


def run_parity(binary: str, out: Path, *arguments: object) -> list[Json]:
    """The pairs of a run in which every pair got a verdict. Anything else ends the script."""
    command = [binary, *map(str, arguments), "--no-skip", "--out", str(out)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise SystemExit(f"cannot start {binary}: {error.strerror}") from None
    if run.returncode not in (0, 1):
        raise SystemExit(f"{run.stdout}{run.stderr}parity exited with {run.returncode}")
    return read_pairs(out)


def read_pairs(out: Path) -> list[Json]:
    result = json.loads((out / "result.json").read_text())
    pairs: list[Json] = result["pairs"]
    if not pairs or not result["complete"]:
        raise SystemExit(f"{out} holds no finished run")
    return pairs


def findings(pair: Json) -> list[str]:
    """All but a missing golden: `baseline = "golden"` is how the scripts train a lone arm."""
    return [f"{it['check']}: {it['message']}" for it in pair["findings"] if it["check"] != "golden"]


def bit_differences(one: Json, other: Json) -> list[str]:
    """What two arms do not share to the bit. What is absent counts as different."""
    keys = ["loss", "grad_norm", "final_weights_digest"]
    return [f"{key} differs" for key in keys if not one[key] or repr(one[key]) != repr(other[key])]
