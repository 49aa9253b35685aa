//! Ranks allocate and free large buffers at every step, which the system's allocator returns to the
//! kernel each time.

use libmimalloc_sys::{mi_option_set, mi_option_t};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay` in mimalloc.h, which the bindings leave out.
const PURGE_DELAY: mi_option_t = 15;
/// Longer than a step of a large model on the CPU.
const PURGE_MILLISECONDS: std::ffi::c_long = 30_000;

/// Has freed memory wait for the next step or run, since the kernel must clear any that is new.
#[allow(unsafe_code)]
pub(crate) fn keep_freed_memory() {
    // SAFETY: it stores one integer, and is called before any other thread starts.
    unsafe { mi_option_set(PURGE_DELAY, PURGE_MILLISECONDS) }
}
