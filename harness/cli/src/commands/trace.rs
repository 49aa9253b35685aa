//! `parity trace`: the collectives in profiler traces.

use std::fmt::Write;

use parity_judge::profile::{compare, hold_to_layout, read_profile, wait_findings};
use parity_render::collectives_table;
use parity_schema::arm::{Precision, Strategy};
use parity_schema::collective::Count;
use parity_schema::result::{Check, Finding};
use serde_json::json;

use crate::args::TraceArgs;
use crate::console;
use crate::exit::{Exit, Result, bad_input};

pub(super) fn trace(args: &TraceArgs) -> Result<Exit> {
    let paths: Vec<_> = [&args.file].into_iter().chain(&args.candidate).collect();
    let profiles = paths
        .iter()
        .map(|path| read_profile(path).map_err(bad_input))
        .collect::<Result<Vec<_>>>()?;
    let (last, mut findings) = (&profiles[profiles.len() - 1], Vec::new());
    if let [baseline, candidate] = &profiles[..] {
        findings.extend(compare(&baseline.trace, &candidate.trace));
    }
    if let Some(layout) = args.layout {
        let mut strategy = Strategy::new(layout, args.precision.unwrap_or(Precision::Fp32));
        strategy.reduce_precision = args.reduce_precision.unwrap_or(strategy.reduce_precision);
        strategy.reshard_after_forward = !args.no_reshard_after_forward;
        findings.extend(last.ranks.filter(|&ranks| ranks != layout.ranks()).map(|ranks| Finding {
            check: Check::Collectives,
            message: format!(
                "the trace is of a job with {ranks} ranks, and {layout} has {}",
                layout.ranks()
            ),
            step: None,
            tensor: None,
        }));
        findings.extend(hold_to_layout(&last.trace, &strategy, args.precision.is_some()));
    }
    findings.extend(args.expect.iter().filter_map(|count| count.check(&last.trace)));
    findings.extend(wait_findings(&last.trace));

    let counts: Vec<Vec<Count>> =
        profiles.iter().map(|profile| Count::table(&profile.trace.events)).collect();
    let mut text = String::new();
    if args.json {
        let traces = paths.iter().zip(&profiles).zip(&counts).map(|((path, profile), counts)| {
            json!({"path": path.display().to_string(), "format": profile.format, "collectives": counts, "notes": profile.notes})
        });
        let traces: Vec<_> = traces.collect();
        let document = json!({"format": parity_schema::FORMAT, "passed": findings.is_empty(), "traces": traces, "findings": findings});
        text = format!("{document:#}\n");
    } else {
        let roles: &[&str] =
            if profiles.len() == 2 { &["baseline", "candidate"] } else { &["trace"] };
        for ((role, path), profile) in roles.iter().zip(&paths).zip(&profiles) {
            let _ = writeln!(text, "{role}: {} ({})", path.display(), profile.format);
            text.extend(profile.notes.iter().map(|note| format!("  note: {note}\n")));
        }
        let columns: Vec<_> = roles.iter().copied().zip(counts.iter().map(Vec::as_slice)).collect();
        let _ = write!(text, "\n{}", collectives_table(&columns));
        text.extend(findings.iter().map(|finding| format!("FAIL  {}\n", finding.message)));
        if findings.is_empty()
            && (profiles.len() == 2 || args.layout.is_some() || !args.expect.is_empty())
        {
            text += "PASS  the collectives are as due\n";
        }
        text = console::printable(&text);
    }
    console::print(&text)?;
    Ok(if findings.is_empty() { Exit::Passed } else { Exit::Failed })
}
