//! Reads the collectives of one step from a profiler trace.

mod chrome;
mod export;
mod kineto;
mod unchecked;

use std::path::{Path, PathBuf};

use parity_schema::collective::Trace;

pub use self::unchecked::unchecked;

/// What one trace file shows.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// One step's calls.
    pub trace: Trace,
    /// `kineto` for PyTorch's profiler, or `parity`.
    pub format: &'static str,
    /// The steps that the file marks: 0 if it marks none, and was taken whole.
    pub steps_seen: usize,
    /// The size of the job, if the file states it.
    pub ranks: Option<usize>,
    /// What was taken and what was left out, followed by the sentences of [`unchecked`].
    pub notes: Vec<String>,
}

/// A [`Profile`], with what the file shows beside its collectives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WholeProfile {
    /// The collectives.
    pub profile: Profile,
    /// At least this many elements of gradients were accumulated in a backward pass. `None` if the
    /// trace has no shapes.
    pub accumulated_elements: Option<u64>,
}

/// Why a trace was refused. Each message names the file.
#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    /// The file is missing, or its first bytes cannot be read.
    #[error("cannot read the trace {}: {cause}", .path.display())]
    Open {
        /// The file as it was given.
        path: PathBuf,
        /// The full message of the failure to open it.
        cause: String,
    },
    /// The JSON ends early, or reading fails part of the way through.
    #[error(
        "{} is empty, damaged or cut short ({cause}): let the profiler finish writing it, then \
         copy it again",
        .path.display()
    )]
    Truncated {
        /// The file as it was given.
        path: PathBuf,
        /// What the JSON reader reported, with its position.
        cause: String,
    },
    /// The file is not JSON in the Chrome trace format, or one of its events is invalid.
    #[error(
        "{} is not a profiler trace ({cause}): give the file that `export_chrome_trace` writes",
        .path.display()
    )]
    NotATrace {
        /// The file as it was given.
        path: PathBuf,
        /// What the JSON reader expected, with its position.
        cause: String,
    },
    /// Only the GPU was profiled, so the calls on the host are not in the trace.
    #[error(
        "{} shows NCCL kernels but not the calls that launched them: profile with \
         `ProfilerActivity.CPU` too, and without CUDA graphs",
        .path.display()
    )]
    KernelsOnly {
        /// The file as it was given.
        path: PathBuf,
    },
}

/// Reads a PyTorch profiler trace or parity's own export, gzipped or not.
pub fn read_profile(path: &Path) -> Result<Profile, ProfileError> {
    read_whole_profile(path).map(|whole| whole.profile)
}

/// As [`read_profile`], with all else that the file shows.
pub fn read_whole_profile(path: &Path) -> Result<WholeProfile, ProfileError> {
    let text = crate::logs::open_text(path)
        .map_err(|error| ProfileError::Open { path: path.into(), cause: error.to_string() })?;
    let mut exported = export::Export::default();
    let mut profiled = kineto::Kineto::default();
    let header = chrome::stream(text, |record| {
        if record.category == export::CATEGORY {
            exported.add(&record)
        } else {
            profiled.add(&record)
        }
    })
    .map_err(|error| {
        let path = path.to_path_buf();
        let cause = error.to_string();
        if error.is_eof() || error.is_io() {
            ProfileError::Truncated { path, cause }
        } else {
            ProfileError::NotATrace { path, cause }
        }
    })?;
    let mut whole = match exported.finish() {
        Some(profile) => {
            let profile = Profile { ranks: header.ranks, ..profile };
            WholeProfile { profile, accumulated_elements: None }
        }
        None if profiled.has_only_kernels() => {
            return Err(ProfileError::KernelsOnly { path: path.into() });
        }
        None => profiled.finish(header),
    };
    whole.profile.notes.extend(unchecked(&whole.profile.trace));
    Ok(whole)
}
