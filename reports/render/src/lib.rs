//! A result in, files out: terminal tables, plots, HTML, CSV, JUnit and Markdown.
//!
//! Names and messages come from users' files, so every format treats them as plain text.

mod chrome;
mod collectives;
mod columns;
mod coverage;
mod error;
mod files;
mod history;
mod html;
pub mod judged;
mod junit;
mod losses;
mod markdown;
mod numbers;
mod observed;
mod outcome;
mod plot;
mod released;
mod steps;
mod terminal;
mod text;

pub use chrome::chrome_trace;
pub use collectives::collectives_table;
pub use columns::text_table;
pub use error::RenderError;
pub use files::{file_stem, write_atomically};
pub use released::{
    history_summary, markdown_summary, terminal_summary, write_history, write_reports,
};
