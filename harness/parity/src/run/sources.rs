//! The files that pairs are made from, as they were when the run began.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use parity_spec::digest;
use serde_json::{Value, json};

use crate::listing::{FileId, Stamp, Walk, files_under};
use crate::out_folder::is_output;
use crate::{Plan, Result};

/// In the output folder: the files that trainers made among their sources, each with its stamp.
const MADE_FILE: &str = ".parity-made";
const MAX_MADE_BYTES: u64 = 1 << 30;

pub(crate) struct Sources<'a> {
    plan: &'a Plan,
    /// The output folder, with no link in its path.
    out: PathBuf,
    /// The scenarios, whose contents count in place of their stamps, and what this process prints
    /// to.
    left_out: Vec<FileId>,
    /// By the run that is resumed. While they stay as they were, they are no change to its sources.
    made: BTreeMap<String, Value>,
    /// By root.
    listings: Mutex<BTreeMap<PathBuf, Arc<Listing>>>,
}

struct Listing {
    files: BTreeMap<PathBuf, Stamp>,
    digest: String,
}

impl<'a> Sources<'a> {
    pub(super) fn new(plan: &'a Plan) -> Self {
        let scenarios = plan.scenarios.iter().map(|planned| planned.scenario.path.as_path());
        let streams = ["/proc/self/fd/1", "/proc/self/fd/2"].map(Path::new);
        let mut left_out: Vec<FileId> =
            scenarios.chain(streams).filter_map(|path| Some(Stamp::of(path)?.file)).collect();
        left_out.sort();
        let made = parity_spec::read_text(&plan.out.path.join(MADE_FILE), MAX_MADE_BYTES).ok();
        let made = made.filter(|_| plan.options.resume);
        Self {
            plan,
            out: plan.out.path.canonicalize().unwrap_or_else(|_| plan.out.path.clone()),
            left_out,
            made: made.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default(),
            listings: Mutex::default(),
        }
    }

    fn walk(&self, root: &Path) -> Walk {
        let is_ours = |path: &Path| path.parent() == Some(&self.out) && is_output(path);
        files_under(root, &is_ours)
    }

    fn listing(&self, root: &Path) -> Arc<Listing> {
        let mut listings = self.listings.lock().unwrap_or_else(PoisonError::into_inner);
        listings.entry(root.to_owned()).or_insert_with(|| Arc::new(self.list(root))).clone()
    }

    fn list(&self, root: &Path) -> Listing {
        let Walk { files, is_whole } = self.walk(root);
        let mut files = BTreeMap::from_iter(files);
        files.retain(|path, stamp| {
            let was_made = self.made.get(&*path.to_string_lossy()) == Some(&json!(stamp));
            !was_made && self.left_out.binary_search(&stamp.file).is_err()
        });
        let stamps: Vec<_> = files.iter().map(|(path, it)| (path.to_string_lossy(), it)).collect();
        // What was not seen whole is never known to be the same again.
        let nonce = (!is_whole).then(SystemTime::now);
        let digest = digest::hex(digest::of_text(&json!([stamps, nonce]).to_string()));
        Listing { files, digest }
    }

    /// Of a file, or of all that are under a folder. The first call for a root fixes it.
    pub(super) fn digest(&self, root: &Path) -> String {
        self.listing(root).digest.clone()
    }

    /// The first file under `root` that is not as its [`Self::digest`] found it.
    pub(crate) fn first_changed(&self, root: &Path) -> Option<PathBuf> {
        let listing = self.listing(root);
        let is_changed = |(path, stamp): &(&PathBuf, &Stamp)| Stamp::of(path) != Some(**stamp);
        listing.files.iter().find(is_changed).map(|(path, _)| path.clone())
    }

    /// Notes the files that have appeared during a run that may be resumed.
    pub(super) fn note_made(&self) -> Result<()> {
        let listings = self.listings.lock().unwrap_or_else(PoisonError::into_inner);
        let mut made = BTreeMap::new();
        for (root, listing) in listings.iter() {
            let files = self.walk(root).files.into_iter();
            let new = files.filter(|(path, _)| !listing.files.contains_key(path));
            made.extend(new.map(|(path, stamp)| (path.to_string_lossy().into_owned(), stamp)));
        }
        self.plan.out.write(MADE_FILE, &json!(made).to_string())
    }
}
