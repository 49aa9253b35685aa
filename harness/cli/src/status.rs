//! What a run is doing and how long it has left, in words.

use std::time::{Duration, Instant};

use parity_harness::Phase;

pub(crate) struct Status {
    pub(crate) phase: Phase,
    /// The run that is under way, if one is.
    pub(crate) run: Option<String>,
    /// When it should all end.
    pub(crate) end: Option<Instant>,
}

impl Default for Status {
    fn default() -> Self {
        Self { phase: Phase::Prepare, run: None, end: None }
    }
}

impl Status {
    pub(crate) fn in_words(&self, now: Instant) -> String {
        let phase = match self.phase {
            Phase::Prepare => "preparing the seed and the data",
            Phase::Train => "training",
            Phase::Repeat => "repeating",
            Phase::Noise => "measuring noise",
            Phase::Judge => "judging",
            _ => "tidying up",
        };
        let mut words = match &self.run {
            Some(run) if run.starts_with(phase) => run.clone(),
            Some(run) => format!("{phase}: {run}"),
            None => phase.to_owned(),
        };
        if let Some(left) = self.end.and_then(|end| end.checked_duration_since(now)) {
            words += &format!("; about {} left", rounded(left));
        }
        words
    }
}

/// A guess is worth no more than two digits.
fn rounded(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..90 => format!("{} s", (seconds + 1).next_multiple_of(5)),
        seconds @ ..5400 => format!("{} min", (seconds + 30) / 60),
        seconds => format!("{:.1} h", seconds as f64 / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_names_the_phase_the_run_and_the_time_left() {
        let now = Instant::now();
        let after = |seconds| now + Duration::from_secs(seconds);
        let run = Some("fsdp2, bf16, step 3/10".into());
        let status = Status { phase: Phase::Repeat, run, end: Some(after(7200)) };
        let words = |seconds| status.in_words(after(seconds));
        assert_eq!(words(0), "repeating: fsdp2, bf16, step 3/10; about 2.0 h left");
        assert!(words(7000).ends_with("; about 3 min left"));
        assert!(words(7178).ends_with("; about 25 s left"));
        assert!(words(7201).ends_with("step 3/10"));
    }
}
