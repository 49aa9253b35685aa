//! A fixture: a checkpoint, its tokens and settings, and what PyTorch computed in float64.

use std::path::{Path, PathBuf};

use parity_engine::{ArmJob, Engine, Hardware, Job, Means, Options, TransportKind};
use parity_judge::collectives_due_with;
use parity_schema::arm::{Precision, Strategy, Zero};
use parity_schema::collective::Count;
use parity_schema::recipe::Recipe;
use parity_schema::record::{ArmRecord, Record};
use parity_schema::settings::Training;
use parity_spec::{Checkpoint, TensorSet};
use serde_json::Value;

pub(crate) struct Case {
    folder: PathBuf,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) training: Training,
    pub(crate) recipe: Recipe,
    /// All of its case.json.
    pub(crate) facts: Value,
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
            "zero1" | "zero2" => {}
            "keep" => strategy.reshard_after_forward = false,
            _ => match word.strip_prefix("mb") {
                Some(count) => strategy.microbatches = count.parse().unwrap(),
                None => strategy.schedule = word.parse().unwrap(),
            },
        }
    }
    strategy
}

/// Ends a job early.
pub(crate) fn cut(mut job: ArmJob, steps: usize) -> ArmJob {
    job.steps = 1..=steps;
    job
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures")
}

/// Every fixture but those that skip steps, so that a new family's is tested once it is there.
pub(crate) fn case_names() -> Vec<String> {
    let folders = std::fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path());
    let cases = folders.filter(|folder| folder.join("case.json").exists());
    let mut names = Vec::from_iter(cases.map(|it| it.file_name().unwrap().display().to_string()));
    names.retain(|name| Case::open(name).facts["skipped_steps"].is_null());
    names.sort();
    assert!(names.len() >= 12, "{names:?}");
    names
}

pub(crate) fn train(job: &ArmJob) -> Record {
    record(job).measured
}

pub(crate) fn record(job: &ArmJob) -> ArmRecord {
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
        let folder = fixtures().join(name);
        let case = std::fs::read_to_string(folder.join("case.json")).unwrap();
        let facts: Value = serde_json::from_str(&case).unwrap();
        let mut settings = serde_json::to_value(Training::new(0, 0, 0, 0.0)).unwrap();
        for (key, value) in facts.as_object().unwrap() {
            settings[key] = value.clone();
        }
        let training = serde_json::from_value(settings).unwrap();
        let recipe = serde_json::from_value(facts.clone()).unwrap();
        let checkpoint = Checkpoint::open(&folder).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        Self { folder, checkpoint, training, recipe, facts, scratch }
    }

    pub(crate) fn job(&self, strategy: Strategy) -> ArmJob {
        parity_engine::check_fit(&self.checkpoint.config.table(), &self.training, &strategy)
            .unwrap();
        let tokens = self.folder.join("tokens.npy");
        let folder = self.scratch.path().to_owned();
        let job = Job::new(&self.checkpoint, tokens, self.training.clone(), strategy, folder);
        let mut job = ArmJob::from(Job { watched: true, probes: vec![1], ..job });
        job.recipe = self.recipe;
        job
    }

    /// For an arm as [`strategy`] reads it, whose last word may be `zero1` or `zero2`.
    pub(crate) fn arm(&self, text: &str, precision: Precision) -> ArmJob {
        let mut job = self.job(strategy(text, precision));
        if let Some((_, stage)) = text.split_once(" zero") {
            job.zero = Zero::try_from(stage.parse::<u8>().unwrap()).unwrap();
        }
        job
    }

    pub(crate) fn run(&self, text: &str, precision: Precision, steps: usize) -> Record {
        train(&cut(self.arm(text, precision), steps))
    }

    /// Each step's loss and gradient norm.
    pub(crate) fn expected(&self) -> Vec<Vec<f64>> {
        let expected = std::fs::read_to_string(self.folder.join("expected.csv")).unwrap();
        let row = |line: &str| line.split(',').map(|cell| cell.parse().unwrap()).collect();
        expected.lines().skip(1).map(row).collect()
    }

    /// Rank 0 made the calls that the judge derives, which shares no code with it.
    fn assert_keeps_contract(&self, job: &ArmJob, record: &Record) {
        let table = self.checkpoint.config.table();
        let due = collectives_due_with(&table, &job.training, job.recipe, job.strategy, job.zero);
        let traces = record.traces.iter().filter(|trace| trace.rank == 0);
        for trace in traces {
            let mut seen = Count::table(trace.events.iter());
            seen.iter_mut().for_each(|count| count.elements = 0);
            assert_eq!(seen, due, "{:?} {:?} {:?}", self.folder, job.strategy, job.zero);
        }
    }

    pub(crate) fn assert_matches(&self, job: &ArmJob) {
        let record = train(job);
        self.assert_keeps_contract(job, &record);
        let strategy = (self.folder.file_name(), job.strategy, job.zero);
        let rows = self.expected();
        assert_eq!(record.curve.steps.len(), job.steps.clone().count());
        assert_eq!(record.replicas, Some(Vec::new()), "{strategy:?}");
        let is_coarse = job.strategy.precision < Precision::Fp32;
        for ((row, loss), norm) in rows.iter().zip(record.curve.loss).zip(record.curve.grad_norm) {
            let loss_gap = (loss - row[1]).abs();
            let norm_gap = (norm.unwrap() / row[2] - 1.0).abs();
            let holds =
                if is_coarse { loss_gap < 1e-2 } else { loss_gap < 1e-5 && norm_gap < 1e-4 };
            assert!(holds, "{strategy:?}, step {}: loss {loss_gap:e}, norm {norm_gap:e}", row[0]);
        }
        let truth = TensorSet::open(&[self.folder.join("grads_step1.safetensors")]).unwrap();
        let seen = TensorSet::open(&record.probes[&1].gradients).unwrap();
        assert!(truth.names().eq(seen.names()));
        if is_coarse {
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
