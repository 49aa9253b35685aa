"""What is seen inside a step: activations, routers, the loss's parts and collectives."""

import pytest
import safetensors.torch
import torch
from conftest import ROOT
from parity_torch import parts, vectors
from parity_torch.batches import Batch
from parity_torch.gradient_norms import exported_names
from parity_torch.reports import RankReport, StepReport
from parity_torch.routers import Pins
from parity_torch.samples import MOST_TOKENS
from parity_torch.tensor_files import SAMPLES, StepReader
from parity_torch.watch import Watch
from parity_torch.workers import Workers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

TOKENS = torch.randint(50, (6, 40), generator=torch.Generator().manual_seed(0))


class Routed(nn.Module):
    def __init__(self, nudge=0.0, choose=lambda scores: scores.topk(2).indices):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 200)
        self.router = nn.Linear(200, 4)
        self.head = nn.Linear(200, 50)
        self.nudge = nudge * torch.arange(4)
        self.choose = choose
        self.choices = []

    def route(self, x):
        scores = self.router(x) + self.nudge
        choices = self.choose(scores)
        self.choices.append(choices.sort().values)
        return x * scores.gather(-1, choices).sum(-1, keepdim=True)

    def forward(self, tokens):
        return self.head(checkpoint(self.route, self.embed(tokens), use_reentrant=False))


def watched(folder, model, batches, pins=None):
    names = {id(module): name for name, module in model.named_modules()}
    step = StepReport(1)
    watch = Watch(names, RankReport(is_attached=True), step, True, pins)
    for tokens in batches:
        watch.start_batch(Batch().add_call([tokens], {}))
        with watch.watching():
            logits = model(tokens).flatten(0, 1)
            loss = F.cross_entropy(logits, tokens.flatten(), ignore_index=0) + 0.25
            watch.before_backward(loss, 1.0)
            loss.backward()
    watch.samples.save(folder, 1, 0)
    tables = safetensors.torch.load_file(next((folder / SAMPLES).iterdir()))
    return step, {name.split("|", 2)[2]: table for name, table in tables.items()}


def test_any_split_of_a_batch_samples_the_same_tokens_and_leaves_torch_as_it_was(tmp_path):
    plain = nn.Module.__call__, torch.topk, torch.Tensor.topk
    _, whole = watched(tmp_path / "whole", Routed(), [TOKENS])
    _, split = watched(tmp_path / "split", Routed(), TOKENS.flip(0).chunk(3))
    assert len(whole["output|200|0|embed"]) == MOST_TOKENS
    for site in ("output|200|0|embed", "output|50|0|head", "loss|1|0|"):
        torch.testing.assert_close(split[site], whole[site])
    assert plain == (nn.Module.__call__, torch.topk, torch.Tensor.topk)


CHOOSERS = {
    "topk": lambda scores: scores.topk(2).indices,
    "sort": lambda scores: torch.sort(scores, descending=True).indices[..., :2],
    "argsort": lambda scores: scores.argsort(-1, descending=True)[..., :2],
    "max": lambda scores: scores.max(-1, keepdim=True).indices,
    "argmax": lambda scores: scores.argmax(-1)[..., None],
}


@pytest.mark.parametrize(
    "ways", ["topk topk", "sort topk", "topk argsort", "argsort sort", "max argmax", "argmax max"]
)
def test_a_shadow_takes_the_leaders_experts_in_forward_and_when_it_recomputes(tmp_path, ways):
    one, other = map(CHOOSERS.get, ways.split())
    leader, shadow = Routed(0.0, one), Routed(0.03, other)
    watched(tmp_path, leader, [TOKENS])
    pins = Pins(StepReader(Workers(), tmp_path, SAMPLES, 1))
    step, _ = watched(tmp_path / "shadow", shadow, TOKENS.chunk(2), pins)
    assert torch.equal(torch.cat(shadow.choices[0::2]), leader.choices[0])
    assert torch.equal(torch.cat(shadow.choices[1::2]), leader.choices[0])
    (flips,) = step.flips.values()
    assert flips.tokens > 0
    assert 0 < flips.margin < 0.1


def test_a_choice_that_the_shadow_has_masked_is_no_near_tie(tmp_path):
    def keeping_the_best(scores):
        is_masked = scores < scores.amax(-1, keepdim=True)
        # These tokens' own second choice is masked too, which must not hide the last one's.
        is_masked[-1, -1] = scores[-1, -1] == scores[-1, -1].sort().values[-2]
        return scores.masked_fill(is_masked, -torch.inf).topk(2).indices

    watched(tmp_path, Routed(), [TOKENS])
    pins = Pins(StepReader(Workers(), tmp_path, SAMPLES, 1))
    step, _ = watched(tmp_path / "shadow", Routed(choose=keeping_the_best), [TOKENS], pins)
    assert [flips.margin for flips in step.flips.values()] == [torch.inf]


