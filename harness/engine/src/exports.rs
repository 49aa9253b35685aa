//! The whole tensors that ranks export: in memory while there is room, and else on disk.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use parity_nn::Failure;
use parity_schema::optimizer::StateSlot;
use parity_schema::record::Probe;
use parity_schema::writer::TensorWriter;
use parity_spec::{HeldFile, Param, Room, Table};

use crate::job::Job;
use crate::report::ExportFile;
use crate::saved_state;

#[derive(Clone)]
enum Destination {
    Memory(Arc<HeldFile>),
    Disk(Arc<TensorWriter>),
}

fn unwritten(error: std::io::Error) -> Failure {
    Failure(error.to_string())
}

/// Any number of threads may write at once.
pub(crate) struct Exports<'a> {
    job: &'a Job,
    table: &'a Table,
    room: &'a Room,
    files: Mutex<BTreeMap<ExportFile, Destination>>,
}

impl<'a> Exports<'a> {
    pub(crate) fn new(job: &'a Job, table: &'a Table, room: &'a Room) -> Self {
        Self { job, table, room, files: Mutex::default() }
    }

    /// `values` fill the `runs` of a tensor.
    pub(crate) fn write(
        &self,
        file: ExportFile,
        tensor: &str,
        runs: &[Range<usize>],
        mut values: &[f32],
    ) -> Result<(), Failure> {
        let destination = self.destination(file)?;
        for run in runs {
            let own = &values[..run.len()];
            match &destination {
                Destination::Memory(held) => held.write(tensor, run.start, own)?,
                Destination::Disk(writer) => {
                    writer.write(tensor, run.start, own).map_err(unwritten)?
                }
            }
            values = &values[run.len()..];
        }
        Ok(())
    }

    fn destination(&self, file: ExportFile) -> Result<Destination, Failure> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        let vacant = match files.entry(file) {
            Entry::Occupied(open) => return Ok(open.get().clone()),
            Entry::Vacant(vacant) => vacant,
        };
        let path = export_path(self.job, file);
        let shapes = export_shapes(self.job, self.table, file);
        let held = match file {
            ExportFile::Gradients { .. } | ExportFile::Weights { .. } => {
                self.room.hold(&path, &shapes)
            }
            // Workers read these, and a resume is to be tried through its files.
            ExportFile::Routing { .. } | ExportFile::Saved { .. } => None,
        };
        let destination = match held {
            Some(held) => Destination::Memory(held),
            None => {
                Destination::Disk(Arc::new(TensorWriter::create(&path, shapes).map_err(unwritten)?))
            }
        };
        Ok(vacant.insert(destination).clone())
    }

    /// Names each file in its probe. Returns those that last only while they are held.
    pub(crate) fn finish(self, probes: &mut BTreeMap<i64, Probe>) -> Vec<Arc<HeldFile>> {
        let mut held = Vec::new();
        for (file, destination) in self.files.into_inner().unwrap_or_else(PoisonError::into_inner) {
            let paths = vec![export_path(self.job, file)];
            match file {
                ExportFile::Gradients { step } => {
                    probes.entry(step as i64).or_default().gradients = paths
                }
                ExportFile::Weights { step } => {
                    probes.entry(step as i64).or_default().weights = paths
                }
                ExportFile::Routing { step } => {
                    probes.entry(step as i64).or_default().routing = paths
                }
                ExportFile::Saved { .. } => {}
            }
            if let Destination::Memory(file) = destination {
                held.push(file);
            }
        }
        held
    }
}

fn export_path(job: &Job, file: ExportFile) -> PathBuf {
    let at = |kind: &str, step: usize| job.folder.join(format!("{kind}/step-{step}.safetensors"));
    match file {
        ExportFile::Gradients { step } => at("grads", step),
        ExportFile::Weights { step } => at("weights", step),
        ExportFile::Routing { step } => at("routing", step),
        ExportFile::Saved { slot } => {
            saved_state::folder(&job.folder).join(saved_state::file_name(slot))
        }
    }
}

/// The name and the shape of each tensor in the file. Buffers count as weights.
fn export_shapes(job: &Job, table: &Table, file: ExportFile) -> Vec<(String, Vec<usize>)> {
    let shape = |param: &Param| (param.name.clone(), param.shape.clone());
    match file {
        ExportFile::Weights { .. } | ExportFile::Saved { slot: StateSlot::Weight } => {
            table.params.iter().map(shape).collect()
        }
        ExportFile::Gradients { .. }
        | ExportFile::Saved { slot: StateSlot::ExpAvg | StateSlot::ExpAvgSq } => {
            table.trained().map(shape).collect()
        }
        ExportFile::Routing { .. } => {
            let tokens = job.training.global_batch * job.training.seq_len;
            let mut shapes = Vec::new();
            for (layer, block) in table.blocks.iter().enumerate() {
                let Some(routing) = block.routing else { continue };
                shapes.push((format!("{layer}.scores"), vec![tokens, routing.experts]));
                shapes.push((format!("{layer}.choices"), vec![tokens, routing.per_token]));
            }
            shapes
        }
    }
}
