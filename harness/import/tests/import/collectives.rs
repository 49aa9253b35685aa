//! Every check of a trace, with a case that fails it.

use parity_judge::traces::{CountExpectation, compare, hold_to_layout};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::Kind;

use crate::trace_files::{
    ACCUMULATE, AUTOGRAD, BF16, assert_says, calls, held, recorded, said, strategy,
};

#[test]
fn two_traces_are_compared_by_count_and_dtype() {
    let with = recorded(|it| it.fsdp_pass(true));
    let without = recorded(|it| it.fsdp_pass(false));
    assert_eq!(said(compare(&with, &with)), "");
    assert_eq!(
        said(compare(&with, &without)),
        "backward all-gather: 2 in the baseline, 0 in the candidate (2 missing)"
    );
    let against = |other: &str| said(compare(&calls("backward.all_reduce.fp32"), &calls(other)));
    assert_says(&against("backward.all_reduce.bf16"), "1 fp32 in the baseline, 1 bf16 in the");
    assert_says(&against("clip.all_reduce.fp32"), "clip all-reduce: 0 in the baseline, 1 in");
    assert_says(&against("unknown.all_reduce.fp32 unknown.all_reduce.fp32"), "(1 extra)");
    assert_says(&against("backward.send.fp32 unknown.all_reduce.fp32"), "(1 missing)");
    assert_eq!(against("unknown.all_reduce.unknown"), "");
}

#[test]
fn a_trace_without_collectives_is_no_pass() {
    let empty = recorded(|it| it.range("aten::mm", |_| ()));
    assert_says(&said(compare(&empty, &empty)), "neither trace");
    assert_says(&held(&empty, "ddp2"), "no collective");
    assert_eq!(held(&empty, "single"), "");
}

#[test]
fn resharding_is_held_both_ways_over_any_number_of_passes() {
    let keeping = Strategy { reshard_after_forward: false, ..strategy("fsdp2") };
    for passes in [1, 2] {
        let [with, without] = [true, false].map(|reshards| {
            recorded(|it| {
                for _ in 0..passes {
                    it.fsdp_pass(reshards);
                }
            })
        });
        let gathers = format!("{} backward all-gathers", 2 * passes);
        assert_eq!(held(&with, "fsdp2"), "");
        assert_says(
            &held(&without, "fsdp2"),
            &format!("{gathers} are missing (layers.0, layers.1)"),
        );
        assert_eq!(said(hold_to_layout(&without, &keeping, true)), "");
        assert_says(&said(hold_to_layout(&with, &keeping, true)), &gathers);
    }
}

#[test]
fn one_units_missing_reduction_is_found() {
    let mut trace = recorded(|it| it.fsdp_pass(true));
    assert_says(&held(&trace, "ddp2+fsdp2"), "all-reduces of gradients are missing");
    trace.events.retain(|it| it.kind != Kind::ReduceScatter || it.unit != "layers.0");
    assert_says(&held(&trace, "fsdp2"), "1 backward reduce-scatter is missing");
}

#[test]
fn dtypes_are_held_only_when_asked() {
    let trace = recorded(|it| it.fsdp_pass(true));
    let precision = Precision::Fp32;
    let reduce_precision = Precision::Bf16;
    let swapped = Strategy { precision, reduce_precision, ..strategy("fsdp2") };
    let text = said(hold_to_layout(&trace, &swapped, true));
    assert_says(&text, "3 calls with weights in bf16, but precision is fp32");
    assert_says(&text, "3 calls with gradients in fp32, but reduce_precision is bf16");
    assert_eq!(said(hold_to_layout(&trace, &swapped, false)), "");
}

#[test]
fn activations_do_not_stand_in_for_gradients() {
    let step = |reduces: bool| {
        recorded(|it| {
            it.all_reduce(8000, BF16);
            it.range(AUTOGRAD, |it| it.all_reduce(8000, BF16));
            if reduces {
                it.range(ACCUMULATE, |it| it.all_reduce(8000, "float"));
            }
            it.all_reduce(300, "float");
        })
    };
    assert_eq!(held(&step(true), "ddp2+tp2"), "");
    assert_says(&held(&step(false), "ddp2+tp2"), "all-reduces of gradients are missing");
}

const FSDP: &str = "forward.all_gather.bf16 forward.all_gather.int8 backward.all_gather.int8 \
                    backward.reduce_scatter.fp32";

