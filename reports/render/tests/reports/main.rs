//! The reports as a reader gets them: whole files, rendered from synthetic results.

mod history;
mod odd_input;
mod page;
mod summaries;
mod synthetic;

use std::fs;
use std::path::PathBuf;

use parity_schema::result::RunResult;
use tempfile::TempDir;

struct Rendered {
    folder: TempDir,
    paths: Vec<PathBuf>,
}

impl Rendered {
    fn new(result: &RunResult) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let paths = parity_render::write_reports(result, folder.path()).unwrap();
        Self { folder, paths }
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    /// The files whose names end so, in the order they were written.
    fn files(&self, ending: &str) -> Vec<Vec<u8>> {
        let paths = self.paths.iter().filter(|path| path.to_string_lossy().ends_with(ending));
        paths.map(|path| fs::read(self.folder.path().join(path)).unwrap()).collect()
    }

    fn svg(&self, index: usize) -> String {
        String::from_utf8(self.files(".svg").swap_remove(index)).unwrap()
    }
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for &part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            panic!("`{part}` is missing or out of order in:\n{text}");
        };
        rest = after;
    }
}
