//! What a program sees of a run, with no binary.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use parity_harness::schema::result::{Expected, Verdict};
use parity_harness::{
    Device, Error, Event, Options, Scenario, Status, Suite, Transport, judge_again, plan, preview,
};

const SCENARIO: &str = "\
model.preset = 'llama-tiny'
data = { seq_len = 8, global_batch = 2 }
train = { steps = 2, lr = 3e-3 }
[[pair]]
baseline = 'fsdp2'
candidate = ['ddp2', 'tp2']";

fn suite() -> Suite {
    Scenario::parse(SCENARIO, Path::new("small.toml")).unwrap().into()
}

fn options(folder: &tempfile::TempDir) -> Options {
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.jobs = Some(1);
    options.out = folder.path().join("out");
    options
}

#[test]
fn a_run_tells_of_its_start_its_steps_and_each_pair_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let events = Mutex::new(Vec::new());
    let listener = |event: Event| {
        events.lock().unwrap().push(match event {
            Event::Started { pairs, .. } => format!("{pairs} pairs"),
            Event::Step { run, step, last_step, .. } => format!("{run} {step}/{last_step}"),
            Event::PairFinished { pair, .. } => pair.verdict.to_string(),
            Event::Phase { phase, .. } => phase.name().to_owned(),
            Event::TimeLeft { time, .. } => format!("time left: {}", time.is_some()),
            other => panic!("{other:?}"),
        });
    };
    let outcome = plan(suite(), &options(&folder)).unwrap().run(&listener).unwrap();
    assert_eq!(outcome.status, Status::Passed);
    let events = events.into_inner().unwrap();
    assert_eq!(events[..5], ["2 pairs", "prepare", "train", "fsdp2 1/2", "time left: true"]);
    // It does no more than it has planned.
    assert!(!events.contains(&"time left: false".to_owned()));
    assert_eq!(events.last().unwrap(), "close");
    // The baseline and its repeat are trained once, for both pairs.
    assert_eq!(events.iter().filter(|event| *event == "fsdp2 2/2").count(), 2);
}

#[test]
fn a_caller_can_stop_a_run_and_keeps_what_was_judged() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = options(&folder);
    options.records = true;
    let stop_after_one = |event: Event| {
        if matches!(event, Event::PairFinished { .. }) {
            options.stop.store(true, Ordering::Relaxed);
        }
    };
    let outcome = plan(suite(), &options).unwrap().run(&stop_after_one).unwrap();
    assert_eq!(outcome.status, Status::Interrupted);
    assert!(!outcome.result.complete && outcome.result.pairs.len() == 1);

    let again = judge_again(&options.out).unwrap();
    assert_eq!(again.result.pairs[0].verdict, Verdict::Bitwise);
    assert!(again.status == Status::CouldNotRun && !again.result.passed);
}

#[test]
fn a_preview_gives_each_standard_and_leaves_no_folder() {
    let folder = tempfile::tempdir().unwrap();
    let options = options(&folder);
    let pairs = &preview(suite(), &options).unwrap().scenarios[0].pairs;
    assert_eq!([pairs[0].standard, pairs[1].standard], [Expected::Bitwise, Expected::Noise]);
    assert!(!options.out.exists());
}

#[test]
fn errors_can_be_told_apart_by_their_type() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = |change: fn(&mut Options)| {
        let mut options = options(&folder);
        change(&mut options);
        plan(suite(), &options).err().unwrap()
    };
    let no_worker = refusal(|options| options.transport = Transport::Sockets);
    assert!(no_worker.is_bad_input() && no_worker.to_string().contains("`worker`"));
    assert!(matches!(refusal(|options| options.steps = Some(0)), Error::BadInput(_)));

    let _holding_the_folder = plan(suite(), &options(&folder)).unwrap();
    let busy = refusal(|_| {});
    assert!(matches!(busy, Error::Busy(_)) && !busy.is_bad_input());
}
