//! A fixture: a checkpoint, its tokens and settings, and what PyTorch computed in float64.

use std::path::{Path, PathBuf};

use parity_engine::{Engine, Hardware, Job, Means, Options, TransportKind};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::record::{ArmRecord, Record};
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, TensorSet};
use serde_json::Value;

pub(crate) struct Case {
    folder: PathBuf,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) training: Training,
    scratch: tempfile::TempDir,
}

/// A layout, then any options, as in `tp2 sp mb2`.
pub(crate) fn strategy(text: &str, precision: Precision) -> Strategy {
    let mut words = text.split(' ');
    let mut strategy = Strategy::new(words.next().unwrap().parse().unwrap(), precision);
    for word in words {
        match word {
            "sp" => strategy.sequence_parallel = true,
            "lp" => strategy.loss_parallel = true,
            "recompute" => strategy.recompute = true,
            "keep" => strategy.reshard_after_forward = false,
            _ => match word.strip_prefix("mb") {
                Some(count) => strategy.microbatches = count.parse().unwrap(),
                None => strategy.schedule = word.parse().unwrap(),
            },
        }
    }
    strategy
}

pub(crate) fn train(job: &Job) -> Record {
    record(job).measured
}

pub(crate) fn record(job: &Job) -> ArmRecord {
    let engine = Engine::open(Options::new(Hardware::Cpu, PathBuf::new())).unwrap();
    let record = engine.record(job, TransportKind::Local, &Means::default(), &|_| {});
    let record = record.map(|recorded| recorded.record);
    record.unwrap_or_else(|error| panic!("{:?}: {error}", job.strategy))
}

/// All that two runs must share to count as equal to the bit.
pub(crate) fn bits(record: &Record) -> impl PartialEq + std::fmt::Debug + use<> {
    assert!(record.curve.loss.iter().all(|loss| loss.is_finite()));
    assert_eq!(record.replicas, Some(Vec::new()));
    (record.curve.clone(), record.digests.clone())
}

impl Case {
    pub(crate) fn open(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures").join(name);
        let case = std::fs::read_to_string(folder.join("case.json")).unwrap();
        let mut settings = serde_json::to_value(Training::new(0, 0, 0, 0.0)).unwrap();
        for (key, value) in serde_json::from_str::<Value>(&case).unwrap().as_object().unwrap() {
            settings[key] = value.clone();
        }
        let training = serde_json::from_value(settings).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        Self { folder, checkpoint, training, scratch }
    }

    pub(crate) fn job(&self, strategy: Strategy) -> Job {
        parity_engine::check_fit(&self.checkpoint.config.table(), &self.training, &strategy)
            .unwrap();
        let tokens = self.folder.join("tokens.npy");
        let folder = self.scratch.path().to_owned();
        let job = Job::new(&self.checkpoint, tokens, self.training.clone(), strategy, folder);
        Job { watched: true, probes: vec![1], ..job }
    }

    pub(crate) fn run(&self, text: &str, precision: Precision, steps: usize) -> Record {
        train(&Job { steps: 1..=steps, ..self.job(strategy(text, precision)) })
    }

    pub(crate) fn assert_matches(&self, job: &Job) {
        let record = train(job);
        let strategy = job.strategy;
        let expected = std::fs::read_to_string(self.folder.join("expected.csv")).unwrap();
        let rows: Vec<Vec<f64>> = (expected.lines().skip(1))
            .map(|line| line.split(',').map(|cell| cell.parse().unwrap()).collect())
            .collect();
        assert_eq!(record.curve.steps.len(), job.steps.clone().count());
        assert_eq!(record.replicas, Some(Vec::new()), "{strategy:?}");
        let is_bf16 = match strategy.precision {
            Precision::Bf16 => true,
            Precision::Fp32 | Precision::Fp64 => false,
        };
        for ((row, loss), norm) in rows.iter().zip(record.curve.loss).zip(record.curve.grad_norm) {
            let loss_gap = (loss - row[1]).abs();
            let norm_gap = (norm.unwrap() / row[2] - 1.0).abs();
            let holds = if is_bf16 { loss_gap < 1e-2 } else { loss_gap < 1e-5 && norm_gap < 1e-4 };
            assert!(holds, "{strategy:?}, step {}: loss {loss_gap:e}, norm {norm_gap:e}", row[0]);
        }
        let truth = TensorSet::open(&[self.folder.join("grads_step1.safetensors")]).unwrap();
        let seen = TensorSet::open(&record.probes[&1].gradients).unwrap();
        assert!(truth.names().eq(seen.names()));
        if is_bf16 {
            return;
        }
        for name in truth.names() {
            let [truth, seen] = [&truth, &seen].map(|set| set.read(name).unwrap().values);
            let gap: f64 = truth.iter().zip(&seen).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            let size: f64 = truth.iter().map(|a| f64::from(*a).powi(2)).sum();
            assert!(gap <= 1e-10 * size, "{strategy:?}, {name}: {:e}", (gap / size).sqrt());
        }
    }
}
