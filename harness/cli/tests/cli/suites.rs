//! Many pairs in one run: selection, skips, errors, interruption and the output folder.

use crate::support::{
    MICRO, Running, Sandbox, assert_has, column, faulty, list, pair, text, trainer_pair,
};

fn passing() -> String {
    pair("fsdp2", "ddp2", "")
}

fn failing() -> String {
    pair("single", &faulty("ddp2", "grad-scale"), "")
}

fn crashing() -> String {
    trainer_pair("crash", "command = ['sh', '-c', 'echo out of luck; exit 7']")
}

fn skipped() -> String {
    trainer_pair("absent", "command = ['true']\nneeds = [['false']]")
}

/// A run that has judged its first pair, and waits in its second for `gate.open`.
fn halfway() -> (Sandbox, Running) {
    let sandbox = Sandbox::new();
    sandbox.write("parity.toml", [MICRO, &passing(), &sandbox.gate("gate")].concat());
    let run = sandbox.start("run --jobs 1");
    sandbox.wait_for("gate.waiting");
    (sandbox, run)
}

#[test]
fn a_folder_is_a_suite_and_k_selects_by_scenario_or_name() {
    let sandbox = Sandbox::new();
    sandbox.write("good.toml", [MICRO, &passing()].concat());
    sandbox.write("bad.toml", [MICRO, &failing(), &passing()].concat());
    assert_eq!(column(&sandbox.result("run .", 1)["pairs"], "scenario"), ["bad", "bad", "good"]);
    assert_eq!(column(&sandbox.result("run . -k good", 0)["pairs"], "scenario"), ["good"]);
    assert_eq!(column(&sandbox.result("run . -k fsdp2", 0)["pairs"], "scenario"), ["bad", "good"]);
    sandbox.refuses("run . -k nothing", &["no pair's scenario or name contains `nothing`"]);
}

#[test]
fn fail_fast_starts_no_pair_after_a_failure() {
    let sandbox = Sandbox::with(&[MICRO, &passing(), &failing(), &passing()].concat());
    let result = sandbox.result("run --fail-fast", 1);
    assert_eq!(column(&result["pairs"], "verdict"), ["bitwise", "diverged"]);
    assert_eq!(result["complete"], false);
}

#[test]
fn a_skip_has_its_reason_and_fails_the_run_only_under_no_skip() {
    let sandbox = Sandbox::with(&[MICRO, &skipped(), &passing()].concat());
    let result = sandbox.result("run", 0);
    assert_eq!(column(&result["pairs"], "verdict"), ["skipped", "bitwise"]);
    assert_eq!(result["pairs"][0]["passed"], false);
    assert_has(text(&result["pairs"][0]["reason"]), "needs `false` to succeed");
    assert_eq!(sandbox.result("run --no-skip", 3)["passed"], false);
}

#[test]
fn all_skipped_is_no_pass() {
    let result = Sandbox::with(&["needs = 'gpu'\n", MICRO, &passing()].concat()).result("run", 3);
    assert_eq!(result["passed"], false);
    assert_has(text(&result["pairs"][0]["reason"]), "needs a GPU");
}

