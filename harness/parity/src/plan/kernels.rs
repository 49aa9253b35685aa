//! Whether a scenario's large products are cuBLAS's.

use parity_engine::Hardware;
use parity_schema::settings::Kernels;

use super::Machine;
use crate::{Error, Options, Result, Scenario, goldens};

/// Among a platform's versions, and so in a golden's environment, if cuBLAS was used.
pub(crate) const CUBLAS: &str = "cublas";

/// The version of cuBLAS, if the scenario uses it. The CPU has only parity's own kernels.
pub(super) fn cublas(
    scenario: &Scenario,
    options: &Options,
    machine: &Machine,
) -> Result<Option<String>> {
    let Some(train) = &scenario.train else { return Ok(None) };
    if machine.hardware.gpus() == 0 || train.is_exact {
        return Ok(None);
    }
    let has_own_goldens = || {
        let platform = machine.hardware.platform().key;
        let folder = options.golden.as_deref();
        folder.is_some_and(|it| goldens::are_by_own_kernels(it, &platform, &scenario.name))
    };
    match train.kernels {
        Kernels::Own => Ok(None),
        Kernels::Auto if has_own_goldens() => Ok(None),
        Kernels::Auto => Ok(Hardware::cublas_version().ok()),
        Kernels::Cublas => Hardware::cublas_version().map(Some).map_err(|error| {
            Error::Machine(format!(
                "{} has `kernels = \"cublas\"`: {error}",
                scenario.path.display()
            ))
        }),
    }
}
