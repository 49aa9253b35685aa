//! `parity check`: the plan, without training.

use std::fmt::Write;
use std::path::PathBuf;

use parity_engine::estimate_bytes;

use crate::args::PlanArgs;
use crate::exit::{Result, unwritten};
use crate::plan::{self, Machine, Study};
use crate::scenario::{self, Arm, Kind};
use crate::{console, outside};

pub(super) fn check(paths: &[PathBuf], args: &PlanArgs) -> Result<()> {
    let (scenarios, machine) = (scenario::load_all(paths)?, Machine::find(args)?);
    let scratch = tempfile::tempdir().map_err(unwritten(&std::env::temp_dir()))?;
    let mut text = format!("device: {}\n", machine.describe());
    for study in plan::plan(scenarios, args, &machine, scratch.path())? {
        let info = study.info();
        let stream = study.prepared().and_then(|inputs| inputs.stream.as_ref());
        let _ = writeln!(text, "\n{} ({})", info.name, info.path);
        for (label, value) in [
            ("model", info.model),
            ("data", info.data),
            ("steps", study.steps.map(|steps| steps.to_string())),
            ("note", stream.and_then(|stream| stream.note.clone())),
            ("needs", study.scenario.needs_gpu.then(|| "a GPU".into())),
        ] {
            text.extend(value.map(|value| format!("  {label}: {value}\n")));
        }
        for planned in &study.pairs {
            let pair = study.pair(planned);
            let or_else =
                if planned.expected(pair) == planned.standard { "" } else { "diverge from " };
            let _ = writeln!(
                text,
                "  {}\n    expects {or_else}{}: {}",
                pair.name, planned.standard, planned.why
            );
            for arm in pair.arms() {
                let _ =
                    writeln!(text, "    {}: {}", arm.name, describe(&study, arm, args, &machine)?);
            }
        }
    }
    console::print(&console::printable(&text))?;
    Ok(())
}

fn describe(study: &Study, arm: &Arm, args: &PlanArgs, machine: &Machine) -> Result<String> {
    let ranks = format!("{} {}", arm.ranks(), if arm.ranks() == 1 { "rank" } else { "ranks" });
    Ok(match (&arm.kind, study.prepared().and_then(|inputs| inputs.built_in.as_ref())) {
        (Kind::BuiltIn { .. }, Some(built_in)) => {
            let bytes =
                estimate_bytes(&built_in.checkpoint.config, &built_in.training, &arm.strategy);
            let transport =
                machine.transport(arm).map_or("no transport", |transport| transport.name());
            format!(
                "{ranks} on {transport}, about {:.0} MiB of memory",
                (bytes / f64::from(1 << 20)).ceil()
            )
        }
        (Kind::Trainer { .. }, _) => format!(
            "{ranks}, runs:\n      {}",
            outside::preview(study, arm, args)?.join("\n      ")
        ),
        _ => "recorded".into(),
    })
}
