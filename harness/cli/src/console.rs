//! Results go to standard output, and everything else to standard error. A closed pipe is no
//! error: the exit code still gives the verdict.

use std::io::{ErrorKind, Write};

use parity_schema::result::RunResult;

use crate::exit::{Result, could_not_run};

pub(crate) fn print(text: &str) -> Result<()> {
    let mut out = anstream::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(could_not_run(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Messages quote users' files, whose control characters must not reach the terminal.
pub(crate) fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

pub(crate) fn json_text(result: &RunResult) -> String {
    format!("{:#}\n", serde_json::json!(result))
}

pub(crate) fn print_result(result: &RunResult, as_json: bool) -> Result<()> {
    match as_json {
        // JSON leaves DEL as it is, and a stream that strips colours would drop it.
        true => print(&json_text(result).replace('\u{7f}', "\\u007f")),
        false => print(&parity_render::terminal_summary(result)),
    }
}

/// Words as a shell would need them typed.
pub(crate) fn shell_line<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    let quoted = |word: T| {
        let (word, is_plain) =
            (word.as_ref(), |c: char| c.is_ascii_alphanumeric() || "_-+=./:,@".contains(c));
        match !word.is_empty() && word.chars().all(is_plain) {
            true => word.to_owned(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        }
    };
    words.into_iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Rows in columns, each as wide as its widest cell.
pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", printable(cells.trim_end()))
    };
    rows.iter().map(line).collect()
}
