//! Bounds that are too wide to see anything are no pass.

use parity_judge::{ArmPlan, Criterion, Evidence, NoiseSource, PairPlan, Terms, measure_noise};
use parity_schema::arm::Precision;
use parity_schema::judged::JudgedPair;
use parity_schema::record::ArmRecord;
use parity_schema::result::{Check, Status};

use crate::support::{Tensors, assert_error, assert_first_finding, assert_passes, verdict_of};

const QUIET: &[f32] = &[1.0, 1e-3];
/// 20 times its gap from [`PLAIN`] is a bound of 200%.
const NOISY: &[f32] = &[1.0, 0.1];
const PLAIN: &[f32] = &[1.0, 0.0];
const ZERO: &[f32] = &[0.0, 0.0];

fn with_gradients(tensors: &Tensors, [a, b, c]: [&[f32]; 3]) -> ArmRecord {
    tensors.arm(&[("a", a), ("b", b), ("c", c)])
}

fn judged(arms: [ArmRecord; 3], require: Check) -> JudgedPair {
    let [baseline, candidate, mut variant] = arms;
    variant.measured.curve.loss[1] += 1e-4;
    let mut terms = Terms::new(Criterion::Noise);
    terms.require = vec![require];
    let mut evidence = Evidence::new(Some(&baseline), &candidate, &terms);
    let arm = ArmPlan::recorded(Precision::Bf16);
    let source = NoiseSource::Variants(&[&variant.measured]);
    let noise = measure_noise(&evidence, &PairPlan::new(arm, arm), source).unwrap();
    evidence.noise = Some(&noise);
    verdict_of(&evidence)
}

fn gradients(candidate: [&[f32]; 3], variant: [&[f32]; 3]) -> JudgedPair {
    let tensors = Tensors::new();
    judged(
        [[PLAIN; 3], candidate, variant].map(|it| with_gradients(&tensors, it)),
        Check::Gradients,
    )
}

#[test]
fn gradients_whose_bounds_pass_100_percent_have_not_been_checked() {
    assert_error(&gradients([PLAIN; 3], [NOISY; 3]), "a bound of 100% or more");
}

#[test]
fn one_such_gradient_is_named_and_widens_the_sensitivity() {
    let result = gradients([PLAIN; 3], [NOISY, QUIET, QUIET]);
    assert_passes(&result, Check::Gradients);
    let coverage = &result.coverage[&Check::Gradients];
    assert!(coverage.sensitivity > Some(1.0) && coverage.unseen[0].starts_with("a at step 1"));
}

#[test]
fn no_bound_lets_a_zero_gradient_pass() {
    assert_first_finding(
        &gradients([ZERO, PLAIN, PLAIN], [NOISY; 3]),
        Check::Gradients,
        "a is zero",
    );
}

#[test]
fn a_variant_with_the_candidates_gradients_does_not_bound_them() {
    let doubled = [&[2.0, 0.0][..]; 3];
    assert_first_finding(&gradients(doubled, doubled), Check::Gradients, "2 times too large");
}

#[test]
fn weights_whose_bounds_exceed_their_change_show_no_update() {
    let moved_by = |change: f32| {
        let tensors = Tensors::new();
        let arms = [0.0, 0.0, 1e-3].map(|noise| {
            let mut arm = with_gradients(&tensors, [PLAIN; 3]);
            for (step, weight) in [(1, [1.0, 0.0]), (3, [1.0 + change, noise])] {
                let weights = tensors.vectors(&["a", "b", "c"].map(|name| (name, &weight[..])));
                arm.measured.probes.entry(step).or_default().weights = weights;
            }
            arm
        });
        judged(arms, Check::Update)
    };
    assert_eq!(moved_by(1.0).checks[&Check::Update], Status::Passed);
    assert_error(&moved_by(1e-3), "as large as their change");
}

#[test]
fn a_loss_that_says_little_after_step_1_is_claimed_for_that_step_beside_gradients() {
    let tensors = Tensors::new();
    let mut arms = [PLAIN, PLAIN, QUIET].map(|it| with_gradients(&tensors, [it; 3]));
    arms[2].measured.curve.loss[2] += 0.1;
    let result = judged(arms, Check::Loss);
    assert_passes(&result, Check::Loss);
    let coverage = &result.coverage[&Check::Loss];
    assert_eq!((coverage.steps, coverage.of), (1, 3));
}
