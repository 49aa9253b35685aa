//! One arm in, one run record out.
//!
//! Every rank runs `rank::train`: it holds only its shard (`units`), sees only its data, and
//! reaches other ranks through a `transport`, which traces each `call`. Ranks `report` to a
//! `collector`, which makes the record. A planted fault acts at the `seams`, and nowhere else.

mod call;
mod collector;
mod engine;
mod exports;
mod faults;
mod fit;
mod job;
mod label;
mod losses;
mod machine;
mod memory;
mod mesh;
mod rank;
mod report;
mod samples;
mod saved_state;
mod scaler;
mod schedule;
mod seams;
mod transport;
mod units;

pub use engine::{Engine, EngineError, Means, Options, Recorded, TransportKind};
pub use faults::Fault;
pub use fit::{Misfit, check_fit, choose_pieces, find_misfit};
pub use job::{ArmJob, Job};
pub use machine::{Diagnosis, Hardware, diagnose};
pub use memory::{estimate_bytes, estimate_device_bytes, estimate_process_bytes};
pub use parity_judge::Perturbation;
pub use scaler::loss_scales;
pub use transport::{Launcher, WORKER_COMMAND, serve_as_worker};
