//! Large runs and large lines.

use crate::support::{MICRO, Sandbox, console_log, falling, list, pair, steps_seen};

#[test]
fn a_kill_loses_no_pair_of_a_run_whose_result_is_not_rewritten_for_each() {
    let sandbox = Sandbox::new();
    sandbox.write("a.log", console_log(1..=5, falling));
    let pairs = pair("{ log = 'a.log' }", "{ log = 'a.log' }", "").repeat(40);
    sandbox.write("parity.toml", pairs + &sandbox.gate("gate"));
    let run = sandbox.start("run --jobs 1");
    sandbox.wait_for("gate.waiting");
    run.kill();
    // As if the kill had come before any pair reached this file.
    let mut result = sandbox.json("parity-out/result.json");
    result["pairs"] = serde_json::json!([]);
    sandbox.write("parity-out/result.json", result.to_string());

    sandbox.write("gate.open", "");
    assert_eq!(sandbox.parity("run --resume", 0).stderr.matches("(kept)").count(), 40);
    assert_eq!(list(&sandbox.json("parity-out/result.json")["pairs"]).len(), 41);
}

fn has_huge_pages() -> bool {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|setting| !setting.contains("[never]"))
}

#[test]
fn the_estimate_of_memory_is_an_upper_bound_within_a_factor_of_two() {
    for layout in ["single", "ddp512"] {
        let sandbox = Sandbox::new();
        let head = MICRO.replace("global_batch = 4", "global_batch = 512");
        let pairs = pair("golden", layout, "") + &sandbox.gate("gate");
        sandbox.write("parity.toml", head + &pairs);
        let plan = sandbox.parity("check", 0).stdout;
        let number_after = |text: &str, words: &str| -> f64 {
            text.split_once(words).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        let run = sandbox.start("run --jobs 1");
        sandbox.wait_for("gate.waiting");
        let status = std::fs::read_to_string(format!("/proc/{}/status", run.pid())).unwrap();
        run.kill();
        let peak = number_after(&status, "VmHWM:") / 1024.0;
        let estimate = number_after(&plan, "about ");
        assert!(peak <= estimate, "{layout}: {estimate} MiB for {peak}");
        // Without huge pages a heap takes less, and the estimate cannot know.
        assert!(estimate <= 2.0 * peak || !has_huge_pages(), "{layout}: {estimate} MiB for {peak}");
    }
}

#[test]
fn a_json_line_under_the_limit_is_read_wherever_it_stands() {
    let sandbox = Sandbox::empty();
    let padding = "x".repeat(3 << 20);
    for long_steps in [1..=1, 2..=2, 1..=3] {
        let line = |step| {
            let text = if long_steps.contains(&step) { padding.as_str() } else { "" };
            format!("{{\"step\": {step}, \"text\": \"{text}\", \"loss\": {}}}\n", falling(step))
        };
        sandbox.write("a.jsonl", (1..=3).map(line).collect::<String>());
        assert_eq!(steps_seen(&sandbox.first_pair("diff a.jsonl a.jsonl", 0), "loss"), [3, 3]);
    }
}
