//! `parity check`: the plan, without training.

use std::path::PathBuf;

use parity_harness::{
    ArmPreview, ArmWork, NoisePreview, PairPreview, Result, ScenarioPreview, load, preview,
};
use parity_schema::words::counted;

use crate::args::PlanArgs;
use crate::console;

const MIB: f64 = (1 << 20) as f64;

pub(super) fn check(paths: &[PathBuf], args: &PlanArgs) -> Result<()> {
    let preview = preview(load(paths)?, &args.options())?;
    let mut lines = vec![format!("device: {}", preview.device)];
    for scenario in &preview.scenarios {
        lines.extend(scenario_lines(scenario));
    }
    lines.extend(preview.unsearched.iter().map(|why| format!("\nskipped: {why}")));
    console::print(&console::printable(&(lines.join("\n") + "\n")))
}

fn scenario_lines(scenario: &ScenarioPreview) -> Vec<String> {
    let info = &scenario.info;
    let mut lines = vec![String::new(), format!("{} ({})", info.name, info.path)];
    lines.extend(info.model.iter().map(|model| format!("  model: {model}")));
    lines.extend(info.data.iter().map(|data| format!("  data: {data}")));
    lines.extend(scenario.steps.map(|steps| format!("  steps: {steps}")));
    lines.extend(scenario.notes.iter().map(|note| format!("  note: {note}")));
    lines.extend(scenario.cublas.iter().map(|version| format!("  kernels: cuBLAS {version}")));
    if scenario.needs_gpu {
        lines.push("  needs: a GPU".into());
    }
    for PairPreview { name, standard, why, expects_divergence, arms, noise, .. } in &scenario.pairs
    {
        let or_not = if *expects_divergence { "diverge from " } else { "" };
        lines.push(format!("  {name}"));
        lines.push(format!("    expects {or_not}{standard}: {why}"));
        lines.extend(arms.iter().map(|arm| format!("    {}: {}", arm.name, work(arm))));
        lines.extend(noise.iter().map(noise_line));
    }
    lines
}

fn noise_line(NoisePreview { arm, whole_runs, single_steps, .. }: &NoisePreview) -> String {
    let runs = counted(*whole_runs, "run");
    let steps = counted(*single_steps, "more step");
    format!("    noise: {runs} and {steps} of {}: {}", arm.name, work(arm))
}

fn work(arm: &ArmPreview) -> String {
    let ranks = counted(arm.ranks, "rank");
    match &arm.work {
        ArmWork::BuiltIn { transport, bytes, .. } => {
            format!("{ranks} on {transport}, about {:.0} MiB of memory", (bytes / MIB).ceil())
        }
        ArmWork::Commands(lines) => format!("{ranks}, runs:\n      {}", lines.join("\n      ")),
        ArmWork::Recorded => "recorded".into(),
        _ => ranks,
    }
}
