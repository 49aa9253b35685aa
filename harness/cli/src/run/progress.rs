//! Progress on standard error: a bar on a terminal, and a line for each pair elsewhere.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressStyle};
use parity_schema::result::PairResult;

use crate::console;

pub(super) struct Progress {
    bar: ProgressBar,
    is_shown: bool,
}

impl Progress {
    pub(super) fn new(pairs: usize, device: &str) -> Self {
        console::tell(&format!(
            "{pairs} {} on {device}",
            if pairs == 1 { "pair" } else { "pairs" }
        ));
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}");
        let bar = ProgressBar::new(pairs as u64)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { is_shown: std::io::stderr().is_terminal() && !bar.is_hidden(), bar }
    }

    pub(super) fn doing(&self, what: impl FnOnce() -> String) {
        if self.is_shown {
            self.bar.set_message(console::printable(&what()));
        }
    }

    pub(super) fn finish_pair(&self, pair: &PairResult, remark: &str) {
        self.bar.inc(1);
        if !self.is_shown {
            let (done, all) = (self.bar.position(), self.bar.length().unwrap_or(0));
            console::tell(&format!(
                "[{done}/{all}] {}: {}: {}{remark}",
                pair.scenario, pair.name, pair.verdict
            ));
        }
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }
}
