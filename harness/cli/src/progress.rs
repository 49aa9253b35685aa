//! A run's events on standard error: a bar on a terminal, and elsewhere a line for each pair and
//! for each run of an attached command.

use std::io::IsTerminal;
use std::sync::OnceLock;

use indicatif::{ProgressBar, ProgressStyle};
use parity_harness::Event;
use parity_schema::judged::JudgedPair;
use parity_schema::words::counted;

use crate::console;

const TEMPLATE: &str = "{bar:24} {pos}/{len} {elapsed} {wide_msg}";

/// The bar is cleared when this is dropped.
#[derive(Default)]
pub(crate) struct Progress {
    /// Set once the run has started.
    bar: OnceLock<ProgressBar>,
}

impl Progress {
    pub(crate) fn show(&self, event: Event) {
        match event {
            Event::Started { pairs, device, .. } => {
                console::tell(&format!("{} on {device}", counted(pairs, "pair")));
                let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
                self.bar.get_or_init(|| ProgressBar::new(pairs as u64).with_style(style));
            }
            Event::NothingToResume => {
                console::tell("there is no unfinished run to resume, so every selected pair runs");
            }
            Event::Step { run, precision, step, last_step, .. } => {
                self.set_message(|| format!("{run}, {precision}, step {step}/{last_step}"));
            }
            Event::Command { arm, purpose, is_attached, .. } => {
                let run = purpose.map_or_else(|| arm.to_owned(), |it| format!("{arm} ({it})"));
                if is_attached && self.bar.get().is_some_and(|bar| !is_shown(bar)) {
                    console::tell(&format!("running {run}"));
                }
                self.set_message(|| run);
            }
            Event::PairFinished { pair, was_kept, .. } => self.finish_pair(pair, was_kept),
            _ => {}
        }
    }

    fn set_message(&self, message: impl FnOnce() -> String) {
        if let Some(bar) = self.bar.get().filter(|bar| is_shown(bar)) {
            bar.set_message(console::printable(&message()));
        }
    }

    fn finish_pair(&self, pair: &JudgedPair, was_kept: bool) {
        let Some(bar) = self.bar.get() else { return };
        bar.inc(1);
        if !is_shown(bar) {
            let (scenario, name) = (&pair.scenario, &pair.name);
            let verdict = pair.verdict_in_words();
            let count = format!("{}/{}", bar.position(), bar.length().unwrap_or(0));
            let remark = if was_kept { " (kept)" } else { "" };
            console::tell(&format!("[{count}] {scenario}: {name}: {verdict}{remark}"));
        }
    }
}

fn is_shown(bar: &ProgressBar) -> bool {
    std::io::stderr().is_terminal() && !bar.is_hidden()
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = self.bar.get() {
            bar.finish_and_clear();
        }
    }
}
