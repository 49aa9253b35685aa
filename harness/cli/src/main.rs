//! The `parity` binary: `scenario` -> `plan` -> `run` -> the judge -> reports.

mod args;
mod commands;
mod console;
mod exit;
mod goldens;
mod out_folder;
mod outside;
mod plan;
mod provenance;
mod run;
mod scenario;

use std::process::ExitCode;

use clap::Parser;

/// Ranks allocate and free large buffers at every step, which the system's allocator returns to
/// the kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let exit = commands::dispatch(args::Cli::parse().command).unwrap_or_else(|problem| {
        console::tell(&format!("error: {problem}"));
        problem.exit
    });
    ExitCode::from(exit as u8)
}
