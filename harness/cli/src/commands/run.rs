//! `parity run`, `compare` and `sweep`, and what every command that trains has in common.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parity_harness::{
    Error, Options, Outcome, Result, Shrunk, Suite, Sweep, SweepOptions, load, plan,
    serve_as_agent, shell_line,
};

use crate::args::{CompareArgs, RunArgs, SweepArgs};
use crate::console;
use crate::exit::Exit;
use crate::progress::Progress;

/// A trainer needs a moment to be stopped, and some senders signal twice.
const INTERRUPT_GRACE: Duration = Duration::from_secs(4);

pub(super) fn run(paths: &[PathBuf], args: &RunArgs) -> Result<Exit> {
    let Some(outcome) = run_suite(load(paths)?, args)? else { return Ok(Exit::Passed) };
    console::print_result(&outcome.result, args.json)?;
    Ok(outcome.status.into())
}

pub(super) fn compare(args: &CompareArgs) -> Result<Exit> {
    let comparison = args.comparison();
    let suite = comparison.suite()?;
    if let Some(path) = &args.save {
        comparison.save(path)?;
        console::tell(&format!("wrote {}", path.display()));
    }
    let Some(outcome) = run_with(suite, &args.options())? else { return Ok(Exit::Passed) };
    console::print_result(&outcome.result, args.json)?;
    Ok(outcome.status.into())
}

pub(super) fn sweep(args: &SweepArgs) -> Result<Exit> {
    let mut sweep = SweepOptions::default();
    sweep.scenario = args.scenario.clone();
    sweep.ranks = args.ranks;
    sweep.is_exact = args.exact;
    sweep.precisions = args.precision.clone();
    sweep.trainer = args.trainer.clone();
    sweep.fault = args.fault;
    let options = args.args.options();
    let sweep = Sweep::new(&sweep, &options)?;

    let mut shrunk = None;
    let outcome = train(&options, |progress| {
        let (outcome, simplest) = sweep.run(&|event| progress.show(event))?;
        shrunk = simplest;
        Ok(outcome)
    })?;
    let Some(outcome) = outcome else { return Ok(Exit::Passed) };
    console::print_result(&outcome.result, args.args.json)?;
    if let Some(shrunk) = shrunk {
        print_shrunk(&shrunk, &args.args)?;
    }
    Ok(outcome.status.into())
}

fn print_shrunk(Shrunk { path, text, .. }: &Shrunk, args: &RunArgs) -> Result<()> {
    let path = shell_line([path.to_string_lossy()]);
    let cut = args.plan.steps.map(|steps| format!(" --steps {steps}")).unwrap_or_default();
    let text = format!("\n{text}\n# Repeat it with: parity run {path}{cut}");
    if args.json {
        console::tell(&text);
        return Ok(());
    }
    console::print(&console::printable(&(text + "\n")))
}

/// `None` in a launcher's processes other than rank 0, which only lend their GPUs.
pub(super) fn run_suite(suite: Suite, args: &RunArgs) -> Result<Option<Outcome>> {
    run_with(suite, &args.options())
}

fn run_with(suite: Suite, options: &Options) -> Result<Option<Outcome>> {
    train(options, |progress| plan(suite, options)?.run(&|event| progress.show(event)))
}

fn train(
    options: &Options,
    work: impl FnOnce(&Progress) -> Result<Outcome>,
) -> Result<Option<Outcome>> {
    if options.launcher.as_ref().is_some_and(|launcher| launcher.rank > 0) {
        serve_as_agent(options)?;
        return Ok(None);
    }
    stop_on_interrupt(options)?;
    let outcome = Progress::during(work)?;
    console::add_step_summary(&outcome.result);
    console::tell(&format!("report: {}", options.out.join("report.html").display()));
    Ok(Some(outcome))
}

/// The first signal asks the run to end in order, and a later one ends it at once.
fn stop_on_interrupt(options: &Options) -> Result<()> {
    let stop = options.stop.clone();
    let mut first = None;
    let handler = move |_| {
        stop.store(true, Ordering::Relaxed);
        if first.get_or_insert_with(Instant::now).elapsed() > INTERRUPT_GRACE {
            std::process::exit(Exit::Interrupted as i32);
        }
    };
    parity_process::on_termination(handler).map_err(|error| Error::Machine(error.to_string()))
}