def test_a_router_is_seen_once_under_a_torch_function_mode(tmp_path):
    with torch.device("cpu"):
        _, sites = watched(tmp_path, Routed(), [TOKENS])
    assert [site for site in sites if site.startswith("scores")] == ["scores|4|0|"]


def test_scores_of_other_tokens_are_not_pinned(tmp_path):
    watched(tmp_path, Routed(), [TOKENS])
    shadow = Routed()
    shadow.embed.register_forward_hook(lambda _, args, output: output.flip(0))
    pins = Pins(StepReader(Workers(), tmp_path, SAMPLES, 1))
    step, _ = watched(tmp_path / "shadow", shadow, [TOKENS], pins)
    assert [flips.tokens for flips in step.flips.values()] == [0]


def test_equal_rows_are_pinned_unless_their_choices_differ(tmp_path):
    twice = TOKENS.repeat(2, 1)
    leader, shadow = Routed(), Routed(0.03)
    watched(tmp_path, leader, [twice])
    watched(tmp_path / "shadow", shadow, [twice], Pins(StepReader(Workers(), tmp_path, SAMPLES, 1)))
    assert torch.equal(shadow.choices[0], leader.choices[0])

    # As when one prompt comes with two images.
    others = torch.randn(len(twice), 1, 200, generator=torch.Generator().manual_seed(0))
    for model in (leader, shadow):
        model.embed.register_forward_hook(lambda _, args, output: output + others)
    watched(tmp_path / "other", leader, [twice])
    pins = Pins(StepReader(Workers(), tmp_path / "other", SAMPLES, 1))
    step, _ = watched(tmp_path / "unpinned", shadow, [twice], pins)
    assert [flips.tokens for flips in step.flips.values()] == [0]


class Patches(nn.Module):
    def __init__(self, nudge=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(8, 4)
        self.nudge = nudge * torch.arange(4)

    def forward(self, images):
        scores = self.router(images.reshape(-1, 8)) + self.nudge
        self.choices = scores.topk(1).indices
        return scores.gather(1, self.choices).view(len(images), -1)


def classified(folder, model, pins=None):
    images = torch.randn(6, 20, 8, generator=torch.Generator().manual_seed(0))
    step = StepReport(1)
    watch = Watch({id(model): ""}, RankReport(is_attached=True), step, True, pins)
    watch.start_batch(Batch().add_call([images], {}))
    with watch.watching():
        loss = F.cross_entropy(model(images), torch.arange(6, dtype=torch.uint8))
        watch.before_backward(loss, 1.0)
        loss.backward()
    watch.samples.save(folder, 1, 0)
    return step


def test_an_images_patches_are_pinned_and_its_label_may_be_a_byte(tmp_path):
    leader, shadow = Patches(), Patches(0.05)
    classified(tmp_path, leader)
    pins = Pins(StepReader(Workers(), tmp_path, SAMPLES, 1))
    step = classified(tmp_path / "shadow", shadow, pins)
    assert torch.equal(shadow.choices, leader.choices)
    assert sum(flips.tokens for flips in step.flips.values()) > 0
    assert [microbatch.targets for microbatch in step.microbatches] == [6]


class Coarse(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(50, 4, dtype=torch.bfloat16))

    def forward(self, tokens):
        logits = F.one_hot(tokens, 50).bfloat16() @ self.router
        best = logits.sigmoid().float().topk(1).values
        return (logits - logits.amax()).exp() * best * tokens[..., None].bfloat16().cos()


def test_a_router_a_cosine_and_a_softmax_that_is_written_out_show_their_dtypes():
    model, report = Coarse(), RankReport(is_attached=True)
    watch = Watch({id(model): "block"}, report, StepReport(1), False, None)
    watch.start_batch(Batch().add_call([TOKENS], {}))
    with watch.watching():
        watch.before_backward(model(TOKENS).sum(), 1.0)
    ops = "router's logits", "router's sigmoid", "softmax", "cosine"
    assert report.op_dtypes == {(op, "block", "bfloat16") for op in ops}


def test_a_gradient_keeps_its_norm_through_export_unless_it_is_cut_up():
    a, b, fused = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    zero = torch.zeros(4, 4)
    own = {"a": a, "b": b, "fused": fused, "zero": zero}
    exported = {"a": a, "B": b.flip(0), "up": fused[:2], "gate": fused[2:], "Z": zero}
    assert exported_names(own, exported) == {"a": "a", "b": "B"}


def test_a_loss_is_taken_apart_into_its_targets_and_its_other_terms(tmp_path):
    step, _ = watched(tmp_path, Routed(), [TOKENS])
    (microbatch,) = step.microbatches
    assert microbatch.targets == TOKENS.count_nonzero()
    assert microbatch.weights == pytest.approx(1)
    assert microbatch.loss - microbatch.cross_entropy == pytest.approx(0.25, abs=1e-5)


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_a_gradient_that_backward_is_given_and_one_that_is_changed_after_it_are_seen(factor):
    model, step = Routed(), StepReport(1)
    watch = Watch({}, RankReport(is_attached=True), step, False, None)
    loss = F.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten())
    watch.before_backward(loss, 1.0)
    loss.backward(torch.tensor(0.25))
    watch.after_backward()
    for weight in model.parameters():
        weight.grad.data *= factor
    watch.before_reading()
    assert step.microbatches[0].loss == pytest.approx(step.microbatches[0].cross_entropy)
    assert step.changes_gradients == (factor != 1)


