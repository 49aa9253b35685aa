//! What this machine can run.

use std::collections::BTreeMap;

use parity_kernels::{Device, DeviceError, Gpus, Nccl};
use parity_nn::Failure;
use parity_schema::result::Platform;

use crate::EngineError;

#[derive(Clone, Debug)]
pub enum Hardware {
    Cpu,
    Cuda(Gpus),
}

impl Hardware {
    /// Fails with what is missing, and how to get it.
    pub fn cuda() -> Result<Self, EngineError> {
        Ok(Self::Cuda(Gpus::find().map_err(Failure::from)?))
    }

    pub fn check_nccl() -> Result<(), EngineError> {
        Ok(Nccl::locate().map(drop).map_err(Failure::from)?)
    }

    pub fn gpus(&self) -> usize {
        match self {
            Self::Cpu => 0,
            Self::Cuda(gpus) => gpus.names.len(),
        }
    }

    pub(crate) fn open(&self) -> Result<Device, DeviceError> {
        match self {
            Self::Cpu => Ok(Device::cpu()),
            Self::Cuda(_) => Device::cuda(0),
        }
    }

    pub fn platform(&self) -> Platform {
        let mut versions = BTreeMap::from([("parity".into(), env!("CARGO_PKG_VERSION").into())]);
        let (device, model, device_name) = match self {
            Self::Cpu => ("cpu", std::env::consts::ARCH.to_owned(), processor_name()),
            Self::Cuda(gpus) => {
                versions.insert("cuda driver".into(), gpus.driver.clone());
                versions.insert("nvrtc".into(), gpus.nvrtc.clone());
                ("cuda", gpus.names[0].to_lowercase().replace(' ', "-"), gpus.names[0].clone())
            }
        };
        Platform { key: format!("{device}-{model}"), device: device.into(), device_name, versions }
    }
}

fn processor_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}

/// One thing that was looked for: what was found, or what is wrong and how to mend it.
pub struct Diagnosis {
    pub subject: &'static str,
    pub outcome: Result<String, String>,
}

pub fn diagnose() -> Vec<Diagnosis> {
    let mut found = vec![("CPU", Ok(processor_name()))];
    match Gpus::find() {
        Err(error) => found.push(("GPUs", Err(error))),
        Ok(gpus) => {
            let agreed = Device::cuda(0).and_then(|device| device.self_test());
            found.extend([
                ("GPUs", Ok(gpus.names.join(", "))),
                ("driver", Ok(format!("CUDA {}", gpus.driver))),
                ("NVRTC", Ok(gpus.nvrtc)),
                ("kernels", agreed.map(|count| format!("{count} results agree with the CPU's"))),
            ]);
        }
    }
    found.push(("NCCL", Nccl::locate().map(|path| path.display().to_string())));
    let diagnosis = |(subject, outcome): (_, Result<_, DeviceError>)| Diagnosis {
        subject,
        outcome: outcome.map_err(|error| error.to_string()),
    };
    found.into_iter().map(diagnosis).collect()
}
