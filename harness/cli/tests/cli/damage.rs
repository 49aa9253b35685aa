//! A difference is planted in a good pair of records, and then the part that shows it is damaged.
//! No such pair may pass with a coverage that claims that part.
//!
//! `PARITY_FUZZ_CASES` sets the number of cases. A case depends only on its number.

use std::collections::BTreeMap;

use parity_spec::{HostTensor, write_tensors};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::{Sandbox, falling, pair, steps_seen};

const DEFAULT_CASES: u64 = 200;
const STEPS: i64 = 20;
const PROBES: [i64; 4] = [1, 2, 3, STEPS];
const TENSORS: [&str; 3] = ["embed", "layers.0.w", "head"];
/// The relative size of a planted difference.
const PLANTED: f64 = 0.5;

/// What a difference is planted in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Loss,
    Norm,
    Batch,
    Gradient,
    Weight,
}

impl Part {
    fn check(self) -> &'static str {
        match self {
            Self::Loss => "loss",
            Self::Norm => "grad_norm",
            Self::Batch => "inputs",
            Self::Gradient => "gradients",
            Self::Weight => "update",
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Target {
    part: Part,
    step: i64,
    tensor: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    /// The target goes, with this many steps around it.
    Drop {
        around: i64,
    },
    DropFile,
    Nan,
    /// Both arms write to one folder, and the candidate leaves the target's file as it finds it.
    BaselinesFile,
    /// The candidate's record stands in for the noise run's.
    CandidateAsNoise,
}

type Tensors = BTreeMap<i64, BTreeMap<&'static str, Vec<f32>>>;

#[derive(Clone)]
struct Record {
    losses: BTreeMap<i64, f64>,
    norms: BTreeMap<i64, f64>,
    batches: BTreeMap<i64, String>,
    gradients: Tensors,
    weights: Tensors,
}

impl Record {
    /// `rounding` moves each number by about that share.
    fn good(rounding: f64) -> Self {
        let moved = |value: f64, step: i64| value * (1.0 + rounding * (1.5 + (step as f64).sin()));
        let tensors = |first: &dyn Fn(i64) -> f64| -> Tensors {
            let values = |step| vec![moved(first(step), step) as f32, 1.0];
            PROBES.map(|step| (step, TENSORS.map(|name| (name, values(step))).into())).into()
        };
        // A probe's norm would have to be that of its gradients, and give a planted one away.
        let between_probes = (1..=STEPS).filter(|step| !PROBES.contains(step));
        Self {
            losses: (1..=STEPS).map(|step| (step, moved(falling(step), step))).collect(),
            norms: between_probes.map(|step| (step, moved(falling(step) / 7.0, step))).collect(),
            batches: (1..=STEPS).map(|step| (step, format!("{step:x}"))).collect(),
            gradients: tensors(&|_| 2.0),
            weights: tensors(&|step| if step == 1 { 0.0 } else { step as f64 }),
        }
    }

    fn scale(&mut self, Target { part, step, tensor }: Target, factor: f64) {
        let scale_all = |tensors: &mut Tensors| {
            let values = tensors.get_mut(&step).unwrap().get_mut(tensor).unwrap();
            values.iter_mut().for_each(|value| *value *= factor as f32);
        };
        match part {
            Part::Loss => *self.losses.get_mut(&step).unwrap() *= factor,
            Part::Norm => *self.norms.get_mut(&step).unwrap() *= factor,
            Part::Batch => self.batches.get_mut(&step).unwrap().push_str(&factor.to_string()),
            Part::Gradient => scale_all(&mut self.gradients),
            Part::Weight => scale_all(&mut self.weights),
        }
    }

    fn drop_around(&mut self, Target { part, step, tensor }: Target, around: i64) {
        let is_far = |other: &i64| (other - step).abs() > around;
        let drop_tensor = |tensors: &mut Tensors| {
            for (_, probe) in tensors.iter_mut().filter(|(other, _)| !is_far(other)) {
                probe.remove(tensor);
            }
        };
        match part {
            Part::Loss => self.losses.retain(|step, _| is_far(step)),
            Part::Norm => self.norms.retain(|step, _| is_far(step)),
            Part::Batch => self.batches.retain(|step, _| is_far(step)),
            Part::Gradient => drop_tensor(&mut self.gradients),
            Part::Weight => drop_tensor(&mut self.weights),
        }
    }

    /// JSON has no NaN, so one is written as `null`.
    fn write(&self, sandbox: &Sandbox, folder: &str) {
        let line = |(step, loss): (&i64, &f64)| {
            format!(
                "{}\n",
                json!({ "step": step, "loss": loss, "grad_norm": self.norms.get(step) })
            )
        };
        let metrics: String = self.losses.iter().map(line).collect();
        sandbox.write(&format!("{folder}/metrics.jsonl"), metrics);
        let digests = json!({ "weights": { "head": "0" }, "batches": self.batches });
        sandbox.write(&format!("{folder}/digests.json"), digests.to_string());
        for (kind, probes) in [("grads", &self.gradients), ("weights", &self.weights)] {
            for (step, probe) in probes {
                let tensor = |(name, values): (&&str, &Vec<f32>)| {
                    (name.to_string(), HostTensor { shape: vec![2], values: values.clone() })
                };
                let name = format!("{folder}/{kind}/step-{step}.safetensors");
                sandbox.write(&name, "");
                write_tensors(&sandbox.path(&name), &Vec::from_iter(probe.iter().map(tensor)))
                    .unwrap();
            }
        }
    }
}

impl Target {
    fn draw(random: &mut ChaCha8Rng) -> Self {
        let parts = [Part::Loss, Part::Norm, Part::Batch, Part::Gradient, Part::Weight];
        let part = *parts.choose(random).unwrap();
        let step = match part {
            Part::Loss | Part::Batch => random.random_range(1..=STEPS),
            Part::Norm => random.random_range(4..STEPS),
            Part::Gradient => *PROBES.choose(random).unwrap(),
            Part::Weight => *PROBES[1..].choose(random).unwrap(),
        };
        Self { part, step, tensor: TENSORS.choose(random).unwrap() }
    }

    fn file(self) -> String {
        match self.part {
            Part::Loss | Part::Norm => "metrics.jsonl".into(),
            Part::Batch => "digests.json".into(),
            Part::Gradient => format!("grads/step-{}.safetensors", self.step),
            Part::Weight => format!("weights/step-{}.safetensors", self.step),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    target: Target,
    damage: Damage,
    /// Whether the baseline is damaged, and whether the candidate is.
    sides: [bool; 2],
    is_held_to_noise: bool,
}

impl Case {
    fn draw(number: u64) -> Self {
        let random = &mut ChaCha8Rng::seed_from_u64(number);
        let around = *[0, 0, 1, 4, STEPS].choose(random).unwrap();
        let dropping = Damage::Drop { around };
        let damages = [
            dropping,
            dropping,
            Damage::DropFile,
            Damage::Nan,
            Damage::BaselinesFile,
            Damage::CandidateAsNoise,
        ];
        let damage = *damages.choose(random).unwrap();
        Self {
            target: Target::draw(random),
            damage,
            sides: *[[true, false], [false, true], [true, true]].choose(random).unwrap(),
            is_held_to_noise: random.random() || damage == Damage::CandidateAsNoise,
        }
    }

    /// The baseline's, the candidate's and the noise run's.
    fn records(self, is_planted: bool) -> [Record; 3] {
        let mut candidate = Record::good(if self.is_held_to_noise { 1e-6 } else { 0.0 });
        if is_planted {
            candidate.scale(self.target, 1.0 + PLANTED);
        }
        [Record::good(0.0), candidate, Record::good(-2e-6)]
    }

    fn judge(self, records: &[Record; 3], lost: &[String]) -> Value {
        let sandbox = Sandbox::empty();
        for (record, folder) in records.iter().zip(["a", "b", "n"]) {
            record.write(&sandbox, folder);
        }
        for file in lost {
            std::fs::remove_file(sandbox.path(file)).unwrap();
        }
        let place = if self.damage == Damage::BaselinesFile { "shared" } else { "{out}" };
        let trainer = format!(
            "train = {{ steps = {STEPS} }}\n[trainer.t]\nrecord = '{place}'\n\
             command = ['sh', '-c', 'cp -R $1/. {place}', '{{steps}}']\n"
        );
        let standard =
            if self.is_held_to_noise { "noise = [{ args = ['n'] }]" } else { "expect = 'bitwise'" };
        let pairs =
            pair("{ args = ['a'] }", "{ args = ['b'] }", &format!("trainer = 't'\n{standard}"));
        sandbox.write("parity.toml", trainer + &pairs);
        let output = sandbox.command("run --json").output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["pairs"][0].clone()
    }

    fn judge_damaged(self) -> Value {
        let mut records = self.records(true);
        let mut lost = Vec::new();
        for side in (0..2).filter(|&side| self.sides[side]) {
            match self.damage {
                Damage::Drop { around } => records[side].drop_around(self.target, around),
                Damage::Nan => records[side].scale(self.target, f64::NAN),
                Damage::DropFile => {
                    lost.push(format!("{}/{}", ["a", "b"][side], self.target.file()))
                }
                Damage::BaselinesFile => lost = vec![format!("b/{}", self.target.file())],
                Damage::CandidateAsNoise => records[2] = records[1].clone(),
            }
        }
        self.judge(&records, &lost)
    }
}

/// Whether a pass says that it would have seen the planted difference, at any step that `whole`
/// did.
fn claims(pair: &Value, whole: &Value, check: &str) -> bool {
    let sensitivity = pair["coverage"][check]["sensitivity"].as_f64().unwrap_or(f64::INFINITY);
    pair["passed"] == true
        && pair["checks"][check] == "passed"
        && steps_seen(pair, check)[0] >= steps_seen(whole, check)[0]
        && sensitivity < PLANTED
}

#[test]
fn no_pass_claims_a_part_that_was_damaged() {
    let cases = std::env::var("PARITY_FUZZ_CASES").map_or(DEFAULT_CASES, |it| it.parse().unwrap());
    let whole = [false, true].map(|is_held_to_noise| {
        let case = Case { is_held_to_noise, ..Case::draw(0) };
        case.judge(&case.records(false), &[])
    });
    let mut passes = 0;
    for number in 0..cases {
        let case = Case::draw(number);
        let check = case.target.part.check();
        let whole = &whole[usize::from(case.is_held_to_noise)];
        assert!(claims(whole, whole, check), "{check}: {whole:#}");
        let pair = case.judge_damaged();
        assert!(!claims(&pair, whole, check), "case {number}, {case:?}: {:#}", pair["coverage"]);
        passes += usize::from(pair["passed"] == true);
    }
    assert!(passes > 0, "no case has put a pass's coverage to the test");
}

#[test]
fn with_no_damage_the_planted_difference_fails() {
    for number in 0..20 {
        let case = Case::draw(number);
        let pair = case.judge(&case.records(true), &[]);
        assert_eq!(pair["checks"][case.target.part.check()], "failed", "{case:?}: {pair:#}");
    }
}
