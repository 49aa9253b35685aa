//! Pairs whose baseline is run in the candidate's shadow. The trainer here is SGD on two vectors.

use std::cell::Cell;

use parity_judge::{
    ArmPlan, Criterion, Evidence, NoiseError, NoiseSource, PairPlan, RerunError,
    ShadowPerturbation, Shadowing, Terms, attached, measure_noise,
};
use parity_schema::arm::Precision;
use parity_schema::judged::JudgedPair;
use parity_schema::record::ArmRecord;
use parity_schema::result::{Check, Status, Verdict};
use serde_json::{Value, json};

use crate::support::*;

const STEPS: i64 = 3;
const NAMES: [&str; 2] = ["a", "b"];

/// The weights that a step starts from. Every run has the candidate's, as a shadow does.
fn weights(step: i64) -> [f32; 2] {
    [1.0, -2.0].map(|weight| weight - 0.125 * (step - 1) as f32)
}

/// One way of training, by what it does to the honest one.
#[derive(Clone)]
struct Trainer {
    /// What the gradient of `a` is multiplied by, at each step.
    gradient: [f32; 3],
    /// And its update.
    update: [f32; 3],
    /// And the norm that the optimizer gets of it.
    used: f64,
    /// Of that gradient.
    elements: usize,
    loss: f64,
    rates: [f64; 3],
    kept_steps: i64,
    /// Whether it keeps its last gradients in any case, as an explicit recorder does.
    probes_last: bool,
    /// These are laid over `observed.json`, `recording.json`, and each step of the latter.
    observed: Value,
    recording: Value,
    step: Value,
    batch: &'static str,
}

fn honest() -> Trainer {
    Trainer {
        gradient: [1.0; 3],
        elements: 2,
        update: [1.0; 3],
        used: 1.0,
        loss: 1.0,
        rates: [0.125; 3],
        kept_steps: STEPS,
        probes_last: false,
        observed: json!({}),
        recording: json!({}),
        step: json!({}),
        batch: "batch",
    }
}

impl Trainer {
    fn run(&self, tensors: &Tensors) -> ArmRecord {
        let mut arm = arm(&LOSSES.map(|loss| loss * self.loss));
        let mut observed = Vec::new();
        let mut recorded = Vec::new();
        for (index, step) in (1..=STEPS).enumerate() {
            let gradient = vec![self.gradient[index]; self.elements];
            let after = weights(step).map(|weight| weight - 0.125 * self.update[index]);
            if step <= self.kept_steps || (self.probes_last && step == STEPS) {
                let probe = tensors.gradients(&[("a", &gradient), ("b", &[1.0; 2])]);
                arm.measured.probes.insert(step, probe);
            }
            if step <= self.kept_steps {
                arm.updated
                    .insert(step, tensors.vectors(&[("a", &after), ("b", &weights(step + 1))]));
            }
            arm.measured.digests.batches.insert(step, self.batch.into());
            arm.measured.digests.updated.insert(step, format!("{after:?}"));
            observed.push(json!({"step": step, "rates": [self.rates[index]], "tokens": 32}));
            let norms = json!({"a": self.used, "b": 1.0});
            let digest = format!("{gradient:?}");
            let plain =
                json!({"step": step, "rows": [4, 32], "gradients": digest, "used_norms": norms});
            for (name, norm) in [("a", self.gradient[index]), ("b", 1.0)] {
                arm.gradient_norms.entry(name.into()).or_default().insert(step, norm.into());
            }
            recorded.push(over(plain, &self.step));
        }
        let start = tensors.vectors(&NAMES.map(|name| (name, &[1.0, -2.0][..])));
        arm.measured.probes.entry(1).or_default().weights = start;
        arm.measured.digests.weights = NAMES.map(|name| (name.into(), "start".into())).into();
        let run = json!({"steps": observed, "controls": ["deterministic"]});
        arm.observed.run = serde_json::from_value(over(run, &self.observed)).unwrap();
        let all = NAMES.map(|name| json!({"name": name, "elements": 2, "is_trained": true}));
        let recording = json!({"is_attached": true, "tensors": all, "steps": recorded});
        arm.observed.recording = serde_json::from_value(over(recording, &self.recording)).unwrap();
        arm
    }
}

/// A baseline whose gradients move by as much as its weights are perturbed.
struct Baseline<'a> {
    trainer: Trainer,
    tensors: &'a Tensors,
    /// The step at which a near tie flips, under a negative perturbation alone.
    tie: Option<usize>,
    /// How much each run adds to the gradients of the one before, after step 1.
    chance: f32,
    /// Whether its runs after the second have no distances.
    falls_silent: bool,
    runs: Cell<usize>,
}

