use parity_render::{markdown_summary, terminal_summary};

use crate::{Rendered, assert_in_order, synthetic};

#[test]
fn the_terminal_shows_each_verdict_with_its_findings_and_what_was_not_run() {
    let text = terminal_summary(&synthetic::failing());
    assert_in_order(
        &text,
        &[
            "PASS",
            "5/11 [1] [2]",
            "FAIL",
            "diverged",
            "collectives (step 1): the backward all_reduce ran in bf16",
            "ERROR",
            "reason: rank 1 panicked",
            "SKIP",
            "[2] not run: repeat, update, routing, replicas, golden",
            "1 passed, 1 failed, 1 could not run, 1 skipped on cpu in 4.2 s",
        ],
    );
}

#[test]
fn a_sweep_prints_a_shared_note_and_a_shared_reason_once() {
    let text = terminal_summary(&synthetic::sweep());
    assert_eq!(text.matches("would not be seen").count(), 1);
    assert_in_order(&text, &["left out 2 layouts: 3 does not divide", "tp3, fsdp2+tp3"]);
}

#[test]
fn in_junit_a_divergence_fails_and_a_crash_is_an_error() {
    let xml = Rendered::new(&synthetic::failing()).text("junit.xml");
    let parts = ["<failure", "ran in bf16", "<error", "rank 1 panicked", "<skipped", "needs a GPU"];
    assert_in_order(&xml, &parts);
}

#[test]
fn an_incomplete_run_never_looks_like_a_pass() {
    let mut result = synthetic::passing();
    result.complete = false;
    let rendered = Rendered::new(&result);
    assert_in_order(&rendered.text("junit.xml"), &["<error", "incomplete"]);
    assert_in_order(&rendered.text("summary.md"), &["ERROR", "incomplete"]);
    assert_in_order(&rendered.text("report.html"), &["<title>ERROR", "incomplete"]);
    assert!(terminal_summary(&result).contains("incomplete"));
}

#[test]
fn the_csv_gives_back_every_loss_to_the_bit() {
    let result = synthetic::not_a_number();
    let text = Rendered::new(&result).text("losses.csv");
    let cells: Vec<&str> = text.lines().skip(1).map(|it| it.split(',').nth(4).unwrap()).collect();
    assert_eq!(cells.len(), 20);
    assert_eq!(cells[12], "nan");
    for (cell, loss) in cells.iter().zip(&result.pairs[0].candidate.curve.loss[..12]) {
        assert_eq!(cell.parse::<f64>().unwrap().to_bits(), loss.to_bits());
    }
}

#[test]
fn the_markdown_stays_under_a_megabyte() {
    let mut result = synthetic::failing();
    let mut pair = result.pairs.swap_remove(1);
    pair.findings[0].message = "<".repeat(5_000);
    result.pairs = vec![pair; 600];
    let summary = markdown_summary(&result);
    assert!(summary.len() < 1_000_000);
    assert_in_order(&summary, &["600 failed", "100 more pairs", "Cut short"]);
}
