//! `parity sweep`: every valid layout against `single`, as a scenario that is written on the spot.

use std::collections::BTreeSet;
use std::path::Path;

use parity_engine::check_fit;
use parity_schema::arm::{Precision, Strategy};
use parity_schema::layout::Layout;
use parity_schema::result::{LeftOut, Verdict};
use toml::{Table, Value};

use crate::args::SweepArgs;
use crate::console;
use crate::exit::{Exit, Result, bad_input};
use crate::plan::{Inputs, model_config};
use crate::run::{self, Finished, Suite};
use crate::scenario::Scenario;

const DEFAULT: &str = "model.preset = 'llama-tiny'\ndata = { seq_len = 32, global_batch = 8 }\ntrain = { steps = 10, lr = 3e-3 }";

/// A scenario without its pairs, and how to write one for a layout.
struct Template<'a> {
    head: Table,
    args: &'a SweepArgs,
    trainer: Option<String>,
    faulty: BTreeSet<Layout>,
}

impl Template<'_> {
    fn text(&self, layouts: &[Layout], precisions: &[Precision]) -> String {
        let candidate =
            |layout: &Layout| match self.args.fault.filter(|_| self.faulty.contains(layout)) {
                Some(fault) => Value::from(Table::from_iter([
                    ("layout".into(), layout.to_string().into()),
                    ("fault".into(), fault.name().into()),
                ])),
                None => Value::from(layout.to_string()),
            };
        let mut pair = Table::from_iter([
            ("baseline".into(), "single".into()),
            ("candidate".into(), layouts.iter().map(candidate).collect::<Vec<_>>().into()),
            ("precision".into(), precisions.iter().map(|it| it.name()).collect::<Vec<_>>().into()),
        ]);
        pair.extend(self.trainer.clone().map(|name| ("trainer".into(), name.into())));
        format!("{}\n{}", self.head, Table::from_iter([("pair".into(), vec![pair].into())]))
    }
}

pub(super) fn sweep(args: &SweepArgs) -> Result<Exit> {
    let path = args.scenario.as_deref().unwrap_or(Path::new("sweep"));
    let text = args.scenario.as_deref().map_or(Ok(DEFAULT.into()), Scenario::read_text)?;
    let base = Scenario::parse(&text, path)?;
    let only_trainer =
        base.trainers.keys().next().filter(|_| base.trainers.len() == 1 && args.fault.is_none());
    let trainer = args.trainer.as_ref().or(only_trainer).cloned();
    let (layouts, left_out) = layouts(&base, args.ranks, trainer.is_some())?;
    let faulty = hosts(&base, args, &layouts)?;
    let template = Template { head: head(&text, &base, args.exact)?, args, trainer, faulty };

    let stated: BTreeSet<Precision> =
        base.pairs.iter().map(|pair| pair.candidate.strategy.precision).collect();
    let precisions = match (&args.precision[..], stated.is_empty()) {
        ([], true) => vec![Precision::Fp32, Precision::Bf16],
        ([], false) => stated.into_iter().rev().collect(),
        (given, _) => given.to_vec(),
    };
    let mut generated_by = vec!["sweep".into(), "--ranks".into(), args.ranks.to_string()];
    generated_by.extend(args.scenario.iter().map(|path| path.display().to_string()));
    generated_by.extend(args.exact.then(|| "--exact".into()));
    generated_by.extend(args.precision.iter().map(|precision| format!("--precision={precision}")));
    generated_by.extend(args.trainer.iter().map(|name| format!("--trainer={name}")));
    generated_by.extend(args.fault.map(|fault| format!("--fault={fault}")));
    let scenarios = vec![Scenario::parse(&template.text(&layouts, &precisions), path)?];
    let suite = Suite { scenarios, left_out, generated_by: Some(generated_by) };
    let Some(finished) = run::run(suite, &args.args)? else { return Ok(Exit::Passed) };
    console::print_result(&finished.result, args.args.json)?;
    shrink(&template, &finished)?;
    Ok(finished.exit)
}

/// The scenario's tables but for its pairs, with paths that hold wherever it is saved.
fn head(text: &str, base: &Scenario, is_exact: bool) -> Result<Table> {
    let mut head: Table = text.parse().map_err(bad_input)?;
    head.remove("pair");
    let absolute = |path: &str| Value::from(base.folder.join(path).display().to_string());
    for (section, key) in
        [("model", "checkpoint"), ("model", "config"), ("data", "tokens"), ("data", "text")]
    {
        if let Some(value) = head.get_mut(section).and_then(|section| section.get_mut(key)) {
            *value = absolute(value.as_str().unwrap_or_default());
        }
    }
    let trainers = head.get_mut("trainer").and_then(Value::as_table_mut);
    for trainer in trainers.into_iter().flatten().filter_map(|(_, trainer)| trainer.as_table_mut())
    {
        let cwd = trainer.entry("cwd").or_insert(".".into());
        if let Some(relative) = cwd.as_str().filter(|cwd| !cwd.starts_with('{')) {
            *cwd = absolute(relative);
        }
    }
    if let Some(train) = head.get_mut("train").and_then(Value::as_table_mut).filter(|_| is_exact) {
        train.insert("arithmetic".into(), "exact".into());
    }
    Ok(head)
}

