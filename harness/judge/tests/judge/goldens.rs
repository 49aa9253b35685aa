//! An arm against the curve that was accepted for it.

use parity_judge::{Accepted, ArmGolden, Criterion, Divergence, Evidence, Goldens, Terms};
use parity_schema::golden::{Golden, Identity};
use parity_schema::judged::JudgedPair;
use parity_schema::result::Check;

use crate::support::{
    LOSSES, arm, assert_error, assert_first_finding, assert_passes, record, verdict_of,
};

fn accepted(losses: &[f64]) -> Accepted {
    let curve = record(losses).curve;
    Accepted::Found(Box::new(Golden { format: 1, identity: Identity::default(), curve }))
}

fn goldens(accepted: Accepted) -> Goldens {
    let mut goldens = Goldens::default();
    goldens.candidate = Some(ArmGolden { identity: Identity::default(), accepted });
    goldens
}

fn held(losses: &[f64], goldens: &Goldens) -> JudgedPair {
    let candidate = arm(losses);
    let terms = Terms::new(Criterion::Bitwise);
    let mut evidence = Evidence::new(None, &candidate, &terms);
    evidence.goldens = Some(goldens);
    verdict_of(&evidence)
}

#[test]
fn a_golden_holds_to_the_last_bit() {
    let goldens = goldens(accepted(&LOSSES));
    assert_passes(&held(&LOSSES, &goldens), Check::Golden);
    let result = held(&[5.0, 4.0f64.next_up(), 3.0], &goldens);
    assert_first_finding(&result, Check::Golden, "left its golden at step 2");
    assert_eq!(result.baseline.curve.loss, LOSSES);
}

#[test]
fn only_a_run_that_was_cut_may_end_before_its_golden() {
    let mut goldens = goldens(accepted(&LOSSES));
    assert_first_finding(&held(&LOSSES[..2], &goldens), Check::Golden, "lacks step 3");
    goldens.is_cut = true;
    assert_passes(&held(&LOSSES[..2], &goldens), Check::Golden);
}

#[test]
fn a_missing_golden_fails_and_an_unreadable_one_is_an_error() {
    assert_first_finding(&held(&LOSSES, &goldens(Accepted::Missing)), Check::Golden, "no golden");
    assert_error(&held(&LOSSES, &goldens(Accepted::Unreadable("torn".into()))), "torn");
}

#[test]
fn an_expected_divergence_excuses_no_golden() {
    let baseline = arm(&LOSSES);
    let candidate = arm(&[5.0, 4.5, 3.0]);
    let mut terms = Terms::new(Criterion::Bitwise);
    terms.divergence = Some(Divergence { check: None });
    let goldens = goldens(accepted(&LOSSES));
    let mut evidence = Evidence::new(Some(&baseline), &candidate, &terms);
    assert!(verdict_of(&evidence).passed);
    evidence.goldens = Some(&goldens);
    assert!(!verdict_of(&evidence).passed);
}
