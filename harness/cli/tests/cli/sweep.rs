//! `parity sweep`: every valid layout against `single`.

use crate::support::{MICRO, Sandbox, assert_first_finding, assert_has, column, list, text};

#[test]
fn a_sweep_runs_each_layout_that_fits_and_says_why_the_others_do_not() {
    let result = Sandbox::with(MICRO).result("sweep parity.toml --ranks 4 --precision fp32", 0);
    let layouts: Vec<&str> =
        list(&result["pairs"]).iter().map(|pair| text(&pair["candidate"]["layout"])).collect();
    assert_eq!(
        layouts.join(" "),
        "ddp2 fsdp2 tp2 cp2 pp2 ddp4 fsdp4 cp4 ddp2+fsdp2 ddp2+tp2 ddp2+cp2 ddp2+pp2 \
         fsdp2+tp2 fsdp2+cp2 fsdp2+pp2 tp2+cp2 tp2+pp2 cp2+pp2"
    );
    let left_out = [
        ("ddp3", "global batch of 4"),
        ("fsdp3", "global batch of 4"),
        ("tp3", "2 key/value heads"),
        ("cp3", "seq_len = 8"),
        ("pp3", "global batch of 4"),
        ("tp4", "2 key/value heads"),
        ("pp4", "the model has 2"),
    ];
    assert_eq!(column(&result["left_out"], "layout"), left_out.map(|row| row.0));
    for (reason, (_, words)) in column(&result["left_out"], "reason").into_iter().zip(left_out) {
        assert_has(reason, words);
    }
}

#[test]
fn an_exact_sweep_needs_no_scenario_and_has_equal_bits_throughout() {
    let result = Sandbox::empty().result("sweep --ranks 2 --exact --steps 2", 0);
    assert_eq!(column(&result["pairs"], "expected"), ["bitwise"; 10]);
    assert_eq!(column(&result["pairs"], "verdict"), ["bitwise"; 10]);
}

#[test]
fn a_failure_shrinks_to_a_printed_scenario_that_fails_wherever_it_is_saved() {
    let sandbox = Sandbox::with(MICRO);
    let line = "sweep parity.toml --ranks 4 --precision fp32 --fault partial-input-grad";
    let printed = sandbox.parity(line, 1).stdout;
    let start = printed.find("# The smallest layout that still fails is tp2.").unwrap();
    let result = Sandbox::with(&printed[start..]).result("run", 1);
    assert_eq!(
        column(&result["pairs"], "name"),
        ["single vs tp2[fault=partial-input-grad] (fp32)"]
    );
    assert_first_finding(&result["pairs"][0], "collectives", "over tp due");
}

#[test]
fn a_fault_that_no_layout_hosts_is_bad_input() {
    Sandbox::with(MICRO)
        .refuses("sweep parity.toml --fault wrong-routing", &["no layout of this sweep can host"]);
}
