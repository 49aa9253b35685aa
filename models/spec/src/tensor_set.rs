//! Named tensors in safetensors files, read one at a time so that memory stays bounded.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use crate::text::open_file;
use crate::{HeldFile, SpecError, digest};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// A few pieces of this many elements fit a core's cache.
const PIECE_ELEMENTS: usize = 1 << 14;
/// A core digests so many at a time.
const BLOCK_ELEMENTS: usize = 1 << 22;

/// A whole tensor in main memory.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    /// The size of each dimension, outermost first.
    pub shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f32>,
}

#[derive(Clone, Debug)]
struct Entry {
    path: PathBuf,
    /// Present if it is in memory, and not at its path.
    held: Option<Arc<HeldFile>>,
    data_start: u64,
    info: TensorInfo,
}

/// The merged contents of some safetensors files.
#[derive(Debug, Default)]
pub struct TensorSet {
    entries: BTreeMap<String, Entry>,
}

impl TensorSet {
    /// A name in several files must have the same values in each.
    pub fn open(paths: &[PathBuf]) -> Result<Self, SpecError> {
        let mut entries: BTreeMap<String, Entry> = BTreeMap::new();
        for path in paths {
            let held = HeldFile::find(path);
            let (tensors, data_start) = match &held {
                Some(file) => (file.tensors.clone(), 0),
                None => read_header(path)?,
            };
            for (name, info) in tensors {
                let entry = Entry { path: path.clone(), held: held.clone(), data_start, info };
                match entries.get(&name) {
                    Some(first)
                        if first.info.shape != entry.info.shape
                            || first.bytes()? != entry.bytes()? =>
                    {
                        let other = first.path.display();
                        let problem =
                            format!("`{name}` is also in {other}, with other values; keep one");
                        return Err(SpecError::new(path, problem));
                    }
                    _ => entries.insert(name, entry),
                };
            }
        }
        Ok(Self { entries })
    }

    /// Gives a name to the elements of the tensor `of` from `start` on, which must hold them.
    pub(crate) fn add_view(
        &mut self,
        name: &str,
        shape: &[usize],
        of: &str,
        start: usize,
    ) -> Result<(), SpecError> {
        self.check_dtype(of)?;
        let mut view = self.entry(of)?.clone();
        let size = view.info.dtype.bitsize() / 8;
        let first = view.info.data_offsets.0 + start * size;
        view.info.shape = shape.to_vec();
        view.info.data_offsets = (first, first + view.count() * size);
        self.entries.insert(name.to_owned(), view);
        Ok(())
    }

