//! Profiler traces: reading them, and every check with a case that fails it.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use parity_judge::profile::{
    CountExpectation, Profile, ProfileError, compare, hold_to_layout, read_profile, unchecked,
    wait_findings,
};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Trace, Wait};
use parity_schema::result::{Check, Finding};
use proptest::prelude::{ProptestConfig, any, proptest};
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const BF16: &str = "c10::BFloat16";
const AUTOGRAD: &str = "autograd::engine::evaluate_function: MmBackward0";
const ACCUMULATE: &str = "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad";

/// Writes nested ranges as the profiler does.
#[derive(Default)]
struct Recorder {
    events: Vec<Value>,
    now: u64,
    thread: u64,
}

impl Recorder {
    fn event(&mut self, name: &str, args: Value, inside: impl FnOnce(&mut Self)) {
        let start = self.now;
        self.now += 1;
        inside(self);
        self.now += 1;
        self.events.push(json!({"ph": "X", "cat": "cpu_op", "name": name, "pid": 7,
            "tid": self.thread, "ts": start, "dur": self.now - start, "args": args}));
    }

    fn range(&mut self, name: &str, inside: impl FnOnce(&mut Self)) {
        self.event(name, json!({}), inside);
    }

    fn on_another_thread(&mut self, inside: impl FnOnce(&mut Self)) {
        self.thread += 1;
        inside(self);
        self.thread -= 1;
    }

    fn gloo(&mut self, name: &str, size: u64, dtype: &str) {
        let args = json!({"Input Dims": [[size]], "Input type": [dtype]});
        self.on_another_thread(|it| it.event(name, args, |_| ()));
    }

    fn all_gather(&mut self, dtype: &str) {
        let args = json!({"Input Dims": [[8000], [4000], []], "Input type": [dtype, dtype, ""],
            "Concrete Inputs": ["", "", "False"]});
        self.event("c10d::_allgather_base_", args, |_| ());
        self.gloo("gloo:all_gather", 4000, dtype);
    }

    fn reduce_scatter(&mut self, dtype: &str) {
        let args = json!({"Input Dims": [[4000], [8000]], "Input type": [dtype, dtype]});
        self.event("c10d::_reduce_scatter_base_", args, |_| ());
        self.gloo("gloo:all_reduce", 8000, dtype);
    }

    fn all_reduce(&mut self, size: u64, dtype: &str) {
        let args = json!({"Input Dims": [[[size]]], "Input type": ["TensorList"]});
        self.event("c10d::allreduce_", args, |_| ());
        self.gloo("gloo:all_reduce", size, dtype);
    }

    fn nccl_all_reduce(&mut self, group_size: u64) {
        let args = json!({"Collective name": "allreduce", "dtype": "Float", "In msg nelems": 900,
            "Out msg nelems": 900, "Group size": group_size,
            "Process Group Description": "mesh_tp"});
        self.range("c10d::allreduce_", |it| {
            it.event("record_param_comms", args, |it| it.range("nccl:all_reduce", |_| ()));
        });
        for (category, name) in
            [("kernel", "ncclDevKernel"), ("gpu_user_annotation", "nccl:all_reduce")]
        {
            self.events.push(json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 9,
                "ts": self.now, "dur": 1}));
        }
    }

    fn nccl_wait(&mut self) {
        self.event("record_param_comms", json!({"Collective name": "wait"}), |_| ());
    }

    /// One pass of FSDP2 over a root and two blocks, with no annotation of the trainer's.
    fn fsdp_pass(&mut self, reshards: bool) {
        let units = ["", " (layers.0)", " (layers.1)"];
        for unit in units {
            self.range(&format!("FSDP::pre_forward{unit}"), |it| {
                it.range(&format!("FSDP::all_gather{unit}"), |it| it.all_gather(BF16));
            });
        }
        for unit in units.into_iter().rev() {
            self.range(AUTOGRAD, |it| {
                if reshards && !unit.is_empty() {
                    it.range(&format!("FSDP::all_gather{unit}"), |it| it.all_gather(BF16));
                }
                let name = format!("FSDP::post_backward_reduce{unit}");
                it.range(&name, |it| it.reduce_scatter("float"));
            });
        }
    }
}

