//! What one run is asked to record. `parity` hands that over in files that it names in the environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_judge::ShadowPerturbation;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, unrecordable};

pub(crate) const SETTINGS: &str = "PARITY_SETTINGS";
const ORDERS: &str = "PARITY_ORDERS";
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Plan {
    /// The record folder.
    pub(crate) out: PathBuf,
    /// The last step to record. `None` records them all.
    pub(crate) steps: Option<i64>,
    /// Whose whole tensors are kept, beside those of the orders.
    pub(crate) probe_steps: Vec<i64>,
    /// The seed to load.
    pub(crate) checkpoint: Option<PathBuf>,
    pub(crate) document_end: Option<u32>,
    pub(crate) orders: Orders,
    /// Whether it is one of two commands or closures, and not a scenario's trainer.
    #[serde(skip)]
    pub(crate) is_attached: bool,
    /// If present, it decides the orders' `kept_steps`.
    #[serde(skip)]
    pub(crate) disk_bytes: Option<u64>,
    /// Where a command leaves word of how far it got.
    #[serde(skip)]
    pub(crate) signs: Option<PathBuf>,
}

/// docs/compare.md says what each run is for.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Orders {
    pub(crate) controls: Controls,
    /// How many steps, from the first, keep whole gradients and the weights that they lead to.
    pub(crate) kept_steps: i64,
    /// The baseline's checksums at step 1. A run that has them too keeps no tensors after all.
    pub(crate) equal_gradients: BTreeMap<String, u64>,
    /// A record folder, whose starting weights take the place of the run's own.
    pub(crate) leader: Option<PathBuf>,
    /// Whether to take the leader's weights and gradients at every kept step too.
    pub(crate) follows: bool,
    pub(crate) perturbation: Option<ShadowPerturbation>,
    /// A record folder. The run keeps its distances from the tensors there, in place of its own.
    pub(crate) reference: Option<PathBuf>,
    /// Whether gradients are read as the optimizer gets them.
    pub(crate) after_clipping: bool,
    /// What the other arm calls those of this one's tensors that it names otherwise.
    pub(crate) names: BTreeMap<String, String>,
    /// Tensors that keep their own values, whatever the leader's are.
    pub(crate) constants: Vec<String>,
}

/// Those of `parity compare`'s controls that burn has a counterpart of.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Controls {
    pub(crate) seed: bool,
    /// burn has no switch for that, so the run is only held to it.
    pub(crate) deterministic: bool,
}

#[derive(Deserialize)]
struct Attachment {
    out: PathBuf,
    signs: PathBuf,
    steps: i64,
    #[serde(flatten)]
    orders: Orders,
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = parity_spec::read_text(path, MAX_FILE_BYTES)?;
    let malformed = |error| Error::Unrecordable(format!("{}: {error}", path.display()));
    serde_json::from_str(&text).map_err(malformed)
}

/// The file that [`SETTINGS`] names, if it is set.
pub(crate) fn read_settings() -> Result<Option<serde_json::Value>> {
    let Some(path) = std::env::var_os(SETTINGS) else { return Ok(None) };
    let settings: serde_json::Value = read_json(path.as_ref())?;
    if settings["format"] != parity_schema::FORMAT {
        return unrecordable(format!(
            "{} has format {}, and this parity-burn reads {}; use the version that `parity` has",
            path.display(),
            settings["format"],
            parity_schema::FORMAT
        ));
    }
    Ok(Some(settings))
}

impl Plan {
    /// `None` unless `parity` has started this process.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let Some(settings) = read_settings()? else { return Ok(None) };
        let malformed = |error| Error::Unrecordable(format!("{SETTINGS}: {error}"));
        let plan = Self::deserialize(settings).map_err(malformed)?;
        let Some(path) = std::env::var_os(ORDERS) else { return Ok(Some(plan)) };
        let Attachment { out, signs, steps, orders } = read_json(path.as_ref())?;
        Ok(Some(Self {
            out,
            steps: Some(steps),
            probe_steps: Vec::new(),
            orders,
            is_attached: true,
            signs: Some(signs),
            ..plan
        }))
    }
}