impl Shadowing for Baseline<'_> {
    fn follow(&self, perturbation: Option<ShadowPerturbation>) -> Result<ArmRecord, RerunError> {
        self.runs.set(self.runs.get() + 1);
        let size = perturbation.map_or(0.0, |perturbation| perturbation.weights) as f32;
        let mut trainer = self.trainer.clone();
        trainer.gradient = trainer.gradient.map(|factor| factor * (1.0 + size));
        if let Some(index) = self.tie.filter(|_| size < 0.0) {
            trainer.gradient[index] *= 1.01;
        }
        for factor in &mut trainer.gradient[1..] {
            *factor += self.chance * (self.runs.get() - 1) as f32;
        }
        let mut arm = trainer.run(self.tensors);
        let steps = &mut arm.observed.recording.as_mut().unwrap().steps;
        let is_silent = self.falls_silent && self.runs.get() > 2;
        for (index, step) in steps.iter_mut().enumerate().filter(|_| !is_silent) {
            let moved = f64::from(trainer.gradient[index] - self.trainer.gradient[index]).abs();
            step.gradient_distances =
                [("a".into(), moved * (trainer.elements as f64).sqrt())].into();
        }
        Ok(arm)
    }

    fn reads_alike(&self) -> bool {
        true
    }
}

fn try_judging(
    own: &Trainer,
    shadow: &Baseline,
    candidate: &Trainer,
) -> Result<JudgedPair, NoiseError> {
    let baseline = Trainer { kept_steps: 0, ..own.clone() }.run(shadow.tensors);
    let candidate = candidate.run(shadow.tensors);
    let terms = Terms::new(Criterion::Noise);
    let mut evidence = Evidence::new(Some(&baseline), &candidate, &terms);
    let arm = ArmPlan::recorded(Precision::Fp32);
    let noise = measure_noise(&evidence, &PairPlan::new(arm, arm), NoiseSource::Shadow(shadow))?;
    evidence.noise = Some(&noise);
    Ok(verdict_of(&evidence))
}

fn shadow_of<'a>(trainer: &Trainer, tensors: &'a Tensors) -> Baseline<'a> {
    let trainer = trainer.clone();
    Baseline { trainer, tensors, tie: None, chance: 0.0, falls_silent: false, runs: Cell::new(0) }
}

fn between(baseline: &Trainer, candidate: &Trainer) -> JudgedPair {
    try_judging(baseline, &shadow_of(baseline, &Tensors::new()), candidate).unwrap()
}

fn against_honest(candidate: &Trainer) -> JudgedPair {
    between(&honest(), candidate)
}

#[test]
fn rounding_passes_and_every_step_is_claimed() {
    let result = against_honest(&Trainer { gradient: [1.000_002; 3], ..honest() });
    for check in [Check::Inputs, Check::Gradients, Check::Update, Check::Loss] {
        assert_passes(&result, check);
        assert_eq!(result.coverage[&check].steps, 3);
        assert!(result.coverage[&check].sensitivity < Some(2e-4));
    }
}

#[test]
fn a_gradient_or_an_update_that_is_wrong_at_one_middle_step_fails() {
    let result = against_honest(&Trainer { gradient: [1.0, 1.001, 1.0], ..honest() });
    assert_first_finding(&result, Check::Gradients, "at step 2 the gradient of a");
    let result = against_honest(&Trainer { update: [1.0, 1.001, 1.0], ..honest() });
    assert_first_finding(
        &result,
        Check::Update,
        "at step 2, from the same gradients, the update of a",
    );
    let result = against_honest(&Trainer { update: [1.0, 1.0, f32::NAN], ..honest() });
    assert_first_finding(&result, Check::Update, "is not finite");
}

#[test]
fn bf16_widens_the_gradients_bounds_and_not_the_updates() {
    let bf16 = Trainer { observed: json!({"dtypes": {"compute": ["bfloat16"]}}), ..honest() };
    assert_passes(
        &against_honest(&Trainer { gradient: [1.004; 3], ..bf16.clone() }),
        Check::Gradients,
    );
    let result = against_honest(&Trainer { update: [1.001; 3], ..bf16 });
    assert_first_finding(&result, Check::Update, "1.0010 times the baseline's");
}

