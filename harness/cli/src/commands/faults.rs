//! `parity faults`: the catalogue, and its replay beside the checks that others use.

use parity_harness::{FIXED_RULES, Fault, Result, fault_suite};
use parity_render::text_table;
use parity_schema::judged::JudgedPair;
use parity_schema::result::{PairResult, Verdict};
use serde_json::json;

use super::run::run_suite;
use crate::args::RunArgs;
use crate::console;
use crate::exit::Exit;

pub(super) fn list(as_json: bool) -> Result<()> {
    if as_json {
        let entry =
            |it: &Fault| json!({"name": it.name(), "summary": it.summary(), "needs": it.needs()});
        return console::print_json(&Fault::ALL.iter().map(entry).collect::<Vec<_>>());
    }
    let mut rows = vec![["fault", "what goes wrong", "needs"].map(String::from).to_vec()];
    for fault in Fault::ALL {
        rows.push(vec![fault.name().into(), fault.summary().into(), fault.needs()]);
    }
    console::print(&text_table(&rows))
}

pub(super) fn replay(is_exact: bool, args: &RunArgs) -> Result<Exit> {
    let Some(outcome) = run_suite(fault_suite(is_exact)?, args)? else { return Ok(Exit::Passed) };
    if args.json {
        console::print_json(&outcome.result)?;
        return Ok(outcome.status.into());
    }
    let pairs = &outcome.result.pairs;
    let mut heading = vec!["fault".to_owned(), "precision".to_owned()];
    heading.extend(FIXED_RULES.iter().map(|rule| rule.name.to_owned()));
    heading.push("caught by".into());

    console::tell("these bugs were planted in parity's own engine, on tiny models");
    let mut rows = vec![heading];
    rows.extend(pairs.iter().map(|pair| row(pair)));
    rows.push(totals(pairs));
    console::print(&text_table(&rows))?;
    Ok(outcome.status.into())
}

fn row(pair: &PairResult) -> Vec<String> {
    let precision = pair.candidate.precision.map_or("", |precision| precision.name());
    let mut row = vec![pair.scenario.clone(), precision.into()];
    for rule in FIXED_RULES {
        row.push(if (rule.fails)(pair) { "caught" } else { "missed" }.into());
    }
    row.push(caught_by(pair));
    row
}

/// The checks that failed, likeliest cause first.
fn caught_by(pair: &PairResult) -> String {
    if let (Verdict::Error, Some(reason)) = (pair.verdict, &pair.reason) {
        return format!("could not run: {reason}");
    }
    let mut checks = Vec::new();
    for finding in &pair.findings {
        if !checks.contains(&finding.check.name()) {
            checks.push(finding.check.name());
        }
    }
    if checks.is_empty() { "MISSED".into() } else { checks.join(", ") }
}

fn totals(pairs: &[JudgedPair]) -> Vec<String> {
    let total = |is_caught: fn(&PairResult) -> bool| {
        format!("{} of {}", pairs.iter().filter(|pair| is_caught(pair)).count(), pairs.len())
    };
    let mut row = vec!["all".into(), String::new()];
    row.extend(FIXED_RULES.iter().map(|rule| total(rule.fails)));
    row.push(total(|pair| pair.passed));
    row
}
