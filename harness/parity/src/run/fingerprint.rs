//! What lets a resumed run tell that a stored pair is still the pair to run.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use parity_spec::digest;
use serde_json::{Value, json};

use super::pair::PairRun;
use crate::listing::sorted_entries;
use crate::scenario::{Data, DataSource, Train};

/// Deep enough for a folder of goldens, and for a record folder with its stored pairs.
const STAMP_DEPTH: usize = 3;

impl PairRun<'_> {
    /// Changes with the pair, its settings and inputs, the files that it names and this program.
    pub(super) fn fingerprint(&self) -> String {
        let options = self.session.options;
        let mut files: Vec<PathBuf> = std::env::current_exe().into_iter().collect();
        files.extend(options.worker.clone());
        files.extend(options.golden.clone());
        let mut arms = Vec::new();
        for arm in self.pair.arms() {
            let origin = self.runner(arm).origin();
            arms.push(json!([arm.name, arm.strategy, arm.resume, origin.settings]));
            files.extend(origin.files);
        }
        let seed = self.scenario.inputs().and_then(|inputs| inputs.seed.as_ref());
        // A scenario of trainers may have too few settings for its inputs to show these.
        let scenario = &self.scenario.scenario;
        let data = scenario.data.as_ref().map(|data| describe_data(data, &mut files));
        let all = json!({
            "steps": self.scenario.steps,
            "train": scenario.train.as_ref().map(Train::to_json),
            "data": data,
            "command": self.rerun_command(),
            "has_baseline": self.pair.baseline.is_some(),
            "arms": arms,
            "expect": self.pair.expect,
            "require": self.pair.require,
            "scenario": self.scenario.info(),
            "config": seed.map(|seed| &seed.config_digest),
            "platform": self.session.machine.hardware.platform(),
            "files": files.iter().map(|path| stamp(path, STAMP_DEPTH)).collect::<Vec<_>>(),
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

/// The size and the time of a file, or of a folder and its files.
fn stamp(path: &Path, depth: usize) -> Value {
    let Ok(metadata) = path.metadata() else { return Value::Null };
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let inside = if depth > 0 { sorted_entries(path) } else { Vec::new() };
    let inside: Vec<Value> = inside.iter().map(|path| stamp(path, depth - 1)).collect();
    json!([metadata.len(), modified, inside])
}