#[test]
fn a_cast_that_the_candidate_never_asked_for_widens_nothing() {
    let cast = Trainer { observed: json!({"dtypes": {"activations": ["bfloat16"]}}), ..honest() };
    let rounded = Trainer { gradient: [1.004; 3], ..cast.clone() };
    assert_first_finding(&against_honest(&rounded), Check::Gradients, "gradient of a");
    assert_passes(&between(&cast, &rounded), Check::Gradients);
}

#[test]
fn clipping_that_misses_a_tensor_fails_though_the_optimizer_hides_it() {
    let result = against_honest(&Trainer { used: 3.0, ..honest() });
    assert_first_finding(
        &result,
        Check::Update,
        "gets 3.0000 times what the baseline's gets for a",
    );
}

#[test]
fn a_limit_of_zero_excuses_no_update() {
    let step = json!({"clip_norm": 0.0});
    let result = against_honest(&Trainer { used: 0.0, update: [0.0; 3], step, ..honest() });
    assert_first_finding(&result, Check::Update, "gets 0.0000 times what the baseline's gets");
}

#[test]
fn a_baseline_that_draws_by_chance_after_its_first_step_is_refused() {
    let tensors = Tensors::new();
    let shadow = Baseline { chance: 0.1, ..shadow_of(&honest(), &tensors) };
    let candidate = Trainer { gradient: [1.03; 3], ..honest() };
    let error = try_judging(&honest(), &shadow, &candidate).unwrap_err().to_string();
    assert!(error.contains("run again, it has other bits in its gradients at step 2"), "{error}");

    let silent = Baseline { chance: 0.1, falls_silent: true, ..shadow_of(&honest(), &tensors) };
    assert!(try_judging(&honest(), &silent, &candidate).is_err());

    let steady = shadow_of(&honest(), &tensors);
    try_judging(&honest(), &steady, &candidate).unwrap();
    assert_eq!(steady.runs.get(), 2);
}

#[test]
fn a_run_under_other_names_is_still_held_to_its_later_losses() {
    let tensors = Tensors::new();
    let first = honest().run(&tensors);
    let mut again = Trainer { update: [2.0; 3], ..honest() }.run(&tensors);
    assert!(attached::check_repeats(&first, &again, false).is_ok());
    again.measured.curve.loss[2] += 0.5;
    let error = attached::check_repeats(&first, &again, false).unwrap_err().to_string();
    assert!(error.contains("its loss at step 3"), "{error}");
}

#[test]
fn a_frozen_tensor_and_coarser_master_weights_are_named() {
    let tensors =
        json!([{"name": "a", "elements": 2}, {"name": "b", "elements": 2, "is_trained": true}]);
    let result = against_honest(&Trainer { recording: json!({"tensors": tensors}), ..honest() });
    assert_first_finding(&result, Check::Update, "the candidate has frozen a");
    let observed = json!({"dtypes": {"weights": ["bfloat16"]}});
    let result = against_honest(&Trainer { observed, ..honest() });
    assert_first_finding(&result, Check::Update, "updates its weights in bf16");
}

#[test]
fn a_near_tie_that_flips_in_one_step_gets_the_opposite_perturbation() {
    let tensors = Tensors::new();
    let flipped = Trainer { gradient: [1.0, 1.01, 1.0], ..honest() };
    let shadow = Baseline { tie: Some(1), ..shadow_of(&honest(), &tensors) };
    assert_passes(&try_judging(&honest(), &shadow, &flipped).unwrap(), Check::Gradients);
    assert_eq!(shadow.runs.get(), 3);

    // The tie excuses no other step.
    let elsewhere = Trainer { gradient: [1.0, 1.0, 1.01], ..honest() };
    let result = try_judging(&honest(), &shadow, &elsewhere).unwrap();
    assert_first_finding(&result, Check::Gradients, "at step 3");
}

#[test]
fn a_loss_on_another_scale_is_not_run_and_one_that_is_slightly_off_fails() {
    let result = against_honest(&Trainer { loss: 0.5, ..honest() });
    assert_passes(&result, Check::Gradients);
    assert_eq!(result.checks[&Check::Loss], Status::NotRun);
    let observed = json!({"dtypes": {"compute": ["bfloat16"]}});
    let result = against_honest(&Trainer { loss: 1.005, observed, ..honest() });
    assert_first_finding(&result, Check::Loss, "at step 1 the loss is");
}

