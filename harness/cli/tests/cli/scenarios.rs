//! The shipped scenarios, and what a run leaves behind.

use serde_json::{Value, json};

use crate::support::{
    MICRO, Running, Sandbox, assert_first_finding, assert_has, bits, column, faulty, list, pair,
    preset, text,
};

fn shipped(arguments: &str) -> Value {
    let result = Sandbox::linked_to("scenarios").result(&format!("run scenarios/{arguments}"), 0);
    assert_eq!(result["passed"], true);
    result
}

#[test]
fn ddp_equals_fsdp_to_the_bit_and_tp_is_within_noise() {
    let pairs = &shipped("ddp_vs_fsdp.toml")["pairs"];
    let names = [
        "fsdp2 vs ddp2 (fp32)",
        "fsdp2 vs ddp2 (bf16)",
        "fsdp2 vs ddp2+tp2 (fp32)",
        "fsdp2 vs ddp2+tp2 (bf16)",
        "fsdp2+tp2 vs ddp2+tp2 (fp32)",
        "fsdp2+tp2 vs ddp2+tp2 (bf16)",
    ];
    assert_eq!(column(pairs, "name"), names);
    assert_eq!(column(pairs, "scenario"), ["ddp_vs_fsdp"; 6]);
    let expected = ["bitwise", "bitwise", "noise", "noise", "bitwise", "bitwise"];
    assert_eq!(column(pairs, "expected"), expected);
    let verdicts = ["bitwise", "bitwise", "close", "close", "bitwise", "bitwise"];
    assert_eq!(column(pairs, "verdict"), verdicts);
    assert!(pairs[0]["baseline"]["grad_norm"][0].as_f64().unwrap() > 1.0, "clipping is active");
}

#[test]
fn the_mixed_precision_bug_hides_in_fp32_and_is_named_in_bf16() {
    let pairs = &shipped("mixed_precision_bug.toml --steps 4")["pairs"];
    assert_eq!(column(pairs, "verdict"), ["bitwise", "diverged", "bitwise"]);
    let words = "all-reduce of gradients over ddp ran in bf16, and is due in fp32";
    assert_first_finding(&pairs[1], "collectives", words);
}

#[test]
fn deepseek_passes_when_honest_and_each_of_its_bugs_shows_in_the_collectives() {
    let result = shipped("deepseek_reshard.toml --steps 2");
    for pair in list(&result["pairs"]) {
        if text(&pair["name"]).contains("fault=") {
            assert_first_finding(pair, "collectives", "");
        } else {
            assert_eq!(pair["checks"]["routing"], "passed", "{}", pair["name"]);
        }
    }
}

#[test]
fn a_resume_under_the_same_layout_has_the_bits_of_a_straight_run() {
    let pairs = &shipped("resume.toml --steps 7")["pairs"];
    assert_eq!(column(pairs, "verdict"), ["bitwise", "bitwise", "close", "close", "diverged"]);
    assert_first_finding(&pairs[4], "update", "resumed state is not its saved state");
}

#[test]
fn exact_arithmetic_gives_every_layout_the_same_bits() {
    let result = shipped("exact.toml --steps 6");
    let (planted, honest) = list(&result["pairs"]).split_last().unwrap();
    assert_first_finding(planted, "gradients", "differs in one element");
    for pair in honest {
        assert_eq!(pair["expected"], "bitwise");
        for key in ["loss", "grad_norm", "final_weights_digest"] {
            assert_eq!(pair["baseline"][key], pair["candidate"][key], "{}", pair["name"]);
        }
    }
}

#[test]
fn the_four_dimensional_layouts_pass_on_up_to_64_ranks() {
    let result = shipped("convergence_4d.toml --steps 2");
    assert_eq!(column(&result["pairs"], "verdict"), ["close"; 8]);
}

