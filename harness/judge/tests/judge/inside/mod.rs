//! Small errors in bf16, and what shows inside a model. The trainer here has three modules in a
//! row, and noise of 1% on its gradients and of 0.3% on its activations.

mod activations;
mod causes;
mod collectives;
mod gradients;
mod own_rounding;
mod settings;

use parity_judge::{
    ArmPlan, Criterion, Evidence, Noise, NoiseSource, PairPlan, RerunError, ShadowPerturbation,
    Shadowing, Terms, measure_noise,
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

/// Scales the gradient that reaches the first layer, and so that of its weight.
fn scale_backward(name: &str, values: &mut [f32], factor: f32) {
    scale(values, if [SITES[6], WEIGHTS[0]].contains(&name) { factor } else { 1.0 });
}

/// Each pass as its targets, their summed weights, and the loss's other term.
fn passes(each: &[(u64, f64, f64)]) -> Value {
    let pass = |&(targets, weights, other): &(u64, f64, f64)| {
        let loss = 5.0 * weights + other;
        json!({"targets": targets, "weights": weights, "cross_entropy": 5.0 * weights, "loss": loss})
    };
    json!({"microbatches": Vec::from_iter(each.iter().map(pass))})
}
