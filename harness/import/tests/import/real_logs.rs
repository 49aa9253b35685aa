//! Real logs from public repositories, against their known answers. The logs are other people's,
//! so they are read where they lie, beside the checkout.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use parity_import::logs::{Log, LogError, LogErrorKind, LogOptions, read_log};
use serde_json::{Value, json};

/// Files that must be refused until a metric is named.
const AMBIGUOUS: [&str; 3] =
    ["wandb-csv/nanogpt_8_runs.csv", "wandb-csv/cifar10_2_runs.csv", "deepspeed/chat_rlhf.log"];

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/logs")
}

fn entries(name: &str) -> Vec<Value> {
    serde_json::from_str(&fs::read_to_string(folder().join(name)).unwrap()).unwrap()
}

fn read(file: &str, metric: Option<&str>) -> Result<Log, LogError> {
    read_log(&folder().join(file), &LogOptions { metric: metric.map(str::to_owned), pattern: None })
}

/// Numbers are equal whether or not they were written with a point.
fn same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| same(one, other))
        }
        _ => one == other,
    }
}

/// Holds each member of `found` to the same member of `expected`.
fn compare(what: &str, found: &Value, expected: &Value, mismatches: &mut Vec<String>) {
    for (key, value) in found.as_object().unwrap() {
        if !same(value, &expected[key]) {
            mismatches.push(format!("{what}: {key} is {value}, expected {}", expected[key]));
        }
    }
}

fn check_curve(file: &str, metric: Option<&str>, expected: &Value, mismatches: &mut Vec<String>) {
    let what = format!("{file} with metric {metric:?}");
    match read(file, metric) {
        Ok(log) => {
            let point = |index: usize| json!([log.curve.steps[index], log.curve.loss[index]]);
            let steps = log.curve.steps.len();
            let found = json!({ "steps": steps, "first": point(0), "last": point(steps - 1) });
            compare(&what, &found, expected, mismatches);
            if metric.is_none() && expected["metric"] != log.metric.as_str() {
                mismatches.push(format!("{what}: took `{}`", log.metric));
            }
        }
        Err(error) => mismatches.push(format!("{what}: {error}")),
    }
}

fn check_refusal(file: &str, kind: LogErrorKind, mismatches: &mut Vec<String>) {
    match read(file, None) {
        Err(error) if error.kind == kind => {}
        Err(error) => mismatches.push(format!("{file}: expected {kind:?}, got {error}")),
        Ok(log) => mismatches.push(format!("{file}: expected {kind:?}, read `{}`", log.metric)),
    }
}

#[test]
#[ignore = "needs ../shared/logs"]
fn every_log_gives_its_answer_or_the_right_refusal() {
    let mut mismatches = Vec::new();
    let entries = entries("expected.json");
    assert!(!entries.is_empty());
    for expected in &entries {
        let file = expected["file"].as_str().unwrap();
        let metric = expected["metric"].as_str();
        if expected["steps"] == 0 {
            check_refusal(file, LogErrorKind::NoLoss, &mut mismatches);
            if read(file, metric).is_ok() {
                mismatches.push(format!("{file}: was read with metric {metric:?}"));
            }
            continue;
        }
        check_curve(file, metric, expected, &mut mismatches);
        if AMBIGUOUS.contains(&file) {
            check_refusal(file, LogErrorKind::Ambiguous, &mut mismatches);
        } else {
            check_curve(file, None, expected, &mut mismatches);
        }
        for (run, answer) in expected["runs"].as_object().into_iter().flatten() {
            check_curve(file, Some(run.as_str()), answer, &mut mismatches);
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

/// `FILE` or `FILE#METRIC`.
fn losses(source: &str) -> Result<BTreeMap<i64, f64>, LogError> {
    let log = match source.split_once('#') {
        Some((file, metric)) => read(file, Some(metric))?,
        None => read(source, None)?,
    };
    Ok(log.curve.steps.into_iter().zip(log.curve.loss).collect())
}

fn summarise(a: &BTreeMap<i64, f64>, b: &BTreeMap<i64, f64>) -> Value {
    let gaps: Vec<(i64, f64)> =
        a.iter().filter_map(|(step, loss)| Some((*step, (loss - b.get(step)?).abs()))).collect();
    let largest = gaps.iter().map(|gap| gap.1).fold(0.0, f64::max);
    let differing = || gaps.iter().filter(|gap| gap.1 > 0.0);
    let max_at_step = differing().find(|gap| gap.1 == largest).map(|gap| gap.0);
    let first_differing_step = differing().map(|gap| gap.0).next();
    json!({
        "common_steps": gaps.len(),
        "only_a": a.len() - gaps.len(),
        "only_b": b.len() - gaps.len(),
        "max_abs_diff": largest,
        "max_at_step": max_at_step,
        "first_differing_step": first_differing_step,
    })
}

#[test]
#[ignore = "needs ../shared/logs"]
fn every_pair_has_its_known_gap() {
    let mut mismatches = Vec::new();
    let pairs = entries("pairs.json");
    assert!(!pairs.is_empty());
    for expected in pairs.iter().filter(|pair| pair.get("collectives").is_none()) {
        let a = expected["a"].as_str().unwrap();
        let b = expected["b"].as_str().unwrap();
        let what = format!("{a} against {b}");
        match (losses(a), losses(b)) {
            (Ok(a), Ok(b)) => compare(&what, &summarise(&a, &b), expected, &mut mismatches),
            (Err(error), _) | (_, Err(error)) => mismatches.push(error.to_string()),
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}
