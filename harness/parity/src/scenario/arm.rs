//! One way of training: a layout string, or a table of one of three kinds.

use std::collections::BTreeMap;

use parity_engine::Fault;
use parity_import::logs::LogOptions;
use parity_import::recorded::Files;
use parity_schema::arm::{Declared, Precision, Resume, Strategy, Zero};
use parity_schema::layout::Layout;

use super::file::{ArmEntry, ArmTable};
use super::reader::{Reader, key};
use super::shapes::{Located, Table, TextOrTable};
use super::values::{Name, Stage, Text};
use super::{Location, Trainer};
use crate::{Result, shell};

#[derive(Clone, PartialEq)]
pub(crate) enum Kind {
    BuiltIn { fault: Option<Fault> },
    Recorded { files: Files },
    Trainer { name: String, args: Vec<String>, env: BTreeMap<String, String>, rev: Option<String> },
}

#[derive(Clone)]
pub(crate) struct Arm {
    pub(crate) kind: Kind,
    pub(crate) strategy: Strategy,
    pub(crate) zero: Zero,
    pub(crate) resume: Option<Resume>,
    /// Whether the scenario gives its layout, which is otherwise taken for `single`.
    pub(crate) states_layout: bool,
    /// Whether it is a script that is attached to, of which only what is stated is known.
    pub(crate) is_attached: bool,
    pub(crate) states_precision: bool,
    /// The layout or the file, with the options that are not default. Goldens are found by it.
    pub(crate) name: String,
    pub(crate) location: Location,
}

impl Arm {
    pub(crate) fn is_built_in(&self) -> bool {
        matches!(self.kind, Kind::BuiltIn { .. })
    }

    pub(crate) fn trains_like(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.strategy == other.strategy
            && self.zero == other.zero
            && self.resume == other.resume
            && self.declared() == other.declared()
    }

    /// `None` for a recorded arm that names no layout.
    pub(crate) fn declared(&self) -> Option<Declared> {
        let states_precision = match self.kind {
            Kind::Recorded { .. } if !self.states_layout => return None,
            Kind::Recorded { .. } => self.states_precision,
            Kind::Trainer { .. } => self.states_precision || !self.is_attached,
            Kind::BuiltIn { .. } => true,
        };
        Some(Declared { strategy: self.strategy, resume: self.resume, states_precision })
    }

    /// The strategy before a resume, if there is one, and the arm's own.
    pub(crate) fn strategies(&self) -> impl Iterator<Item = Strategy> {
        self.resume.map(|resume| resume.strategy(self.strategy)).into_iter().chain([self.strategy])
    }

    /// The stage of ZeRO under one of its [`Self::strategies`].
    pub(crate) fn zero_under(&self, strategy: Strategy) -> Zero {
        if strategy.layout == self.strategy.layout { self.zero } else { Zero::Off }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.strategies().map(|strategy| strategy.layout.ranks()).max().unwrap_or(1)
    }

    /// The same arm in another precision, with that precision's own reductions.
    pub(crate) fn in_precision(&self, precision: Precision) -> Self {
        let mut arm = self.clone();
        if precision != self.strategy.precision {
            arm.strategy.precision = precision;
            arm.strategy.reduce_precision =
                Strategy::new(Layout::SINGLE, precision).reduce_precision;
        }
        arm
    }
}

/// What an arm takes from its pair and its scenario.
#[derive(Clone, Copy)]
pub(super) struct Inherited<'a> {
    pub(super) precision: Option<Precision>,
    pub(super) trainer: Option<&'a Located<Text>>,
    pub(super) trainers: &'a BTreeMap<String, Trainer>,
}

impl Inherited<'_> {
    pub(super) fn shared_precision(self) -> Precision {
        self.precision.unwrap_or(Precision::Fp32)
    }
}

