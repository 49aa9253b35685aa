//! Other people's files in, records out.
//!
//! [`logs`] reads a loss curve, [`profile`] the collectives of a profiler trace, and [`recorded`]
//! makes one record of all that a trainer left behind. Nothing here judges.

pub mod logs;
pub mod profile;
pub mod recorded;
