//! One way of training: a layout string, or a table of one of three kinds.

use parity_engine::Fault;
use parity_judge::Declared;
use parity_judge::logs::LogOptions;
use parity_judge::recorded::Files;
use parity_schema::arm::{Precision, Resume, Strategy};
use parity_schema::layout::Layout;

use super::fields::{Fields, Item};
use super::sections::{MAX_BATCH, MAX_STEPS};
use super::{Place, Scenario};
use crate::console::shell_line;
use crate::exit::Result;

pub(super) const OPTION_KEYS: [&str; 10] = [
    "layout",
    "precision",
    "reduce_precision",
    "reshard_after_forward",
    "microbatches",
    "sequence_parallel",
    "loss_parallel",
    "recompute",
    "schedule",
    "resume",
];
pub(super) const FILE_KEYS: [&str; 6] =
    ["log", "record", "metric", "pattern", "gradients", "trace"];
pub(super) const KIND_KEYS: [&str; 4] = ["fault", "trainer", "args", "rev"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    BuiltIn { fault: Option<Fault> },
    Recorded { files: Files, states_layout: bool, states_precision: bool },
    Trainer { name: String, args: Vec<String>, rev: Option<String> },
}

#[derive(Clone, Debug)]
pub(crate) struct Arm {
    pub(crate) kind: Kind,
    pub(crate) strategy: Strategy,
    pub(crate) resume: Option<Resume>,
    /// The layout or the file, with the options that are not default.
    pub(crate) name: String,
    pub(crate) place: Place,
}

/// What an arm takes from its pair.
#[derive(Clone, Copy)]
pub(super) struct Inherited<'a> {
    pub(super) precision: Option<Precision>,
    pub(super) trainer: Option<Item<'a>>,
}

impl Arm {
    pub(super) fn read(item: Item, pair: Inherited, scenario: &Scenario) -> Result<Self> {
        let shared = pair.precision.unwrap_or(Precision::Fp32);
        let trainer =
            |name: Item, args, rev| match name.text()? {
                known if scenario.trainers.contains_key(known) => {
                    Ok(Kind::Trainer { name: known.into(), args, rev })
                }
                unknown => Err(name
                    .refuse(format!("there is no [trainer.{unknown}] in this scenario; add it"))),
            };
        let (kind, strategy, resume) = if item.is_table() {
            let fields = item.table(&[&OPTION_KEYS[..], &FILE_KEYS, &KIND_KEYS].concat())?;
            let kind = if fields.get("log").or(fields.get("record")).is_some() {
                fields.forbid(&KIND_KEYS, "a recorded arm")?;
                Kind::Recorded {
                    files: files(&fields, scenario)?,
                    states_layout: fields.get("layout").is_some(),
                    states_precision: pair.precision.is_some() || fields.get("precision").is_some(),
                }
            } else if let Some(name) = fields.get("trainer").or(pair.trainer) {
                fields.forbid(&[&FILE_KEYS[..], &["fault"]].concat(), "a trainer's arm")?;
                let args = fields.optional("args", Item::strings)?.unwrap_or_default();
                trainer(name, args, fields.optional("rev", Item::string)?)?
            } else {
                fields.forbid(&FILE_KEYS, "an arm without a `log` or a `record`")?;
                fields.forbid(&["args", "rev"], "an arm without a `trainer`")?;
                fields.need("layout")?;
                Kind::BuiltIn { fault: fields.optional("fault", Item::parsed)? }
            };
            (kind, strategy(&fields, shared)?, fields.optional("resume", resume)?)
        } else {
            item.text().map_err(|_| item.must_be("a layout such as \"fsdp2\", or a table"))?;
            let kind = pair.trainer.map(|name| trainer(name, Vec::new(), None)).transpose()?;
            (
                kind.unwrap_or(Kind::BuiltIn { fault: None }),
                Strategy::new(item.parsed()?, shared),
                None,
            )
        };
        let mut arm = Self { kind, strategy, resume, name: String::new(), place: item.place() };
        arm.name = arm.spell(shared, scenario);
        Ok(arm)
    }