fn document(record: impl FnOnce(&mut Recorder)) -> Value {
    let mut recorder = Recorder::default();
    record(&mut recorder);
    json!({"distributedInfo": {"rank": 1, "world_size": 2}, "traceEvents": recorder.events})
}

fn read_bytes(bytes: &[u8]) -> Result<Profile, ProfileError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rank.json");
    std::fs::write(&path, bytes).unwrap();
    read_profile(&path)
}

fn read(document: &Value) -> Profile {
    read_bytes(document.to_string().as_bytes()).unwrap()
}

fn recorded(record: impl FnOnce(&mut Recorder)) -> Trace {
    read(&document(record)).trace
}

fn column<T>(trace: &Trace, field: fn(&Event) -> T) -> Vec<T> {
    trace.events.iter().map(field).collect()
}

/// Unlabelled calls, from words such as `backward.all_reduce.fp32` or `metrics.all_reduce.fp64.1`.
fn calls(text: &str) -> Trace {
    let event = |word: &str| {
        let parts: Vec<&str> = word.split('.').collect();
        Event {
            phase: parts[0].parse().unwrap(),
            kind: parts[1].parse().unwrap(),
            axis: Axis::Unknown,
            dtype: parts[2].parse().unwrap(),
            elements: parts.get(3).map_or(8000, |size| size.parse().unwrap()),
            unit: String::new(),
            payload: Payload::Unknown,
            wait: Wait::Unchecked,
            start_us: 0.0,
            duration_us: 0.0,
        }
    };
    Trace { rank: 0, step: None, events: text.split_whitespace().map(event).collect() }
}

fn strategy(layout: &str) -> Strategy {
    Strategy::new(layout.parse().unwrap(), Precision::Bf16)
}

fn said(findings: impl IntoIterator<Item = Finding>) -> String {
    let mut messages = Vec::new();
    for finding in findings {
        assert_eq!(finding.check, Check::Collectives);
        messages.push(finding.message);
    }
    messages.join("\n")
}

fn held(trace: &Trace, layout: &str) -> String {
    said(hold_to_layout(trace, &strategy(layout), true))
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in `{text}`");
}

#[test]
fn an_nccl_call_counts_once_and_a_group_of_one_not_at_all() {
    let profile = read(&document(|it| {
        it.nccl_all_reduce(2);
        it.nccl_all_reduce(1);
        it.range("c10d::barrier", |it| it.nccl_all_reduce(2));
    }));
    assert_eq!((profile.format, profile.trace.rank, profile.ranks), ("kineto", 1, Some(2)));
    let rows = column(&profile.trace, |it| (it.kind, it.axis, it.dtype, it.elements));
    assert_eq!(rows, [(Kind::AllReduce, Axis::Tp, Dtype::Fp32, 900)]);
    assert_says(&profile.notes.join("\n"), "1 call in groups of one");
}

#[test]
fn gloo_gives_the_dtype_but_not_the_kind() {
    let trace = recorded(|it| {
        it.reduce_scatter("float");
        it.all_reduce(8000, "double");
        it.all_gather(BF16);
    });
    let due = [
        (Kind::ReduceScatter, Dtype::Fp32, 8000),
        (Kind::AllReduce, Dtype::Fp64, 8000),
        (Kind::AllGather, Dtype::Bf16, 8000),
    ];
    assert_eq!(column(&trace, |it| (it.kind, it.dtype, it.elements)), due);
}