def test_a_part_is_missing_only_if_the_others_make_up_the_gradient():
    a, b, c, other = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    by_rank = [{1: a, 2: b}, {1: c}]
    assert parts.missing((a + b + c) / 2, by_rank) == []
    assert parts.missing(b + c, by_rank) == [(0, 1)]
    assert parts.missing(b + c + other / 4, by_rank) == []
    assert parts.missing(a, [{1: a}, {1: a.clone()}]) == []


def test_a_gaps_slope_and_its_worst_row_are_relative_to_the_reference():
    reference = torch.ones(8, 16)
    gap = torch.zeros(8, 16).index_fill(0, torch.tensor(3), -0.5)
    assert vectors.slope(gap, reference) == -0.5 / 8
    assert vectors.worst_row(gap, reference) == 0.5


DECODER = "decoder_train.py --precision bf16 --experts"
FSDP2 = f"torchrun --nproc-per-node 2 {DECODER} --parallel fsdp2"


def test_experts_in_bf16_are_pinned_and_judged_again_from_their_records(folder):
    required = "--require", "routing,activations,collectives"
    pair = folder.compare(0, f"python {DECODER}", FSDP2, *required, "--steps", "2", "--records")
    assert pair["coverage"]["gradients"]["sensitivity"] < 0.3
    calls = {(it["phase"], it["kind"]): it["count"] for it in pair["candidate"]["collectives"]}
    assert calls["backward", "all_gather"] == 3
    assert calls["backward", "reduce_scatter"] == 4
    assert folder.parity(0, "judge") == pair


LATE_WAIT = """
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
logged = None
for _ in range(9):
    outputs = model(torch.ones(2, 16))
    if logged is not None:
        logged.wait()
    outputs.square().sum().backward()
    optimizer.step()
    logged = dist.all_reduce(outputs.detach().clone(), async_op=True)
"""


def test_a_handle_that_is_waited_for_in_the_next_step_is_no_finding(folder):
    folder.write("late.py", LATE_WAIT)
    folder.write("prompt.py", LATE_WAIT + "    logged.wait()\n")
    launcher = "torchrun --nproc-per-node 2"
    pair = folder.compare(0, f"{launcher} prompt.py", f"{launcher} late.py", "--steps", "2")
    assert pair["checks"]["collectives"] == "passed"


LONG = """
model.preset = "llama-tiny"
data = { seq_len = 16, global_batch = 4 }
train = { steps = 12, lr = 1e-3 }
trainer.planted.command = ["torchrun", "--nproc-per-node=2", "planted_trainer.py"]

[[pair]]
baseline = "single"
precision = "fp32"
candidate = { trainer = "planted", layout = "fsdp2", env = { BUG = "step-9-halved" } }
"""


def test_the_recorder_gives_its_calls_its_rates_and_each_norm_between_its_probes(folder):
    folder.env["PYTHONPATH"] = str(ROOT / "scenarios/pytorch")
    folder.write("parity.toml", LONG)
    pair = folder.parity(1, "run", "--device", "cpu")
    assert pair["checks"]["collectives"] == "passed"
    assert pair["candidate"]["observed"]["steps"][0]["rates"] == [1e-3]
    message = pair["findings"][0]["message"]
    assert "step 9 the gradient of model.layers.1.self_attn.o_proj.weight has 0.500" in message


DECLARED = """
train.steps = 1
trainer.mine.attach = true
trainer.mine.command = ["torchrun", "--nproc-per-node", "2", "decoder_train.py", "--parallel=fsdp2"]

[[pair]]
trainer = "mine"
baseline = "fsdp2"
candidate = { layout = "fsdp2", args = ["--bug", "no-regather"] }
"""


def test_a_declared_layout_names_a_missing_all_gather_where_every_bit_is_equal(folder):
    folder.write("parity.toml", DECLARED)
    pair = folder.parity(1, "run")
    (finding,) = pair["findings"]
    assert "backward all-gathers are missing" in finding["message"]
    assert "the candidate's rank 0" in finding["message"]
