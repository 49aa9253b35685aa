//! What lets `--resume` tell that a stored pair is still the pair to run.

use std::fmt::Write;
use std::path::Path;

use parity_spec::digest;

use super::Judge;
use crate::plan::{Planned, Study};
use crate::scenario::Kind;

impl Judge<'_> {
    /// Changes with the pair, its settings and inputs, the files that it names and this binary.
    pub(in crate::run) fn fingerprint(&self, study: &Study, planned: &Planned) -> String {
        let (pair, mut text) = (study.pair(planned), self.rerun_command(study, ""));
        let _ =
            write!(text, "{pair:?} {:?} {:?}", study.info(), self.arms.machine.hardware.platform());
        let mut files: Vec<_> =
            std::env::current_exe().into_iter().chain(self.args.golden.clone()).collect();
        text.extend(study.prepared().and_then(|it| Some(it.seed.as_ref()?.config_digest.clone())));
        for arm in pair.arms() {
            if let Kind::Recorded { files: named, .. } = &arm.kind {
                files.extend(
                    [&named.folder, &named.log, &named.gradients, &named.trace]
                        .into_iter()
                        .flatten()
                        .cloned(),
                );
            }
            if let Some(trainer) = study.scenario.trainer_of(arm) {
                let git = |args| crate::provenance::git(&study.scenario.folder, args);
                let _ = write!(
                    text,
                    "{trainer:?} {:?} {:?}",
                    git(&["rev-parse", "HEAD"]),
                    git(&["diff", "HEAD"])
                );
                files.extend(
                    trainer
                        .command
                        .iter()
                        .map(|word| study.scenario.folder.join(word))
                        .filter(|it| it.is_file()),
                );
            }
        }
        files.iter().for_each(|path| stamp(path, 3, &mut text));
        digest::hex(digest::of_text(&text))
    }
}

/// Adds the size and the time of a file, or of a folder's files.
fn stamp(path: &Path, depth: usize, text: &mut String) {
    let _ = write!(text, "{:?}", path.metadata().map(|it| (it.len(), it.modified().ok())).ok());
    let mut inside: Vec<_> =
        path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    inside.sort();
    inside.iter().filter(|_| depth > 0).for_each(|path| stamp(path, depth - 1, text));
}
