//! How findings, expectations and requirements make one final verdict.

use parity_judge::{AskedSteps, Criterion, Divergence, Evidence, Terms};
use parity_schema::result::{Check, Expected, Status, Verdict};

use crate::support::{
    LOSSES, arm, assert_error, assert_first_finding, assert_passes, bitwise, judged, verdict_of,
};

const DRIFTED: [f64; 3] = [5.0, 4.001, 3.0];

fn tolerance(atol: f64) -> Terms {
    Terms::new(Criterion::Tolerance { atol, rtol: 0.0 })
}

#[test]
fn the_verdict_is_bitwise_close_or_diverged() {
    let verdict = |losses, atol| judged(&arm(&LOSSES), &arm(losses), &tolerance(atol)).verdict;
    assert_eq!(verdict(&LOSSES, 1e-2), Verdict::Bitwise);
    assert_eq!(verdict(&DRIFTED, 1e-2), Verdict::Close);
    assert_eq!(verdict(&DRIFTED, 1e-4), Verdict::Diverged);
}

#[test]
fn records_with_nothing_to_judge_by_check_nothing_but_the_loss() {
    let result = bitwise(&arm(&LOSSES), &arm(&LOSSES));
    let run = result.checks.iter().filter(|(_, status)| **status != Status::NotRun);
    assert_eq!(run.map(|(check, _)| *check).collect::<Vec<_>>(), [Check::Loss]);
}

#[test]
fn an_expected_divergence_passes_only_in_the_check_that_it_names() {
    let expecting = |check, losses| {
        let mut terms = Terms::new(Criterion::Bitwise);
        terms.divergence = Some(Divergence { check });
        judged(&arm(&LOSSES), &arm(losses), &terms)
    };
    let met = expecting(Some(Check::Loss), &DRIFTED);
    assert!(met.passed && met.verdict == Verdict::Diverged && met.expected == Expected::Diverge);
    assert!(!expecting(Some(Check::Gradients), &DRIFTED).passed);
    assert!(!expecting(None, &LOSSES).passed);
}

#[test]
fn a_required_check_that_could_not_run_is_an_error() {
    let mut terms = Terms::new(Criterion::Bitwise);
    terms.require = vec![Check::Loss];
    assert_passes(&judged(&arm(&LOSSES), &arm(&LOSSES), &terms), Check::Loss);
    terms.require.push(Check::Update);
    assert_error(&judged(&arm(&LOSSES), &arm(&LOSSES), &terms), "requires the check `update`");
}

#[test]
fn arms_that_both_end_early_are_an_error() {
    let asking = |steps, was_told| {
        let mut terms = Terms::new(Criterion::Bitwise);
        terms.asked_steps =
            Some(AskedSteps { steps, was_told, is_from_start: true, has_probes: false });
        judged(&arm(&LOSSES), &arm(&LOSSES), &terms)
    };
    assert_passes(&asking(3, true), Check::Loss);
    assert_error(&asking(4, true), "the records end at step 3");
    assert_error(&asking(5, false), "pass {steps} to the trainer");
    let one_short = &asking(4, false).coverage[&Check::Loss];
    assert_eq!((one_short.steps, one_short.of), (3, 4));
}

#[test]
fn a_pair_that_is_held_to_noise_and_has_none_is_an_error() {
    let result = judged(&arm(&LOSSES), &arm(&LOSSES), &Terms::new(Criterion::Noise));
    assert_error(&result, "none was measured");
}

#[test]
fn curves_with_no_common_step_are_an_error() {
    let mut later = arm(&LOSSES);
    later.restrict(10, &(0..=100));
    assert_error(&bitwise(&arm(&LOSSES), &later), "no step is common to both");
}

#[test]
fn an_arm_alone_cannot_pass_the_loss_check_but_can_fail_it() {
    let terms = Terms::new(Criterion::Bitwise);
    let alone = |losses| verdict_of(&Evidence::new(None, &arm(losses), &terms));
    assert_eq!(alone(&LOSSES).checks[&Check::Loss], Status::NotRun);
    assert_first_finding(&alone(&[5.0, f64::NAN, 3.0]), Check::Loss, "loss is NaN at step 2");
}

#[test]
fn a_cause_is_listed_before_its_effects() {
    let mut baseline = arm(&LOSSES);
    let mut candidate = arm(&DRIFTED);
    baseline.measured.digests.batches.insert(2, "a".into());
    candidate.measured.digests.batches.insert(2, "b".into());
    candidate.repeat = Some(baseline.measured.clone());
    let result = bitwise(&baseline, &candidate);
    let checks: Vec<Check> = result.findings.iter().map(|finding| finding.check).collect();
    assert_eq!(checks, [Check::Inputs, Check::Repeat, Check::Loss]);
}
