//! Run records in, findings out.
//!
//! [`judge`] sees two records, what each arm declared and what noise was measured. It is never
//! told about a planted fault. [`logs`], [`profile`] and [`recorded`] make records of what other
//! trainers leave behind.

pub mod adamw;
mod checks;
mod noise;
mod pair;
mod tensors;
pub mod traces;

pub use parity_import::{logs, recorded};

/// Reading a trace, and holding it to a rule.
pub mod profile {
    pub use parity_import::profile::*;

    pub use crate::traces::*;
}

pub use checks::collectives_due;
pub use noise::{Band, Rounding};
pub use pair::{Arm, Comparison, Declared, JudgeError, Pair, Standard, Subject, judge};
