//! All that a command may read, as far as can be told without running it. A resumed run keeps a
//! trainer's pair only while none of it has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use parity_spec::read_text;
use serde_json::{Value, json};

use super::invocation::Invocation;
use crate::git::git;
use crate::listing::{Stamp, sorted_entries};

/// Scripts and configs, which import or include the files beside them.
const READS_NEIGHBOURS: [&str; 7] = ["py", "sh", "yaml", "yml", "toml", "json", "gin"];
/// A larger one is no wrapper.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
/// These differ between two shells or two jobs, and name no setting.
const PASSING_VARIABLES: [&str; 8] =
    ["_", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "STY", "DISPLAY", "WINDOWID"];
const PASSING_PREFIXES: [&str; 9] = [
    "SSH_",
    "TERM",
    "TMUX",
    "XDG_SESSION",
    "DBUS_",
    "SLURM_JOB",
    "SLURM_TASK_PID",
    "GITHUB_",
    "RUNNER_",
];

/// The variables that the commands inherit, and the programs and Python packages on their paths.
pub(super) fn environment(commands: &[Invocation]) -> Value {
    let mut variables = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().into_owned();
        let has_prefix = PASSING_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if !has_prefix && !PASSING_VARIABLES.contains(&name.as_str()) {
            variables.insert(name, value.to_string_lossy().into_owned());
        }
    }
    let mut installed = Vec::new();
    for command in commands {
        let program = command.cwd.join(&command.words[0]);
        let mut folders = search_path(command, "PATH");
        folders.extend(program.parent().map(Path::to_owned));
        for folder in folders {
            installed.push(Stamp::of(&folder.join(&command.words[0])));
            // Installing or removing a package changes the folder of packages itself.
            for library in sorted_entries(&folder.join("../lib")).iter().filter(|it| is_python(it))
            {
                installed.extend(
                    ["site-packages", "dist-packages"].map(|it| Stamp::of(&library.join(it))),
                );
            }
        }
    }
    json!([variables, installed])
}

fn is_python(library: &Path) -> bool {
    library.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python"))
}

fn search_path(command: &Invocation, name: &str) -> Vec<PathBuf> {
    let own = command.env.iter().find(|(key, _)| key == name).map(|(_, it)| OsString::from(it));
    let value = own.or_else(|| std::env::var_os(name)).unwrap_or_default();
    let folders = std::env::split_paths(&value).filter(|folder| !folder.as_os_str().is_empty());
    folders.map(|folder| command.cwd.join(folder)).collect()
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|extension| extensions.iter().any(|it| extension == *it))
}

/// The files and folders that any part of `text` names.
fn paths_in(text: &str, cwd: &Path) -> BTreeSet<PathBuf> {
    let parts = text.split(|c: char| c.is_whitespace() || "=:,;'\"()<>".contains(c)).chain([text]);
    let parts = parts.filter(|part| !part.trim_matches('/').is_empty());
    parts.map(|part| cwd.join(part)).filter(|path| path.exists()).collect()
}

/// The source trees of the scenario's `folder` and of the commands, and every path that those or
/// their shell scripts name.
pub(super) fn files(folder: &Path, commands: &[Invocation]) -> Vec<PathBuf> {
    let mut folders = BTreeSet::from([folder.to_owned()]);
    let mut named = Vec::new();
    for command in commands {
        folders.insert(command.cwd.clone());
        named.extend(search_path(command, "PYTHONPATH"));
        let values = command.env.iter().filter(|(name, _)| name != "PATH").map(|(_, value)| value);
        for word in command.words.iter().chain(values) {
            for path in paths_in(word, &command.cwd) {
                if has_extension(&path, &["sh"]) {
                    let script = read_text(&path, MAX_SCRIPT_BYTES).unwrap_or_default();
                    named.extend(
                        paths_in(&script, &command.cwd).into_iter().filter(|it| it.is_file()),
                    );
                }
                named.push(path);
            }
        }
    }
    let with_neighbours = named.iter().filter(|path| has_extension(path, &READS_NEIGHBOURS));
    folders.extend(with_neighbours.filter_map(|path| path.parent().map(Path::to_owned)));
    let tree = |folder: &PathBuf| {
        git(folder, &["rev-parse", "--show-toplevel"])
            .map_or_else(|_| folder.clone(), PathBuf::from)
    };
    let real = |path: PathBuf| path.canonicalize().ok();
    let folders: BTreeSet<PathBuf> = folders.into_iter().filter_map(real).collect();
    let all = folders.iter().map(tree).chain(named).filter_map(real);
    Vec::from_iter(BTreeSet::from_iter(all))
}
