//! The `parity` binary, end to end. Nothing here needs Python or a GPU.

mod bad_input;
mod commands;
mod coverage;
mod damage;
mod diff;
mod docs;
mod faults;
mod goldens;
mod growth;
mod noise_runs;
mod own_files;
mod processes;
mod records;
mod resume;
mod scenarios;
mod stale;
mod steps;
mod stored;
mod stored_pairs;
mod suites;
mod support;
mod sweep;
mod trace;
mod trainers;
mod verdicts;
mod workers;
