//! Writes a record folder, so that a Rust trainer can be an arm.
//!
//! ```
//! # fn main() -> std::io::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let out = folder.path();
//! use parity_schema::writer::RecordWriter;
//!
//! let mut record = RecordWriter::create(out)?;
//! // With burn: `gradient.into_data().to_vec::<f32>()`, whole and before clipping.
//! record.gradients(1, &[("model.norm.weight", &[2], &[0.3, -0.4])])?;
//! record.step(1, 5.69, Some(0.5))?;
//! # assert!(out.join("grads/step-1.safetensors").exists());
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::judged::ObservedRun;
use crate::record_folder::{METRICS, MetricsLine, OBSERVED};

/// A name, a shape, and the values in row-major order.
pub type NamedTensor<'a> = (&'a str, &'a [usize], &'a [f32]);

/// Appends to one record folder as a run goes on.
pub struct RecordWriter {
    folder: PathBuf,
    metrics: File,
}

pub(crate) fn unwritten(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

fn create(path: &Path) -> io::Result<File> {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    folder.and_then(|()| File::create(path)).map_err(unwritten(path))
}

impl RecordWriter {
    /// Makes the folder, and starts its `metrics.jsonl` afresh.
    pub fn create(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: folder.to_owned(), metrics: create(&folder.join(METRICS))? })
    }

    /// Steps count from 1. The norm is taken before clipping.
    pub fn step(&mut self, step: i64, loss: f64, grad_norm: Option<f64>) -> io::Result<()> {
        writeln!(self.metrics, "{}", json!(MetricsLine { step, loss, grad_norm }))
    }

    /// How many ranks take part, as the trainer itself counts them.
    pub fn ranks(&self, ranks: usize) -> io::Result<()> {
        let observed = ObservedRun { ranks: Some(ranks), ..ObservedRun::default() };
        writeln!(create(&self.folder.join(OBSERVED))?, "{}", json!(observed))
    }

    /// Whole gradients, before clipping.
    pub fn gradients(&self, step: i64, tensors: &[NamedTensor]) -> io::Result<()> {
        self.tensors("grads", step, tensors)
    }

    /// The whole weights that `step` starts from.
    pub fn weights(&self, step: i64, tensors: &[NamedTensor]) -> io::Result<()> {
        self.tensors("weights", step, tensors)
    }

    fn tensors(&self, kind: &str, step: i64, tensors: &[NamedTensor]) -> io::Result<()> {
        let path = self.folder.join(format!("{kind}/step-{step}.safetensors"));
        if let Some((name, ..)) =
            tensors.iter().find(|it| it.1.iter().product::<usize>() != it.2.len())
        {
            return Err(io::Error::other(format!("the values of `{name}` do not fill its shape")));
        }
        let shapes = tensors.iter().map(|&(name, shape, _)| (name.to_owned(), shape.to_vec()));
        let file = TensorWriter::create(&path, shapes)?;
        tensors.iter().try_for_each(|(name, _, values)| file.write(name, 0, values))
    }
}

/// A safetensors file of f32 tensors that is filled part by part, so that no whole tensor need be
/// in memory. What is not written is zero.
pub struct TensorWriter {
    path: PathBuf,
    file: File,
    starts: BTreeMap<String, usize>,
    data_start: usize,
}

impl TensorWriter {
    /// Lays out the file for tensors of these names and shapes.
    pub fn create(
        path: &Path,
        shapes: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> io::Result<Self> {
        let mut header = serde_json::Map::new();
        let mut starts = BTreeMap::new();
        let mut end = 0;
        for (name, shape) in shapes {
            let start = end;
            end += size_of::<f32>() * shape.iter().product::<usize>();
            let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]});
            header.insert(name.clone(), entry);
            starts.insert(name, start);
        }
        let mut header = serde_json::Value::Object(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = create(path)?;
        let data_start = 8 + header.len();
        file.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())
            .and_then(|()| file.set_len((data_start + end) as u64))
            .map_err(unwritten(path))?;
        Ok(Self { path: path.to_owned(), file, starts, data_start })
    }

    /// Writes consecutive elements of a tensor, the first of which is its element `at`.
    pub fn write(&self, name: &str, at: usize, values: &[f32]) -> io::Result<()> {
        let start =
            self.starts.get(name).ok_or_else(|| io::Error::other(format!("no `{name}`")))?;
        let offset = self.data_start + start + at * size_of::<f32>();
        self.file
            .write_all_at(bytemuck::cast_slice(values), offset as u64)
            .map_err(unwritten(&self.path))
    }
}
