//! Small errors in bf16, and what shows inside a model. The trainer here has three modules in a
//! row, and noise of 1% on its gradients and of 0.3% on its activations.

use parity_judge::{
    ArmPlan, Criterion, Evidence, Noise, NoiseSource, PairPlan, RerunError, ShadowPerturbation,
    Shadowing, Terms, is_near_miss, measure_noise, needs_own_rounding,
};
use parity_schema::arm::{Declared, Precision, Strategy};
use parity_schema::judged::JudgedPair;
use parity_schema::record::{ArmRecord, Probe};
use parity_schema::result::{Check, Status};
use parity_spec::HostTensor;
use parity_spec::digest::{mix, of_text};
use serde_json::{Value, json};

use crate::support::*;

const SIDE: usize = 32;
const WEIGHTS: [&str; 3] = ["layers.0.weight", "layers.1.weight", "head.weight"];
const SITES: [&str; 8] = [
    "output|32|0|layers.0",
    "input|32|0|layers.1.out",
    "output|32|0|layers.1.out",
    "output|32|0|layers.1",
    "scores|32|0|head",
    "gradient|32|0|layers.1",
    "gradient|32|0|layers.0",
    "output|32|0|head",
];
const GRADIENT_NOISE: f32 = 0.01;
const SITE_NOISE: f32 = 0.003;

/// Changes the values of a gradient or a site, given the step and its name.
type Bug = fn(i64, &str, &mut [f32]);

/// Of unit variance.
fn drawn(what: &str) -> Vec<f32> {
    let uniform = |index: usize| (mix(of_text(what) ^ index as u64) >> 40) as f32 / 2f32.powi(24);
    (0..SIDE * SIDE).map(|index| (uniform(index) - 0.5) * 12f32.sqrt()).collect()
}

fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

fn add_noise(values: &mut [f32], size: f32, seed: &str) {
    values.iter_mut().zip(drawn(seed)).for_each(|(value, noise)| *value += size * noise);
}

#[derive(Clone)]
struct Trainer {
    /// Names its own rounding. The baseline has none.
    rounding: &'static str,
    bug: Bug,
    /// These are laid over `recording.json`, and each of its steps.
    recording: Value,
    step: Value,
    /// Each call of rank 0, as its phase, kind, dtype, payload and wait.
    calls: &'static [&'static str],
    batch: &'static str,
    declared: Option<Declared>,
}

fn baseline() -> Trainer {
    let (recording, step) = (json!({}), json!({}));
    Trainer {
        rounding: "",
        bug: |_, _, _| {},
        recording,
        step,
        calls: &[],
        batch: "batch",
        declared: None,
    }
}

fn honest() -> Trainer {
    Trainer { rounding: "candidate", ..baseline() }
}

impl Trainer {
    fn values(&self, step: i64, name: &str, noise: f32) -> Vec<f32> {
        let mut values = drawn(&format!("{step} {name}"));
        if !self.rounding.is_empty() {
            add_noise(&mut values, noise, &format!("{step} {name} {}", self.rounding));
        }
        (self.bug)(step, name, &mut values);
        values
    }

    fn samples(&self, step: i64) -> Vec<(String, HostTensor)> {
        let table = |(order, site): (usize, &&str)| {
            let rows = self.values(step, site, SITE_NOISE);
            let keyed =
                rows.chunks(SIDE).zip(0..).map(|(row, key)| [&[0.0, key as f32], row].concat());
            let values = keyed.flatten().collect();
            (format!("0|{order}|{site}"), HostTensor { shape: vec![SIDE, SIDE + 2], values })
        };
        SITES.iter().enumerate().map(table).collect()
    }

