"""What attaching does to a script, and what it says when it cannot work."""

import pytest

TRAIN = "python train.py"
HABITS = "python habits.py"
TWO_RANKS = "torchrun --nproc-per-node 2 habits.py"


def test_recording_changes_no_bit_and_equal_runs_are_run_once_each(folder):
    command = f"{TRAIN} --precision fp16 --optimizer muon"
    plain = folder.run(*command.split(), "--steps", "6").stdout.splitlines()
    pair = folder.compare(0, command, command)
    assert pair["verdict"] == "bitwise"
    assert pair["coverage"]["update"]["steps"] == 6
    # The last step's line would come after the stop.
    assert [output.splitlines() for output in folder.outputs()] == [plain[:5]] * 2


def test_the_users_path_and_sitecustomize_are_kept_and_the_script_cleans_up(folder):
    folder.write("mine/sitecustomize.py", "import helper\nprint(helper.WORD)")
    folder.write("mine/helper.py", "WORD = 'my own start-up'")
    pair = folder.compare(0, f"PYTHONPATH=mine {HABITS}", HABITS, "--steps", "2")
    assert pair["candidate"]["steps"] == [1, 2]
    assert folder.outputs()[0].splitlines() == ["my own start-up", "step 1", "cleaned up"]


def test_it_needs_no_package_but_torch(folder):
    for package in ("numpy", "safetensors"):
        folder.write(f"bare/{package}.py", f"raise ModuleNotFoundError('no {package}')")
    command = f"PYTHONPATH=bare {HABITS}"
    assert folder.compare(0, command, f"{command} accumulate")["verdict"] == "close"


def test_a_compiled_graph_stays_whole_and_what_ran_is_recorded(folder):
    # The script asks for `fullgraph`, so a break would end it.
    folder.env["TORCH_LOGS"] = "recompiles"
    options = "--precision bf16 --compile aot_eager --accumulation 2"
    pair = folder.compare(0, f"{TRAIN} {options}", TRAIN, "--steps", "3")
    assert not any("Recompiling" in output for output in folder.outputs())
    observed = pair["baseline"]["observed"]
    assert observed["wrappers"] == ["torch.compile"]
    assert observed["dtypes"]["compute"] == ["bfloat16", "float32"]
    assert observed["steps"][1] == {"step": 2, "rates": [pytest.approx(9.8e-4)], "tokens": 192}


NO_BACKWARD = """
import torch
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters())
while True:
    (model.weight.grad,) = torch.autograd.grad(model(torch.ones(1)), model.weight)
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("print('no torch here')", "never imports torch"),
        ("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1)).backward()", "never takes a step"),
        (NO_BACKWARD, "never calls `backward`"),
        ("import torch\nraise ValueError('a bad flag')", "ValueError: a bad flag"),
    ],
)
def test_a_script_that_does_not_train_is_an_error(folder, script, words):
    folder.write("odd.py", script)
    assert words in folder.compare(3, "python odd.py", HABITS)["reason"]


def test_a_failure_shows_the_output_of_the_rank_that_failed_first(folder):
    reason = folder.compare(3, f"{TWO_RANKS} fail", HABITS)["reason"]
    assert "rank 1's output" in reason
    assert "rank 1 has had enough" in reason


def test_processes_that_train_apart_are_refused(folder):
    reason = folder.compare(3, f"{TWO_RANKS} no-group", HABITS)["reason"]
    assert "not ranks of one process group" in reason


def test_a_script_that_does_not_repeat_itself_is_an_error(folder):
    reason = folder.compare(3, f"{HABITS} unseeded", f"{HABITS} unseeded")["reason"]
    assert "does not repeat itself" in reason


def test_a_script_that_ends_early_is_told_how_far_it_got(folder):
    assert "`--steps 8`" in folder.compare(3, HABITS, HABITS, "--steps", "9")["reason"]
