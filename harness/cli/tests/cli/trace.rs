//! `parity trace`, on the traces that a run exports.

use crate::support::{Sandbox, assert_has, column, faulty, pair, preset};

/// With the trace of an honest `fsdp2` in `honest.json`, and one with `fault` in `faulty.json`.
fn traced(fault: &str) -> Sandbox {
    let sandbox =
        Sandbox::with(&(preset("llama-tiny") + &pair("fsdp2", &faulty("fsdp2", fault), "")));
    sandbox.parity("run --steps 1", 1);
    for name in sandbox.names("parity-out/traces/parity") {
        let copy = if name.contains("fault") { "faulty.json" } else { "honest.json" };
        sandbox.write(copy, sandbox.read(&format!("parity-out/traces/parity/{name}")));
    }
    sandbox
}

#[test]
fn an_exported_trace_lists_the_collectives_of_its_result() {
    let sandbox = traced("no-backward-gather");
    assert!(sandbox.json("honest.json")["traceEvents"].is_array());
    assert_eq!(
        sandbox.result("trace honest.json", 0)["traces"][0]["collectives"],
        sandbox.json("parity-out/result.json")["pairs"][0]["baseline"]["collectives"]
    );
}

#[test]
fn two_traces_are_compared_by_count() {
    let sandbox = traced("no-backward-gather");
    assert_has(&sandbox.parity("trace honest.json honest.json", 0).stdout, "PASS");
    let table = sandbox.parity("trace honest.json faulty.json", 1).stdout;
    assert_has(&table, "backward all-gather: 4 in the baseline, 0 in the candidate (4 missing)");
}

#[test]
fn one_trace_is_held_to_a_layout_a_precision_and_a_count() {
    let sandbox = traced("no-backward-gather");
    sandbox.parity("trace honest.json --layout fsdp2 --precision fp32", 0);
    sandbox.parity("trace faulty.json --layout fsdp2 --no-reshard-after-forward", 0);
    sandbox.parity("trace honest.json --expect backward.all_gather=4", 0);
    for (arguments, words) in [
        ("faulty.json --layout fsdp2", "4 backward all-gathers are missing"),
        ("honest.json --layout fsdp2 --precision bf16", "in fp32, but precision is bf16"),
        ("honest.json --expect backward.all_to_all=4", "all-to-all"),
    ] {
        let result = sandbox.result(&format!("trace {arguments}"), 1);
        assert_has(&column(&result["findings"], "message").join("\n"), words);
    }
}

#[test]
fn a_trace_of_two_ranks_fails_a_layout_of_four() {
    let table = traced("no-backward-gather").parity("trace honest.json --layout fsdp4", 1).stdout;
    assert_has(&table, "a job with 2 ranks");
}

#[test]
fn a_collective_without_its_wait_fails_a_lone_trace() {
    assert_has(
        &traced("unwaited-collective").parity("trace faulty.json", 1).stdout,
        "never waited",
    );
}

#[test]
fn a_file_that_is_no_trace_is_refused() {
    Sandbox::new().refuses("trace metrics.sh", &["metrics.sh is not a profiler trace"]);
}
