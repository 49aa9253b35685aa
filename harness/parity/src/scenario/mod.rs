//! A scenario, as data. Nothing here opens the files that it names.
//!
//! `syntax` reads the text as the tables of `file`. `sections`, `pairs` and `arm` then check what
//! spans several keys, and fill in the defaults.

mod arm;
mod file;
mod location;
mod pairs;
mod reader;
mod search;
mod sections;
mod shapes;
mod suite;
mod syntax;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parity_schema::recipe::Recipe;
use parity_schema::settings::Training;

pub(crate) use self::arm::{Arm, Kind, spell_name};
pub use self::location::Location;
use self::location::Source;
pub(crate) use self::pairs::Pair;
use self::reader::Reader;
pub(crate) use self::search::Unsearched;
pub(crate) use self::sections::{
    Controls, Data, DataSource, Model, ModelSource, Outputs, Train, Trainer,
};
pub use self::suite::{DEFAULT_SCENARIO, Suite, load};
pub use self::syntax::scenario_schema;
use crate::{Error, Result};

/// Room for 10,000 pairs, and small enough to parse at once.
const MAX_SCENARIO_BYTES: u64 = 1 << 20;

/// One scenario file: a model, its data, its training, and the pairs to compare.
pub struct Scenario {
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
    /// The first pair with an arm whose trainer has a `seed_command`.
    seeding_pair: Option<usize>,
}

impl Scenario {
    /// Reads a file, however it was saved.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&Self::read_text(path)?, path)
    }

    pub(crate) fn read_text(path: &Path) -> Result<String> {
        Ok(parity_spec::read_text(path, MAX_SCENARIO_BYTES)?)
    }

    /// Reads `text` as if it were the file at `path`, which names it and anchors its paths.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(Error::bad_input)?;
        let folder = absolute.parent().map(Path::to_owned).unwrap_or_default();
        let source = Source::new(text, path);
        let file = syntax::parse(&source)?;
        let reader = Reader { source: &source, folder: &folder };

        let model = file.model.map(|table| reader.model(table)).transpose()?;
        let data = file.data.map(|table| reader.data(table)).transpose()?;
        let train = file.train.map(|table| reader.train(table.0)).transpose()?;
        let mut trainers = BTreeMap::new();
        for (name, table) in file.trainer.unwrap_or_default() {
            trainers.insert(name, reader.trainer(table.0)?);
        }
        let pairs = reader.pairs(&file.pair.unwrap_or_default(), &trainers)?;
        let mut scenario = Self {
            name: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
            path: path.to_owned(),
            folder,
            needs_gpu: file.needs.is_some_and(|needs| !needs.items().is_empty()),
            model,
            data,
            train,
            trainers,
            pairs,
            seeding_pair: None,
        };
        let has_seeding_arm = |pair: &Pair| pair.arms().any(|arm| scenario.seeds(arm));
        scenario.seeding_pair = scenario.pairs.iter().position(has_seeding_arm);
        Ok(scenario)
    }

    /// The contract's settings, if the scenario gives all that have no default.
    pub(crate) fn training(&self) -> Option<Training> {
        self.train.as_ref()?.training(self.data.as_ref()?)
    }

    pub(crate) fn recipe(&self) -> Recipe {
        let mut recipe = self.train.as_ref().map(|train| train.recipe).unwrap_or_default();
        recipe.document_end = self.data.as_ref().and_then(|data| data.document_end);
        recipe
    }

    pub(crate) fn is_exact(&self) -> bool {
        self.train.as_ref().is_some_and(|train| train.is_exact)
    }

    /// The steps to run, where `cut` may end them early. `None` leaves that to logs and trainers.
    pub(crate) fn steps(&self, cut: Option<usize>) -> Option<usize> {
        self.train.iter().map(Train::steps).chain(cut).min()
    }

    /// Moves each resume that a run of `steps` would cut off to before its last step. Returns
    /// whether there was one.
    pub(crate) fn resume_within(&mut self, steps: usize) -> bool {
        let cut_off = steps..self.steps(None).unwrap_or(0);
        let mut has_moved = false;
        for arm in self.pairs.iter_mut().flat_map(Pair::arms_mut) {
            if let Some(resume) = &mut arm.resume
                && steps > 1
                && cut_off.contains(&resume.step)
            {
                resume.step = steps - 1;
                has_moved = true;
            }
        }
        has_moved
    }

    pub(crate) fn arms(&self) -> impl Iterator<Item = &Arm> {
        self.pairs.iter().flat_map(Pair::arms)
    }

    /// The arms that the built-in engine trains, in every pair.
    pub(crate) fn engine_arms(&self) -> impl Iterator<Item = &Arm> {
        self.arms().filter(|arm| arm.is_built_in())
    }

    /// An arm whose trainer's `seed_command` writes the seed checkpoint.
    pub(crate) fn seeding_arm(&self) -> Option<&Arm> {
        self.pairs[self.seeding_pair?].arms().find(|arm| self.seeds(arm))
    }

    fn seeds(&self, arm: &Arm) -> bool {
        self.trainer_of(arm).is_some_and(|trainer| trainer.seed_command.is_some())
    }

    pub(crate) fn trainer_of(&self, arm: &Arm) -> Option<&Trainer> {
        match &arm.kind {
            Kind::Trainer { name, .. } => self.trainers.get(name),
            Kind::BuiltIn { .. } | Kind::Recorded { .. } => None,
        }
    }
}
