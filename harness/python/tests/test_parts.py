"""The parts of the package that need no command."""

import runpy

import pytest
import safetensors.torch
import torch
from conftest import ROOT
from parity_torch import digests, observe
from parity_torch.batches import Batch
from parity_torch.layouts import Flat
from parity_torch.model import Model, adopt_strays
from parity_torch.orders import Orders, Perturbation
from parity_torch.reports import RankReport, StepReport
from parity_torch.shadow import NOISE_PERIOD, Shadow
from parity_torch.slots import Slot
from parity_torch.tensor_files import FILE_BYTES, StepReader, StepWriter, save
from parity_torch.workers import Workers
from torch import nn


def seen(*args, **kwargs):
    batch = Batch()
    batch.add_call(args, {name: torch.tensor(value) for name, value in kwargs.items()})
    return batch.rows


def test_digests_are_those_of_the_first_release():
    released = runpy.run_path(f"{ROOT}/fixtures/release-0.1.0/recorder/parity_record.py")
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(digests.PIECE + 7, generator=generator)
    weight[3] = -0.0
    assert digests.of_weight(weight) == released["_digest_weight"](weight)
    rows = torch.randint(-100, 50_000, (3, 17), generator=generator)
    due = released["_mix"](released["_digest_rows"](rows.numpy())).tolist()
    assert [row % 2**64 for row in digests.of_rows(rows)] == due


def test_a_checksum_changes_with_any_one_bit_and_with_the_order():
    values = torch.randn(3, 1500, generator=torch.Generator().manual_seed(0))
    sums = {digests.checksum("w", values), digests.checksum("w", values.flip(0))}
    for index in (0, 1023, 1024, 4499):
        moved = values.clone()
        moved.view(-1).view(torch.int32)[index] ^= 1
        sums.add(digests.checksum("w", moved))
    assert len(sums) == 6


def test_rows_ignore_padding_packing_and_order():
    right = seen(input_ids=[[5, 6, 7], [8, 9, 0]], attention_mask=[[1, 1, 1], [1, 1, 0]])
    left = seen(input_ids=[[0, 0, 8, 9], [0, 5, 6, 7]], attention_mask=[[0, 0, 1, 1], [0, 1, 1, 1]])
    packed = seen(input_ids=[[8, 9, 5, 6, 7]], position_ids=[[0, 1, 0, 1, 2]])
    assert right == left == packed
    assert right != seen(input_ids=[[8, 9, 5, 6, 7]], position_ids=[[0, 1, 2, 0, 1]])


def test_an_earlier_stages_output_is_no_batch():
    assert seen(torch.ones(2, 3, requires_grad=True)) == {}
    assert len(seen({"pixels": torch.eye(2)})) == 2


def test_tensor_files_are_safetensors_and_can_be_rewound(tmp_path):
    tensors = {"a": torch.randn(3, 5).T.bfloat16(), "b": torch.tensor(2.0), "c": torch.ones(0, 2)}
    writer = StepWriter(Workers(), tmp_path, "grads", 1, 0)
    for name, tensor in tensors.items():
        writer.add(name, tensor)
    mark = writer.mark()
    writer.add("stale", torch.ones(1))
    writer.rewind(mark)
    (file,) = (tmp_path / "grads").iterdir()
    torch.testing.assert_close(safetensors.torch.load_file(file), tensors, rtol=0, atol=0)
    reader = StepReader(Workers(), tmp_path, "grads", 1)
    for name in "cab":
        assert torch.equal(reader.get(name), tensors[name])
    assert reader.get("stale") is None


def test_large_tensors_are_written_as_they_were_when_they_were_added(tmp_path):
    workers = Workers()
    writer = StepWriter(workers, tmp_path, "updated", 1, 0)
    weight = torch.arange(FILE_BYTES // 4 + 3.0)
    for name in "abc":
        weight += 1
        writer.add(name, weight)
    weight.zero_()
    writer.flush()
    workers.wait()
    reader = StepReader(workers, tmp_path, "updated", 1)
    for added, name in enumerate("abc", 1):
        assert torch.equal(reader.get(name), torch.arange(len(weight)) + added)


def test_a_file_that_cannot_be_written_fails_the_run(tmp_path):
    (tmp_path / "taken").touch()
    workers = Workers()
    workers.start(lambda: save({"a": torch.ones(1)}, tmp_path / "taken/a.safetensors"))
    with pytest.raises(OSError, match="taken"):
        workers.wait()


def test_a_perturbation_reaches_every_element_and_is_measured_and_taken_out(tmp_path):
    start = torch.full((3, NOISE_PERIOD // 2), 2.0)
    slot = Slot("w", nn.Parameter(start.clone()))
    save({"w": start}, tmp_path / "updated/step-1.safetensors")
    orders = Orders(perturbation=Perturbation(1e-2, 0), reference=tmp_path)
    shadow = Shadow(orders, RankReport(is_attached=True))
    shadow.begin(1, [slot])
    shares = slot.read_weight() / start - 1
    assert shares.std(1).tolist() == pytest.approx([1e-2] * 3, rel=0.05)
    step = StepReport(1)
    shadow.measure("updated", "w", slot.read_weight(), step)
    assert step.distances == {"updated": {"w": pytest.approx(2 * float(shares.norm()), rel=1e-4)}}
    shadow.before_update()
    assert torch.equal(slot.read_weight(), start)


def test_a_stray_bf16_weight_is_not_taken_for_the_format_of_the_run():
    weights = {"large": torch.ones(100), "stray": torch.ones(3).bfloat16()}
    report = RankReport(is_attached=True)
    observe.describe([], [Slot(name, nn.Parameter(it)) for name, it in weights.items()], report)
    assert report.dtypes["compute"] == {"float32"}
    assert report.dtypes["activations"] == {"bfloat16"}


def test_a_flat_part_is_cut_from_where_it_is_gathered_to():
    layout = Flat((2, 3), 2, None, torch.device("cpu"))
    part = torch.tensor([7.0, 8.0])
    assert layout.gather(part).tolist() == [[0, 0, 7], [8, 0, 0]]
    assert torch.equal(layout.cut(layout.gather(part), part), part)


def test_names_leave_out_wrappers_and_tell_several_models_apart():
    encoder, head, teacher = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 1), nn.Linear(2, 1)
    wrapped = nn.DataParallel(encoder)

    def names(held):
        return [name for name, _ in Model.holding(held, teacher).parameters()]

    assert names([*wrapped.parameters()]) == ["0.weight", "0.bias"]
    assert names([encoder[0].bias, head.bias])[::2] == ["Sequential.0.weight", "Linear.weight"]


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_master_copy_is_found_and_a_flat_one_is_not_read(is_flat):
    parameter = nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    master = parameter.detach().float().flatten(0, int(is_flat))
    slots = [Slot("w", parameter)]
    adopt_strays(slots, [master])
    assert (slots[0].weight() is master) != is_flat
    assert (slots[-1].unread_weight is not None) == is_flat
