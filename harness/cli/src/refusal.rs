//! A command that is refused leaves no earlier result looking like its own.

use std::ffi::OsString;
use std::path::PathBuf;

use parity_harness::{Launcher, Options, retire_result};

use crate::{console, options};

pub(crate) fn retire_earlier_result() {
    let words: Vec<OsString> = std::env::args_os().skip(1).collect();
    let is_agent = Launcher::detect().is_some_and(|launcher| launcher.rank > 0);
    let Some(out) = out_folder(&words).filter(|_| !is_agent) else { return };
    // It fails where another run holds the folder, whose result then is current.
    if let Ok(true) = retire_result(&out, &options::command_line()) {
        let out = out.display();
        console::tell(&format!("the earlier result in {out} is now result.previous.json"));
    }
}

/// Where a command was to write its verdict. Its words may be ones that clap has refused.
fn out_folder(words: &[OsString]) -> Option<PathBuf> {
    let (command, arguments) = words.split_first()?;
    let mut named = None;
    for (index, word) in arguments.iter().enumerate() {
        if word == "--out" {
            named = Some(PathBuf::from(arguments.get(index + 1)?));
        } else if let Some(path) = word.to_str().and_then(|word| word.strip_prefix("--out=")) {
            named = Some(path.into());
        }
    }
    let or_default = || named.clone().or(Some(Options::DEFAULT_OUT.into()));
    match command.to_str()? {
        "run" | "sweep" => or_default(),
        "faults" if arguments.iter().any(|word| word == "--run") => or_default(),
        // A result that is also an input is what the user wanted judged.
        "diff" | "judge" => named.filter(|out| {
            let results = [out.clone(), out.join("result.json"), out.join("losses.csv")];
            let is_result = |word: &&OsString| results.contains(&PathBuf::from(word));
            let in_flag = usize::from(arguments.iter().any(|word| word == "--out"));
            arguments.iter().filter(is_result).count() <= in_flag
        }),
        _ => None,
    }
}
