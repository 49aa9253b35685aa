//! Reads parity's own export, in which each event states all that is known of its call.

use std::collections::BTreeSet;

use parity_schema::collective::{Axis, Dtype, Event, Kind, Payload, Phase, Trace, Wait};
use parity_schema::words::counted;
use serde::Deserialize;

use super::Profile;
use super::chrome::{EventError, Record};

pub(super) const CATEGORY: &str = "parity";

#[derive(Deserialize)]
struct Args {
    rank: usize,
    step: Option<i64>,
    phase: Phase,
    kind: Kind,
    axis: Axis,
    dtype: Dtype,
    elements: u64,
    unit: String,
    payload: Payload,
    wait: Wait,
}

/// Keeps the calls of the lowest rank's first step.
#[derive(Default)]
pub(super) struct Export {
    /// Ranks with their steps.
    seen: BTreeSet<(usize, Option<i64>)>,
    events: Vec<Event>,
}

impl Export {
    pub(super) fn add(&mut self, record: &Record) -> Result<(), EventError> {
        if record.event_type != "X" {
            return Ok(());
        }
        let Args { rank, step, phase, kind, axis, dtype, elements, unit, payload, wait } =
            Args::deserialize(&record.args).map_err(EventError::Args)?;
        let is_new = self.seen.insert((rank, step));
        if self.seen.first() != Some(&(rank, step)) {
            return Ok(());
        }
        if is_new {
            self.events.clear();
        }
        self.events.push(Event {
            phase,
            kind,
            axis,
            dtype,
            elements,
            unit,
            payload,
            wait,
            start_us: record.start_us.unwrap_or(0.0),
            duration_us: record.duration_us.unwrap_or(0.0),
        });
        Ok(())
    }

    /// `None` if the file is no export.
    pub(super) fn finish(mut self) -> Option<Profile> {
        let &(rank, step) = self.seen.first()?;
        let steps_seen = self.seen.iter().filter(|(other, _)| *other == rank).count();
        let note = match step {
            Some(step) => {
                format!("Took step {step} of rank {rank}, out of {}.", counted(steps_seen, "step"))
            }
            None => format!("Took rank {rank}."),
        };
        self.events.sort_by(|a, b| a.start_us.total_cmp(&b.start_us));
        Some(Profile {
            trace: Trace { rank, step, events: self.events },
            format: "parity",
            steps_seen,
            ranks: None,
            notes: vec![note],
        })
    }
}
