//! A program that was written against the crates of release 0.1.0. It must keep compiling and
//! passing as it is, so add to it and never change it. It spells out every field and variant, since
//! a user's program may.

use std::path::Path;
use std::time::Duration;

use parity_engine::{Engine, Fault, Hardware, Job, Options, Perturbation, TransportKind};
use parity_judge::logs::{Log, LogError, LogErrorKind, LogOptions, read_log};
use parity_judge::profile::{
    CountExpectation, Profile, ProfileError, compare, hold_to_layout, read_profile, unchecked,
    wait_findings,
};
use parity_judge::recorded::{Files, RecordError, Recorded};
use parity_judge::{
    Arm, Band, Comparison, Declared, JudgeError, Pair, Rounding, Standard, Subject, judge,
};
use parity_schema::arm::{Precision, Strategy};
use parity_schema::record::{Curve, Digests, Probe, Record, Resolution};
use parity_schema::result::{Check, Expected, PairResult, RunResult, Status, Verdict};
use parity_schema::settings::Training;
use parity_schema::writer::RecordWriter;
use parity_spec::{Checkpoint, ModelConfig, Tokens};

struct Bench {
    folder: tempfile::TempDir,
    checkpoint: Checkpoint,
    training: Training,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = ModelConfig::preset("llama-tiny").unwrap();
        let checkpoint = Checkpoint::draw(&config, 0, &folder.path().join("seed")).unwrap();
        let tokens = Tokens::generate(config.vocab, 0, 100);
        tokens.write_npy(&folder.path().join("tokens.npy")).unwrap();
        Self { folder, checkpoint, training: Training::new(8, 2, 2, 3e-3) }
    }

    fn train(
        &self,
        strategy: Strategy,
        fault: Option<Fault>,
        moved: Option<Perturbation>,
    ) -> Record {
        parity_engine::check_fit(&self.checkpoint.config.table(), &self.training, &strategy)
            .unwrap();
        let job = Job {
            config: self.checkpoint.config.json.clone(),
            weights: self.checkpoint.files.clone(),
            tokens: self.folder.path().join("tokens.npy"),
            training: self.training.clone(),
            strategy,
            resume: None,
            fault,
            steps: 1..=2,
            probes: vec![1],
            watched: true,
            perturbation: moved,
            pinned_routing: Vec::new(),
            tapped_step: None,
            attempt: 0,
            folder: tempfile::tempdir_in(&self.folder).unwrap().keep(),
        };
        let options = Options {
            hardware: Hardware::Cpu,
            logs: self.folder.path().join("logs"),
            timeout: Duration::from_secs(Options::DEFAULT_TIMEOUT_SECONDS),
            launcher: None,
            address: None,
            stop: Default::default(),
        };
        Engine::open(options).unwrap().train(&job, TransportKind::Local, &|_| {}).unwrap()
    }
}

fn strategy(layout: &str, precision: Precision) -> Strategy {
    Strategy::new(layout.parse().unwrap(), precision)
}

fn built_in(record: &Record, strategy: Strategy) -> Arm<'_> {
    let declared = Declared { strategy, resume: None, states_precision: true };
    Arm { record, declared: Some(declared), is_built_in: true, repeat: None }
}

#[test]
fn it_trains_measures_noise_judges_and_renders() {
    let bench = Bench::new();
    let single = strategy("single", Precision::Fp32);
    let baseline = bench.train(single, None, None);
    let finer = bench.train(strategy("single", Precision::Fp64), None, None);
    let moved = bench.train(single, None, Some(Perturbation { seed: 1, relative: 1.2e-7 }));
    let table = bench.checkpoint.config.table();

    let judged = |layout: &str, fault| {
        let strategy = strategy(layout, Precision::Fp32);
        let candidate = bench.train(strategy, fault, None);
        let own = &baseline.probes[&1];
        let rounding = Rounding::against_finer(own, &finer.probes[&1], Precision::Fp32).unwrap();
        let comparison = Comparison {
            step: 1,
            subject: Subject::Gradients,
            baseline: own.clone(),
            rounding: Some(rounding),
        };
        let pair = Pair {
            baseline: built_in(&baseline, single),
            candidate: built_in(&candidate, strategy),
            standard: Standard::Noise(Band::measure(
                &baseline.curve,
                &[&moved.curve],
                Precision::Fp32,
            )),
            comparisons: vec![comparison],
            table: Some(&table),
            training: Some(&bench.training),
            slack: 0,
            tapped_step: None,
        };
        let mut result = PairResult::unjudged("mine".into(), layout.into(), Expected::Noise);
        judge(&pair, &mut result).unwrap();
        result
    };
    let honest = judged("tp2", None);
    assert_eq!(honest.verdict, Verdict::Close);
    assert_eq!(honest.checks[&Check::Update], Status::Passed);
    let ungathered = judged("fsdp2", Some("no-backward-gather".parse().unwrap()));
    assert!(ungathered.findings[0].message.contains("1 backward all-gather over fsdp due, 0 seen"));
    let doubled = judged("ddp2", Some(Fault::GradScale));
    assert!(doubled.findings[0].message.contains("exactly 2 times too large"));

    let pairs = vec![honest, ungathered, doubled];
    let result = RunResult { format: parity_schema::FORMAT, pairs, ..RunResult::default() };
    assert!(parity_render::terminal_summary(&result).contains("exactly 2 times too large"));
    let written = parity_render::write_reports(&result, bench.folder.path()).unwrap();
    assert!(written.iter().any(|path| path == Path::new("report.html")));
}

