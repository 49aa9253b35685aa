//! Tells what a command wrote from what was there before it ran, and copies just that.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::watcher::{Events, Watcher};
use crate::listing::{FileId, Stamp};

/// How much of a file is this command's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Share {
    Nothing,
    /// What follows this many bytes.
    Appended(u64),
    All,
}

/// The files that were there before a command ran.
pub(super) struct Before {
    /// By identity, so that one which is only renamed or linked to is still known.
    files: BTreeMap<FileId, Earlier>,
    watcher: Watcher,
    events: BTreeMap<FileId, Events>,
    /// As the file system counts time.
    started: (i64, i64),
}

struct Earlier {
    stamp: Stamp,
    /// Of a log, which may be appended to.
    digest: Option<u128>,
}

fn digest_of_start(path: &Path, bytes: u64) -> io::Result<u128> {
    let mut digest = Xxh3::new();
    io::copy(&mut File::open(path)?.take(bytes), &mut digest)?;
    Ok(digest.digest128())
}

impl Before {
    /// `clock` is a file or a folder that was changed just now.
    pub(super) fn new(logs: &[PathBuf], others: &[PathBuf], clock: &Path) -> Self {
        let mut files = BTreeMap::new();
        let mut watched = Vec::new();
        for (paths, are_logs) in [(others, false), (logs, true)] {
            for path in paths.iter().filter(|path| path.is_file()) {
                let Some(stamp) = Stamp::of(path) else { continue };
                let digest = are_logs.then(|| digest_of_start(path, stamp.bytes).ok()).flatten();
                files.insert(stamp.file, Earlier { stamp, digest });
                watched.push((path.clone(), stamp));
            }
        }
        let started = Stamp::of(clock).map_or((0, 0), |stamp| stamp.modified);
        Self { files, watcher: Watcher::start(watched), events: BTreeMap::new(), started }
    }

    /// Call this when the command has ended.
    pub(super) fn stop_watching(&mut self) {
        self.events = self.watcher.finish();
    }

    /// Whether a file was last written before the command began.
    pub(super) fn is_older(&self, stamp: Stamp) -> bool {
        stamp.modified < self.started
    }

    /// `is_linked` says that the path leads out of the place that was looked at before.
    pub(super) fn share(&self, path: &Path, is_linked: bool) -> io::Result<Share> {
        let metadata = path.metadata()?;
        let now = Stamp::new(&metadata);
        let events = self.events.get(&now.file).copied().unwrap_or_default();
        let Some(then) = self.files.get(&now.file).filter(|_| !events.was_emptied) else {
            let is_old = (is_linked || metadata.nlink() > 1) && self.is_older(now);
            return Ok(if is_old { Share::Nothing } else { Share::All });
        };
        let old_bytes = then.stamp.bytes;
        if then.digest.is_some()
            && (1..now.bytes).contains(&old_bytes)
            && then.digest == Some(digest_of_start(path, old_bytes)?)
        {
            return Ok(Share::Appended(old_bytes));
        }
        let was_written = events.was_written
            || now.bytes != old_bytes
            || (now.modified != then.stamp.modified && !events.was_touched);
        Ok(if was_written { Share::All } else { Share::Nothing })
    }
}

/// Whether a link leads from a file's path to somewhere outside `base`.
pub(super) fn is_linked(file: &Path, base: &Path) -> bool {
    match (file.canonicalize(), base.canonicalize()) {
        (Ok(file), Ok(base)) => !file.starts_with(base),
        _ => true,
    }
}

/// Copies a file from the byte `start` on. Rows that were added to a table keep its header.
pub(super) fn copy_from(file: &Path, start: u64, copy: &Path) -> io::Result<()> {
    std::fs::create_dir_all(copy.parent().unwrap_or(copy))?;
    let mut source = BufReader::new(File::open(file)?);
    let mut copy = File::create(copy)?;
    if start > 0 && file.extension().is_some_and(|it| it == "csv" || it == "tsv") {
        let mut header = Vec::new();
        source.read_until(b'\n', &mut header)?;
        source.seek(SeekFrom::Start(start))?;
        let has_names = header.first().is_some_and(|byte| !byte.is_ascii_digit());
        if has_names && !source.fill_buf()?.starts_with(&header) {
            copy.write_all(&header)?;
        }
    }
    source.seek(SeekFrom::Start(start))?;
    io::copy(&mut source, &mut copy).map(drop)
}