    /// Every tensor's name, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// From the header alone; `None` if no file has the tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.info.shape[..])
    }

    /// Fails unless the tensor can be read as floats.
    pub(crate) fn check_dtype(&self, name: &str) -> Result<(), SpecError> {
        let entry = self.entry(name)?;
        match entry.info.dtype {
            Dtype::F64 | Dtype::F32 | Dtype::BF16 | Dtype::F16 => Ok(()),
            dtype => Err(SpecError::new(
                &entry.path,
                format!("`{name}` is stored as {dtype:?}; save it as f32, bf16 or f16"),
            )),
        }
    }

    /// Loads a tensor stored as f64, f32, bf16 or f16, and converts it to f32.
    pub fn read(&self, name: &str) -> Result<HostTensor, SpecError> {
        let reader = self.reader(name)?;
        let mut values = vec![0.0; reader.elements()];
        reader.read_into(0, &mut values)?;
        Ok(HostTensor { shape: reader.entry.info.shape.clone(), values })
    }

    /// Opens a tensor, to read parts of it as [`Self::read`] reads the whole.
    pub fn reader(&self, name: &str) -> Result<TensorReader<'_>, SpecError> {
        self.check_dtype(name)?;
        self.entry(name)?.open()
    }

    /// Gives `take` the tensor of that name in each set, converted as by [`Self::read`], a short
    /// piece at a time and in order. They must have one shape.
    pub fn read_pieces<const N: usize>(
        sets: [&Self; N],
        name: &str,
        take: impl FnMut([&[f32]; N]),
    ) -> Result<(), SpecError> {
        let readers = Self::readers(sets, name)?;
        read_in_pieces(&readers, 0..readers[0].elements(), take)
    }

    /// As [`Self::read_pieces`], for blocks of `length` elements that every core takes some of. Each
    /// has a value of its own, which `begin` makes from the index of its first element.
    pub fn read_blocks<const N: usize, T: Send>(
        sets: [&Self; N],
        name: &str,
        length: usize,
        begin: impl Fn(usize) -> T + Sync,
        take: impl Fn(&mut T, [&[f32]; N]) + Sync,
    ) -> Result<Vec<T>, SpecError> {
        let readers = Self::readers(sets, name)?;
        let count = readers[0].elements();
        let block = |start: usize| {
            let mut value = begin(start);
            let elements = start..count.min(start + length);
            read_in_pieces(&readers, elements, |pieces| take(&mut value, pieces))?;
            Ok(value)
        };
        (0..count).into_par_iter().step_by(length).map(block).collect()
    }

    fn readers<'a, const N: usize>(
        sets: [&'a Self; N],
        name: &str,
    ) -> Result<Vec<TensorReader<'a>>, SpecError> {
        let open = |set: &'a Self| {
            let reader = set.reader(name)?;
            if set.shape(name) != sets[0].shape(name) {
                let problem = format!("`{name}` has another shape than it is compared with");
                return Err(SpecError::new(&reader.entry.path, problem));
            }
            Ok(reader)
        };
        sets.into_iter().map(open).collect()
    }

    /// The [digest](crate::digest) of one tensor.
    pub fn digest(&self, name: &str) -> Result<u64, SpecError> {
        let add = |(start, sum): &mut (usize, u64), [values]: [&[f32]; 1]| {
            *sum = sum.wrapping_add(digest::of_floats(*start, values));
            *start += values.len();
        };
        let blocks = Self::read_blocks([self], name, BLOCK_ELEMENTS, |start| (start, 0), add)?;
        Ok(blocks.into_iter().map(|(_, sum)| sum).fold(0, u64::wrapping_add))
    }

    /// That of each tensor, by its name. Every core takes some.
    pub fn digests(&self) -> Result<BTreeMap<String, u64>, SpecError> {
        self.entries.par_iter().map(|(name, _)| Ok((name.clone(), self.digest(name)?))).collect()
    }

    /// `None` unless the tensor is stored as f64.
    pub fn read_f64(&self, name: &str) -> Result<Option<Vec<f64>>, SpecError> {
        let entry = self.entry(name)?;
        (entry.info.dtype == Dtype::F64).then(|| entry.open()?.stored(0, entry.count())).transpose()
    }

    /// Writes the tensors whose names are kept as one file, each in the type that it is stored in.
    pub(crate) fn copy_to(
        &self,
        path: &Path,
        is_kept: impl Fn(&str) -> bool,
    ) -> Result<(), SpecError> {
        let kept = Vec::from_iter(self.entries.iter().filter(|(name, _)| is_kept(name)));
        let mut infos = Vec::new();
        let mut end = 0;
        for (name, Entry { info, .. }) in &kept {
            let start = end;
            end += info.data_offsets.1 - info.data_offsets.0;
            infos.push((
                name.to_string(),
                TensorInfo { data_offsets: (start, end), ..info.clone() },
            ));
        }
        let metadata =
            Metadata::new(Some(pytorch_metadata()), infos).map_err(SpecError::writing(path))?;
        let mut header = serde_json::to_vec(&metadata).map_err(SpecError::writing(path))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut file = File::create(path).map_err(SpecError::writing(path))?;
        let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(SpecError::writing(path));
        write(&(header.len() as u64).to_le_bytes())?;
        write(&header)?;
        kept.iter().try_for_each(|(_, entry)| write(&entry.bytes()?))
    }

    fn entry(&self, name: &str) -> Result<&Entry, SpecError> {
        self.entries.get(name).ok_or_else(|| {
            let path = self.entries.values().next().map_or(Path::new(""), |entry| &entry.path);
            SpecError::new(path, format!("the tensor `{name}` is missing"))
        })
    }
}

impl Entry {
    fn bytes(&self) -> Result<Vec<u8>, SpecError> {
        let (start, end) = self.info.data_offsets;
        self.open()?.stored(0, end - start)
    }

    fn count(&self) -> usize {
        self.info.shape.iter().product()
    }

    fn open(&self) -> Result<TensorReader<'_>, SpecError> {
        let source = match &self.held {
            Some(held) => Source::Held(held),
            None => Source::File(File::open(&self.path).map_err(SpecError::reading(&self.path))?),
        };
        Ok(TensorReader { entry: self, source })
    }
}

enum Source<'a> {
    File(File),
    Held(&'a HeldFile),
}

/// One tensor, which several threads may read at once.
pub struct TensorReader<'a> {
    entry: &'a Entry,
    source: Source<'a>,
}

impl TensorReader<'_> {
    /// How many the whole tensor has.
    pub fn elements(&self) -> usize {
        self.entry.count()
    }

    /// Fills `to` with the elements from `start` on. Panics if there are not so many.
    pub fn read_into(&self, start: usize, to: &mut [f32]) -> Result<(), SpecError> {
        assert!(start + to.len() <= self.elements());
        match self.entry.info.dtype {
            Dtype::F64 => {
                let wide = self.stored::<f64>(start, to.len())?;
                to.iter_mut().zip(wide).for_each(|(to, value)| *to = value as f32);
            }
            Dtype::BF16 => self.stored::<bf16>(start, to.len())?.convert_to_f32_slice(to),
            Dtype::F16 => self.stored::<f16>(start, to.len())?.convert_to_f32_slice(to),
            _ => self.copy(start, to)?,
        }
        Ok(())
    }

    fn stored<T: bytemuck::Pod>(&self, start: usize, count: usize) -> Result<Vec<T>, SpecError> {
        let mut elements = bytemuck::zeroed_vec(count);
        self.copy(start, &mut elements)?;
        Ok(elements)
    }

    fn copy<T: bytemuck::Pod>(&self, start: usize, to: &mut [T]) -> Result<(), SpecError> {
        let Entry { path, data_start, info, .. } = self.entry;
        let offset = info.data_offsets.0 + start * size_of::<T>();
        let bytes = bytemuck::cast_slice_mut(to);
        match &self.source {
            Source::File(file) => {
                let read = file.read_exact_at(bytes, data_start + offset as u64);
                read.map_err(SpecError::reading(path))?;
            }
            Source::Held(held) => held.read_at(offset, bytes),
        }
        Ok(())
    }
}

