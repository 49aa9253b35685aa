//! One module for each command that has work of its own.

mod accept;
mod check;
mod diff;
mod doctor;
mod faults;
mod init;
mod report;
mod seed;
mod sweep;
mod trace;

use clap::CommandFactory;

use crate::args::{Cli, Command};
use crate::exit::{Exit, Result, could_not_run};
use crate::run::{self, Suite};
use crate::{console, scenario};

pub(crate) const SCHEMA: &str = include_str!("../../templates/scenario.schema.json");

pub(crate) fn dispatch(command: Command) -> Result<Exit> {
    let passed = |()| Exit::Passed;
    match command {
        Command::Run { paths, args } => {
            let suite = Suite {
                scenarios: scenario::load_all(&paths)?,
                left_out: Vec::new(),
                generated_by: None,
            };
            let Some(finished) = run::run(suite, &args)? else { return Ok(Exit::Passed) };
            console::print_result(&finished.result, args.json)?;
            Ok(finished.exit)
        }
        Command::Check { paths, args } => check::check(&paths, &args).map(passed),
        Command::Diff(args) => diff::diff(&args),
        Command::Trace(args) => trace::trace(&args),
        Command::Sweep(args) => sweep::sweep(&args),
        Command::Faults { run: true, exact, args } => faults::replay(exact, &args),
        Command::Faults { args, .. } => faults::list(args.json).map(passed),
        Command::Accept { result_dir, golden, force } => {
            accept::accept(&result_dir, &golden, force).map(passed)
        }
        Command::Report { results, out } => report::report(&results, &out).map(passed),
        Command::Init { path, trainer } => init::init(&path, trainer.is_some()).map(passed),
        Command::Seed { model, seed, out } => seed::seed(&model, seed, &out).map(passed),
        Command::Doctor { transport, ranks } => doctor::doctor(transport, ranks),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "parity", &mut script);
            console::print(&String::from_utf8_lossy(&script)).map(passed)
        }
        Command::Schema => console::print(SCHEMA).map(passed),
        Command::Worker => parity_engine::serve_as_worker().map(passed).map_err(could_not_run),
    }
}