#[test]
fn an_error_stops_no_other_pair_and_junit_tells_it_from_a_failure() {
    let sandbox = Sandbox::with(&[MICRO, &crashing(), &failing(), &skipped(), &passing()].concat());
    let result = sandbox.result("run", 3);
    assert_eq!(column(&result["pairs"], "verdict"), ["error", "diverged", "skipped", "bitwise"]);
    assert_has(text(&result["pairs"][0]["reason"]), "exit status: 7");
    assert!(text(&result["pairs"][0]["reason"]).ends_with("\nout of luck"));

    let junit = sandbox.read("parity-out/junit.xml");
    assert_has(&junit, r#"tests="4" failures="1" errors="1""#);
    let cases: Vec<&str> = junit.split("<testcase ").skip(1).collect();
    for (case, tag) in cases.iter().zip(["<error", "<failure", "<skipped"]) {
        assert_has(case, tag);
    }
}

#[test]
fn ctrl_c_leaves_a_readable_incomplete_result_and_resume_goes_on() {
    let (sandbox, run) = halfway();
    run.interrupt();
    assert_has(&run.exits(130).stdout, "the run is incomplete");
    let cut = sandbox.json("parity-out/result.json");
    assert_eq!(cut["complete"], false);
    assert_eq!(cut["passed"], false);
    assert_eq!(column(&cut["pairs"], "verdict"), ["bitwise"]);
    sandbox.parity("report parity-out --out again", 0);
    sandbox.refuses("accept parity-out --golden goldens", &["the run is incomplete"]);

    sandbox.write("gate.open", "");
    assert_has(&sandbox.parity("run --resume", 0).stderr, "ddp2 (fp32): bitwise (kept)");
    let whole = sandbox.json("parity-out/result.json");
    assert_eq!(whole["complete"], true);
    assert_eq!(list(&whole["pairs"]).len(), 2);
    assert_eq!(whole["pairs"][0], cut["pairs"][0]);
}

#[test]
fn a_kill_leaves_the_finished_pairs_and_resume_keeps_none_whose_settings_changed() {
    let (sandbox, run) = halfway();
    run.kill();
    sandbox.write("gate.open", "");
    sandbox.assert_no_process_is_left();
    let cut = sandbox.json("parity-out/result.json");
    assert_eq!(cut["complete"], false);
    assert_eq!(column(&cut["pairs"], "verdict"), ["bitwise"]);

    sandbox.replace("parity.toml", "3e-3", "4e-3");
    assert!(!sandbox.parity("run --resume", 0).stderr.contains("(kept)"));
    assert!(!sandbox.names("parity-out").iter().any(|name| name.contains("scratch")));
}

#[test]
fn a_second_run_on_one_folder_is_turned_away() {
    let (sandbox, first) = halfway();
    assert_has(&sandbox.parity("run", 3).stderr, "another run is using");
    sandbox.write("gate.open", "");
    first.exits(0);
    assert_eq!(sandbox.json("parity-out/result.json")["passed"], true);
}

#[test]
fn files_that_parity_did_not_write_are_kept() {
    let sandbox = Sandbox::with(&[MICRO, &passing()].concat());
    let foreign = ["out/notes.txt", "out/plots/mine.svg", "taken/result.json"];
    for name in foreign {
        sandbox.write(name, "mine");
    }
    sandbox.parity("run --out out", 0);
    sandbox.parity("run --out out", 0);
    sandbox.refuses("run --out taken", &["parity did not write"]);
    for name in foreign {
        assert_eq!(sandbox.read(name), "mine");
    }
}

#[test]
fn a_foreign_file_with_the_name_of_a_report_is_not_overwritten() {
    for name in ["losses.csv", "report.html", "junit.xml", "summary.md"] {
        let sandbox = Sandbox::with(&[MICRO, &passing()].concat());
        sandbox.write(name, "mine");
        sandbox.refuses("run --out .", &["parity did not write", name]);
        assert_eq!(sandbox.read(name), "mine");
    }
}

#[test]
fn the_summary_is_added_to_the_page_of_a_github_job() {
    let sandbox = Sandbox::with(&[MICRO, &failing()].concat());
    sandbox.write("page.md", "an earlier step\n");
    Running::start(sandbox.command("run").env("GITHUB_STEP_SUMMARY", "page.md")).exits(1);
    let page = sandbox.read("page.md");
    assert!(page.starts_with("an earlier step\n## parity: FAIL"), "{page}");
    assert_has(&page, "2 times too large");
}

#[test]
fn awkward_names_stay_text_in_every_report() {
    let names = ["<script>alert(1)</script>", "../x", "a|b", "=1+1"];
    let pairs = names.map(|name| pair("fsdp2", "ddp2", &format!("name = '{name}'")));
    let sandbox = Sandbox::new();
    sandbox.write("<script>|.toml", [MICRO, &pairs.concat()].concat());
    let result = sandbox.result("run <script>|.toml --out deep/out", 0);
    assert_eq!(column(&result["pairs"], "name"), names);

    assert_eq!(sandbox.names("deep"), ["out"]);
    let mut marked_up = ["report.html", "junit.xml", "summary.md"].map(String::from).to_vec();
    for name in sandbox.names("deep/out/plots") {
        assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c)), "{name}");
        marked_up.extend(name.ends_with(".svg").then(|| format!("plots/{name}")));
    }
    assert!(marked_up.len() >= 3 + names.len());
    for name in marked_up {
        assert!(!sandbox.read(&format!("deep/out/{name}")).contains("<script>alert"), "{name}");
    }
    assert_has(&sandbox.read("deep/out/summary.md"), r"| a\|b |");
    let mut table = csv::Reader::from_path(sandbox.path("deep/out/losses.csv")).unwrap();
    let mut cells: Vec<String> = table.records().map(|row| row.unwrap()[1].to_owned()).collect();
    cells.dedup();
    assert_eq!(cells, [names[0], "../x", "a|b", "'=1+1"]);
}