impl Reader<'_> {
    /// `key` is what the arm stands under.
    pub(super) fn arm(
        &self,
        key: &str,
        entry: &Located<&ArmEntry>,
        pair: Inherited,
    ) -> Result<Arm> {
        let location = self.source.locate(entry.offset);
        let table = match entry.value {
            TextOrTable::Table(table) => &**table,
            TextOrTable::Text(Text(layout)) => {
                let refuse = |problem| location.refuse(format!("`{key}`: {problem}"));
                let layout = layout.parse().map_err(refuse)?;
                &ArmTable { layout: Some(Name(layout)), ..ArmTable::default() }
            }
        };
        let kind = self.kind(table, pair)?;
        if matches!(kind, Kind::BuiltIn { .. }) && table.layout.is_none() {
            return Err(location.refuse(format!("`{key}` needs the key `layout`; add it")));
        }
        let resume = table.resume.as_ref();
        let resume = resume.map(|Table(it)| Resume { step: it.step.size(), layout: it.layout.0 });
        let strategy = strategy(table, pair.shared_precision());
        let zero = self.zero(table, strategy.layout)?;
        let states_layout = table.layout.is_some();
        let states_precision = pair.precision.is_some() || table.precision.is_some();
        let is_attached =
            matches!(&kind, Kind::Trainer { name, .. } if pair.trainers[name].attach.is_some());
        let name = String::new();
        let mut arm = Arm {
            kind,
            strategy,
            zero,
            resume,
            states_layout,
            is_attached,
            states_precision,
            name,
            location,
        };
        arm.name = self.name(&arm, pair.shared_precision());
        Ok(arm)
    }

    fn zero(&self, table: &ArmTable, layout: Layout) -> Result<Zero> {
        let Some(Located { value: Stage(zero), offset }) = table.zero else { return Ok(Zero::Off) };
        if !zero.is_off() && layout.ddp == 1 {
            let problem =
                format!("`zero` shards over ddp ranks, and `{layout}` has none; add `ddp2` to it");
            return Err(self.source.refuse(offset, problem));
        }
        Ok(zero)
    }

    fn kind(&self, table: &ArmTable, pair: Inherited) -> Result<Kind> {
        let file_keys = [
            key("metric", &table.metric),
            key("pattern", &table.pattern),
            key("gradients", &table.gradients),
            key("trace", &table.trace),
        ];
        let fault_key = key("fault", &table.fault);
        let command_keys =
            [key("args", &table.args), key("env", &table.env), key("rev", &table.rev)];

        if table.log.is_some() || table.record.is_some() {
            let what = "a recorded arm";
            self.forbid(&[fault_key, key("trainer", &table.trainer)], what)?;
            self.forbid(&command_keys, what)?;
            return Ok(Kind::Recorded { files: self.files(table) });
        }
        if let Some(Located { value: Text(name), offset }) = table.trainer.as_ref().or(pair.trainer)
        {
            let what = "a trainer's arm";
            self.forbid(&file_keys, what)?;
            self.forbid(&[fault_key], what)?;
            if !pair.trainers.contains_key(name) {
                let problem = format!("there is no [trainer.{name}] in this scenario; add it");
                return Err(self.source.refuse(*offset, problem));
            }
            let args = table.args.iter().flat_map(|args| &args.value);
            let args = args.map(|word| word.0.clone()).collect();
            let env = self.variables(table.env.as_ref().map(|env| &env.value))?;
            return Ok(Kind::Trainer { name: name.clone(), args, env, rev: string(&table.rev) });
        }
        self.forbid(&file_keys, "an arm without a `log` or a `record`")?;
        self.forbid(&command_keys, "an arm without a `trainer`")?;
        Ok(Kind::BuiltIn { fault: table.fault.as_ref().map(|fault| fault.value.0) })
    }

    fn files(&self, table: &ArmTable) -> Files {
        let path = |text: &Option<Located<Text>>| text.as_ref().map(|text| self.path(&text.value));
        Files {
            folder: path(&table.record),
            log: path(&table.log),
            options: LogOptions { metric: string(&table.metric), pattern: string(&table.pattern) },
            gradients: path(&table.gradients),
            trace: path(&table.trace),
        }
    }

    /// `shared` is the pair's precision, which the name leaves out.
    fn name(&self, arm: &Arm, shared: Precision) -> String {
        let Strategy { layout, precision, .. } = arm.strategy;
        let mut options = arm.strategy.changed_options();
        if !arm.zero.is_off() {
            options.push(("zero", u8::from(arm.zero).to_string()));
        }
        if precision != shared {
            options.push(("precision", precision.to_string()));
        }
        options.extend(arm.resume.map(|it| ("resume", format!("{}@{}", it.layout, it.step))));
        let head = match &arm.kind {
            Kind::BuiltIn { fault } => {
                options.extend(fault.map(|fault| ("fault", fault.to_string())));
                layout.to_string()
            }
            Kind::Recorded { files } => {
                options.extend(files.options.metric.clone().map(|metric| ("metric", metric)));
                let path = files.log.clone().or(files.folder.clone()).unwrap_or_default();
                path.strip_prefix(self.folder).unwrap_or(&path).display().to_string()
            }
            Kind::Trainer { name, args, env, rev } => {
                if !args.is_empty() {
                    options.push(("args", spell_args(args)));
                }
                if !env.is_empty() {
                    let assignments: Vec<String> =
                        env.iter().map(|(name, value)| format!("{name}={value}")).collect();
                    options.push(("env", spell_args(&assignments)));
                }
                options.extend(rev.clone().map(|rev| ("rev", rev)));
                if arm.is_attached && !arm.states_layout {
                    name.clone()
                } else {
                    format!("{name}:{layout}")
                }
            }
        };
        spell_name(head, &options)
    }
}

/// As in `fsdp2[recompute=true]`.
pub(crate) fn spell_name(head: String, options: &[(&str, String)]) -> String {
    let spell = |(key, value): &(&str, String)| format!("{key}={}", value.trim_matches('"'));
    let options: Vec<String> = options.iter().map(spell).collect();
    if options.is_empty() { head } else { format!("{head}[{}]", options.join(", ")) }
}

/// Always in single quotes, whatever shlex would choose: stored goldens are found by this spelling.
fn spell_args(args: &[String]) -> String {
    let spell = |word: &String| {
        if shell::is_plain(word) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    args.iter().map(spell).collect::<Vec<_>>().join(" ")
}

fn string(text: &Option<Located<Text>>) -> Option<String> {
    text.as_ref().map(|text| text.value.0.clone())
}

fn strategy(table: &ArmTable, shared: Precision) -> Strategy {
    let layout = table.layout.as_ref().map_or(Layout::SINGLE, |name| name.0);
    let precision = table.precision.as_ref().map_or(shared, |name| name.0);
    let default = Strategy::new(layout, precision);
    Strategy {
        layout,
        precision,
        reduce_precision: table
            .reduce_precision
            .as_ref()
            .map_or(default.reduce_precision, |it| it.0),
        reshard_after_forward: table.reshard_after_forward.unwrap_or(default.reshard_after_forward),
        microbatches: table.microbatches.as_ref().map_or(default.microbatches, |it| it.size()),
        sequence_parallel: table.sequence_parallel.unwrap_or(default.sequence_parallel),
        loss_parallel: table.loss_parallel.unwrap_or(default.loss_parallel),
        recompute: table.recompute.unwrap_or(default.recompute),
        schedule: table.schedule.as_ref().map_or(default.schedule, |name| name.0),
    }
}
