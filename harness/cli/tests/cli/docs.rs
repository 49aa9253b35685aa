//! The manual's scenarios and commands work.

use std::path::{Path, PathBuf};

use crate::support::Sandbox;

/// Pages whose commands need nothing that a reader must bring.
const SELF_CONTAINED: [&str; 4] = ["scenarios.md", "layouts.md", "exact.md", "gpus.md"];

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let docs = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain([root.join("README.md")]);
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The lines of shell blocks, and the code spans of tables, that start with `parity`.
fn commands(page: &str) -> impl Iterator<Item = (&str, bool)> {
    let lines = blocks(page, "sh").flat_map(str::lines).map(|line| (line, true));
    let spans = page
        .lines()
        .filter(|line| line.starts_with('|'))
        .flat_map(|line| line.split('`').skip(1).step_by(2));
    let all = lines.chain(spans.map(|span| (span, false)));
    all.filter_map(|(line, is_block)| {
        Some((line.strip_prefix("parity ")?.split(" #").next()?, is_block))
    })
}

#[test]
fn commands_run_or_at_least_parse() {
    let mut ran = 0;
    for (path, page) in pages() {
        let sandbox = Sandbox::linked_to("scenarios");
        for (command, is_block) in commands(&page) {
            let runs = is_block && SELF_CONTAINED.iter().any(|name| path.ends_with(name));
            let mut shell = sandbox.program("sh");
            // Arguments are parsed from the left, so a wrong one fails before `--help` is reached.
            shell.args(["-c", &format!("\"$0\" {command} {}", if runs { "" } else { "--help" })]);
            let output = shell.arg(env!("CARGO_BIN_EXE_parity")).output().unwrap();
            assert!(output.status.success(), "{}: {command}: {output:?}", path.display());
            ran += usize::from(runs);
        }
    }
    assert!(ran > 5);
}

#[test]
fn whole_scenarios_are_valid() {
    let mut checked = 0;
    for (_, page) in pages() {
        for scenario in blocks(&page, "toml")
            .filter(|block| block.contains("preset =") && block.contains("[[pair]]"))
        {
            Sandbox::with(scenario).parity("check", 0);
            checked += 1;
        }
    }
    assert!(checked > 1);
}

#[test]
fn links_lead_somewhere() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.contains("://") && !target.is_empty()) {
            assert!(path.with_file_name(target).exists(), "{}: {target}", path.display());
        }
    }
}

#[test]
fn the_files_that_the_architecture_page_names_are_there() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let page = std::fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let files: Vec<&str> = page.split('`').filter(|span| span.contains("/src/")).collect();
    assert!(files.len() > 10);
    for file in files {
        assert!(root.join("harness").join(file).exists(), "{file}");
    }
}
