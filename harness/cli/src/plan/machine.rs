//! The device, and each arm's transport.

use parity_engine::{Hardware, Launcher, TransportKind};
use parity_schema::arm::Precision;

use crate::args::{DeviceChoice, PlanArgs, TransportChoice};
use crate::exit::{Result, bad_input, could_not_run};
use crate::scenario::Arm;

pub(crate) struct Machine {
    pub(crate) hardware: Hardware,
    pub(crate) launcher: Option<Launcher>,
    choice: TransportChoice,
    has_nccl: bool,
}

impl Machine {
    pub(crate) fn find(args: &PlanArgs) -> Result<Self> {
        let needs_gpu = |flag| move |error| could_not_run(format!("{flag} needs a GPU: {error}"));
        let hardware = match (args.device, args.transport) {
            (DeviceChoice::Cpu, TransportChoice::Nccl) => {
                return Err(bad_input("--transport nccl runs on GPUs; remove --device cpu"));
            }
            (DeviceChoice::Cpu, _) | (_, TransportChoice::Sockets) => Hardware::Cpu,
            (DeviceChoice::Cuda, _) => Hardware::cuda().map_err(needs_gpu("--device cuda"))?,
            (_, TransportChoice::Nccl) => {
                Hardware::cuda().map_err(needs_gpu("--transport nccl"))?
            }
            (DeviceChoice::Auto, _) => Hardware::cuda().unwrap_or(Hardware::Cpu),
        };
        let nccl = Hardware::check_nccl();
        let has_nccl = hardware.gpus() > 0 && nccl.is_ok();
        if args.transport == TransportChoice::Nccl {
            nccl.map_err(could_not_run)?;
        }
        Ok(Self { hardware, launcher: Launcher::detect(), choice: args.transport, has_nccl })
    }

    /// Fails if the arm has more ranks than a launcher started.
    pub(crate) fn transport(&self, arm: &Arm) -> Result<TransportKind, String> {
        let (ranks, world) = (arm.ranks(), self.launcher.as_ref().map(|launcher| launcher.world));
        if !arm.is_built_in() || ranks == 1 || arm.strategy.precision == Precision::Fp64 {
            return Ok(TransportKind::Local);
        }
        Ok(match (self.choice, world) {
            (TransportChoice::Auto, _)
                if self.has_nccl && ranks <= world.unwrap_or(self.hardware.gpus()) =>
            {
                TransportKind::Nccl
            }
            (TransportChoice::Auto | TransportChoice::Local, _) => TransportKind::Local,
            (_, Some(world)) if ranks > world => {
                return Err(format!(
                    "`{}` has {ranks} ranks, and the launcher started {world}; start more",
                    arm.name
                ));
            }
            (TransportChoice::Nccl, _) => TransportKind::Nccl,
            (TransportChoice::Sockets, _) => TransportKind::Sockets,
        })
    }

    /// Whether some of an arm's NCCL ranks must share a GPU of this machine.
    pub(crate) fn shares_gpus(&self, arm: &Arm) -> bool {
        let here = self.launcher.as_ref().map_or(arm.ranks(), |it| arm.ranks().min(it.local_world));
        self.transport(arm) == Ok(TransportKind::Nccl) && here > self.hardware.gpus()
    }

    /// The bytes that an arm may use, if that is known.
    pub(crate) fn memory(&self, arm: &Arm) -> Option<f64> {
        match (&self.hardware, self.transport(arm)) {
            (Hardware::Cuda(gpus), Ok(TransportKind::Local))
                if arm.strategy.precision != Precision::Fp64 =>
            {
                Some(gpus.memory as f64)
            }
            (Hardware::Cuda(gpus), Ok(TransportKind::Nccl)) => {
                let count =
                    self.launcher.as_ref().map_or(gpus.names.len(), |launcher| launcher.world);
                Some(gpus.memory as f64 * count as f64)
            }
            _ => available_memory(),
        }
    }

    pub(crate) fn describe(&self) -> String {
        let platform = self.hardware.platform();
        format!("{} ({})", platform.device, platform.device_name)
    }
}

/// The host's free memory in bytes, or its container's limit if that is less.
pub(crate) fn available_memory() -> Option<f64> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let info = read("/proc/meminfo");
    let free = info
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB"));
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|path| read(path).trim().parse::<f64>().ok());
    limits.chain(free.and_then(|it| it.parse::<f64>().ok()).map(|it| it * 1024.0)).reduce(f64::min)
}
