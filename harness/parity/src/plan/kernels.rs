//! Whether a scenario's large products are cuBLAS's.

use std::path::Path;

use parity_engine::Hardware;
use parity_judge::Expect;
use parity_schema::settings::Kernels;

use super::Machine;
use super::sizes::built_in_arms;
use crate::scenario::{Pair, Train};
use crate::{Error, Options, Result, Scenario, goldens};

/// Among a platform's versions, and so in a golden's environment, if cuBLAS was used.
pub(crate) const CUBLAS: &str = "cublas";

const HELD_TO_OUTSIDE_BITS: &str = "a built-in arm owes an outside arm's bits, so parity's own \
    kernels were used; if cuBLAS made those bits, set `kernels = \"cublas\"` under [train]";

#[derive(Default)]
pub(crate) struct ChosenKernels {
    /// Its version, if the engine uses it.
    pub(crate) cublas: Option<String>,
    /// Why it does not, where that may fail a pair.
    pub(super) note: Option<&'static str>,
}

impl ChosenKernels {
    pub(super) fn new(scenario: &Scenario, options: &Options, machine: &Machine) -> Result<Self> {
        let may_use = |train: &&Train| !train.is_exact && machine.can_run(scenario);
        let Some(train) = scenario.train.as_ref().filter(may_use) else {
            return Ok(Self::default());
        };
        let has_gpu = machine.hardware.gpus() > 0;
        let asked = format!("{} has `kernels = \"cublas\"`", scenario.path.display());
        match train.kernels {
            Kernels::Auto if has_gpu => Ok(Self::where_present(scenario, options, machine)),
            Kernels::Auto | Kernels::Own => Ok(Self::default()),
            Kernels::Cublas if has_gpu => match Hardware::cublas_version() {
                Ok(version) => Ok(Self { cublas: Some(version), note: None }),
                Err(error) => Err(Error::Machine(format!("{asked}: {error}"))),
            },
            Kernels::Cublas => Err(Error::BadInput(format!(
                "{asked}, and cuBLAS needs a GPU; run it on one, or set it to \"auto\""
            ))),
        }
    }

    /// Bits that were stored without cuBLAS must still be met.
    fn where_present(scenario: &Scenario, options: &Options, machine: &Machine) -> Self {
        let platform = machine.hardware.platform().key;
        let are_own =
            |folder: &Path| goldens::are_by_own_kernels(folder, &platform, &scenario.name);
        if scenario.engine_arms().next().is_none() || options.golden.as_deref().is_some_and(are_own)
        {
            return Self::default();
        }
        let cublas = Hardware::cublas_version().ok();
        if cublas.is_some() && scenario.pairs.iter().any(owes_outside_bits) {
            return Self { cublas: None, note: Some(HELD_TO_OUTSIDE_BITS) };
        }
        Self { cublas, note: None }
    }
}

/// Whether one arm is built in, and is held to the bits of a record, a log or a trainer.
fn owes_outside_bits(pair: &Pair) -> bool {
    let has_both_kinds = built_in_arms(pair).count() == 1 && pair.baseline.is_some();
    matches!(pair.expect, Expect::Bitwise) && has_both_kinds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bitwise_pair_of_a_built_in_arm_and_another_kind_owes_outside_bits() {
        let owes = |baseline: &str, expect: &str| {
            let text = format!(
                "pair = [{{ baseline = {baseline}, candidate = 'ddp2', expect = '{expect}' }}]"
            );
            owes_outside_bits(&Scenario::parse(&text, Path::new("parity.toml")).unwrap().pairs[0])
        };
        assert!(owes("{ log = 'earlier.csv' }", "bitwise"));
        assert!(!owes("{ log = 'earlier.csv' }", "noise"));
        assert!(!owes("'fsdp2'", "bitwise"));
    }
}