    fn run(&self, tensors: &Tensors) -> ArmRecord {
        let mut arm = arm(&[5.0; 6]);
        arm.declared = self.declared;
        let mut steps = Vec::new();
        for step in 1..=6 {
            let gradient = |name: &str| {
                let values = self.values(step, name, GRADIENT_NOISE);
                (name.to_owned(), HostTensor { shape: vec![SIDE, SIDE], values })
            };
            let gradients = tensors.file(&WEIGHTS.map(gradient));
            arm.measured.probes.insert(step, Probe { gradients, ..Probe::default() });
            arm.measured.digests.batches.insert(step, self.batch.into());
            arm.updated.insert(step, Vec::new());
            arm.samples.insert(step, tensors.file(&self.samples(step)));
            let each = |value: f64| Value::from_iter(WEIGHTS.map(|name| (name, value)));
            let plain = json!({
                "step": step,
                "gradient_distances": each(f64::from(GRADIENT_NOISE) * SIDE as f64),
                "gradient_slopes": each(0.003),
                "worst_rows": each(0.015),
            });
            steps.push(over(plain, &self.step));
        }
        let run = json!({"dtypes": {"compute": ["bfloat16"]}, "steps": [{"tokens": 1}]});
        arm.observed.run = serde_json::from_value(run).unwrap();
        let recording = over(json!({"is_attached": true, "steps": steps}), &self.recording);
        arm.observed.recording = serde_json::from_value(recording).unwrap();
        if !self.calls.is_empty() {
            let events = Vec::from_iter(self.calls.iter().map(|call| event(call)));
            let trace = json!([{"rank": 0, "step": 1, "events": events}]);
            arm.measured.traces = serde_json::from_value(trace).unwrap();
        }
        arm
    }
}

fn event(call: &str) -> Value {
    let keys = ["phase", "kind", "dtype", "payload", "wait"];
    let rest =
        json!({"axis": "world", "elements": 99, "unit": "", "start_us": 0, "duration_us": 0});
    over(Value::from_iter(keys.into_iter().zip(call.split(' '))), &rest)
}

struct Shadow<'a>(&'a Trainer, &'a Tensors);

impl Shadowing for Shadow<'_> {
    fn follow(&self, perturbation: Option<ShadowPerturbation>) -> Result<ArmRecord, RerunError> {
        let rounding = perturbation.map_or("", |_| "perturbed");
        Ok(Trainer { rounding, ..self.0.clone() }.run(self.1))
    }

    fn reads_alike(&self) -> bool {
        true
    }
}

fn between(baseline: &Trainer, candidate: &Trainer) -> JudgedPair {
    let tensors = Tensors::new();
    judged(&baseline.run(&tensors), &Shadow(baseline, &tensors), &candidate.run(&tensors))
}

fn judged(due: &ArmRecord, shadow: &Shadow, seen: &ArmRecord) -> JudgedPair {
    judged_with(due, shadow, seen, |noise| noise)
}

fn judged_with(
    due: &ArmRecord,
    shadow: &Shadow,
    seen: &ArmRecord,
    adjust: impl Fn(Noise) -> Noise,
) -> JudgedPair {
    let terms = Terms::new(Criterion::Noise);
    let mut evidence = Evidence::new(Some(due), seen, &terms);
    let arm = ArmPlan::recorded(Precision::Bf16);
    let source = NoiseSource::Shadow(shadow);
    let noise = adjust(measure_noise(&evidence, &PairPlan::new(arm, arm), source).unwrap());
    evidence.noise = Some(&noise);
    verdict_of(&evidence)
}

fn with_bug(bug: Bug) -> JudgedPair {
    between(&baseline(), &Trainer { bug, ..honest() })
}

fn spoil_gradients(_: i64, name: &str, values: &mut [f32]) {
    if name.ends_with("weight") {
        add_noise(values, 0.2, "bug");
    }
}

#[test]
fn rounding_passes_in_gradients_and_activations() {
    let result = between(&baseline(), &honest());
    assert_passes(&result, Check::Gradients);
    assert_passes(&result, Check::Activations);
    assert_eq!(result.activations.len(), SITES.len());
}

/// As from a long sum early in backward.
fn round_more(step: i64, name: &str, values: &mut [f32]) {
    let seed = format!("own {step} {name}");
    if name.ends_with("weight") {
        add_noise(values, 5.5 * GRADIENT_NOISE, &seed);
    } else if name == "gradient|32|0|layers.0" {
        add_noise(values, 10.0 * SITE_NOISE, &seed);
    }
}

