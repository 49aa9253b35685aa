//! Renders synthetic results, to look at after a change: `cargo run --example gallery -- FOLDER`.

#[path = "../tests/reports/synthetic.rs"]
mod synthetic;

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use parity_render::{history_summary, terminal_summary, write_history, write_reports};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: gallery FOLDER")?);
    let results = [
        ("pass", synthetic::passing()),
        ("failure", synthetic::failing()),
        ("nan", synthetic::not_a_number()),
        ("sweep", synthetic::sweep()),
        ("long", synthetic::long()),
    ];
    for (name, result) in results {
        let out = folder.join(name);
        let started = Instant::now();
        let files = write_reports(&result, &out)?.len();
        eprintln!("{}: {files} files in {:.2?}", out.display(), started.elapsed());
        println!("{}", terminal_summary(&result));
    }
    let nights = synthetic::nights();
    write_history(&nights, &folder.join("history"))?;
    print!("{}", history_summary(&nights));
    Ok(())
}
