//! One module for each command that has more to print than a line.

mod check;
mod diff;
mod doctor;
mod faults;
mod init;
mod report;
mod run;
mod trace;

use clap::CommandFactory;
use parity_harness::{
    Result, accept, judge_again, scenario_schema, seed, serve_as_keeper, serve_as_worker,
};
use parity_schema::words::counted;

use crate::args::{Cli, Command};
use crate::console;
use crate::exit::Exit;

pub(crate) fn dispatch(command: Command) -> Result<Exit> {
    match command {
        // These have a verdict.
        Command::Compare(args) => return run::compare(&args),
        Command::Run { paths, args } => return run::run(&paths, &args),
        Command::Sweep(args) => return run::sweep(&args),
        Command::Faults { run: true, exact, args } => return faults::replay(exact, &args),
        Command::Diff(args) => return diff::diff(&args),
        Command::Judge { result_dir, output } => {
            return diff::finish(&judge_again(&result_dir)?, &output);
        }
        Command::Trace(args) => return trace::trace(&args),
        Command::Doctor { transport, ranks } => return doctor::doctor(transport, ranks),

        Command::Check { paths, args } => check::check(&paths, &args)?,
        Command::Faults { args, .. } => faults::list(args.json)?,
        Command::Accept { result_dir, golden, force } => {
            let goldens = counted(accept(&result_dir, &golden, force)?.len(), "golden");
            console::print(&format!("accepted {goldens} into {}\n", golden.display()))?;
        }
        Command::Report { results, out } => report::report(&results, &out)?,
        Command::Init { path, trainer } => init::init(&path, trainer.is_some())?,
        Command::Seed { model, seed: number, out } => {
            let parameters = seed(&model, number, &out)?;
            console::print(&format!("wrote {parameters} parameters to {}\n", out.display()))?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "parity", &mut script);
            console::print(&String::from_utf8_lossy(&script))?;
        }
        Command::Schema => console::print_json(&scenario_schema())?,
        Command::Keeper => serve_as_keeper()?,
        Command::Worker => serve_as_worker()?,
    }
    Ok(Exit::Passed)
}