/// Allows for the rounding of a trainer whose step in a finer precision is the baseline's.
fn with_own_rounding(bug: Bug) -> JudgedPair {
    let tensors = Tensors::new();
    let seen = Trainer { bug, ..honest() }.run(&tensors);
    let own = Trainer { bug: round_more, ..honest() }.run(&tensors);
    let mut fine = baseline().run(&tensors);
    fine.measured.curve.loss[0] += 1e-6;
    let adjust = |noise: Noise| noise.with_own(&own.measured, &fine.measured).unwrap();
    judged_with(&baseline().run(&tensors), &Shadow(&baseline(), &tensors), &seen, adjust)
}

#[test]
fn a_narrow_miss_is_one_even_if_its_place_in_backward_is_named() {
    let narrow = with_bug(round_more);
    assert_first_finding(&narrow, Check::Activations, "backward first parts");
    assert!(is_near_miss(&narrow));
    assert!(needs_own_rounding(&narrow));
    assert!(!needs_own_rounding(&between(&baseline(), &honest())));
    assert!(with_own_rounding(round_more).passed);
}

#[test]
fn a_trainers_own_rounding_excuses_nothing_in_forward() {
    let scaled: Bug = |_, name, values| {
        scale(values, if name == "output|32|0|layers.0" { 1.03 } else { 1.0 });
    };
    assert!(!is_near_miss(&with_bug(scaled)));
    assert_first_finding(&with_own_rounding(scaled), Check::Activations, "part in layers.0");

    let at_one_step = with_bug(|step, name, values| {
        round_more(step, name, values);
        let is_off = step == 1 && name == "output|32|0|layers.0";
        scale(values, if is_off { 1.03 } else { 1.0 });
    });
    assert_first_finding(&at_one_step, Check::Activations, "part in layers.0");
    assert!(!needs_own_rounding(&at_one_step));
}

#[test]
fn a_trainers_own_rounding_is_not_named_ahead_of_its_bug() {
    let halved: Bug = |step, name, values| {
        round_more(step, name, values);
        scale(values, if name == "layers.0.weight" { 0.5 } else { 1.0 });
    };
    assert!(needs_own_rounding(&with_bug(halved)));
    assert_first_finding(&with_own_rounding(halved), Check::Gradients, "layers.0.weight is half");

    let in_backward: Bug = |step, name, values| {
        round_more(step, name, values);
        if ["gradient|32|0|layers.0", "layers.0.weight"].contains(&name) {
            add_noise(values, 0.5, "bug");
        }
    };
    assert_first_finding(&with_own_rounding(in_backward), Check::Activations, "way to layers.0");
}

#[test]
fn one_percent_on_every_gradient_shows_over_the_steps() {
    let result = with_bug(|_, name, values| {
        scale(values, if name.ends_with("weight") { 1.01 } else { 1.0 })
    });
    assert_first_finding(
        &result,
        Check::Gradients,
        "over 6 steps the whole gradient is scaled by 1.010",
    );
}

#[test]
fn three_percent_on_one_gradient_shows_at_one_step() {
    let result = with_bug(|step, name, values| {
        scale(values, if (step, name) == (4, WEIGHTS[0]) { 1.03 } else { 1.0 });
    });
    assert_first_finding(
        &result,
        Check::Gradients,
        "at step 4 the gradient of layers.0.weight is scaled by 1.03",
    );
}