#[test]
fn past_the_kept_steps_the_rates_are_still_held_and_the_coverage_says_so() {
    let short = Trainer { kept_steps: 1, ..honest() };
    let result = between(&short, &short);
    assert_passes(&result, Check::Update);
    assert_eq!((result.coverage[&Check::Update].steps, result.coverage[&Check::Update].of), (1, 3));
    assert!(result.notes.iter().any(|note| note.contains("kept for 1 step of 3")));
    let result = between(&short, &Trainer { rates: [0.125, 0.125, 0.25], ..short.clone() });
    assert_first_finding(&result, Check::Update, "at step 3 the learning rate is 2.500e-1");
}

#[test]
fn past_the_kept_steps_each_gradients_norm_is_still_held() {
    let short = Trainer { kept_steps: 1, elements: 16, ..honest() };
    let drifted = Trainer { gradient: [1.0, 1.01, 1.02], ..short.clone() };
    assert_passes(&between(&short, &drifted), Check::Gradients);
    for (factor, ratio) in [(0.5, "0.500"), (0.0, "0.000"), (f32::NAN, "NaN")] {
        let result = between(&short, &Trainer { gradient: [1.0, factor, 1.0], ..short.clone() });
        assert_first_finding(&result, Check::Gradients, &format!("of a has {ratio} times"));
    }
}

#[test]
fn once_runs_have_drifted_far_apart_only_a_gradient_that_is_gone_fails() {
    let tensors = Tensors::new();
    let short = Trainer { kept_steps: 1, elements: 16, ..honest() };
    let judged = |last| {
        let shadow = Baseline { chance: 0.5, ..shadow_of(&short, &tensors) };
        try_judging(&short, &shadow, &Trainer { gradient: [1.0, 1.0, last], ..short.clone() })
    };
    assert_passes(&judged(9.0).unwrap(), Check::Gradients);
    assert_first_finding(&judged(0.0).unwrap(), Check::Gradients, "has 0.000 times");
}

#[test]
fn the_norm_of_a_gradient_that_is_almost_a_scalar_is_not_held() {
    let scalar = |gradient| Trainer { kept_steps: 1, gradient, ..honest() };
    assert_passes(&between(&scalar([1.0, 0.1, 1.0]), &scalar([1.0, 0.01, 1.0])), Check::Gradients);
}

#[test]
fn a_gradient_that_starts_at_zero_has_its_norm_held_once_it_has_one() {
    let late = |gradient| Trainer { kept_steps: 1, elements: 16, gradient, ..honest() };
    let result = between(&late([0.0, 1.0, 1.0]), &late([0.0, 1.0, 0.5]));
    assert_first_finding(&result, Check::Gradients, "at step 3 the gradient of a has 0.500 times");
}

#[test]
fn the_norm_of_what_rounding_leaves_of_a_zero_is_not_held() {
    let residue = |gradient| Trainer { kept_steps: 1, elements: 16, gradient, ..honest() };
    let result = between(&residue([1e-9; 3]), &residue([2e-9, 9e-9, 1e-10]));
    assert_passes(&result, Check::Gradients);
}

#[test]
fn a_last_probe_past_the_kept_steps_is_still_compared() {
    let recorded = json!({"is_attached": false});
    let probing = Trainer { kept_steps: 1, probes_last: true, recording: recorded, ..honest() };
    let result = between(&probing, &Trainer { gradient: [1.0, 1.0, 1.000_002], ..probing.clone() });
    assert_passes(&result, Check::Gradients);
    assert_eq!(result.coverage[&Check::Gradients].steps, 2);
    let result = between(&probing, &Trainer { gradient: [1.0, 1.0, 1.001], ..probing.clone() });
    assert_first_finding(&result, Check::Gradients, "at step 3 the gradient of a");
}

#[test]
fn other_batches_fail_and_other_padding_does_not() {
    let other = Trainer { batch: "other", ..honest() };
    assert_first_finding(&against_honest(&other), Check::Inputs, "different batches");
    let result = against_honest(&Trainer { step: json!({"rows": [4, 40]}), ..other });
    assert_passes(&result, Check::Gradients);
    assert!(result.coverage[&Check::Inputs].unseen[0].contains("in different forms"));
}

#[test]
fn a_gradient_that_cannot_be_read_is_not_run_and_its_update_is_still_held() {
    let recording = json!({"unread": {"gradients": {"a": "it is gone"}}});
    let unread = Trainer { recording, gradient: [9.0; 3], ..honest() };
    let result = against_honest(&unread);
    assert_passes(&result, Check::Update);
    assert_eq!(result.checks[&Check::Gradients], Status::NotRun);
    assert_eq!(
        result.coverage[&Check::Gradients].why.as_deref(),
        Some("the gradient of a cannot be read: it is gone")
    );
    assert_first_finding(
        &against_honest(&Trainer { update: [2.0; 3], ..unread }),
        Check::Update,
        "of a",
    );
}

