//! `pair.json`: the evidence of one pair, but for its two records.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use parity_judge::{Choice, Criterion, Evidence, Goldens, Noise, Terms};
use parity_render::{file_stem, write_atomically};
use parity_schema::record::{ArmRecord, Probe, Record, Setup};
use parity_schema::record_folder::{SAMPLES, TensorKind, copy_probe, copy_tensors};
use parity_schema::result::PairResult;
use serde::{Deserialize, Serialize};

use super::StoredArm;
use crate::listing::sorted_entries;
use crate::{Error, Result};

/// In a candidate's record folder, this has a folder for each pair.
const PAIRS: &str = "pairs";
const PAIR_FILE: &str = "pair.json";
/// Room for the band and the goldens of the longest run.
const MAX_PAIR_BYTES: u64 = 4 << 30;
/// The folders of the tensors that belong to the pair alone.
const REPLAYS: &str = "replays";
const BASELINE: &str = "baseline";
const CANDIDATE: &str = "candidate";

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredPair {
    format: u32,
    pub(super) name: String,
    pub(super) result: ResultKey,
    /// Those that the result had before the pair was judged.
    pub(super) notes: Vec<String>,
    pub(super) baseline: Option<ArmEntry>,
    pub(super) candidate: ArmEntry,
    terms: Terms,
    noise: Option<Noise>,
    setup: Option<Setup>,
    goldens: Option<Goldens>,
}

/// Tells the result that a pair was stored with from any other.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ResultKey {
    /// Equal for every run of the same settings, whose trainers may yet have changed.
    fingerprint: String,
    /// How long the pair took, which no two runs of it have in common.
    nanoseconds: u64,
}

impl ResultKey {
    pub(crate) fn of(result: &PairResult) -> Self {
        Self { fingerprint: result.fingerprint.clone(), nanoseconds: (result.seconds * 1e9) as u64 }
    }
}

/// One of the pair's arms.
#[derive(Serialize, Deserialize)]
pub(super) struct ArmEntry {
    /// The name of its record folder.
    pub(super) folder: String,
    pub(super) id: String,
    /// A trainer's repeat is made only for the pairs that require it.
    has_repeat: bool,
    closer_look: Option<CloserLook>,
}

/// What a second run of an arm saw at the step where the pair parts.
#[derive(Serialize, Deserialize)]
struct CloserLook {
    step: i64,
    ops: Vec<(String, String)>,
    probe: Probe,
}

/// A pair that has been judged.
pub(crate) struct PairToStore<'a> {
    pub(crate) result: &'a PairResult,
    /// Those that the result had before.
    pub(crate) notes: &'a [String],
    pub(crate) evidence: Evidence<'a>,
    pub(crate) baseline: Option<&'a StoredArm>,
    pub(crate) candidate: &'a StoredArm,
}

impl PairToStore<'_> {
    pub(crate) fn write(&self) -> Result<()> {
        let folder = self.candidate.folder.join(PAIRS).join(file_stem(&self.result.name));
        self.write_in(&folder).map_err(Error::writing(&folder))
    }

    fn write_in(&self, folder: &Path) -> io::Result<()> {
        if folder.exists() {
            std::fs::remove_dir_all(folder)?;
        }
        let evidence = &self.evidence;
        let mut noise = evidence.noise.cloned();
        for (step, replay) in noise.iter_mut().flat_map(Noise::replays_mut) {
            *replay = copy_probe(replay, step, &folder.join(REPLAYS))?;
        }
        for (step, files) in noise.iter_mut().flat_map(Noise::samples_mut) {
            *files = copy_tensors(files, SAMPLES, step, &folder.join(REPLAYS))?;
        }
        let baseline = match (self.baseline, evidence.baseline) {
            (Some(arm), Some(record)) => {
                Some(ArmEntry::write(arm, record, &folder.join(BASELINE))?)
            }
            _ => None,
        };
        let pair = StoredPair {
            format: parity_schema::FORMAT,
            name: self.result.name.clone(),
            result: ResultKey::of(self.result),
            notes: self.notes.to_vec(),
            baseline,
            candidate: ArmEntry::write(
                self.candidate,
                evidence.candidate,
                &folder.join(CANDIDATE),
            )?,
            terms: evidence.terms.clone(),
            noise,
            setup: evidence.setup.cloned(),
            goldens: evidence.goldens.cloned(),
        };
        let text = serde_json::to_string_pretty(&pair)? + "\n";
        write_atomically(&folder.join(PAIR_FILE), text.as_bytes())
    }
}

impl ArmEntry {
    /// `tensors` receives those of a closer look.
    fn write(arm: &StoredArm, record: &ArmRecord, tensors: &Path) -> io::Result<Self> {
        let mut closer_look = None;
        if let Some(step) = record.observed.ops_step
            && let Some(probe) = record.measured.probes.get(&step)
        {
            let ops = record.measured.digests.ops.clone();
            closer_look = Some(CloserLook { step, ops, probe: copy_probe(probe, step, tensors)? });
        }
        Ok(Self {
            folder: arm.folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            id: arm.id.clone(),
            has_repeat: record.repeat.is_some(),
            closer_look,
        })
    }

