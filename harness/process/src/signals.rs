//! The signals that ask a process to end.

use std::io;

use nix::sys::signal::Signal;
use signal_hook::iterator::Signals;

/// Calls `handle`, on a thread of its own, for each SIGINT, SIGTERM and SIGHUP. A SIGHUP that is
/// ignored, as under `nohup`, stays so, for this process's children too.
pub fn on_termination(mut handle: impl FnMut(Signal) + Send + 'static) -> io::Result<()> {
    let mut handled = vec![Signal::SIGINT, Signal::SIGTERM];
    if !is_ignored(Signal::SIGHUP) {
        handled.push(Signal::SIGHUP);
    }
    let mut signals = Signals::new(handled.into_iter().map(|signal| signal as i32))?;
    std::thread::Builder::new().spawn(move || {
        signals.forever().filter_map(|number| Signal::try_from(number).ok()).for_each(&mut handle);
    })?;
    Ok(())
}

/// Asking `sigaction` would take unsafe code.
fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    mask & (1 << (signal as i32 - 1)) != 0
}
