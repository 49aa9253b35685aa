//! Run records in, findings out.
//!
//! [`judge`] sees two records, what each arm declared and what noise was measured. It is never
//! told about a planted fault. [`logs`], [`profile`] and [`recorded`] make records of what other
//! trainers leave behind.

mod checks;
pub mod logs;
mod noise;
mod pair;
pub mod profile;
pub mod recorded;
mod tensors;
mod words;

pub use checks::collectives_due;
pub use noise::{Band, Rounding};
pub use pair::{Arm, Comparison, Declared, JudgeError, Pair, Standard, Subject, judge};