    fn complete(&self, record: &mut ArmRecord) -> Result<()> {
        if !self.has_repeat {
            record.repeat = None;
        } else if record.repeat.is_none() {
            return Err(Error::BadInput(format!(
                "the record folder {} has lost its repeat; store the pair again with --records",
                self.folder
            )));
        }
        if let Some(CloserLook { step, ops, probe }) = &self.closer_look {
            let mut look = Record::default();
            look.digests.ops = ops.clone();
            // The record's own tensors of that step are the same, unless they have been edited.
            if !record.measured.probes.contains_key(step) {
                look.probes.insert(*step, probe.clone());
            }
            record.add_closer_look(*step, &look);
        }
        Ok(())
    }
}

impl StoredPair {
    /// The pairs that these two records were stored as, and that could serve them again.
    pub(crate) fn find(
        baseline: Option<&StoredArm>,
        candidate: Option<&StoredArm>,
    ) -> Result<Vec<Self>> {
        let (Some(baseline), Some(candidate)) = (baseline, candidate) else {
            return Ok(Vec::new());
        };
        let mut pairs = Self::under(&candidate.folder)?;
        pairs.retain(|pair| {
            let has_baseline = pair.baseline.as_ref().is_some_and(|arm| arm.id == baseline.id);
            has_baseline && pair.candidate.id == candidate.id
        });
        // Of two lists of variants, either may be the stricter, so neither is taken.
        if pairs.iter().filter(|pair| pair.has_vouched_noise()).count() > 1 {
            pairs.retain(|pair| !pair.has_vouched_noise());
        }
        Ok(pairs)
    }

    /// The one of `pairs` whose standard the judge chose, if it chose a stored one. Noise that was
    /// measured comes before noise that a user vouched for.
    pub(crate) fn chosen(mut pairs: Vec<Self>, choice: &Choice) -> Option<Self> {
        pairs.retain(|pair| choice.is_stored && pair.criterion() == choice.criterion);
        pairs.into_iter().min_by_key(Self::has_vouched_noise)
    }

    fn has_vouched_noise(&self) -> bool {
        self.noise().is_some_and(Noise::is_vouched)
    }

    /// Removes the pairs that earlier runs stored under a candidate, but for those whose results are
    /// `kept`. Their standards are no longer what the scenario says.
    pub(super) fn remove_stale(candidate: &Path, kept: &BTreeSet<ResultKey>) -> io::Result<()> {
        for entry in candidate.join(PAIRS).read_dir().into_iter().flatten() {
            let folder = entry?.path();
            let is_kept = Self::read(&folder).is_ok_and(|pair| kept.contains(&pair.result));
            if folder.is_dir() && !is_kept {
                std::fs::remove_dir_all(&folder)?;
            }
        }
        Ok(())
    }

    /// Those whose candidate is this record folder, in the order of their names.
    pub(super) fn under(candidate: &Path) -> Result<Vec<Self>> {
        let mut folders = sorted_entries(&candidate.join(PAIRS));
        // A pair whose writing was cut off has no such file.
        folders.retain(|folder| folder.join(PAIR_FILE).exists());
        folders.iter().map(|folder| Self::read(folder)).collect()
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(PAIR_FILE);
        let text = parity_spec::read_text(&path, MAX_PAIR_BYTES)?;
        let refuse = |error| Error::BadInput(format!("{}: {error}", path.display()));
        let mut pair: Self = parity_schema::from_stored_json(&text).map_err(refuse)?;
        for (_, replay) in pair.noise.iter_mut().flat_map(Noise::replays_mut) {
            anchor(replay, &folder.join(REPLAYS));
        }
        for file in pair.noise.iter_mut().flat_map(Noise::samples_mut).flat_map(|(_, files)| files)
        {
            *file = folder.join(REPLAYS).join(&file);
        }
        for (arm, name) in
            [(pair.baseline.as_mut(), BASELINE), (Some(&mut pair.candidate), CANDIDATE)]
        {
            if let Some(look) = arm.and_then(|arm| arm.closer_look.as_mut()) {
                anchor(&mut look.probe, &folder.join(name));
            }
        }
        Ok(pair)
    }

    /// Makes two record folders' contents what the judge saw of them in this pair.
    pub(crate) fn complete(
        &self,
        baseline: Option<&mut ArmRecord>,
        candidate: &mut ArmRecord,
    ) -> Result<()> {
        if let (Some(entry), Some(record)) = (&self.baseline, baseline) {
            entry.complete(record)?;
        }
        self.candidate.complete(candidate)
    }

    /// All that the pair was judged on, around records that have been [completed](Self::complete).
    pub(super) fn evidence<'a>(
        &'a self,
        baseline: Option<&'a ArmRecord>,
        candidate: &'a ArmRecord,
    ) -> Evidence<'a> {
        let mut evidence = Evidence::new(baseline, candidate, &self.terms);
        evidence.noise = self.noise();
        evidence.setup = self.setup();
        evidence.goldens = self.goldens.as_ref();
        evidence
    }

    pub(crate) fn criterion(&self) -> Criterion {
        self.terms.criterion
    }

    pub(crate) fn noise(&self) -> Option<&Noise> {
        self.noise.as_ref()
    }

    pub(crate) fn setup(&self) -> Option<&Setup> {
        self.setup.as_ref()
    }

    /// For a result that took its standard from here unasked.
    pub(crate) fn note(&self) -> String {
        format!(
            "these records were stored as `{}`, and are held to that pair's standard",
            self.name
        )
    }
}

/// Turns a stored probe's paths, which start from `folder`, into ones that can be opened.
fn anchor(probe: &mut Probe, folder: &Path) {
    for kind in TensorKind::ALL {
        for file in kind.files_mut(probe) {
            *file = folder.join(&file);
        }
    }
}
