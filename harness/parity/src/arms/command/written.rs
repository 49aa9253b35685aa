//! Tells what a command wrote from what was there before it ran.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use xxhash_rust::xxh3::Xxh3;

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
    /// A deterministic trainer rewrites a file with the same bytes. Only this tells that from a
    /// `touch`. It is absent where the system has none to spare, and deaf to other machines.
    watcher: Option<Inotify>,
    /// As the file system counts time.
    started: (i64, i64),
}

struct Earlier {
    stamp: Stamp,
    /// Of a log, which may be appended to.
    digest: Option<u128>,
    watch: Option<WatchDescriptor>,
    events: AddWatchFlags,
}

fn digest_of_start(path: &Path, bytes: u64) -> io::Result<u128> {
    let mut digest = Xxh3::new();
    io::copy(&mut File::open(path)?.take(bytes), &mut digest)?;
    Ok(digest.digest128())
}

impl Before {
    /// `clock` is a file or a folder that was changed just now.
    pub(super) fn new(clock: &Path) -> Self {
        Self {
            files: BTreeMap::new(),
            watcher: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok(),
            started: Stamp::of(clock).map_or((0, 0), |stamp| stamp.modified),
        }
    }

    pub(super) fn add(&mut self, files: &[PathBuf], is_log: impl Fn(&Path) -> bool) {
        let watched =
            AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_DELETE_SELF;
        for path in files.iter().filter(|path| path.is_file()) {
            let Some(stamp) = Stamp::of(path) else { continue };
            let digest = is_log(path).then(|| digest_of_start(path, stamp.bytes).ok()).flatten();
            let watch = self.watcher.as_ref().and_then(|it| it.add_watch(path, watched).ok());
            let events = AddWatchFlags::empty();
            self.files.insert(stamp.file, Earlier { stamp, digest, watch, events });
        }
    }

    /// Call this when the command has ended.
    pub(super) fn stop_watching(&mut self) {
        let Some(watcher) = self.watcher.take() else { return };
        let mut seen = BTreeMap::new();
        while let Ok(events) = watcher.read_events() {
            for event in events {
                *seen.entry(event.wd).or_insert(AddWatchFlags::empty()) |= event.mask;
            }
        }
        for earlier in self.files.values_mut() {
            earlier.events =
                earlier.watch.and_then(|it| seen.get(&it).copied()).unwrap_or(earlier.events);
        }
    }

    /// `is_linked` says that the path leads out of the place that was looked at before.
    pub(super) fn share(&self, path: &Path, is_linked: bool) -> io::Result<Share> {
        let metadata = path.metadata()?;
        let now = Stamp::new(&metadata);
        // A new file may have the inode of one that was deleted.
        let is_same_file = |it: &&Earlier| !it.events.contains(AddWatchFlags::IN_DELETE_SELF);
        let Some(then) = self.files.get(&now.file).filter(is_same_file) else {
            let is_old = (is_linked || metadata.nlink() > 1) && now.modified < self.started;
            return Ok(if is_old { Share::Nothing } else { Share::All });
        };
        let old_bytes = then.stamp.bytes;
        if then.digest.is_some()
            && (1..now.bytes).contains(&old_bytes)
            && then.digest == Some(digest_of_start(path, old_bytes)?)
        {
            return Ok(Share::Appended(old_bytes));
        }
        let was_touched = then.events.contains(AddWatchFlags::IN_ATTRIB);
        let was_written = then.events.contains(AddWatchFlags::IN_MODIFY)
            || now.bytes != old_bytes
            || (now.modified != then.stamp.modified && !was_touched);
        Ok(if was_written { Share::All } else { Share::Nothing })
    }
}
