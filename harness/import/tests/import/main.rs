//! The readers of logs and traces, and the checks of traces.

mod collectives;
mod fuzz;
mod log_files;
mod logs;
mod real_logs;
mod real_traces;
mod record_folders;
mod trace_files;
mod traces;
