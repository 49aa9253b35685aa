//! Small records, and ways to judge them.

use std::path::PathBuf;

use parity_judge::{Criterion, Evidence, Terms, decide};
use parity_schema::judged::JudgedPair;
use parity_schema::record::{ArmRecord, Curve, Probe, Record, Setup};
use parity_schema::result::{Check, PairResult, Status, Verdict};
use parity_schema::settings::Training;
use parity_spec::{HostTensor, ModelConfig, write_tensors};

pub(crate) const LOSSES: [f64; 3] = [5.0, 4.0, 3.0];

/// A curve from step 1, and nothing else.
pub(crate) fn record(losses: &[f64]) -> Record {
    let steps = (1..).take(losses.len()).collect();
    let curve = Curve { steps, loss: losses.into(), grad_norm: Vec::new() };
    Record { curve, ..Record::default() }
}

pub(crate) fn arm(losses: &[f64]) -> ArmRecord {
    ArmRecord::new(record(losses))
}

pub(crate) fn setup(preset: &str) -> Setup {
    Setup {
        model: ModelConfig::preset(preset).unwrap().json,
        training: Training::new(1, 2, 3, 0.1),
        recipe: Default::default(),
    }
}

/// `base`, with the keys of `changes` in place of its own.
pub(crate) fn over(mut base: serde_json::Value, changes: &serde_json::Value) -> serde_json::Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

pub(crate) fn verdict_of(evidence: &Evidence) -> JudgedPair {
    decide(evidence, PairResult::unjudged("test".into(), "pair".into(), evidence.terms.expected()))
}

pub(crate) fn judged(baseline: &ArmRecord, candidate: &ArmRecord, terms: &Terms) -> JudgedPair {
    verdict_of(&Evidence::new(Some(baseline), candidate, terms))
}

pub(crate) fn bitwise(baseline: &ArmRecord, candidate: &ArmRecord) -> JudgedPair {
    judged(baseline, candidate, &Terms::new(Criterion::Bitwise))
}

#[track_caller]
pub(crate) fn assert_passes(result: &PairResult, check: Check) {
    assert!(result.passed, "{:?} {:#?}", result.reason, result.findings);
    assert_eq!(result.checks[&check], Status::Passed);
}

#[track_caller]
pub(crate) fn assert_first_finding(result: &PairResult, check: Check, words: &str) {
    assert_eq!(result.verdict, Verdict::Diverged, "{:?}", result.reason);
    assert_eq!(result.checks[&check], Status::Failed);
    let first = &result.findings[0];
    assert!(first.check == check && first.message.contains(words), "{:#?}", result.findings);
}

#[track_caller]
pub(crate) fn assert_error(result: &PairResult, words: &str) {
    assert_eq!(result.verdict, Verdict::Error);
    assert!(!result.passed);
    assert!(result.reason.as_ref().unwrap().contains(words), "{:?}", result.reason);
}

/// Holds the tensors of a test's records.
pub(crate) struct Tensors(tempfile::TempDir);

impl Tensors {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn file(&self, tensors: &[(String, HostTensor)]) -> Vec<PathBuf> {
        let number = self.0.path().read_dir().unwrap().count();
        let path = self.0.path().join(format!("{number}.safetensors"));
        write_tensors(&path, tensors).unwrap();
        vec![path]
    }

    pub(crate) fn vectors(&self, vectors: &[(&str, &[f32])]) -> Vec<PathBuf> {
        let tensor = |&(name, values): &(&str, &[f32])| {
            (name.to_owned(), HostTensor { shape: vec![values.len()], values: values.into() })
        };
        self.file(&vectors.iter().map(tensor).collect::<Vec<_>>())
    }

    pub(crate) fn gradients(&self, vectors: &[(&str, &[f32])]) -> Probe {
        Probe { gradients: self.vectors(vectors), ..Probe::default() }
    }

    /// An arm with these gradients at step 1.
    pub(crate) fn arm(&self, vectors: &[(&str, &[f32])]) -> ArmRecord {
        let mut arm = arm(&LOSSES);
        arm.measured.probes.insert(1, self.gradients(vectors));
        arm
    }
}
