//! A pair's whole entry in `result.json`.
//!
//! A program may spell out every field of [`PairResult`], so that type cannot grow. What later
//! releases add to a pair is in [`JudgedPair`], and the two are one object in JSON.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::float;
use crate::result::{Check, PairResult, Run, Verdict};

/// All of `result.json`.
pub type JudgedRun = Run<JudgedPair>;

/// A [`PairResult`], with how much its verdict is worth.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JudgedPair {
    /// The verdict and the findings. Its fields can be read through this type too.
    pub result: PairResult,
    /// What each check saw. Empty if the pair was never judged, or release 0.1.0 judged it.
    pub coverage: BTreeMap<Check, Coverage>,
    /// One unit in the last digit of the losses, where a log has rounded them.
    pub printed_to: Option<f64>,
    /// What was seen of the baseline's run.
    pub baseline_observed: ObservedRun,
    /// What was seen of the candidate's.
    pub candidate_observed: ObservedRun,
}

/// How much one check saw of a pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Coverage {
    /// The number of steps that it judged.
    pub steps: u64,
    /// The number that it was asked to.
    pub of: u64,
    /// The smallest relative error that it would have seen anywhere in those steps. 0 stands for
    /// any error at all. `None` if it did not run.
    #[serde(with = "float", skip_serializing_if = "Option::is_none")]
    pub sensitivity: Option<f64>,
    /// Why it did not run, if it did not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// What was due and is not in the records, in words. Any entry fails `require`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<String>,
    /// What else it could not see, in words.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
}

/// An arm's `observed`: what its run was seen to be, whatever it declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ObservedRun {
    /// The number of ranks that took part, if that is known.
    pub ranks: Option<usize>,
}

impl JudgedPair {
    /// The verdict as tables give it. Logs that print equal digits need not have equal bits.
    pub fn verdict_in_words(&self) -> &'static str {
        match (self.verdict, self.printed_to) {
            (Verdict::Bitwise, Some(_)) => "equal as printed",
            (verdict, _) => verdict.name(),
        }
    }
}

impl From<PairResult> for JudgedPair {
    fn from(result: PairResult) -> Self {
        Self {
            result,
            coverage: BTreeMap::new(),
            printed_to: None,
            baseline_observed: ObservedRun::default(),
            candidate_observed: ObservedRun::default(),
        }
    }
}

impl Deref for JudgedPair {
    type Target = PairResult;

    fn deref(&self) -> &PairResult {
        &self.result
    }
}

impl DerefMut for JudgedPair {
    fn deref_mut(&mut self) -> &mut PairResult {
        &mut self.result
    }
}

impl Serialize for JudgedPair {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut pair = json!(self.result);
        pair["coverage"] = json!(self.coverage);
        pair["printed_to"] = json!(self.printed_to);
        pair["baseline"]["observed"] = json!(self.baseline_observed);
        pair["candidate"]["observed"] = json!(self.candidate_observed);
        pair.serialize(to)
    }
}

impl<'de> Deserialize<'de> for JudgedPair {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::from_value(&Value::deserialize(from)?).map_err(D::Error::custom)
    }
}

impl JudgedPair {
    fn from_value(pair: &Value) -> serde_json::Result<Self> {
        let observed = |arm: &str| Option::deserialize(&pair[arm]["observed"]);
        Ok(Self {
            result: PairResult::deserialize(pair)?,
            coverage: Option::deserialize(&pair["coverage"])?.unwrap_or_default(),
            printed_to: Option::deserialize(&pair["printed_to"])?,
            baseline_observed: observed("baseline")?.unwrap_or_default(),
            candidate_observed: observed("candidate")?.unwrap_or_default(),
        })
    }
}