#[test]
fn honest_layouts_raise_no_alarm() {
    let bookkeeping = "forward.broadcast.fp32 forward.all_reduce.int64.1 clip.all_reduce.fp32.39 \
                       unknown.all_reduce.fp64.1 metrics.all_gather.fp32.2";
    for (layout, base, more) in [
        ("ddp2", "backward.all_reduce.fp32", "backward.all_reduce.int32.40"),
        ("ddp2", "unknown.all_reduce.fp32", ""),
        ("fsdp2", FSDP, "unknown.all_reduce.fp32.291"),
        ("ddp2+fsdp2", FSDP, "backward.all_reduce.fp32"),
        ("tp2", "forward.all_reduce.bf16 backward.all_reduce.bf16", "forward.all_reduce.fp32.256"),
        (
            "tp2",
            "forward.all_gather.bf16 forward.reduce_scatter.bf16",
            "backward.reduce_scatter.bf16",
        ),
        ("cp2", "forward.all_gather.bf16 backward.all_to_all.fp32", "backward.all_reduce.fp32"),
        ("pp2", "unknown.send.bf16", "unknown.recv.bf16"),
        ("fsdp2+ep2", FSDP, "unknown.all_to_all.bf16 backward.all_to_all.bf16"),
    ] {
        assert_eq!(held(&calls(&format!("{bookkeeping} {base} {more}")), layout), "", "{layout}");
    }
}

#[test]
fn each_axis_reports_what_it_lacks_or_cannot_explain() {
    let twice = |text: &str| format!("{text} {text}");
    let without_phases = twice("unknown.all_gather.bf16 unknown.reduce_scatter.fp32");
    let not_resharded = twice("forward.all_gather.bf16") + " backward.reduce_scatter.fp32";
    for (layout, text, due) in [
        ("ddp2", "unknown.all_reduce.fp32.1", "all-reduces of gradients are missing"),
        ("ddp2", "unknown.all_reduce.unknown.0", "record_shapes"),
        ("ddp2", "backward.all_reduce.bf16", "in bf16, but reduce_precision is fp32"),
        ("ddp2", FSDP, "backward reduce-scatter: 1 call that ddp2 cannot explain"),
        ("ddp2", "forward.all_reduce.bf16", "forward all-reduce: 1 call that ddp2"),
        ("ddp2", "forward.all_to_all.bf16", "forward all-to-all: 1 call that ddp2"),
        ("ddp2", "unknown.send.bf16", "send of unknown phase: 1 call that ddp2"),
        ("single", "metrics.all_reduce.fp32.1", "cannot explain"),
        ("fsdp2", "backward.all_reduce.fp32", "backward all-reduce: 1 call that fsdp2"),
        ("fsdp2", "backward.reduce_scatter.fp32", "forward all-gathers are missing"),
        ("fsdp2", "forward.all_gather.bf16", "reduce-scatters are missing"),
        ("fsdp2", without_phases.as_str(), "2 all-gathers for 2 reduce-scatters"),
        ("fsdp2", not_resharded.as_str(), "1 backward all-gather is missing"),
        ("fsdp2+tp2", not_resharded.as_str(), "the backward all-gathers are missing"),
        ("tp2", "forward.all_reduce.bf16", "backward all-reduces or reduce-scatters"),
        ("tp2", "backward.all_reduce.bf16", "forward all-reduces or reduce-scatters"),
        ("cp2", "backward.all_reduce.fp32", "exchanges of keys and values are missing"),
        ("cp2", "forward.send.bf16 backward.send.bf16", "all-reduces of gradients are missing"),
        ("pp2", "forward.send.bf16", "recvs are missing"),
        ("fsdp2+ep2", "forward.all_to_all.bf16", "backward all-to-alls"),
    ] {
        assert_says(&held(&calls(text), layout), due);
    }
}

#[test]
fn a_stated_count_is_checked_or_said_to_be_unseen() {
    let check = |text: &str, trace: &str| {
        said(text.parse::<CountExpectation>().unwrap().check(&calls(trace)))
    };
    assert_eq!(check("backward.all_to_all=1", "backward.all_to_all.bf16"), "");
    assert_eq!(check("any.all-to-all=1", "unknown.all_to_all.bf16"), "");
    assert_eq!(
        check("backward.all_to_all=4", "backward.all_to_all.bf16"),
        "backward all-to-all: 4 expected, 1 in the trace (3 missing)"
    );
    assert_says(&check("backward.all_to_all=0", "unknown.all_to_all.bf16"), "does not show");
    for text in ["", "backward=4", "back.send=1", "backward.gather=1", "backward.send=-1"] {
        assert!(text.parse::<CountExpectation>().is_err(), "{text}");
    }
}
