//! The one update check, with each kind of evidence that a record may have.

use parity_judge::{Criterion, Evidence, Terms};
use parity_schema::judged::JudgedPair;
use parity_schema::optimizer::{AdamWState, Optimizer};
use parity_schema::record::{ArmRecord, Audit, UpdateResidual};
use parity_schema::result::{Check, Status};

use crate::support::{
    LOSSES, Tensors, arm, assert_first_finding, assert_passes, bitwise, setup, verdict_of,
};

const WEIGHT: f32 = 0.8;
/// Its norm is below the clip, so it is used as it is.
const GRADIENT: f32 = 0.3;

/// The first step of AdamW in fp32, as PyTorch writes it.
fn first_step(weight_decay: f32) -> AdamWState<[f32; 1]> {
    let exp_avg = 0.1 * GRADIENT;
    let exp_avg_sq = 0.05 * GRADIENT * GRADIENT;
    let change = 0.1 * (exp_avg / 0.1) / ((exp_avg_sq / 0.05).sqrt() + 1e-8);
    let weight = WEIGHT * (1.0 - 0.1 * weight_decay) - change;
    AdamWState { weight: [weight], exp_avg: [exp_avg], exp_avg_sq: [exp_avg_sq] }
}

fn audited(weight: f64, weight_if_undecayed: f64, moments: f64) -> JudgedPair {
    let residual = UpdateResidual { tensor: "w".into(), weight, weight_if_undecayed, moments };
    let mut candidate = arm(&LOSSES);
    let audit = Audit { updates: vec![residual], ..Audit::default() };
    candidate.measured.probes.entry(1).or_default().audit = Some(audit);
    bitwise(&arm(&LOSSES), &candidate)
}

#[test]
fn an_audit_tells_lost_decay_from_wrong_moments_and_a_wrong_change() {
    assert!(audited(1.0, 1.0, 1.0).passed);
    assert_first_finding(&audited(9.0, 0.5, 0.5), Check::Update, "weight decay was left out");
    assert_first_finding(&audited(0.5, 0.5, 1.1), Check::Update, "its moments do not follow");
    assert_first_finding(&audited(1.1, 1.1, 0.5), Check::Update, "its change does not follow");
}

/// The candidate has the weights around its first step. Of the baseline, only `optimizer` is known.
fn rebuilt(after: f32, optimizer: Option<Optimizer>) -> JudgedPair {
    let tensors = Tensors::new();
    let mut candidate = tensors.arm(&[("w", &[GRADIENT])]);
    for (step, weight) in [(1, WEIGHT), (2, after)] {
        let weights = tensors.vectors(&[("w", &[weight])]);
        candidate.measured.probes.entry(step).or_default().weights = weights;
    }
    let mut baseline = arm(&LOSSES);
    baseline.observed.optimizer = optimizer;
    let terms = Terms::new(Criterion::Bitwise);
    let setup = setup("llama-tiny");
    let mut evidence = Evidence::new(Some(&baseline), &candidate, &terms);
    evidence.setup = Some(&setup);
    verdict_of(&evidence)
}

#[test]
fn gradients_that_are_each_clipped_alone_are_named() {
    let tensors = Tensors::new();
    let setup = setup("llama-tiny");
    let mut candidate = arm(&LOSSES);
    let mut weight = f64::from(WEIGHT);
    let mut moments = [0.0; 2];
    // Adam hides a factor that stays, so the gradients are clipped at the first step alone.
    for (step, large) in [(1, 50.0), (2, 0.0), (3, 0.0)] {
        let own = if step == 1 { 2.0 } else { 0.5 };
        let mut probe = tensors.gradients(&[("w", &[own]), ("large", &[large])]);
        probe.weights = tensors.vectors(&[("w", &[weight as f32])]);
        candidate.measured.probes.insert(step, probe);
        let adamw = setup.training.adamw(step as usize);
        moments = adamw.moments(moments, f64::from(own).min(1.0));
        weight = adamw.decay * weight - adamw.change(moments);
    }
    let mut baseline = arm(&LOSSES);
    baseline.observed.optimizer = Some(Optimizer::AdamW);
    let terms = Terms::new(Criterion::Bitwise);
    let mut evidence = Evidence::new(Some(&baseline), &candidate, &terms);
    evidence.setup = Some(&setup);
    assert_first_finding(&verdict_of(&evidence), Check::Update, "each clipped by their own norm");
}

#[test]
fn recorded_weights_are_held_to_adamw_only_where_an_arm_is_known_to_run_it() {
    let [honest] = first_step(0.1).weight;
    let [undecayed] = first_step(0.0).weight;
    let adamw = Some(Optimizer::AdamW);
    assert_passes(&rebuilt(honest, adamw), Check::Update);
    let sensitivity = rebuilt(honest, adamw).coverage[&Check::Update].sensitivity.unwrap();
    assert!((1e-3..2e-3).contains(&sensitivity), "{sensitivity}");
    assert_first_finding(&rebuilt(undecayed, adamw), Check::Update, "without weight decay");
    assert_first_finding(&rebuilt(WEIGHT, adamw), Check::Update, "1 tensor not at all");
    let uncorrected = honest + (WEIGHT - undecayed) * (1.0 - 0.1 / 0.05_f32.sqrt());
    assert_first_finding(&rebuilt(uncorrected, adamw), Check::Update, "no bias correction");
    assert_first_finding(&rebuilt(-WEIGHT, adamw), Check::Update, "otherwise than by AdamW");
    assert_eq!(rebuilt(WEIGHT, None).checks[&Check::Update], Status::NotRun);
}

#[test]
fn a_norm_that_was_summed_exactly_is_held_more_closely_to_its_gradients() {
    let tensors = Tensors::new();
    let reporting = |norm: f64, is_exact| {
        let mut candidate = tensors.arm(&[("w", &[3.0, 4.0])]);
        candidate.measured.curve.grad_norm = vec![Some(norm), None, None];
        candidate.observed.exact_norm = is_exact;
        bitwise(&arm(&LOSSES), &candidate)
    };
    // A norm that fits is no finding, and shows no update either.
    for honest in [reporting(5.0, true), reporting(5.00001, false)] {
        assert!(honest.passed);
        assert_eq!(honest.checks[&Check::Update], Status::NotRun);
    }
    assert_first_finding(&reporting(5.00001, true), Check::Update, "counted twice or left out");
    assert_first_finding(&reporting(5.001, false), Check::Update, "counted twice or left out");
}

#[test]
fn an_arm_that_disagrees_with_its_own_state_fails() {
    let changed = |change: fn(&mut ArmRecord)| {
        let mut baseline = arm(&LOSSES);
        baseline.measured.digests.updated.insert(2, "a".into());
        let mut candidate = baseline.clone();
        change(&mut candidate);
        bitwise(&baseline, &candidate)
    };
    let mean = changed(|arm| arm.measured.token_means = vec![5.0, 4.00001, 3.0]);
    assert_first_finding(&mean, Check::Update, "tokens are weighted wrongly");
    let resume = changed(|arm| arm.measured.lost_in_resume = Some(vec!["the weight of w".into()]));
    assert_first_finding(&resume, Check::Update, "not its saved state");
    let weights = changed(|arm| drop(arm.measured.digests.updated.insert(2, "b".into())));
    assert_first_finding(&weights, Check::Update, "the weights differ after step 2");
    let stale = changed(|arm| {
        let audit = Audit { stale: vec!["w".into()], ..Audit::default() };
        arm.measured.probes.entry(3).or_default().audit = Some(audit);
    });
    assert_first_finding(&stale, Check::Update, "stale weights");
}
