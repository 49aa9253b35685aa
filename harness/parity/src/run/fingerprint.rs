//! What lets a resumed run tell that a stored pair is still the pair to run.

use std::path::PathBuf;

use parity_spec::digest;
use serde_json::{Value, json};

use super::pair::PairRun;
use crate::scenario::{Data, DataSource, Train};

impl PairRun<'_> {
    /// Changes with the pair, its settings and inputs, the files that it names and this program.
    /// It must be taken before any pair runs.
    pub(super) fn take_fingerprint(&self) -> String {
        let options = self.session.options;
        let mut files: Vec<PathBuf> = std::env::current_exe().into_iter().collect();
        files.extend(options.worker.clone());
        files.extend(options.golden.clone());
        let mut arms = Vec::new();
        for arm in self.pair.arms().chain(self.scenario.scenario.seeding_arm()) {
            let origin = self.runner(arm).origin();
            arms.push(json!([
                arm.name,
                arm.strategy,
                arm.resume,
                arm.states_layout,
                origin.settings
            ]));
            files.extend(origin.files);
        }
        let seed = self.scenario.inputs().and_then(|inputs| inputs.seed.as_ref());
        // A scenario of trainers may have too few settings for its inputs to show these.
        let scenario = &self.scenario.scenario;
        files.extend(scenario.model.as_ref().and_then(|model| model.source.path()));
        let data = scenario.data.as_ref().map(|data| describe_data(data, &mut files));
        let all = json!({
            "steps": self.scenario.steps,
            "train": scenario.train.as_ref().map(Train::to_json),
            "recipe": scenario.recipe(),
            "data": data,
            "command": self.rerun_command(),
            "has_baseline": self.pair.baseline.is_some(),
            "arms": arms,
            "expect": self.pair.expect,
            "require": self.pair.require,
            "scenario": self.scenario.info(),
            "config": seed.map(|seed| &seed.config_digest),
            "platform": self.session.machine.hardware.platform(),
            "cublas": self.scenario.kernels.cublas,
            "records": options.records,
            "files": Vec::from_iter(files.iter().map(|path| self.session.sources.digest(path))),
        });
        digest::hex(digest::of_text(&all.to_string()))
    }
}

/// Adds its file, if it has one, to `files`.
fn describe_data(data: &Data, files: &mut Vec<PathBuf>) -> Value {
    let source = match &data.source {
        DataSource::Stream { seed } => json!(seed),
        DataSource::Tokens(path) | DataSource::Text(path) => {
            files.push(path.clone());
            json!(path.to_string_lossy())
        }
    };
    json!([source, data.seq_len, data.global_batch, data.ignore_id, data.vocab])
}