#[test]
fn it_writes_a_record_folder_and_reads_it_back() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = RecordWriter::create(folder.path()).unwrap();
    writer.gradients(1, &[("w", &[2], &[3.0, 4.0])]).unwrap();
    writer.step(1, 2.5, Some(5.0)).unwrap();

    let options = LogOptions { metric: None, pattern: None };
    let files = Files {
        folder: Some(folder.path().into()),
        log: None,
        options: options.clone(),
        gradients: None,
        trace: None,
    };
    let Recorded { record, source, warnings } = files.read().unwrap();
    let gradients = vec![folder.path().join("grads/step-1.safetensors")];
    let probe = Probe { gradients, weights: Vec::new(), routing: Vec::new(), audit: None };
    let due = Record {
        curve: Curve { steps: vec![1], loss: vec![2.5], grad_norm: vec![Some(5.0)] },
        resolution: Resolution { loss: vec![0.1], grad_norm: vec![0.1] },
        digests: Digests::default(),
        probes: [(1, probe)].into(),
        replicas: None,
        traces: Vec::new(),
        token_means: Vec::new(),
        lost_in_resume: None,
        median_step_seconds: None,
    };
    assert_eq!(record, due);
    assert!(source.ends_with("`loss`, 1 step from 1 to 1") && warnings.is_empty());
    let Log { curve, resolution: _, format: _, metric, warnings: _ } =
        read_log(folder.path(), &options).unwrap();
    assert!(curve == due.curve && metric == "loss");

    let empty = Record::default();
    let arm = |record| Arm { record, declared: None, is_built_in: false, repeat: None };
    let pair = Pair {
        baseline: arm(&record),
        candidate: arm(&empty),
        standard: Standard::Printed,
        comparisons: Comparison::direct(&record, &empty),
        table: None,
        training: None,
        slack: 0,
        tapped_step: None,
    };
    let mut result = PairResult::unjudged(String::new(), String::new(), Expected::Printed);
    match judge(&pair, &mut result).unwrap_err() {
        JudgeError::NothingToCompare(why) => assert!(why.starts_with("no step is common")),
        JudgeError::Unreadable(error) => panic!("{error}"),
    }
}

#[test]
fn it_tells_the_readers_errors_apart() {
    let missing = Path::new("no/such/file");
    match Files::at(missing, LogOptions::default()).read().err().unwrap() {
        RecordError::Log(LogError { kind, .. }) => assert_eq!(kind, LogErrorKind::Unreadable),
        RecordError::Trace(_) | RecordError::Tensors(_) | RecordError::Folder { .. } => panic!(),
    }
    assert!(matches!(read_profile(missing), Err(ProfileError::Open { .. })));
}

#[test]
fn it_reads_a_trace_and_holds_it_to_a_layout() {
    let bench = Bench::new();
    let fsdp = strategy("fsdp2", Precision::Fp32);
    let path = bench.folder.path().join("trace.json");
    std::fs::write(&path, parity_render::chrome_trace(&bench.train(fsdp, None, None).traces))
        .unwrap();
    let Profile { trace, format, steps_seen: _, ranks: _, notes: _ } = read_profile(&path).unwrap();
    assert_eq!(format, "parity");
    assert!(hold_to_layout(&trace, &fsdp, true).is_empty());
    assert!(!hold_to_layout(&trace, &strategy("ddp2", Precision::Fp32), true).is_empty());
    assert!(compare(&trace, &trace).is_empty());
    assert!(wait_findings(&trace).is_empty() && unchecked(&trace).is_empty());
    let count: Result<CountExpectation, String> = "backward.all_gather=99".parse();
    assert!(count.unwrap().check(&trace).is_some());
}