#[test]
fn one_row_shows_though_the_tensor_is_within_its_bound() {
    let result = with_bug(|_, name, values| {
        scale(&mut values[5 * SIDE..6 * SIDE], if name == WEIGHTS[2] { 0.8 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "is scaled by 0.80 in row 5 (a row's gap");
}

#[test]
fn rows_that_one_gradient_alone_has_lost_are_no_missing_batch() {
    let result = with_bug(|_, name, values| {
        scale(&mut values[..5 * SIDE], if name == WEIGHTS[0] { 0.0 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "is scaled by 0.00 in rows 0 to 4");
}

#[test]
fn a_finding_that_repeats_in_every_layer_is_made_once() {
    let result = with_bug(|_, name, values| {
        scale(values, if WEIGHTS[..2].contains(&name) { 0.7 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "the same holds for 1 more of layers.*.weight");
    assert_eq!(result.findings.len(), 1);
    assert!(!result.findings[0].message.contains("reduction"));
}

#[test]
fn a_module_is_blamed_for_what_it_adds_and_not_for_what_it_inherits() {
    // The gap comes in below its bound, and only a later module takes it beyond that.
    let result = with_bug(|step, name, values| {
        spoil_gradients(step, name, values);
        let sizes = [0.0, 0.012, 0.02, 0.02];
        SITES
            .iter()
            .zip(sizes)
            .filter(|it| *it.0 == name)
            .for_each(|it| add_noise(values, it.1, "bug"));
    });
    assert_first_finding(
        &result,
        Check::Activations,
        "in layers.1: what it gives layers.1.out is off",
    );
    assert_eq!(json!(result)["findings"][0]["module"], "layers.1");
    let read: JudgedPair = serde_json::from_value(json!(result)).unwrap();
    assert_eq!(read, result);
}

#[test]
fn an_activation_that_is_slightly_off_at_every_step_fails_by_itself() {
    let result = with_bug(|_, name, values| {
        scale(values, if SITES[..4].contains(&name) { 0.99 } else { 1.0 })
    });
    assert_first_finding(&result, Check::Activations, "in layers.0: its output is scaled by 0.9");
    assert_eq!(result.checks[&Check::Gradients], Status::Passed);
}

#[test]
fn a_flip_at_one_step_and_a_partial_sum_are_no_findings() {
    let flip = with_bug(|step, name, values| {
        scale(&mut values[..SIDE], if (step, name) == (2, SITES[0]) { 0.0 } else { 1.0 });
    });
    assert_passes(&flip, Check::Activations);
    let partial: Bug = |_, name, values| scale(values, if name == SITES[2] { 0.5 } else { 1.0 });
    assert_passes(&with_bug(partial), Check::Activations);
    let beside_a_bug = with_bug(|step, name, values| {
        spoil_gradients(step, name, values);
        scale(values, if name == SITES[2] { 0.5 } else { 1.0 });
    });
    assert_eq!(beside_a_bug.checks[&Check::Activations], Status::Passed);
}

/// Scales the gradient that reaches the first layer, and so that of its weight.
fn scale_backward(name: &str, values: &mut [f32], factor: f32) {
    scale(values, if [SITES[6], WEIGHTS[0]].contains(&name) { factor } else { 1.0 });
}

#[test]
fn a_factor_in_backward_that_the_weights_do_not_show_is_passed_over() {
    let only_the_site: Bug = |step, name, values| {
        spoil_gradients(step, name, values);
        scale(values, if name == SITES[6] { 0.25 } else { 1.0 });
    };
    let a_partial_sum: Bug = |_, name, values| {
        scale_backward(name, values, 0.25);
        add_noise(values, if name == WEIGHTS[0] { 0.4 } else { 0.0 }, "bug");
    };
    for bug in [only_the_site, a_partial_sum] {
        let result = with_bug(bug);
        assert_first_finding(&result, Check::Gradients, "is off");
        assert_eq!(result.checks[&Check::Activations], Status::Passed);
    }
}

#[test]
fn a_factor_in_backward_is_a_divisor_only_if_the_candidate_has_as_many_of_something() {
    let message = |microbatches| {
        let step = passes(&vec![(24, 0.25, 0.0); microbatches]);
        let bug: Bug = |_, name, values| scale_backward(name, values, 0.25);
        between(&baseline(), &Trainer { bug, step, ..honest() }).findings[0].message.clone()
    };
    assert!(message(4).contains("as by a wrong divisor: the candidate has as many microbatches"));
    assert!(message(3).contains("on its way to layers.0") && !message(3).contains("divisor"));
}

#[test]
fn where_forward_agrees_backward_is_searched_whatever_its_scale() {
    let result = with_bug(|_, name, values| {
        scale(values, if name.starts_with("gradient") { 4.0 } else { 1.0 });
        scale_backward(name, values, 1.2);
    });
    assert_first_finding(&result, Check::Activations, "first parts on its way to layers.0");
    assert_first_finding(&result, Check::Activations, "gradient agrees is that of layers.1");
    assert_eq!(result.finding_modules[&0], "layers.0");
}

#[test]
fn pinning_is_fair_only_on_near_ties() {
    let pinned = |margin: f64| {
        let step = json!({"flips": {SITES[4]: {"tokens": 3, "margin": margin}}});
        between(&Trainer { step, ..baseline() }, &honest())
    };
    assert_passes(&pinned(0.01), Check::Routing);
    assert_first_finding(
        &pinned(0.5),
        Check::Routing,
        "the router in head sends tokens to experts",
    );
}

#[test]
fn a_coarser_softmax_and_another_epsilon_are_named() {
    let with = |dtype: &str, epsilon: f64| {
        let ops = json!([{"op": "softmax", "module": "layers.1", "dtype": dtype}]);
        Trainer { recording: json!({"ops": ops, "epsilons": {"norm": epsilon}}), ..baseline() }
    };
    let (fine, coarse) = (with("float32", 1e-6), with("bfloat16", 1e-6));
    let result = between(&fine, &coarse);
    assert_first_finding(&result, Check::Activations, "the softmax in layers.1 in bf16");
    assert_passes(&between(&coarse, &fine), Check::Activations);
    // A fused kernel has no softmax to be held to.
    assert!(between(&baseline(), &coarse).notes.iter().any(|note| note.contains("softmax")));
    let result = between(&fine, &with("float32", 1e-5));
    assert_first_finding(&result, Check::Activations, "norm has an epsilon of 1e-5");
}

#[test]
fn a_tolerance_lets_the_settings_differ_unless_a_control_hides_that() {
    let tensors = Tensors::new();
    let due = baseline().run(&tensors);
    let mut seen = Trainer { recording: json!({"drop_rates": [0.1]}), ..honest() }.run(&tensors);
    let terms = Terms::new(Criterion::Tolerance { atol: 0.1, rtol: 0.0 });
    assert_passes(&verdict_of(&Evidence::new(Some(&due), &seen, &terms)), Check::Loss);
    seen.observed.run.as_mut().unwrap().controls = vec!["no_dropout".into()];
    let result = verdict_of(&Evidence::new(Some(&due), &seen, &terms));
    assert_first_finding(&result, Check::Activations, "dropout of 0.1");
}

#[test]
fn collectives_are_held_to_the_baselines() {
    const GATHER: &str = "forward all_gather bf16 unknown waited";
    const REGATHER: &str = "backward all_gather bf16 unknown waited";
    const SCATTER: &str = "backward reduce_scatter fp32 gradients waited";
    let against = |calls| {
        let recording = json!({"has_coarse_weights": true});
        let due = Trainer { calls: &[GATHER, REGATHER, SCATTER], recording, ..baseline() };
        between(&due, &Trainer { calls, ..due.clone() })
    };
    let activations = &[GATHER, REGATHER, "backward all_reduce bf16 activations waited", SCATTER];
    assert_passes(&against(activations), Check::Collectives);
    for (calls, words) in [
        (&[GATHER, SCATTER][..], "backward all-gather: missing"),
        (&[GATHER, REGATHER, "backward reduce_scatter bf16 gradients waited"], "travel in bf16"),
        (&[GATHER, REGATHER, "backward reduce_scatter fp32 gradients never"], "never waited for"),
    ] {
        assert_first_finding(&against(calls), Check::Collectives, words);
    }
}

#[test]
fn the_recorders_collectives_are_held_to_the_settings_that_it_was_given() {
    const GATHER: &str = "forward all_gather bf16 unknown waited";
    const REGATHER: &str = "backward all_gather bf16 unknown waited";
    const SCATTER: &str = "backward reduce_scatter fp32 gradients waited";
    const COARSE: &str = "backward reduce_scatter bf16 gradients waited";
    let told = |strategy, calls| {
        let recording =
            json!({"is_attached": false, "is_traced": true, "has_coarse_weights": true});
        let due = Trainer { recording, calls, ..baseline() };
        let declared = Some(Declared { strategy, resume: None, states_precision: true });
        between(&due, &Trainer { calls, declared, ..due.clone() })
    };
    let fsdp2 = Strategy::new("fsdp2".parse().unwrap(), Precision::Bf16);
    assert_passes(&told(fsdp2, &[GATHER, GATHER, REGATHER, SCATTER]), Check::Collectives);
    assert_passes(&told(fsdp2, &[GATHER, SCATTER]), Check::Collectives);

    let (kept, coarse) = (&[GATHER, GATHER, SCATTER], &[GATHER, REGATHER, COARSE]);
    assert_first_finding(&told(fsdp2, kept), Check::Collectives, "backward all-gather: missing");
    assert_first_finding(&told(fsdp2, coarse), Check::Collectives, "`reduce_precision` is fp32");
    let meant =
        Strategy { reshard_after_forward: false, reduce_precision: Precision::Bf16, ..fsdp2 };
    assert_passes(&told(meant, kept), Check::Collectives);
    assert_passes(&told(meant, coarse), Check::Collectives);
}

#[test]
fn rotary_frequencies_are_read_and_their_rounding_is_named() {
    let with = |values: [f64; 2], autocasts: bool| {
        let recording = json!({"frequencies": {"rotary": values}, "autocasts": autocasts});
        Trainer { recording, ..baseline() }
    };
    let (due, rounded) = ([1.0, 0.1], [1.0, 0.100_097_656_25]);
    let against = |seen, autocasts| between(&with(due, true), &with(seen, autocasts));
    assert_passes(&against([0.100_000_001, 1.0], true), Check::Activations);
    assert_first_finding(&against([1.0, 0.08], false), Check::Activations, "up to 25.00% from");
    assert_first_finding(&against(rounded, true), Check::Activations, "been rounded to bf16");
    assert_passes(&against([0.25, 0.025], true), Check::Activations);
    assert_passes(&against(rounded, false), Check::Activations);
}

#[test]
fn one_token_stands_out_sooner_where_the_others_round_alike() {
    let bug: Bug = |_, name, values| {
        let is_after = name != SITES[0] && !name.starts_with("gradient") && name.contains('|');
        add_noise(&mut values[..SIDE], if is_after { 0.012 } else { 0.0 }, "bug");
    };
    let alike = between(&baseline(), &Trainer { bug, ..baseline() });
    assert_first_finding(&alike, Check::Activations, "layers.1.out is off (a token's gap of");
    assert_passes(&with_bug(bug), Check::Activations);
}

/// Each pass as its targets, their summed weights, and the loss's other term.
fn passes(each: &[(u64, f64, f64)]) -> Value {
    let pass = |&(targets, weights, other): &(u64, f64, f64)| {
        let loss = 5.0 * weights + other;
        json!({"targets": targets, "weights": weights, "cross_entropy": 5.0 * weights, "loss": loss})
    };
    json!({"microbatches": Vec::from_iter(each.iter().map(pass))})
}

#[test]
fn a_cause_in_the_loss_is_named_only_if_it_explains_the_gradients() {
    let scaled: Bug =
        |_, name, values| scale(values, if name.ends_with("weight") { 0.96 } else { 1.0 });
    let message = |bug, step| {
        let due = Trainer { step: passes(&[(96, 1.0, 0.1)]), ..baseline() };
        between(&due, &Trainer { bug, step, ..honest() }).findings[0].message.clone()
    };
    let means = passes(&[(36, 0.5, 0.05), (60, 0.5, 0.05)]);
    let divided = passes(&[(96, 0.96, 0.096)]);
    assert!(message(spoil_gradients, means.clone()).contains("from 36 to 60 targets"));
    assert!(message(scaled, divided.clone()).contains("a divisor of 100 and the baseline's of 96"));
    let in_backward: Bug = |_, name, values| scale_backward(name, values, 1.2);
    for bug in [spoil_gradients, in_backward] {
        assert!(message(bug, passes(&[(96, 1.0, 0.2)])).contains("is 2.00 times the"));
    }
    let one_tensor: Bug =
        |_, name, values| scale(values, if name == WEIGHTS[0] { 2.0 } else { 1.0 });
    assert!(!message(one_tensor, means).contains("mean of means"));
    let fewer = Trainer { bug: spoil_gradients, step: passes(&[(90, 1.0, 0.0)]), ..honest() };
    let result = between(&Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() }, &fewer);
    assert_first_finding(&result, Check::Gradients, "counts 90 targets, and the baseline's 96");
    assert!(!message(one_tensor, passes(&[(48, 0.5, 2.5)])).contains("term"));
    assert!(!message(spoil_gradients, divided).contains("divisor"));
}

#[test]
fn a_term_is_compared_though_two_ranks_have_the_same_rows() {
    let tensors = Tensors::new();
    let due = Trainer { step: passes(&[(96, 1.0, 0.04)]), ..baseline() };
    let message = |ranks, pass| {
        let seen = Trainer { bug: spoil_gradients, step: passes(&[pass]), ..honest() };
        let mut seen = seen.run(&tensors);
        seen.observed.ranks = Some(ranks);
        judged(&due.run(&tensors), &Shadow(&due, &tensors), &seen).findings[0].message.clone()
    };
    assert!(message(2, (48, 1.0, 0.08)).contains("scaled by the number of ranks"));
    assert!(!message(1, (48, 1.0, 0.08)).contains("term"));
    // Each rank has half of the same rows' tokens, and their sum as its loss.
    assert!(!message(2, (48, 0.5, 2.54)).contains("term"));
    // Or their mean, which is a little off each half's own.
    assert!(!message(2, (48, 1.0, 0.06)).contains("term"));
}

#[test]
fn ranks_that_weigh_alike_are_named_though_their_microbatches_go_by_tokens() {
    let mut step =
        passes(&[(12, 0.5 / 3.0, 0.0), (24, 1.0 / 3.0, 0.0), (30, 0.25, 0.0), (30, 0.25, 0.0)]);
    for pass in [2, 3] {
        step["microbatches"][pass]["rank"] = 1.into();
    }
    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let result = between(&due, &Trainer { bug: spoil_gradients, step, ..honest() });
    let words = "its ranks weigh alike, though they have from 36 to 60 targets";
    assert_first_finding(&result, Check::Gradients, words);
}

#[test]
fn a_term_or_a_weight_that_is_too_small_for_the_gradients_is_read_directly() {
    let against = |due: f64, seen: &[(u64, f64, f64)]| {
        let due = Trainer { step: passes(&[(96, 1.0, due)]), ..baseline() };
        between(&due, &Trainer { step: passes(seen), ..honest() })
    };
    assert_first_finding(&against(0.0, &[(96, 1.0, 0.003)]), Check::Loss, "of 6.0e-4 of that");
    assert_first_finding(&against(0.003, &[(96, 1.0, 0.006)]), Check::Loss, "is 2.00 times");
    let means = [(47, 0.5, 0.0), (49, 0.5, 0.0)];
    assert_first_finding(&against(0.0, &means), Check::Loss, "from 47 to 49 targets");
    let weighted = [(48, 0.51, 0.0), (48, 0.49, 0.0)];
    assert_first_finding(&against(0.0, &weighted), Check::Loss, "vary by 2.00%");

    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let step = over(passes(&means), &json!({"changes_gradients": true}));
    let rescaling = between(&due, &Trainer { step, ..honest() });
    assert_passes(&rescaling, Check::Loss);
    assert!(rescaling.notes.iter().any(|note| note.contains("a mean of means")));
    let following = Trainer { step: passes(&[(48, 0.505, 0.0), (48, 0.495, 0.0)]), ..baseline() };
    assert_passes(
        &between(&following, &Trainer { step: passes(&weighted), ..honest() }),
        Check::Loss,
    );

    // Part of the cross-entropy was not read; a term has its own backward; weights are put right later.
    assert_passes(&against(0.0, &[(48, 0.5, 2.5)]), Check::Loss);
    assert_passes(&against(0.003, &[(96, 1.0, 0.0), (0, 0.0, 0.003)]), Check::Loss);
    assert_passes(&against(0.0, &[(36, 0.5, 0.0), (60, 0.5, 0.0)]), Check::Loss);
}

#[test]
fn a_cause_at_a_later_step_is_read_from_the_shadow() {
    let tensors = Tensors::new();
    let shadow = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let bug: Bug = |step, name, values| {
        if step == 4 {
            spoil_gradients(step, name, values);
        }
    };
    let seen = Trainer { bug, step: passes(&[(36, 0.5, 0.0), (60, 0.5, 0.0)]), ..honest() };
    let result = judged(&baseline().run(&tensors), &Shadow(&shadow, &tensors), &seen.run(&tensors));
    assert_first_finding(&result, Check::Gradients, "takes a mean of means");
}

#[test]
fn label_smoothing_is_another_term_and_no_divisor() {
    let scaled: Bug =
        |_, name, values| scale(values, if name.ends_with("weight") { 0.9 } else { 1.0 });
    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let smoothed = Trainer { bug: scaled, step: passes(&[(96, 0.9, 0.5)]), ..honest() };
    let words = "only the candidate's loss has a term beside the cross-entropy";
    assert_first_finding(&between(&due, &smoothed), Check::Gradients, words);
}

#[test]
fn missing_parts_are_named_and_after_different_data_nothing_is_guessed() {
    let mut step = passes(&[(48, 0.5, 0.0); 3]);
    step["missing_parts"] = json!({"head.weight": [[0, 1], [0, 2]]});
    let lacking = Trainer { bug: spoil_gradients, step, ..honest() };
    let result = between(&baseline(), &lacking);
    assert_first_finding(&result, Check::Gradients, "keeps only the last of 3 microbatches");
    let result = between(&baseline(), &Trainer { batch: "other", ..lacking });
    assert_first_finding(&result, Check::Inputs, "different batches");
    assert!(result.findings.iter().all(|finding| !finding.message.contains("partial sum")));
}

#[test]
fn a_bias_that_the_caller_adds_and_tokens_that_get_no_gradient_are_no_findings() {
    let deferred = with_bug(|_, name, values| {
        values.iter_mut().filter(|_| name == SITES[2]).for_each(|value| *value += 0.05);
    });
    assert_passes(&deferred, Check::Activations);

    fn pad(_: i64, name: &str, values: &mut [f32]) {
        scale(&mut values[..SIDE], if name.starts_with("gradient") { 0.0 } else { 1.0 });
    }
    let skipping: Bug = |step, name, values| {
        pad(step, name, values);
        scale(&mut values[..SIDE], if [SITES[0], SITES[3]].contains(&name) { 0.0 } else { 1.0 });
    };
    let result =
        between(&Trainer { bug: pad, ..baseline() }, &Trainer { bug: skipping, ..honest() });
    assert_passes(&result, Check::Activations);
}

#[test]
fn dropout_that_compiled_code_may_hide_and_a_small_reduction_are_no_findings() {
    let dropping = Trainer { recording: json!({"drop_rates": [0.1]}), ..baseline() };
    let compiled = Trainer { recording: json!({"is_partly_compiled": true}), ..honest() };
    assert_passes(&between(&dropping, &compiled), Check::Activations);
    assert_first_finding(&between(&dropping, &honest()), Check::Activations, "with no dropout");

    let recording = json!({"tensors": [{"name": "w", "elements": 9999, "is_trained": true}]});
    let calls = &["backward all_reduce bf16 gradients waited"];
    let logging = Trainer { recording, calls, ..honest() };
    assert_passes(&between(&baseline(), &logging), Check::Collectives);
}

#[test]
fn a_gap_that_pinning_or_a_later_norm_takes_away_is_still_a_finding() {
    let scaled =
        with_bug(|_, name, values| scale(values, if name == SITES[2] { 1.02 } else { 1.0 }));
    assert_first_finding(&scaled, Check::Activations, "in layers.1.out: its output is scaled");
    let biased = with_bug(|_, name, values| {
        values.iter_mut().filter(|_| name == SITES[4]).for_each(|value| *value += 0.05);
    });
    assert_first_finding(
        &biased,
        Check::Routing,
        "in head: the scores that choose experts are off",
    );
}
