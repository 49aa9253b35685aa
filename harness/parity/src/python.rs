//! The Python package, which the binary carries so that nothing need be installed.

use std::path::Path;

use crate::{Error, Result};

macro_rules! carried {
    ($($path:literal,)+) => {
        &[$(($path, include_str!(concat!("../../python/", $path)))),+]
    };
}

/// Each file of the package `parity_torch`, by its path, with its text.
pub const PYTHON_PACKAGE: &[(&str, &str)] = carried![
    "parity_torch/__init__.py",
    "parity_torch/adapters/__init__.py",
    "parity_torch/adapters/deepspeed.py",
    "parity_torch/adapters/fsdp1.py",
    "parity_torch/adapters/megatron.py",
    "parity_torch/adapters/transformers.py",
    "parity_torch/arguments.py",
    "parity_torch/attach.py",
    "parity_torch/batches.py",
    "parity_torch/choosing.py",
    "parity_torch/collectives.py",
    "parity_torch/controls.py",
    "parity_torch/digests.py",
    "parity_torch/dtypes.py",
    "parity_torch/gradient_norms.py",
    "parity_torch/graphs.py",
    "parity_torch/hooks.py",
    "parity_torch/inside.py",
    "parity_torch/layouts.py",
    "parity_torch/ledger.py",
    "parity_torch/losses.py",
    "parity_torch/meeting.py",
    "parity_torch/model.py",
    "parity_torch/observe.py",
    "parity_torch/orders.py",
    "parity_torch/parts.py",
    "parity_torch/passes.py",
    "parity_torch/patching.py",
    "parity_torch/record_folder.py",
    "parity_torch/recorder.py",
    "parity_torch/reports.py",
    "parity_torch/routers.py",
    "parity_torch/routing_probe.py",
    "parity_torch/run.py",
    "parity_torch/samples.py",
    "parity_torch/settings.py",
    "parity_torch/shadow.py",
    "parity_torch/slots.py",
    "parity_torch/tensor_files.py",
    "parity_torch/tokens.py",
    "parity_torch/vectors.py",
    "parity_torch/watch.py",
    "parity_torch/workers.py",
];

/// Starts the package in each Python process that has its folder on the path.
pub(crate) const SITE_CUSTOMIZE: &str = include_str!("../../python/sitecustomize.py");

/// Writes the package into `folder`, unless that is there already.
pub(crate) fn unpack(folder: &Path) -> Result<()> {
    if folder.exists() {
        return Ok(());
    }
    for (name, text) in PYTHON_PACKAGE {
        let path = folder.join(name);
        let parent = path.parent().unwrap_or(folder);
        let written = std::fs::create_dir_all(parent).and_then(|()| std::fs::write(&path, text));
        written.map_err(Error::writing(&path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listing::sorted_entries;

    #[test]
    fn every_module_of_the_package_is_carried() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../python");
        for folder in ["parity_torch", "parity_torch/adapters"] {
            for path in sorted_entries(&root.join(folder)) {
                let is_carried = PYTHON_PACKAGE.iter().any(|(name, _)| root.join(name) == path);
                let is_module = path.extension().is_some_and(|extension| extension == "py");
                assert_eq!(is_carried, is_module, "{}", path.display());
            }
        }
    }
}
