//! A run's record, as its folder will have it. docs/your-trainer.md gives the files.

use std::path::{Path, PathBuf};

use parity_schema::gradient_norms::{self, GradientNorms};
use parity_schema::judged::ObservedRun;
use parity_schema::record::{Curve, Digests};
use parity_schema::record_folder::{DIGESTS, GRADIENT_NORMS, OBSERVED, RECORDING};
use parity_schema::recording::Recording;
use parity_schema::writer::RecordWriter;
use serde_json::json;

use crate::error::{Error, Result, write};

/// The folder of the weights that `record` returned, if the first update started from others.
pub(crate) const INITIAL: &str = "initial";

/// All but the tensors, which are written as they come.
#[derive(Default)]
pub(crate) struct Folder {
    pub(crate) curve: Curve,
    pub(crate) digests: Digests,
    pub(crate) observed: ObservedRun,
    pub(crate) recording: Recording,
    pub(crate) gradient_norms: GradientNorms,
}

pub(crate) fn tensor_file(out: &Path, kind: &str, step: i64) -> PathBuf {
    out.join(kind).join(format!("step-{step}.safetensors"))
}

impl Folder {
    pub(crate) fn write(&self, out: &Path) -> Result<()> {
        let unwritten = |cause| Error::Unwritten { path: out.into(), cause };
        write(&out.join(DIGESTS), &json!(self.digests).to_string())?;
        write(&out.join(OBSERVED), &json!(self.observed).to_string())?;
        write(&out.join(RECORDING), &json!(self.recording).to_string())?;
        let norms =
            gradient_norms::to_text(&self.gradient_norms).map_err(|it| unwritten(it.into()))?;
        write(&out.join(GRADIENT_NORMS), &norms)?;

        // Last, so that a folder with a curve is whole.
        let mut metrics = RecordWriter::create(out).map_err(unwritten)?;
        let Curve { steps, loss, grad_norm } = &self.curve;
        for ((&step, &loss), &norm) in steps.iter().zip(loss).zip(grad_norm) {
            metrics.step(step, loss, norm).map_err(unwritten)?;
        }
        Ok(())
    }
}
