//! `parity doctor`: what this machine can run, and how to get what it lacks.

use parity_harness::{Checkup, Health, Result};
use parity_render::text_table;

use crate::args::TransportChoice;
use crate::exit::Exit;
use crate::{console, options};

pub(super) fn doctor(transport: TransportChoice, ranks: usize) -> Result<Exit> {
    let checkups = parity_harness::doctor(transport.into(), ranks, options::worker())?;
    let rows: Vec<Vec<String>> = checkups.iter().flat_map(rows).collect();
    console::print(&text_table(&rows))?;
    let is_broken = checkups.iter().any(|checkup| checkup.health == Health::Broken);
    Ok(if is_broken { Exit::CouldNotRun } else { Exit::Passed })
}

/// A detail that quotes a log goes on in further rows.
fn rows(checkup: &Checkup) -> Vec<Vec<String>> {
    let health = match checkup.health {
        Health::Ok => "ok",
        Health::Missing => "missing",
        Health::Broken => "FAILED",
    };
    let mut lines = checkup.detail.lines();
    let mut rows = vec![[checkup.subject, health, lines.next().unwrap_or_default()]];
    rows.extend(lines.map(|line| ["", "", line]));
    rows.into_iter().map(|row| row.map(String::from).to_vec()).collect()
}
