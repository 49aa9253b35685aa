//! A record that `parity` stores is read back whole.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_import::recorded::{Files, Imported};
use parity_schema::arm::{Declared, Precision, Strategy};
use parity_schema::optimizer::Optimizer;
use parity_schema::record::{
    ArmRecord, Audit, Curve, Probe, Record, ReplicaMismatch, Resolution, Setup, UpdateResidual,
};
use parity_schema::record_folder::{self, TensorKind};
use parity_schema::settings::Training;
use parity_spec::{HostTensor, write_tensors};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::trace_files::calls;

fn import(folder: &Path) -> Imported {
    Files { folder: Some(folder.into()), ..Files::default() }.import().unwrap()
}

fn with_curve(steps: Vec<i64>, loss: Vec<f64>, grad_norm: Vec<Option<f64>>) -> Record {
    Record { curve: Curve { steps, loss, grad_norm }, ..Record::default() }
}

/// An arm with something in every part. Its tensors are written into `folder`.
fn full(folder: &Path) -> ArmRecord {
    let file = |name: &str, value: f32| {
        let path = folder.join(format!("{name}.safetensors"));
        let tensor = HostTensor { shape: vec![1], values: vec![value] };
        write_tensors(&path, &[(name.into(), tensor)]).unwrap();
        path
    };
    let residual = UpdateResidual {
        tensor: "a".into(),
        weight: 0.5,
        moments: f64::INFINITY,
        weight_if_undecayed: 0.25,
    };
    let probe = Probe {
        gradients: vec![file("a", 1.0), file("b", 2.0)],
        weights: vec![file("c", 3.0)],
        routing: vec![file("0.scores", 4.0)],
        audit: Some(Audit {
            updates: vec![residual],
            stale: vec!["b".into()],
            bf16_sums: vec!["x".into()],
        }),
    };
    let mut measured = with_curve(vec![1, 2], vec![2.5, 2.25], vec![Some(1.5), None]);
    measured.resolution = Resolution { loss: vec![1e-4, 1e-4], grad_norm: vec![1e-2, 0.0] };
    measured.digests.weights = BTreeMap::from([("a".into(), "00ff".into())]);
    measured.digests.updated = BTreeMap::from([(2, "0a".into())]);
    measured.digests.ops = vec![("the output of a".into(), "0b".into())];
    measured.probes = BTreeMap::from([(2, probe)]);
    measured.replicas = Some(vec![ReplicaMismatch { step: 2, tensor: "a".into(), ranks: [0, 1] }]);
    measured.traces = vec![calls("backward.all_reduce.fp32")];
    measured.token_means = vec![2.5, f64::INFINITY];
    measured.lost_in_resume = Some(vec!["the weight of a".into()]);
    measured.median_step_seconds = Some(0.125);

    let mut arm = ArmRecord::new(measured);
    let strategy = Strategy::new("ddp2".parse().unwrap(), Precision::Bf16);
    arm.declared = Some(Declared { strategy, resume: None, states_precision: true });
    let training = Training { clip_norm: f64::INFINITY, ..Training::new(8, 4, 2, 1e-3) };
    arm.observed.setup =
        Some(Setup { model: serde_json::json!({"a": 1}), training, recipe: Default::default() });
    arm.observed.optimizer = Some(Optimizer::AdamW);
    arm.observed.exact_norm = true;
    arm.observed.itemised_traces = true;
    arm.observed.ops_step = Some(2);
    arm.observed.microbatches.insert(2, vec![Default::default()]);
    arm.gradient_norms.insert("a".into(), BTreeMap::from([(1, 0.1), (2, f64::INFINITY)]));
    arm.repeat = Some(with_curve(vec![1], vec![2.5], Vec::new()));
    arm
}

/// Takes the paths out of a record, and returns what is in their files.
fn take_tensors(arm: &mut ArmRecord) -> Vec<Vec<u8>> {
    let mut files: Vec<PathBuf> = Vec::new();
    for probe in arm.measured.probes.values_mut() {
        for kind in TensorKind::ALL {
            files.append(kind.files_mut(probe));
        }
    }
    files.iter().map(|file| std::fs::read(file).unwrap()).collect()
}

#[test]
fn every_part_of_a_record_is_read_back() {
    let folder = tempfile::tempdir().unwrap();
    let mut arm = full(folder.path());
    let stored = folder.path().join("stored");
    record_folder::write(&arm, "an id", &stored).unwrap();
    let mut imported = import(&stored);
    assert_eq!(take_tensors(&mut imported.arm), take_tensors(&mut arm));
    assert_eq!(imported.arm, arm);
    assert_eq!(imported.id.as_deref(), Some("an id"));
}

#[test]
fn nothing_of_an_earlier_record_is_read_with_the_one_that_replaced_it() {
    let folder = tempfile::tempdir().unwrap();
    let stored = folder.path().join("stored");
    record_folder::write(&full(folder.path()), "earlier", &stored).unwrap();
    let bare = ArmRecord::new(with_curve(vec![1], vec![7.5], Vec::new()));
    record_folder::write(&bare, "later", &stored).unwrap();
    assert_eq!(import(&stored).arm, bare);
}

#[test]
fn the_details_of_a_folder_are_not_lent_to_another_log() {
    let folder = tempfile::tempdir().unwrap();
    let stored = folder.path().join("stored");
    record_folder::write(&full(folder.path()), "an id", &stored).unwrap();
    let log = folder.path().join("other.csv");
    std::fs::write(&log, "step,loss\n1,9.5\n2,9.25\n").unwrap();
    let imported =
        Files { folder: Some(stored), log: Some(log), ..Files::default() }.import().unwrap();
    assert_eq!(imported.id, None);
    assert!(imported.arm.measured.token_means.is_empty() && imported.arm.repeat.is_none());
}

fn any_value() -> impl proptest::strategy::Strategy<Value = f64> {
    let special = [0.0, -0.0, -1.0, 3.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    prop_oneof![0.0..20.0, any::<f64>(), prop::sample::select(special.to_vec())]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
    #[test]
    fn any_curve_is_read_back_to_the_bit(
        first in 0..1000i64,
        points in prop::collection::vec((1..50i64, any_value(), prop::option::of(any_value())), 1..6),
    ) {
        let mut step = first;
        let mut record = Record::default();
        for (interval, loss, norm) in points {
            record.curve.steps.push(step);
            record.curve.loss.push(loss);
            record.curve.grad_norm.push(norm);
            step += interval;
        }
        let folder = tempfile::tempdir().unwrap();
        record_folder::write(&ArmRecord::new(record.clone()), "", folder.path()).unwrap();
        let read = import(folder.path()).arm.measured;
        // Their debug form tells -0 from 0, and has one spelling for NaN.
        let points = |curve: &Curve| format!("{:?}", curve.steps.iter().map(|&step| (step, curve.at(step))).collect::<Vec<_>>());
        prop_assert_eq!(points(&read.curve), points(&record.curve));
        prop_assert_eq!(read.resolution, Resolution::default());
    }
}