#[test]
fn the_result_has_the_fields_of_the_contract() {
    let sandbox =
        Sandbox::with(&(preset("llama-tiny") + &pair("fsdp2", "ddp2", "precision = 'bf16'")));
    let result = sandbox.result("run --steps 2", 0);
    assert_eq!(result, sandbox.json("parity-out/result.json"));
    assert_eq!(result["format"], 1);
    assert_eq!(result["platform"]["device"], "cpu");
    assert_eq!(result["platform"]["versions"]["parity"], env!("CARGO_PKG_VERSION"));
    let scenario = &result["scenarios"][0];
    assert!(scenario["checkpoint_digest"].is_string() && scenario["data_digest"].is_string());
    assert_eq!(scenario["settings"]["betas"], json!([0.9, 0.95]));
    assert_eq!(scenario["settings"]["steps"], 3, "--steps leaves the schedule as it is");

    let pair = &result["pairs"][0];
    let fields = json!({
        "scenario": "parity", "name": "fsdp2 vs ddp2 (bf16)", "expected": "bitwise",
        "verdict": "bitwise", "passed": true, "max_loss_gap": 0.0, "first_differing_step": null,
        "judged_through_step": 2, "findings": [],
        "checks": {
            "inputs": "passed", "loss": "passed", "grad_norm": "passed", "gradients": "passed",
            "update": "passed", "replicas": "passed", "collectives": "passed", "repeat": "passed",
            "routing": "not run", "golden": "not run", "activations": "not run"
        }
    });
    for (key, due) in fields.as_object().unwrap() {
        assert_eq!(pair.get(key), Some(due), "{key}");
    }
    for (role, layout) in [("baseline", "fsdp2"), ("candidate", "ddp2")] {
        let arm = &pair[role];
        assert_eq!(arm["layout"], layout);
        assert_eq!(arm["precision"], "bf16");
        assert_eq!(arm["steps"], json!([1, 2]));
        assert_eq!([list(&arm["loss"]).len(), list(&arm["grad_norm"]).len()], [2, 2]);
    }
    for (phase, count, elements) in [("forward", 5, 217_664), ("backward", 4, 184_832)] {
        let row = json!({
            "phase": phase, "kind": "all_gather", "axis": "fsdp", "dtype": "bf16",
            "count": count, "elements": elements
        });
        assert!(list(&pair["baseline"]["collectives"]).contains(&row), "{row}");
    }
    assert!(!column(&pair["candidate"]["collectives"], "kind").contains(&"all_gather"));
}

#[test]
fn pairs_come_by_file_then_candidate_then_precision_and_have_unique_names() {
    let candidates = "['tp2', { layout = 'ddp2', microbatches = 2 }]";
    let first = pair("single", candidates, "precision = ['bf16', 'fp32']");
    let sandbox = Sandbox::with(&[MICRO, &first, &pair("single", "tp2", "")].concat());
    let names = [
        "single vs tp2 (bf16)",
        "single vs tp2 (fp32)",
        "single vs ddp2[microbatches=2] (bf16)",
        "single vs ddp2[microbatches=2] (fp32)",
        "single vs tp2 (fp32) #2",
    ];
    assert_eq!(column(&sandbox.result("run --jobs 4", 0)["pairs"], "name"), names);
}

#[test]
fn a_run_writes_its_reports_and_prints_the_table_apart_from_its_progress() {
    let sandbox = Sandbox::with(&[MICRO, &pair("fsdp2", "ddp2", "")].concat());
    let output = sandbox.parity("run --out out", 0);
    assert_has(&output.stdout, "PASS   fsdp2 vs ddp2 (fp32)");
    assert_has(&output.stderr, "[1/1]");
    assert!(!output.stdout.contains("[1/1]"));
    assert_has(&sandbox.read("out/report.html"), "fsdp2 vs ddp2 (fp32)");
    assert_has(&sandbox.read("out/junit.xml"), "fsdp2 vs ddp2 (fp32)");
    let plots = sandbox.names("out/plots");
    assert!([".svg", ".png"].into_iter().all(|end| plots.iter().any(|name| name.ends_with(end))));
    assert!(!sandbox.names("out").iter().any(|name| name.contains("scratch")));

    let mut table = csv::Reader::from_path(sandbox.path("out/losses.csv")).unwrap();
    let at = table.headers().unwrap().iter().position(|name| name == "candidate_loss").unwrap();
    let losses: Vec<f64> = table.records().map(|row| row.unwrap()[at].parse().unwrap()).collect();
    assert_eq!(json!(losses), sandbox.json("out/result.json")["pairs"][0]["candidate"]["loss"]);
}

#[test]
fn pairs_run_side_by_side_have_the_same_bits() {
    let candidates = format!("['ddp2+tp2', 'cp2+pp2', {}]", faulty("ddp2", "grad-scale"));
    let pairs = pair("fsdp2", &candidates, "precision = ['fp32', 'bf16']");
    let sandbox = Sandbox::with(&[MICRO, &pairs].concat());
    assert_eq!(bits(&sandbox.result("run --jobs 1", 1)), bits(&sandbox.result("run --jobs 2", 1)));
}

#[test]
fn the_number_of_cores_changes_no_bit() {
    // Large enough for the kernels to split their work.
    let head = preset("llama-tiny").replace("seq_len = 32", "seq_len = 256");
    let pairs = pair("single", "single", "precision = ['fp32', 'bf16']");
    let sandbox = Sandbox::with(&(head + &pairs));
    let [one, four] = ["1", "4"].map(|threads| {
        let mut command = sandbox.command("run --steps 1 --jobs 1");
        Running::start(command.env("RAYON_NUM_THREADS", threads)).exits(0);
        bits(&sandbox.json("parity-out/result.json"))
    });
    assert_eq!(one, four);
}
