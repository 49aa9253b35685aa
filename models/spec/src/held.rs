//! Tensors that stay in memory, under the path that their file would have had.
//!
//! Records name tensors by their files, so [`TensorSet::open`](crate::TensorSet::open) looks here
//! first. Only this process can see them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak};

use memmap2::MmapMut;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::SpecError;

/// Each chunk has its own lock, so that every core can write at once. It is two huge pages.
const CHUNK_BYTES: usize = 4 << 20;

/// Every [`HeldFile`] that lives, by its path.
static HELD: Mutex<BTreeMap<PathBuf, Weak<HeldFile>>> = Mutex::new(BTreeMap::new());

fn held() -> MutexGuard<'static, BTreeMap<PathBuf, Weak<HeldFile>>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The memory that held files may take together. Its clones share it.
#[derive(Clone, Debug, Default)]
pub struct Room {
    free_bytes: Arc<AtomicUsize>,
}

impl Room {
    /// The default has no room for anything.
    pub fn new(bytes: usize) -> Self {
        Self { free_bytes: Arc::new(bytes.into()) }
    }

    /// A file of f32 tensors with these names and shapes, all zero. `None` if it does not fit.
    pub fn hold(&self, path: &Path, shapes: &[(String, Vec<usize>)]) -> Option<Arc<HeldFile>> {
        let mut tensors = BTreeMap::new();
        let mut bytes = 0;
        for (name, shape) in shapes {
            let start = bytes;
            bytes += size_of::<f32>() * shape.iter().product::<usize>();
            let data_offsets = (start, bytes);
            let info = TensorInfo { dtype: Dtype::F32, shape: shape.clone(), data_offsets };
            tensors.insert(name.clone(), info);
        }
        let take = |free: usize| free.checked_sub(bytes);
        self.free_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        let path = path.to_owned();
        let mut file = HeldFile { path, tensors, chunks: Vec::new(), bytes, room: self.clone() };
        for start in (0..bytes).step_by(CHUNK_BYTES) {
            file.chunks.push(RwLock::new(map(CHUNK_BYTES.min(bytes - start))?));
        }
        let file = Arc::new(file);
        held().insert(file.path.clone(), Arc::downgrade(&file));
        Some(file)
    }
}

fn map(bytes: usize) -> Option<MmapMut> {
    let chunk = MmapMut::map_anon(bytes).ok()?;
    // Small pages take ten times as long to fill and to free, and are as right.
    #[cfg(target_os = "linux")]
    let _ = chunk.advise(memmap2::Advice::HugePage);
    Some(chunk)
}

/// It stands for the file at its path until it is dropped.
#[derive(Debug)]
pub struct HeldFile {
    path: PathBuf,
    pub(crate) tensors: BTreeMap<String, TensorInfo>,
    chunks: Vec<RwLock<MmapMut>>,
    bytes: usize,
    room: Room,
}

/// For each chunk that `bytes` lie in: its index, and their place in it.
fn in_chunks(bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let last = if bytes.is_empty() { 0 } else { bytes.end.div_ceil(CHUNK_BYTES) };
    (bytes.start / CHUNK_BYTES..last).map(move |index| {
        let start = index * CHUNK_BYTES;
        (index, bytes.start.saturating_sub(start)..CHUNK_BYTES.min(bytes.end - start))
    })
}

impl HeldFile {
    pub(crate) fn find(path: &Path) -> Option<Arc<Self>> {
        held().get(path)?.upgrade()
    }

    /// Writes consecutive elements of a tensor, the first of which is its element `at`.
    pub fn write(&self, name: &str, at: usize, values: &[f32]) -> Result<(), SpecError> {
        let mut rest: &[u8] = bytemuck::cast_slice(values);
        let (first, end) = self.tensors.get(name).map_or((0, 0), |info| info.data_offsets);
        let start = first + at * size_of::<f32>();
        if start + rest.len() > end {
            return Err(SpecError::new(
                &self.path,
                format!("`{name}` has no room for these values"),
            ));
        }
        for (index, place) in in_chunks(start..start + rest.len()) {
            let part = rest.split_off(..place.len()).unwrap_or_default();
            let mut chunk = self.chunks[index].write().unwrap_or_else(PoisonError::into_inner);
            chunk[place].copy_from_slice(part);
        }
        Ok(())
    }

    pub(crate) fn read_at(&self, start: usize, mut to: &mut [u8]) {
        for (index, place) in in_chunks(start..start + to.len()) {
            let part = to.split_off_mut(..place.len()).unwrap_or_default();
            let chunk = self.chunks[index].read().unwrap_or_else(PoisonError::into_inner);
            part.copy_from_slice(&chunk[place]);
        }
    }
}

impl Drop for HeldFile {
    fn drop(&mut self) {
        let mut held = held();
        // A newer file may have taken the path.
        if held.get(&self.path).is_some_and(|file| file.strong_count() == 0) {
            held.remove(&self.path);
        }
        self.room.free_bytes.fetch_add(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TensorSet;

    #[test]
    fn a_held_file_reads_as_it_was_written_across_chunks_and_goes_when_dropped() {
        let count = CHUNK_BYTES / 2 + 3;
        let shapes = [("small".to_owned(), vec![2, 3]), ("large".to_owned(), vec![count])];
        let paths = [PathBuf::from("/no such folder/across chunks")];
        let file = Room::new(1 << 30).hold(&paths[0], &shapes).unwrap();
        let values: Vec<f32> = (0..count).map(|index| index as f32).collect();
        file.write("large", 5, &values[5..]).unwrap();
        file.write("large", 0, &values[..5]).unwrap();
        assert!(file.write("small", 5, &[1.0, 1.0]).is_err());

        let tensors = TensorSet::open(&paths).unwrap();
        assert_eq!(tensors.read("large").unwrap().values, values);
        assert_eq!(tensors.read("small").unwrap().values, [0.0; 6]);
        drop((file, tensors));
        assert!(TensorSet::open(&paths).is_err());
    }

    #[test]
    fn a_room_holds_no_more_than_its_size_at_once() {
        let room = Room::new(60);
        let hold = |name: &str| room.hold(Path::new(name), &[("w".to_owned(), vec![10])]);
        let first = hold("/no such folder/first");
        assert!(first.is_some() && hold("/no such folder/second").is_none());
        drop(first);
        assert!(hold("/no such folder/second").is_some());
    }
}