/// There are `N` readers.
fn read_in_pieces<const N: usize>(
    readers: &[TensorReader],
    elements: Range<usize>,
    mut take: impl FnMut([&[f32]; N]),
) -> Result<(), SpecError> {
    let mut pieces = [(); N].map(|()| vec![0.0; PIECE_ELEMENTS.min(elements.len())]);
    for start in elements.clone().step_by(PIECE_ELEMENTS) {
        let length = PIECE_ELEMENTS.min(elements.end - start);
        for (reader, piece) in readers.iter().zip(&mut pieces) {
            reader.read_into(start, &mut piece[..length])?;
        }
        take(pieces.each_ref().map(|piece| &piece[..length]));
    }
    Ok(())
}

/// The tensors of a file, and where their data starts.
fn read_header(path: &Path) -> Result<(BTreeMap<String, TensorInfo>, u64), SpecError> {
    let (mut file, size) = open_file(path)?;
    let truncated = |needed: u64| {
        let problem = format!(
            "it is truncated: it has {size} bytes and needs {needed}; copy or download it again"
        );
        SpecError::new(path, problem)
    };
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| truncated(8))?;
    if &length == b"version " {
        return Err(SpecError::new(path, "this is a Git LFS pointer; run `git lfs pull`"));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        let problem =
            format!("this is not a safetensors file: it claims a header of {length} bytes");
        return Err(SpecError::new(path, problem));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).map_err(|_| truncated(8 + length))?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| {
        SpecError::new(path, format!("its safetensors header is damaged: {error}"))
    })?;
    let needed = (8 + length).saturating_add(metadata.data_len() as u64);
    if size < needed {
        return Err(truncated(needed));
    }
    let tensors = metadata.tensors().into_iter().map(|(name, info)| (name, info.clone()));
    Ok((tensors.collect(), 8 + length))
}

/// What transformers looks for in a file.
fn pytorch_metadata() -> HashMap<String, String> {
    [("format".to_owned(), "pt".to_owned())].into()
}

/// Writes one safetensors file of f32 tensors. Equal tensors give equal bytes.
pub fn write_tensors(path: &Path, tensors: &[(String, HostTensor)]) -> Result<(), SpecError> {
    let views = tensors.iter().map(|(name, tensor)| {
        let bytes = bytemuck::cast_slice(&tensor.values);
        TensorView::new(Dtype::F32, tensor.shape.clone(), bytes).map(|view| (name, view))
    });
    let views: Vec<_> = views.collect::<Result<_, _>>().map_err(SpecError::writing(path))?;
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(SpecError::writing(folder))?;
    }
    safetensors::serialize_to_file(views, Some(pytorch_metadata()), path)
        .map_err(SpecError::writing(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(folder: &Path, values: &[f32]) -> TensorSet {
        let path = folder.join(values.len().to_string());
        let tensor = HostTensor { shape: vec![values.len()], values: values.into() };
        write_tensors(&path, &[("w".into(), tensor)]).unwrap();
        TensorSet::open(&[path]).unwrap()
    }

    #[test]
    fn pieces_make_up_the_whole_tensor_and_its_digest() {
        let folder = tempfile::tempdir().unwrap();
        for count in [0, 1, PIECE_ELEMENTS, 2 * PIECE_ELEMENTS + 3, BLOCK_ELEMENTS + 1] {
            let values: Vec<f32> = (0..count).map(|index| index as f32).collect();
            let set = stored(folder.path(), &values);
            let mut joined = Vec::new();
            let take = |[_, piece]: [&[f32]; 2]| joined.extend_from_slice(piece);
            TensorSet::read_pieces([&set, &set], "w", take).unwrap();
            assert_eq!(joined, values);
            assert_eq!(set.digests().unwrap()["w"], digest::of_floats(0, &values));
        }
    }

    #[test]
    fn tensors_of_two_shapes_are_not_read_side_by_side() {
        let folder = tempfile::tempdir().unwrap();
        let [short, long] = [2, 3].map(|count| stored(folder.path(), &vec![1.0; count]));
        let error = TensorSet::read_pieces([&short, &long], "w", |_| {}).unwrap_err();
        assert!(error.to_string().contains("another shape"));
    }
}