    fn spell(&self, shared: Precision, scenario: &Scenario) -> String {
        let Strategy { layout, precision, .. } = self.strategy;
        let mut options = self.strategy.changed_options();
        options.extend((precision != shared).then(|| ("precision", precision.to_string())));
        options.extend(self.resume.map(|it| ("resume", format!("{}@{}", it.layout, it.step))));
        let head = match &self.kind {
            Kind::BuiltIn { fault } => {
                options.extend(fault.map(|fault| ("fault", fault.to_string())));
                layout.to_string()
            }
            Kind::Recorded { files, .. } => {
                options.extend(files.options.metric.clone().map(|metric| ("metric", metric)));
                let path = files.log.clone().or(files.folder.clone()).unwrap_or_default();
                path.strip_prefix(&scenario.folder).unwrap_or(&path).display().to_string()
            }
            Kind::Trainer { name, args, rev } => {
                options.extend((!args.is_empty()).then(|| ("args", shell_line(args))));
                options.extend(rev.clone().map(|rev| ("rev", rev)));
                format!("{name}:{layout}")
            }
        };
        let options: Vec<_> =
            options.iter().map(|(key, it)| format!("{key}={}", it.trim_matches('"'))).collect();
        if options.is_empty() { head } else { format!("{head}[{}]", options.join(", ")) }
    }

    pub(crate) fn trains_like(&self, other: &Self) -> bool {
        (&self.kind, self.strategy, self.resume) == (&other.kind, other.strategy, other.resume)
    }

    pub(crate) fn is_built_in(&self) -> bool {
        matches!(self.kind, Kind::BuiltIn { .. })
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        match self.kind {
            Kind::BuiltIn { fault } => fault,
            _ => None,
        }
    }

    /// `None` for a recorded arm that names no layout.
    pub(crate) fn declared(&self) -> Option<Declared> {
        let (states_layout, states_precision) = match self.kind {
            Kind::Recorded { states_layout, states_precision, .. } => {
                (states_layout, states_precision)
            }
            _ => (true, true),
        };
        states_layout.then_some(Declared {
            strategy: self.strategy,
            resume: self.resume,
            states_precision,
        })
    }

    /// The strategy before a resume, if there is one, and the arm's own.
    pub(crate) fn strategies(&self) -> impl Iterator<Item = Strategy> {
        self.resume.map(|resume| resume.strategy(self.strategy)).into_iter().chain([self.strategy])
    }

    pub(crate) fn ranks(&self) -> usize {
        self.strategies().map(|strategy| strategy.layout.ranks()).max().unwrap_or(1)
    }

    /// The same arm in another precision.
    pub(crate) fn in_precision(&self, precision: Precision) -> Self {
        let reduce_precision = Strategy::new(Layout::SINGLE, precision).reduce_precision;
        match precision == self.strategy.precision {
            true => self.clone(),
            false => Self {
                strategy: Strategy { precision, reduce_precision, ..self.strategy },
                ..self.clone()
            },
        }
    }
}

fn strategy(fields: &Fields, shared: Precision) -> Result<Strategy> {
    let layout = fields.optional("layout", Item::parsed)?.unwrap_or(Layout::SINGLE);
    let mut strategy =
        Strategy::new(layout, fields.optional("precision", Item::parsed)?.unwrap_or(shared));
    fields.update("reduce_precision", &mut strategy.reduce_precision, Item::parsed)?;
    fields.update("reshard_after_forward", &mut strategy.reshard_after_forward, Item::flag)?;
    fields.update("microbatches", &mut strategy.microbatches, |it| it.count(MAX_BATCH))?;
    fields.update("sequence_parallel", &mut strategy.sequence_parallel, Item::flag)?;
    fields.update("loss_parallel", &mut strategy.loss_parallel, Item::flag)?;
    fields.update("recompute", &mut strategy.recompute, Item::flag)?;
    fields.update("schedule", &mut strategy.schedule, Item::parsed)?;
    Ok(strategy)
}

fn resume(item: Item) -> Result<Resume> {
    let fields = item.table(&["step", "layout"])?;
    Ok(Resume {
        step: fields.need("step")?.count(MAX_STEPS)?,
        layout: fields.need("layout")?.parsed()?,
    })
}

fn files(fields: &Fields, scenario: &Scenario) -> Result<Files> {
    let path = |key| fields.optional(key, |item| item.path(&scenario.folder));
    let text = |key| fields.optional(key, Item::string);
    Ok(Files {
        folder: path("record")?,
        log: path("log")?,
        options: LogOptions { metric: text("metric")?, pattern: text("pattern")? },
        gradients: path("gradients")?,
        trace: path("trace")?,
    })
}