#[test]
fn a_coalesced_functional_call_counts_once_with_all_its_tensors() {
    let args = json!({"Input Dims": [[[8, 2], [4]], [[4, 2], [2]]],
        "Input type": ["TensorList", "TensorList"]});
    let trace = recorded(|it| {
        it.range("_c10d_functional::all_gather_into_tensor_coalesced", |it| {
            it.event("c10d::allgather_into_tensor_coalesced_", args, |_| ());
        });
    });
    assert_eq!(column(&trace, |it| (it.kind, it.elements)), [(Kind::AllGather, 20)]);
}

#[test]
fn a_bare_array_and_a_gzipped_file_read_alike() {
    let whole = document(|it| it.fsdp_pass(true));
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(whole["traceEvents"].to_string().as_bytes()).unwrap();
    let gzip = gzip.finish().unwrap();
    assert_eq!(read_bytes(&gzip).unwrap().trace.events, read(&whole).trace.events);
    assert!(read_bytes(&gzip[..gzip.len() / 2]).is_err());
}

#[test]
fn phases_come_from_the_ranges_around_a_call() {
    let trace = recorded(|it| {
        it.all_reduce(1, "long");
        it.range("## Forward ##", |it| it.all_gather(BF16));
        it.range("backward", |it| {
            it.on_another_thread(|it| it.range("FSDP::pre_forward", |it| it.all_gather(BF16)));
        });
        it.range("clip", |it| it.all_reduce(1, "float"));
        it.range("Optimizer.step#AdamW.step", |it| it.all_gather(BF16));
        it.range("metrics", |it| it.all_reduce(1, "float"));
    });
    let due = ["unknown", "forward", "backward", "clip", "optimizer", "metrics"];
    assert_eq!(column(&trace, |it| it.phase.name()), due);
    assert_says(&unchecked(&trace).join("\n"), "phase is unchecked for 1 of 6 calls");
}

#[test]
fn what_leads_up_to_backward_is_forward_even_in_an_optimizers_closure() {
    let trace = recorded(|it| {
        it.range("Optimizer.step#AdamW.step", |it| {
            it.all_reduce(8000, BF16);
            it.range(AUTOGRAD, |it| it.all_reduce(8000, BF16));
            it.all_reduce(1, "float");
        });
        it.all_reduce(1, "float");
    });
    let due = ["forward", "backward", "optimizer", "unknown"];
    assert_eq!(column(&trace, |it| it.phase.name()), due);
}

#[test]
fn the_usual_step_is_taken_and_the_others_are_named() {
    let profile = read(&document(|it| {
        for (step, count) in [(3, 4), (4, 2), (5, 2), (6, 0)] {
            it.range(&format!("ProfilerStep#{step}"), |it| {
                for _ in 0..count {
                    it.nccl_all_reduce(2);
                }
            });
        }
    }));
    assert_eq!((profile.steps_seen, profile.trace.step), (4, Some(4)));
    assert_eq!(profile.trace.events.len(), 2);
    assert_says(&profile.notes.join("\n"), "#3 (4 calls), #6 (0 calls)");
}

#[test]
fn waits_are_matched_or_unchecked_but_never_guessed() {
    let nccl = recorded(|it| {
        it.nccl_all_reduce(2);
        it.nccl_wait();
        it.nccl_all_reduce(2);
        it.nccl_all_reduce(2);
        it.nccl_wait();
    });
    assert_eq!(column(&nccl, |it| it.wait), [Wait::Waited, Wait::Unchecked, Wait::Unchecked]);
    assert_eq!(said(wait_findings(&nccl)), "");

    let gloo = recorded(|it| {
        it.all_gather(BF16);
        it.range("_c10d_functional::all_reduce", |it| it.all_reduce(5, "float"));
        it.range("_c10d_functional::all_reduce", |it| it.all_reduce(6, "float"));
        let args = json!({"Input Dims": [[5]], "Input type": ["float"]});
        it.event("_c10d_functional::wait_tensor", args, |_| ());
    });
    assert_eq!(column(&gloo, |it| it.wait), [Wait::Waited, Wait::Waited, Wait::Unchecked]);
}

