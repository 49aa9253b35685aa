//! A scenario file, as data. Nothing here opens the files that it names.

mod arm;
mod discover;
mod fields;
mod pairs;
mod sections;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parity_schema::result::Check;
use parity_schema::settings::Training;

pub(crate) use self::arm::{Arm, Kind};
pub(crate) use self::discover::load_all;
use self::fields::Document;
pub(crate) use self::fields::Place;
use crate::exit::{Result, bad_input};

const MAX_SCENARIO_BYTES: u64 = 1 << 20;
const KEYS: [&str; 6] = ["model", "data", "train", "trainer", "pair", "needs"];

pub(crate) struct Scenario {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    /// Absolute. The file's paths start from here.
    pub(crate) folder: PathBuf,
    pub(crate) needs_gpu: bool,
    pub(crate) model: Option<Model>,
    pub(crate) data: Option<Data>,
    pub(crate) train: Option<Train>,
    pub(crate) trainers: BTreeMap<String, Trainer>,
    pub(crate) pairs: Vec<Pair>,
}

pub(crate) struct Model {
    pub(crate) source: ModelSource,
    pub(crate) seed: u64,
    pub(crate) place: Place,
}

pub(crate) enum ModelSource {
    Preset(String),
    Config(PathBuf),
    Checkpoint(PathBuf),
}

pub(crate) struct Data {
    pub(crate) source: DataSource,
    pub(crate) seq_len: usize,
    pub(crate) global_batch: usize,
    pub(crate) ignore_id: Option<i64>,
    /// For a model whose config is not at hand.
    pub(crate) vocab: Option<usize>,
    pub(crate) place: Place,
}

pub(crate) enum DataSource {
    Stream { seed: u64 },
    Tokens(PathBuf),
    Text(PathBuf),
}

pub(crate) struct Train {
    /// Without the data's sizes, and with a NaN rate if none was given.
    pub(crate) settings: Training,
    pub(crate) is_exact: bool,
}

/// A command's template. Its strings hold placeholders.
#[derive(Debug)]
pub(crate) struct Trainer {
    pub(crate) command: Vec<String>,
    pub(crate) seed_command: Option<Vec<String>>,
    /// Commands that must succeed, or its pairs are skipped.
    pub(crate) needs: Vec<Vec<String>>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) cwd: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) platform: Option<String>,
    /// The keys of a recorded arm.
    pub(crate) files: BTreeMap<&'static str, String>,
    pub(crate) place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Expect {
    Auto,
    Bitwise,
    Noise,
    Tolerance { atol: f64, rtol: f64 },
    Diverge(Option<Check>),
}

/// One baseline, one candidate and one precision.
#[derive(Debug)]
pub(crate) struct Pair {
    pub(crate) name: String,
    /// `None` holds the candidate to its golden alone.
    pub(crate) baseline: Option<Arm>,
    pub(crate) candidate: Arm,
    pub(crate) expect: Expect,
    pub(crate) require: Vec<Check>,
    /// Honest variants of the baseline.
    pub(crate) noise: Vec<Arm>,
}

impl Pair {
    pub(crate) fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.baseline.iter().chain([&self.candidate]).chain(&self.noise)
    }
}

impl Scenario {
    pub(crate) fn read_text(path: &Path) -> Result<String> {
        parity_spec::read_text(path, MAX_SCENARIO_BYTES).map_err(bad_input)
    }

    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(bad_input)?;
        let folder = absolute.parent().map(Path::to_owned).unwrap_or_default();
        let document = Document::parse(text, path)?;
        let root = document.root().table(&KEYS)?;
        let mut needs_gpu = false;
        for need in root.get("needs").iter().flat_map(|needs| needs.one_or_many()) {
            needs_gpu = need.one_of(&["gpu"])? == "gpu";
        }
        let mut scenario = Self {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            path: path.to_owned(),
            needs_gpu,
            model: root.optional("model", |item| sections::model(item, &folder))?,
            data: root.optional("data", |item| sections::data(item, &folder))?,
            train: root.optional("train", sections::train)?,
            trainers: root.optional("trainer", sections::trainers)?.unwrap_or_default(),
            pairs: Vec::new(),
            folder,
        };
        scenario.pairs =
            root.optional("pair", |item| pairs::read(item, &scenario))?.unwrap_or_default();
        Ok(scenario)
    }

    /// The contract's settings, if the scenario gives all that have no default.
    pub(crate) fn training(&self) -> Option<Training> {
        let (&Data { seq_len, global_batch, ignore_id, .. }, train) =
            (self.data.as_ref()?, self.train.as_ref()?);
        let training = Training { seq_len, global_batch, ignore_id, ..train.settings.clone() };
        Some(training).filter(|training| !training.lr.is_nan())
    }

    /// The steps to run, where `--steps` may cut them short.
    pub(crate) fn steps(&self, cut: Option<usize>) -> Option<usize> {
        self.train.iter().map(|train| train.settings.steps).chain(cut).min()
    }

    /// Moves each resume that a run of `steps` would cut off to before its last step. Returns
    /// whether there was one.
    pub(crate) fn resume_within(&mut self, steps: usize) -> bool {
        let (whole, mut moved) = (self.steps(None).unwrap_or(0), false);
        for Pair { baseline, candidate, noise, .. } in &mut self.pairs {
            let resumes = baseline
                .iter_mut()
                .chain([candidate])
                .chain(noise)
                .filter_map(|arm| arm.resume.as_mut());
            for resume in
                resumes.filter(|resume| steps > 1 && (steps..whole).contains(&resume.step))
            {
                (resume.step, moved) = (steps - 1, true);
            }
        }
        moved
    }

    pub(crate) fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.pairs.iter().flat_map(Pair::arms)
    }

    /// The trainer whose `seed_command` writes the seed checkpoint.
    pub(crate) fn seeder(&self) -> Option<&Trainer> {
        self.arms()
            .filter_map(|arm| self.trainer_of(arm))
            .find(|trainer| trainer.seed_command.is_some())
    }

    pub(crate) fn trainer_of(&self, arm: &Arm) -> Option<&Trainer> {
        match &arm.kind {
            Kind::Trainer { name, .. } => self.trainers.get(name),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_schema_lists_the_keys_that_are_read() {
        let schema: serde_json::Value = serde_json::from_str(crate::commands::SCHEMA).unwrap();
        let arm_keys = [&arm::OPTION_KEYS[..], &arm::FILE_KEYS, &arm::KIND_KEYS].concat();
        let trainer_keys = [&sections::TRAINER_KEYS[..], &arm::FILE_KEYS].concat();
        for (pointer, keys) in [
            ("", &KEYS[..]),
            ("/properties/model", &sections::MODEL_KEYS),
            ("/properties/data", &sections::DATA_KEYS),
            ("/properties/train", &sections::TRAIN_KEYS),
            ("/properties/trainer/additionalProperties", &trainer_keys),
            ("/properties/pair/items", &pairs::KEYS),
            ("/definitions/arm/oneOf/1", &arm_keys),
        ] {
            let listed = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap();
            assert_eq!(listed.keys().collect::<Vec<_>>(), keys, "{pointer}");
        }
    }
}
