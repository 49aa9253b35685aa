//! Each gradient's norm at each step, which is small enough to keep for all of a long run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::float;

/// By tensor and then by step, the L2 norm of its gradient before clipping.
pub type GradientNorms = BTreeMap<String, BTreeMap<i64, f64>>;

/// One line of the file.
#[derive(Serialize, Deserialize)]
struct Line {
    step: i64,
    #[serde(with = "float")]
    norms: BTreeMap<String, f64>,
}

/// Reads a record folder's `gradient_norms.jsonl`.
pub fn parse(text: &str) -> serde_json::Result<GradientNorms> {
    let mut all = GradientNorms::new();
    for line in serde_json::Deserializer::from_str(text).into_iter() {
        let Line { step, norms } = line?;
        for (name, norm) in norms {
            all.entry(name).or_default().insert(step, norm);
        }
    }
    Ok(all)
}

/// What [`parse`] reads.
pub fn to_text(all: &GradientNorms) -> serde_json::Result<String> {
    let mut by_step: BTreeMap<i64, BTreeMap<String, f64>> = BTreeMap::new();
    for (name, norms) in all {
        for (&step, &norm) in norms {
            by_step.entry(step).or_default().insert(name.clone(), norm);
        }
    }
    let line = |(step, norms)| Ok(serde_json::to_string(&Line { step, norms })? + "\n");
    by_step.into_iter().map(line).collect()
}
