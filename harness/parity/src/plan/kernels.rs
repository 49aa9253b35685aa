//! Whether a scenario's large products are cuBLAS's.

use parity_engine::Hardware;
use parity_schema::settings::Kernels;

use super::Machine;
use crate::scenario::Train;
use crate::{Error, Options, Result, Scenario, goldens};

/// Among a platform's versions, and so in a golden's environment, if cuBLAS was used.
pub(crate) const CUBLAS: &str = "cublas";

/// The version of cuBLAS, if the scenario uses it.
pub(super) fn cublas(
    scenario: &Scenario,
    options: &Options,
    machine: &Machine,
) -> Result<Option<String>> {
    let may_use = |train: &&Train| !train.is_exact && machine.can_run(scenario);
    let Some(train) = scenario.train.as_ref().filter(may_use) else { return Ok(None) };
    let has_gpu = machine.hardware.gpus() > 0;
    let has_own_goldens = || {
        let platform = machine.hardware.platform().key;
        let folder = options.golden.as_deref();
        folder.is_some_and(|it| goldens::are_by_own_kernels(it, &platform, &scenario.name))
    };
    let asked = format!("{} has `kernels = \"cublas\"`", scenario.path.display());
    match train.kernels {
        Kernels::Auto if has_gpu && !has_own_goldens() => Ok(Hardware::cublas_version().ok()),
        Kernels::Auto | Kernels::Own => Ok(None),
        Kernels::Cublas if has_gpu => match Hardware::cublas_version() {
            Ok(version) => Ok(Some(version)),
            Err(error) => Err(Error::Machine(format!("{asked}: {error}"))),
        },
        Kernels::Cublas => Err(Error::BadInput(format!(
            "{asked}, and cuBLAS needs a GPU; run it on one, or set it to \"auto\""
        ))),
    }
}
