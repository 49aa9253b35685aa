//! Tells rounding from a bug when a training layout changes.
//!
//! This is all of `parity` but its command line. [`load`] reads scenario files, [`plan()`] checks
//! them against this machine, and [`Plan::run`] trains and judges their pairs. Nothing here prints:
//! a run tells its caller of each [`Event`], and returns its result.
//!
//! ```
//! use parity_harness::schema::result::Verdict;
//! use parity_harness::{Device, Event, Options, Status, load, plan};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let scenario = folder.path().join("ddp_vs_fsdp.toml");
//! std::fs::write(
//!     &scenario,
//!     r#"
//!     model.preset = "llama-tiny"
//!     data = { seq_len = 16, global_batch = 4 }
//!     train = { steps = 2, lr = 3e-3 }
//!
//!     [[pair]]
//!     baseline = "fsdp2"
//!     candidate = ["ddp2", { layout = "ddp2", fault = "grad-scale" }]
//!     "#,
//! )?;
//!
//! let mut options = Options::default();
//! options.device = Device::Cpu;
//! options.out = folder.path().join("out");
//! let outcome = plan(load(&[scenario])?, &options)?.run(&|event| {
//!     if let Event::PairFinished { pair, .. } = event {
//!         println!("{}: {}", pair.name, pair.verdict);
//!     }
//! })?;
//!
//! let [honest, planted] = &outcome.result.pairs[..] else { unreachable!() };
//! assert_eq!(honest.verdict, Verdict::Bitwise);
//! assert!(planted.findings[0].message.contains("exactly 2 times too large"));
//! assert_eq!(outcome.status, Status::Failed);
//! assert!(options.out.join("report.html").exists());
//! # Ok(()) }
//! ```
//!
//! Ranks are threads of the calling process, unless [`Options::worker`] names an executable for
//! them. [`diff()`] and [`judge_again`] give verdicts with no training.

mod arms;
mod compare;
mod diff;
mod doctor;
mod error;
mod event;
mod faults;
mod git;
mod goldens;
mod listing;
mod options;
mod out_folder;
mod outcome;
mod plan;
mod python;
mod records;
mod report;
mod run;
mod scenario;
mod scratch;
mod seed;
mod shell;
mod sweep;
mod timings;
mod trace;

pub use parity_engine::{Fault, Launcher, WORKER_COMMAND};
pub use parity_judge::traces::CountExpectation;
pub use parity_process::KEEPER_COMMAND;
pub use parity_schema as schema;

pub use self::arms::{ArmWork, check_placeholder_name};
pub use self::compare::Comparison;
pub use self::diff::{DiffOptions, diff};
pub use self::doctor::{Checkup, Health, doctor};
pub use self::error::{Error, Result};
pub use self::event::Event;
pub use self::faults::{FIXED_RULES, FixedRule, fault_suite};
pub use self::goldens::accept;
pub use self::options::{Device, Options, Transport};
pub use self::out_folder::{read_result, retire_result, write_result};
pub use self::outcome::{Outcome, Status};
pub use self::plan::{
    ArmPreview, NoisePreview, PairPreview, Plan, Preview, ScenarioPreview, plan, preview,
};
pub use self::python::PYTHON_PACKAGE;
pub use self::records::judge_again;
pub use self::report::report;
pub use self::run::{serve_as_agent, serve_as_keeper, serve_as_worker};
pub use self::scenario::{DEFAULT_SCENARIO, Location, Scenario, Suite, load, scenario_schema};
pub use self::seed::seed;
pub use self::shell::shell_line;
pub use self::sweep::{Shrunk, Sweep, SweepOptions};
pub use self::timings::Phase;
pub use self::trace::{TraceFile, TraceOptions, TraceReport, trace};
