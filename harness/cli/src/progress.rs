//! A run's events on standard error: a bar on a terminal. Elsewhere there is a line for each pair,
//! for each run of an attached command, and now and then for what the run is doing.

use std::io::IsTerminal;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use parity_harness::Event;
use parity_schema::judged::JudgedPair;
use parity_schema::words::counted;

use crate::console;
use crate::status::Status;

const TEMPLATE: &str = "{bar:24} {pos}/{len} {elapsed} {wide_msg}";
/// With no bar, the first status comes after this long.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
/// Later ones are this share of the time so far apart, so that a night's log stays short.
const PAUSE_SHARE: f64 = 0.1;

/// The bar is cleared when this is dropped.
#[derive(Default)]
pub(crate) struct Progress {
    /// Set once the run has started.
    bar: OnceLock<ProgressBar>,
    status: Mutex<Status>,
}

impl Progress {
    /// Shows how `work` goes, also while it sends no event.
    pub(crate) fn during<T>(work: impl FnOnce(&Self) -> T) -> T {
        let progress = &Self::default();
        let started = Instant::now();
        let pause = move || started.elapsed().mul_f64(PAUSE_SHARE).max(FIRST_PAUSE);
        std::thread::scope(|scope| {
            let (_is_working, ended) = channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
                    progress.tell_status(started.elapsed());
                }
            });
            work(progress)
        })
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell_status(&self, elapsed: Duration) {
        if self.bar.get().is_some_and(is_shown) {
            return self.update(|_| {});
        }
        let status = self.status().in_words(Instant::now());
        console::tell(&format!("after {} s: {status}", elapsed.as_secs()));
    }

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
                let run = format!("{run}, {precision}, step {step}/{last_step}");
                self.update(|status| status.run = Some(run));
            }
            Event::Phase { phase, .. } => self.update(|status| {
                status.phase = phase;
                status.run = None;
            }),
            Event::TimeLeft { time, .. } => {
                self.update(|status| {
                    status.end = time.and_then(|it| Instant::now().checked_add(it))
                });
            }
            Event::Command { arm, purpose, is_attached, .. } => {
                let run = purpose.map_or_else(|| arm.to_owned(), |it| format!("{arm} ({it})"));
                if is_attached && self.bar.get().is_some_and(|bar| !is_shown(bar)) {
                    console::tell(&format!("running {run}"));
                }
                self.update(|status| status.run = Some(run));
            }
            Event::PairFinished { pair, was_kept, .. } => self.finish_pair(pair, was_kept),
            _ => {}
        }
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        let mut status = self.status();
        change(&mut status);
        if let Some(bar) = self.bar.get().filter(|bar| is_shown(bar)) {
            bar.set_message(console::printable(&status.in_words(Instant::now())));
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
