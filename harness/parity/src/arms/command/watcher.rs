//! What happens to some files while a command runs.
//!
//! A deterministic trainer writes its log anew with the bytes that it had. Afterwards that looks
//! like a `touch`, or like an append if the run was longer. Only watching tells them apart.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use crate::listing::{FileId, Stamp};

/// How long the watching thread takes to notice that it is no longer needed.
const POLL_MILLISECONDS: u8 = 10;

#[derive(Clone, Copy, Default)]
pub(super) struct Events {
    pub(super) was_written: bool,
    /// Its times, mode or names were changed.
    pub(super) was_touched: bool,
    /// It was deleted or cut short, so nothing in it is older than the command.
    pub(super) was_emptied: bool,
}

/// It is deaf to other machines, and to files past the system's limit on watches.
pub(super) struct Watcher {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<BTreeMap<FileId, Events>>>,
}

impl Watcher {
    pub(super) fn start(files: Vec<(PathBuf, Stamp)>) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        let Some(inotify) = inotify.filter(|_| !files.is_empty()) else {
            return Self { stop, thread: None };
        };
        let kinds =
            AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_DELETE_SELF;
        let watch = |file: (PathBuf, Stamp)| Some((inotify.add_watch(&file.0, kinds).ok()?, file));
        let files: BTreeMap<_, _> = files.into_iter().filter_map(watch).collect();

        let is_stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let mut seen = BTreeMap::<FileId, Events>::new();
            loop {
                let is_last_round = is_stopped.load(Ordering::Acquire);
                for event in std::iter::from_fn(|| inotify.read_events().ok()).flatten() {
                    let Some((path, then)) = files.get(&event.wd) else { continue };
                    let is_shorter = Stamp::of(path)
                        .is_some_and(|now| now.file == then.file && now.bytes < then.bytes);
                    let events = seen.entry(then.file).or_default();
                    events.was_written |= event.mask.contains(AddWatchFlags::IN_MODIFY);
                    events.was_touched |= event.mask.contains(AddWatchFlags::IN_ATTRIB);
                    events.was_emptied |=
                        is_shorter || event.mask.contains(AddWatchFlags::IN_DELETE_SELF);
                }
                if is_last_round {
                    return seen;
                }
                // An interrupted wait only starts the next round early.
                let _ =
                    poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], POLL_MILLISECONDS);
            }
        });
        Self { stop, thread: Some(thread) }
    }

    pub(super) fn finish(&mut self) -> BTreeMap<FileId, Events> {
        self.stop.store(true, Ordering::Release);
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.finish();
    }
}
