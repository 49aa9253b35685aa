//! Named tensors in safetensors files, read one at a time so that memory stays bounded.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use crate::text::open_file;
use crate::{SpecError, digest};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// A few pieces of this many elements fit a core's cache.
const PIECE_ELEMENTS: usize = 1 << 14;

/// A whole tensor in main memory.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    /// The size of each dimension, outermost first.
    pub shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f32>,
}

#[derive(Debug)]
struct Entry {
    path: PathBuf,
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
            let (metadata, data_start) = read_header(path)?;
            for (name, info) in metadata.tensors().into_iter().collect::<BTreeMap<_, _>>() {
                let entry = Entry { path: path.clone(), data_start, info: info.clone() };
                match entries.get(&name) {
                    Some(first)
                        if first.info.shape != info.shape || first.bytes()? != entry.bytes()? =>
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
        self.check_dtype(name)?;
        let entry = self.entry(name)?;
        let values = entry.open()?.floats(entry.count())?;
        Ok(HostTensor { shape: entry.info.shape.clone(), values })
    }

    /// Gives `take` the tensor of that name in each set, converted as by [`Self::read`], a short
    /// piece at a time and in order. They must have one shape.
    pub fn read_pieces<const N: usize>(
        sets: [&Self; N],
        name: &str,
        mut take: impl FnMut([&[f32]; N]),
    ) -> Result<(), SpecError> {
        let mut readers = Vec::new();
        let mut count = 0;
        for set in sets {
            set.check_dtype(name)?;
            let entry = set.entry(name)?;
            if set.shape(name) != sets[0].shape(name) {
                let problem = format!("`{name}` has another shape than it is compared with");
                return Err(SpecError::new(&entry.path, problem));
            }
            count = entry.count();
            readers.push(entry.open()?);
        }
        for start in (0..count).step_by(PIECE_ELEMENTS) {
            let length = PIECE_ELEMENTS.min(count - start);
            let pieces = readers.iter_mut().map(|reader| reader.floats(length));
            let pieces: Vec<Vec<f32>> = pieces.collect::<Result<_, _>>()?;
            take(std::array::from_fn(|index| &pieces[index][..]));
        }
        Ok(())
    }

    /// The [digest](crate::digest) of each tensor, by its name. Every core takes some.
    pub fn digests(&self) -> Result<BTreeMap<String, u64>, SpecError> {
        let digest_of = |name: &String| {
            let mut sum = 0_u64;
            let mut start = 0;
            Self::read_pieces([self], name, |[values]| {
                sum = sum.wrapping_add(digest::of_floats(start, values));
                start += values.len();
            })?;
            Ok((name.clone(), sum))
        };
        self.entries.par_iter().map(|(name, _)| digest_of(name)).collect()
    }

    /// `None` unless the tensor is stored as f64.
    pub fn read_f64(&self, name: &str) -> Result<Option<Vec<f64>>, SpecError> {
        let entry = self.entry(name)?;
        (entry.info.dtype == Dtype::F64).then(|| entry.open()?.elements(entry.count())).transpose()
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
        self.open()?.elements(end - start)
    }

    fn count(&self) -> usize {
        self.info.shape.iter().product()
    }

    fn open(&self) -> Result<Reader<'_>, SpecError> {
        let start = self.data_start + self.info.data_offsets.0 as u64;
        let mut file = File::open(&self.path).map_err(SpecError::reading(&self.path))?;
        file.seek(SeekFrom::Start(start)).map_err(SpecError::reading(&self.path))?;
        Ok(Reader { entry: self, file })
    }
}

/// Goes through one tensor, from its start.
struct Reader<'a> {
    entry: &'a Entry,
    file: File,
}

impl Reader<'_> {
    fn floats(&mut self, count: usize) -> Result<Vec<f32>, SpecError> {
        Ok(match self.entry.info.dtype {
            Dtype::F64 => self.elements::<f64>(count)?.iter().map(|&value| value as f32).collect(),
            Dtype::BF16 => self.elements::<bf16>(count)?.to_f32_vec(),
            Dtype::F16 => self.elements::<f16>(count)?.to_f32_vec(),
            _ => self.elements(count)?,
        })
    }

    fn elements<T: bytemuck::Pod>(&mut self, count: usize) -> Result<Vec<T>, SpecError> {
        let mut elements = bytemuck::zeroed_vec(count);
        let bytes = bytemuck::cast_slice_mut(&mut elements);
        self.file.read_exact(bytes).map_err(SpecError::reading(&self.entry.path))?;
        Ok(elements)
    }
}

fn read_header(path: &Path) -> Result<(Metadata, u64), SpecError> {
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
    Ok((metadata, 8 + length))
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
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    safetensors::serialize_to_file(views, Some(metadata), path).map_err(SpecError::writing(path))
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
        for count in [0, 1, PIECE_ELEMENTS, 2 * PIECE_ELEMENTS + 3] {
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
