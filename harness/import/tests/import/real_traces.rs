//! Holds each real trace in `../shared/logs` to its known answer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_import::profile::{Profile, read_profile};
use parity_judge::traces::{compare, hold_to_layout, wait_findings};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::{Count, Trace};
use serde_json::Value;

const RESHARDED: &str = "gloo-traces/fsdp2_bf16_reshard_true.trace.json.gz";
const KEPT: &str = "gloo-traces/fsdp2_bf16_reshard_false.trace.json.gz";
const DDP: &str = "kineto/ddp_2ranks_rank0.json";
const OLD: &str = "kineto/2023_no_collective_args.json";
const MODDED: [&str; 3] = [
    "kineto/modded_8gpu_rank0.json",
    "kineto/modded_8gpu_rank1.json.gz",
    "kineto/modded_gradsync_current.json",
];

/// Calls and elements, by kind and dtype.
type Totals = BTreeMap<String, (u64, u64)>;

fn logs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/logs")
}

fn read(file: &str) -> Profile {
    read_profile(&logs().join(file)).unwrap()
}

fn rows(trace: &Trace) -> Vec<String> {
    let row =
        |it: &Count| format!("{} {} {} {} {}", it.phase, it.kind, it.dtype, it.count, it.elements);
    Count::table(&trace.events).iter().map(row).collect()
}

fn held(file: &str, strategy: Strategy) -> Vec<String> {
    hold_to_layout(&read(file).trace, &strategy, true).into_iter().map(|it| it.message).collect()
}

fn strategy(layout: &str, precision: Precision) -> Strategy {
    Strategy::new(layout.parse().unwrap(), precision)
}

/// The known answers count whole files, so this reads a copy that marks no steps.
fn totals_of_all_steps(file: &str) -> Totals {
    let bytes = std::fs::read(logs().join(file)).unwrap();
    let text = match file.ends_with(".gz") {
        true => std::io::read_to_string(flate2::read::GzDecoder::new(&bytes[..])).unwrap(),
        false => String::from_utf8(bytes).unwrap(),
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("whole.json");
    std::fs::write(&path, text.replace("ProfilerStep#", "Unmarked#")).unwrap();
    let mut totals = Totals::new();
    for event in read_profile(&path).unwrap().trace.events {
        let total = totals.entry(format!("{} {}", event.kind, event.dtype)).or_default();
        *total = (total.0 + 1, total.1 + event.elements);
    }
    totals
}

fn known_totals(entry: &Value) -> Totals {
    let mut totals = Totals::new();
    for row in entry["collectives"].as_array().unwrap() {
        let kind = match row["name"].as_str().unwrap() {
            "wait" => continue,
            "allreduce" => "all_reduce",
            "_allgather_base" => "all_gather",
            "_reduce_scatter_base" => "reduce_scatter",
            other => other,
        };
        let dtype = match row["dtype"].as_str().unwrap() {
            "Float" => "fp32",
            "BFloat16" => "bf16",
            "Long" => "int64",
            other => other,
        };
        let number = |key: &str| row[key].as_u64().unwrap();
        let elements = number("in_nelems").max(number("out_nelems"));
        totals.insert(format!("{kind} {dtype}"), (number("count"), elements));
    }
    totals
}

#[test]
#[ignore = "needs ../shared/logs"]
fn every_kineto_trace_gives_its_known_totals() {
    let text = std::fs::read_to_string(logs().join("expected.json")).unwrap();
    let entries: Vec<Value> = serde_json::from_str(&text).unwrap();
    let traces: Vec<&Value> = entries.iter().filter(|it| it["format"] == "kineto").collect();
    assert_eq!(traces.len(), std::fs::read_dir(logs().join("kineto")).unwrap().count());
    for entry in traces {
        let file = entry["file"].as_str().unwrap();
        let annotated = |prefix: &str| -> u64 {
            let annotations = entry["annotations"].as_object().unwrap().iter();
            annotations.filter(|it| it.0.starts_with(prefix)).filter_map(|it| it.1.as_u64()).sum()
        };
        let profile = read(file);
        let totals = totals_of_all_steps(file);
        assert_eq!(entry["rank"].as_u64(), Some(profile.trace.rank as u64), "{file}");
        assert_eq!(entry["world_size"].as_u64(), profile.ranks.map(|n| n as u64), "{file}");
        assert_eq!(profile.steps_seen as u64, annotated("ProfilerStep#"), "{file}");
        assert_eq!(totals.values().map(|it| it.0).sum::<u64>(), annotated("nccl:"), "{file}");
        assert!(wait_findings(&profile.trace).is_empty(), "{file}");
        if file != OLD {
            assert_eq!(totals, known_totals(entry), "{file}");
        }
    }
}

#[test]
#[ignore = "needs ../shared/logs"]
fn a_trace_from_before_collectives_had_names_is_read_from_its_shapes() {
    let due = [
        "unknown all_reduce fp32 2 46573843",
        "unknown all_gather int8 1 1073741824",
        "unknown all_to_all int8 1 419430400",
        "unknown all_to_all int64 1 384",
    ];
    assert_eq!(rows(&read(OLD).trace), due);
}

#[test]
#[ignore = "needs ../shared/logs"]
fn the_ddp_trace_is_ddp_and_nothing_else() {
    let trace = read(DDP).trace;
    assert_eq!((trace.step, trace.events.len()), (Some(4), 7));
    assert!(held(DDP, strategy("ddp2", Precision::Fp32)).is_empty());
    assert!(!held(DDP, strategy("fsdp2", Precision::Fp32)).is_empty());
}

#[test]
#[ignore = "needs ../shared/logs"]
fn of_alternating_steps_the_fuller_is_taken() {
    for file in MODDED {
        let Profile { trace, notes, .. } = read(file);
        assert_eq!((trace.step, trace.events.len()), (Some(11), 20), "{file}");
        assert!(notes.iter().any(|note| note.contains("steps differ")), "{file}");
        assert!(compare(&read(MODDED[0]).trace, &trace).is_empty(), "{file}");
    }
}

#[test]
#[ignore = "needs ../shared/logs"]
fn the_gloo_traces_differ_by_four_backward_all_gathers() {
    let resharded = read(RESHARDED).trace;
    let kept = read(KEPT).trace;
    let due = [
        "forward all_gather bf16 5 217664",
        "backward all_gather bf16 4 184832",
        "backward reduce_scatter fp32 5 217664",
        "clip all_reduce fp32 1 39",
        "metrics all_reduce fp64 1 1",
    ];
    assert_eq!(rows(&resharded), due);
    let said: Vec<String> = compare(&resharded, &kept).into_iter().map(|it| it.message).collect();
    assert_eq!(said, ["backward all-gather: 4 in the baseline, 0 in the candidate (4 missing)"]);

    let fsdp = strategy("fsdp2", Precision::Bf16);
    let keeping = Strategy { reshard_after_forward: false, ..fsdp };
    assert!(held(RESHARDED, fsdp).is_empty());
    assert!(held(KEPT, keeping).is_empty());
    assert_eq!(held(RESHARDED, keeping).len(), 1);
    let said = held(KEPT, fsdp);
    assert!(
        said.len() == 1 && said[0].starts_with("4 backward all-gathers are missing"),
        "{said:?}"
    );
}