#[test]
fn weights_that_cannot_be_read_are_neither_a_bug_nor_a_pass() {
    let tensors = Tensors::new();
    let unread =
        Trainer { recording: json!({"unread": {"weights": {"a": "it is on disk"}}}), ..honest() };
    let arm = unread.run(&tensors);
    assert_error(&bitwise(&arm, &arm), "a cannot be read: it is on disk");
    let by_hand =
        Trainer { recording: json!({"unequal_at_start": ["b"]}), ..honest() }.run(&tensors);
    assert_error(&bitwise(&by_hand, &by_hand), "shards that were cut by hand");
}

#[test]
fn equal_runs_need_no_noise_and_unequal_ones_do() {
    let tensors = Tensors::new();
    let digests_only = Trainer { kept_steps: 0, ..honest() };
    let arm = digests_only.run(&tensors);
    let terms = Terms::new(Criterion::Noise);
    let result = judged(&arm, &arm, &terms);
    assert_eq!(result.verdict, Verdict::Bitwise);
    assert_passes(&result, Check::Gradients);
    assert_passes(&result, Check::Update);

    let other = Trainer { gradient: [1.0, 1.0, 2.0], ..digests_only.clone() }.run(&tensors);
    assert_error(&judged(&arm, &other, &terms), "none was measured");
    assert_first_finding(&bitwise(&arm, &other), Check::Gradients, "at step 3");
    let other = Trainer { update: [1.0, 1.0, 2.0], ..digests_only }.run(&tensors);
    assert_first_finding(&bitwise(&arm, &other), Check::Update, "after step 3");
}

#[test]
fn a_command_that_does_not_repeat_itself_is_refused() {
    let tensors = Tensors::new();
    let wandering = Trainer { gradient: [1.000_001; 3], ..honest() };
    let error = try_judging(&honest(), &shadow_of(&wandering, &tensors), &honest()).unwrap_err();
    assert!(error.to_string().contains("the baseline's command does not repeat itself"), "{error}");

    let repeats = |first: &Trainer| {
        attached::check_repeats(&first.run(&tensors), &wandering.run(&tensors), true)
    };
    assert!(repeats(&honest()).unwrap_err().to_string().contains("--keep-kernels"));
    let allowed = Trainer { observed: json!({"controls": []}), ..honest() };
    assert!(repeats(&allowed).is_ok());
    assert!(
        repeats(&Trainer { batch: "other", ..allowed })
            .unwrap_err()
            .to_string()
            .contains("another batch")
    );
}

#[test]
fn a_scaler_that_skips_to_the_end_is_no_pass_even_in_both_arms() {
    let scaled = Trainer { step: json!({"has_scaler": true}), kept_steps: 0, ..honest() };
    let mut arm = scaled.run(&Tensors::new());
    arm.measured.probes.clear();
    let mut with_norms = |norms: [Option<f64>; 3]| {
        arm.measured.curve.grad_norm = norms.into();
        judged(&arm, &arm, &Terms::new(Criterion::Noise))
    };
    let settled = with_norms([None, Some(1.0), Some(1.0)]);
    assert_passes(&settled, Check::Update);
    assert_eq!(settled.coverage[&Check::Update].steps, 2);
    assert_error(&with_norms([Some(1.0), None, None]), "loss scaler skipped");
    assert_error(&with_norms([None; 3]), "loss scaler skipped");
}

#[test]
fn other_rates_fail_where_the_update_is_too_small_to_show_them() {
    let tiny = Trainer { update: [1e-6; 3], ..honest() };
    let result = between(&tiny, &Trainer { rates: [0.25; 3], ..tiny.clone() });
    assert_first_finding(&result, Check::Update, "at step 1 the learning rate is 2.500e-1");
    // Two optimizers may mean other things by a rate.
    assert_passes(&against_honest(&Trainer { rates: [0.25; 3], ..honest() }), Check::Update);
}

#[test]
fn dropout_that_the_control_has_hidden_still_fails() {
    let result = against_honest(&Trainer { recording: json!({"drop_rates": [0.9]}), ..honest() });
    assert_first_finding(&result, Check::Activations, "dropout of 0.9, and the baseline with no");
}
