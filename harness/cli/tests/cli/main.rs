//! The `parity` binary, end to end. Nothing here needs Python or a GPU.

mod bad_input;
mod commands;
mod diff;
mod docs;
mod faults;
mod goldens;
mod records;
mod scenarios;
mod stored;
mod stored_pairs;
mod suites;
mod support;
mod sweep;
mod trace;
mod trainers;
mod verdicts;
mod workers;
