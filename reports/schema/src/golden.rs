//! An accepted curve, which later runs must equal to the bit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::record::Curve;
use crate::{StoredError, stored};

/// Which arm a golden is for, and what made it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub scenario: String,
    pub arm: String,
    pub platform: String,
    /// Settings and digests. A golden holds only for a run with the same ones.
    pub settings: BTreeMap<String, String>,
    /// The device and library versions. They explain a difference, and never excuse one.
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Golden {
    pub format: u32,
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    pub curve: Curve,
}

impl Golden {
    pub fn from_json(text: &str) -> Result<Self, StoredError> {
        stored::from_json(text)
    }
}