#[test]
fn an_export_gives_the_lowest_ranks_first_step_with_its_waits() {
    let event = |rank: usize, step: i64, wait: &str| {
        json!({"ph": "X", "cat": "parity", "name": "all_gather", "pid": rank, "ts": 0, "dur": 1,
            "args": {"rank": rank, "step": step, "phase": "forward", "kind": "all_gather",
                "axis": "fsdp", "dtype": "bf16", "elements": 64, "unit": "layer 1",
                "payload": "weights", "wait": wait}})
    };
    let events = [
        event(1, 1, "waited"),
        event(0, 2, "waited"),
        event(0, 1, "never"),
        event(0, 1, "read early"),
    ];
    let Profile { trace, format, steps_seen, .. } = read(&json!({"traceEvents": events}));
    assert_eq!((format, steps_seen, trace.rank, trace.step), ("parity", 2, 0, Some(1)));
    assert_eq!(
        said(wait_findings(&trace)),
        "forward all-gather: never waited for in 1 call (layer 1)\n\
         forward all-gather: read before its wait in 1 call (layer 1)"
    );
    assert!(read_bytes(json!([event(0, 1, "soon")]).to_string().as_bytes()).is_err());
}

#[test]
fn what_is_no_whole_trace_is_refused_by_name() {
    let whole = document(|it| it.fsdp_pass(true)).to_string();
    for (text, cause) in [
        (&whole[..whole.len() - 2], "cut short"),
        ("", "empty"),
        ("step,loss\n1,2.5\n", "not a profiler trace"),
        (r#"{"loss": 2.5}"#, "no `traceEvents`"),
        (r#"[{"loss": 2.5}]"#, "no trace events"),
        (r#"[{"ph": "X", "cat": "cpu_op", "name": "c10d::send"}]"#, "lacks its `ts`"),
        (r#"[{"ph": "X", "cat": "kernel", "name": "ncclKernel"}]"#, "ProfilerActivity.CPU"),
    ] {
        let message = read_bytes(text.as_bytes()).unwrap_err().to_string();
        assert_says(&message, cause);
        assert_says(&message, "rank.json");
    }
}

#[test]
fn two_traces_are_compared_by_count_and_dtype() {
    let (with, without) = (recorded(|it| it.fsdp_pass(true)), recorded(|it| it.fsdp_pass(false)));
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
    let (precision, reduce_precision) = (Precision::Fp32, Precision::Bf16);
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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(0),
        ..ProptestConfig::default()
    })]
    #[test]
    fn a_mutated_trace_never_panics(edits in proptest::collection::vec(any::<(Index, Index)>(), 1..8)) {
        let whole = document(|it| {
            it.range("ProfilerStep#1", |it| {
                it.nccl_all_reduce(2);
                it.nccl_wait();
                it.fsdp_pass(true);
            });
        });
        // Swapping one value for another keeps the JSON valid, and so reaches the readers.
        let mut events = whole["traceEvents"].as_array().unwrap().clone();
        let oddities = [json!(null), json!(-1), json!(0), json!(1e308), json!(u64::MAX), json!("é"),
            json!([[u64::MAX, 2]]), json!({"Input Dims": [[u64::MAX, 2], 3], "Input type": ["int"]})];
        let keys = ["name", "pid", "tid", "ts", "dur", "args"];
        for (place, choice) in &edits {
            let slot = place.index(events.len() * keys.len());
            events[slot / keys.len()][keys[slot % keys.len()]] = choice.get(&oddities).clone();
        }
        let mut bytes = Value::from(events).to_string().into_bytes();
        if let Ok(Profile { trace, .. }) = read_bytes(&bytes) {
            assert!(trace.events.is_empty() || compare(&trace, &trace).is_empty());
            for layout in ["fsdp2", "ddp2+fsdp2+tp2+cp2+pp2+ep2"] {
                held(&trace, layout);
            }
        }
        for (place, choice) in &edits {
            let at = place.index(bytes.len());
            bytes[at] = choice.index(256) as u8;
        }
        let _ = read_bytes(&bytes);
    }
}
