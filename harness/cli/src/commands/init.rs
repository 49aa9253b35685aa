//! `parity init`: a scenario to start from.

use std::path::Path;

use parity_harness::{DEFAULT_SCENARIO, Error, PYTHON_PACKAGE, Result, shell_line};

use crate::console;

const STARTER: &str = include_str!("../../templates/starter.toml");
const PYTORCH: &str = include_str!("../../templates/pytorch.toml");
const PYTORCH_FILES: [(&str, &str); 2] = [
    ("trainer.py", include_str!("../../templates/trainer.py")),
    ("parity_record.py", include_str!("../../templates/parity_record.py")),
];

pub(super) fn init(path: &Path, with_pytorch: bool) -> Result<()> {
    let is_file = path.extension().is_some_and(|extension| extension == "toml");
    let scenario = if is_file { path.to_owned() } else { path.join(DEFAULT_SCENARIO) };
    let mut files = vec![(scenario.clone(), if with_pytorch { PYTORCH } else { STARTER })];
    if with_pytorch {
        let all = PYTORCH_FILES.iter().chain(PYTHON_PACKAGE);
        files.extend(all.map(|&(name, text)| (scenario.with_file_name(name), text)));
    }
    if let Some((taken, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        return Err(Error::BadInput(format!(
            "{} exists already; name another place, as in `parity init checks`",
            taken.display()
        )));
    }
    for (path, text) in &files {
        parity_render::write_atomically(path, text.as_bytes())
            .map_err(|cause| Error::Write { path: path.clone(), cause: cause.into() })?;
    }
    let folder = scenario.parent().unwrap_or(Path::new(""));
    let entry = |path: &Path| Some(folder.join(path.strip_prefix(folder).ok()?.iter().next()?));
    let mut entries: Vec<_> = files.iter().filter_map(|(path, _)| entry(path)).collect();
    entries.dedup();
    for entry in entries {
        console::print(&format!("wrote {}\n", entry.display()))?;
    }
    let command = shell_line(["parity", "run", &scenario.to_string_lossy()]);
    console::print(&format!("next: {command}\n"))
}
