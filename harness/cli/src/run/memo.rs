//! Work that several pairs share is done once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

struct Entry<T> {
    value: Arc<OnceLock<Result<Arc<T>, String>>>,
    reservations: usize,
}

impl<T> Default for Entry<T> {
    fn default() -> Self {
        Self { value: Arc::default(), reservations: 0 }
    }
}

pub(super) struct Memo<T>(Mutex<BTreeMap<String, Entry<T>>>);

impl<T> Memo<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Entry<T>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A second caller waits for the first.
    pub(super) fn get(
        &self,
        key: String,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Result<Arc<T>, String> {
        let value = self.entries().entry(key).or_default().value.clone();
        value.get_or_init(|| work().map(Arc::new)).clone()
    }

    pub(super) fn reserve(&self, key: String) {
        self.entries().entry(key).or_default().reservations += 1;
    }

    /// Forgets a value once its last reservation is released.
    pub(super) fn release(&self, key: &str) {
        let mut entries = self.entries();
        match entries.get_mut(key) {
            Some(Entry { reservations: left @ 2.., .. }) => *left -= 1,
            _ => drop(entries.remove(key)),
        }
    }
}
