//! `parity trace`: the collectives in profiler traces.

use parity_harness::{Result, TraceOptions, TraceReport};
use parity_render::collectives_table;

use crate::args::TraceArgs;
use crate::console;
use crate::exit::Exit;

pub(super) fn trace(args: &TraceArgs) -> Result<Exit> {
    let mut options = TraceOptions::default();
    options.layout = args.layout;
    options.precision = args.precision;
    options.reduce_precision = args.reduce_precision;
    options.keeps_weights_gathered = args.no_reshard_after_forward;
    options.zero = args.zero.unwrap_or_default();
    options.counts = args.expect.clone();
    let report = match &args.candidate {
        Some(candidate) => parity_harness::trace(Some(&args.file), candidate, &options)?,
        None => parity_harness::trace(None, &args.file, &options)?,
    };

    if args.json {
        console::print_json(&report)?;
    } else {
        let was_held = args.candidate.is_some() || args.layout.is_some() || !args.expect.is_empty();
        console::print(&console::printable(&text(&report, was_held)))?;
    }
    Ok(if report.passed { Exit::Passed } else { Exit::Failed })
}

/// A trace that `was_held` to nothing gets no PASS.
fn text(report: &TraceReport, was_held: bool) -> String {
    let roles: &[&str] =
        if report.traces.len() == 2 { &["baseline", "candidate"] } else { &["trace"] };
    let mut text = String::new();
    let mut columns = Vec::new();
    for (&role, trace) in roles.iter().zip(&report.traces) {
        text += &format!("{role}: {} ({})\n", trace.path, trace.format);
        text.extend(trace.notes.iter().map(|note| format!("  note: {note}\n")));
        columns.push((role, trace.collectives.as_slice()));
    }
    text += &format!("\n{}", collectives_table(&columns));
    text.extend(report.findings.iter().map(|finding| format!("FAIL  {}\n", finding.message)));
    if report.passed && was_held {
        text += "PASS  the collectives are as due\n";
    }
    text
}