/// The layouts of 2 to `ranks` ranks that fit, smallest first, and why each other one does not.
fn layouts(base: &Scenario, ranks: usize, is_trainer: bool) -> Result<(Vec<Layout>, Vec<LeftOut>)> {
    let table = match base.model.as_ref().map(model_config) {
        Some(Err(problem)) if !is_trainer => return Err(problem),
        config => config.and_then(Result::ok).map(|config| config.table()),
    };
    let mut all = vec![[1; 6]];
    for axis in 0..5 {
        let grow = |degrees: [usize; 6]| {
            (1..=ranks / degrees.iter().product::<usize>()).map(move |degree| {
                std::array::from_fn(|at| if at == axis { degree } else { degrees[at] })
            })
        };
        all = all.into_iter().flat_map(grow).collect();
    }
    let has_experts = table.as_ref().is_some_and(|table| table.routing().is_some());
    let mut all: Vec<Layout> = (all.into_iter().map(Layout::from_degrees))
        .flat_map(|it| {
            (1..=if has_experts { it.expert_fsdp() } else { 1 })
                .filter(move |&ep| it.expert_fsdp() % ep == 0)
                .map(move |ep| Layout { ep, ..it })
        })
        .filter(|layout| *layout != Layout::SINGLE)
        .collect();
    all.sort_by_key(|&layout| (size(layout), std::cmp::Reverse(layout)));

    let (mut valid, mut left_out) = (Vec::new(), Vec::new());
    for layout in all {
        let ways = layout.data_parallel() * layout.pp;
        let fit = match (table.as_ref().zip(base.training()), &base.data) {
            (Some((table, training)), _) => {
                check_fit(table, &training, &Strategy::new(layout, Precision::Fp32))
            }
            (None, Some(data)) if !data.global_batch.is_multiple_of(ways) => Err(format!(
                "ddp x fsdp x microbatches = {ways} does not divide the global batch of {}",
                data.global_batch
            )),
            (None, _) => Ok(()),
        };
        match fit {
            Ok(()) => valid.push(layout),
            Err(problem) => {
                let reason = problem.split(';').next().unwrap_or_default().to_owned();
                left_out.push(LeftOut { layout: layout.to_string(), reason });
            }
        }
    }
    match valid.is_empty() {
        true => Err(bad_input(format!(
            "no layout of up to {ranks} ranks fits this model and batch; raise --ranks"
        ))),
        false => Ok((valid, left_out)),
    }
}

/// Ranks, then axes.
fn size(layout: Layout) -> (usize, usize) {
    (layout.ranks(), layout.degrees().iter().filter(|&&degree| degree > 1).count())
}

/// The layouts that can host `--fault`.
fn hosts(base: &Scenario, args: &SweepArgs, layouts: &[Layout]) -> Result<BTreeSet<Layout>> {
    let Some(fault) = args.fault else { return Ok(BTreeSet::new()) };
    let scratch = tempfile::tempdir().map_err(crate::exit::unwritten(&std::env::temp_dir()))?;
    let built_in =
        Inputs::prepare(base, base.steps(args.args.plan.steps), scratch.path(), None)?.built_in;
    let mut built_in = built_in
        .ok_or_else(|| bad_input("--fault needs a scenario that the built-in engine can train"))?;
    if args.exact {
        built_in.training.pieces =
            Some(parity_engine::choose_pieces(built_in.training.seq_len, []));
    }
    let job = |layout| {
        built_in.job(Strategy::new(layout, Precision::Fp32), base.steps(args.args.plan.steps))
    };
    let can_host = |layout: &Layout| fault.check_host(&job(*layout)).is_ok();
    let hosts: BTreeSet<Layout> = layouts.iter().copied().filter(can_host).collect();
    match hosts.is_empty() {
        true => Err(bad_input(format!(
            "no layout of this sweep can host `{fault}`, which needs {}",
            fault.needs()
        ))),
        false => Ok(hosts),
    }
}

/// Every part of a layout has been run too, so the smallest failure is already known.
fn shrink(template: &Template, Finished { result, out, .. }: &Finished) -> Result<()> {
    let failures =
        result.pairs.iter().filter(|pair| pair.verdict == Verdict::Diverged).filter_map(|pair| {
            Some((
                pair.candidate.layout.as_ref()?.parse::<Layout>().ok()?,
                pair.candidate.precision?,
            ))
        });
    let Some((layout, precision)) = failures.min_by_key(|(layout, _)| size(*layout)) else {
        return Ok(());
    };
    let text = format!(
        "# The smallest layout that still fails is {layout}.\n{}",
        template.text(&[layout], &[precision])
    );
    out.write("shrunk.toml", &text)?;
    let args = &template.args.args;
    let cut = args.plan.steps.map_or_else(String::new, |steps| format!(" --steps {steps}"));
    let path = console::shell_line([args.out.join("shrunk.toml").to_string_lossy()]);
    let text = format!("\n{text}\n# Repeat it with: parity run {path}{cut}");
    if template.args.args.json {
        console::tell(&text)
    } else {
        console::print(&console::printable(&(text + "\n")))?
    }
    Ok(())
}
