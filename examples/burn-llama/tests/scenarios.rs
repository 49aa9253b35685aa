//! The shipped scenario, and this program as a command of `parity compare`.

use std::path::Path;

use parity_harness::schema::judged::JudgedPair;
use parity_harness::schema::result::{Check, Verdict};
use parity_harness::{Device, Options, Scenario, plan};

const SHIPPED: &str = include_str!("../../../scenarios/burn/llama.toml");

/// With the binary that is built already in place of `cargo run`.
fn run(scenario: &str) -> Vec<JudgedPair> {
    let cargo = scenario.lines().find(|line| line.starts_with("command =")).unwrap();
    let built = format!("command = ['{}']", env!("CARGO_BIN_EXE_burn-llama"));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(Path::new("llama.toml"));
    let scenario = Scenario::parse(&scenario.replace(cargo, &built), &path).unwrap();
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.out = folder.path().join("out");
    plan(scenario.into(), &options).unwrap().run(&|_| {}).unwrap().result.run.pairs
}

fn with_pairs(trainer_keys: &str, pairs: &str) -> String {
    let head = SHIPPED.split("[[pair]]").next().unwrap();
    format!("{head}{trainer_keys}\n{pairs}")
}

#[test]
fn it_passes_against_the_engine_and_a_halved_gradient_is_named() {
    let pairs = run(SHIPPED);
    for pair in &pairs {
        assert!(pair.passed, "{}: {:?} {:#?}", pair.name, pair.reason, pair.findings);
    }
    assert!(pairs[0].coverage[&Check::Gradients].sensitivity.unwrap() < 1e-4);
    assert!(pairs[1].shadow.is_some());
    let finding = &pairs[2].findings[0];
    assert_eq!(finding.tensor.as_deref(), Some("model.layers.1.input_layernorm.weight"));
    assert!(finding.message.contains("is half its size"), "{}", finding.message);
}

#[test]
fn a_tied_llama_passes_under_a_schedule() {
    let pairs = "[[pair]]\nbaseline = 'single'\ncandidate = { trainer = 'burn' }";
    let scenario = with_pairs("", pairs).replace("llama-tiny", "llama-tiny-tied");
    let pairs =
        run(&scenario.replace("lr = 3e-3", "lr = 3e-3\nwarmup_steps = 2\ndecay = 'cosine'"));
    assert_eq!(pairs[0].verdict, Verdict::Close, "{:#?}", pairs[0].findings);
}

/// That is the scenario which `parity compare` writes.
#[test]
fn attached_arms_are_equal_close_or_told_apart() {
    let pairs = "[[pair]]\ntrainer = 'burn'\nbaseline = {}\ncandidate = [\
        { env = { OTHER = '1' } }, { microbatches = 2 }, { args = ['--halve-gradient', 'model.norm'] }]";
    let pairs = run(&with_pairs("attach = true", pairs));
    let verdicts = Vec::from_iter(pairs.iter().map(|pair| (pair.verdict, pair.reason.clone())));
    assert_eq!(
        verdicts,
        [Verdict::Bitwise, Verdict::Close, Verdict::Diverged].map(|it| (it, None))
    );
    assert_eq!(pairs[1].coverage[&Check::Update].steps, 6);
    assert_eq!(pairs[2].findings[0].tensor.as_deref(), Some("model.norm.weight"));
}

#[test]
fn a_model_that_it_does_not_implement_is_an_error_with_its_words() {
    let pairs = "[[pair]]\nbaseline = 'single'\ncandidate = { trainer = 'burn' }";
    let pairs = run(&with_pairs("", pairs).replace("llama-tiny", "qwen3-tiny"));
    assert!(pairs[0].reason.as_ref().unwrap().contains("implements a Llama"));
}
