//! An accepted curve, which later runs must equal to the bit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::record::Curve;
use crate::{StoredError, stored};

/// Which arm a golden is for, and what made it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The name of the scenario that the arm is in.
    pub scenario: String,
    /// The arm's name and precision, and its transport unless that is `local`.
    pub arm: String,
    /// Such as `cpu-x86_64`. A CPU and a GPU need not agree, so each has its own goldens.
    pub platform: String,
    /// Settings and digests. A golden holds only for a run with the same ones.
    pub settings: BTreeMap<String, String>,
    /// The device and library versions. They explain a difference, and never excuse one.
    pub environment: BTreeMap<String, String>,
}

/// The file that `parity accept` writes for one arm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Golden {
    /// The [`FORMAT`](crate::FORMAT) of the release that wrote it.
    pub format: u32,
    /// The runs that it applies to.
    #[serde(flatten)]
    pub identity: Identity,
    /// The accepted loss and gradient norm at every step.
    #[serde(flatten)]
    pub curve: Curve,
}

impl Golden {
    /// Reads a golden's file, and refuses one of a newer format.
    pub fn from_json(text: &str) -> Result<Self, StoredError> {
        stored::from_json(text)
    }
}
