use std::collections::BTreeSet;
use std::fs;

use parity_render::{terminal_summary, write_reports};
use parity_schema::record::Curve;
use parity_schema::result::RunResult;

use crate::{Rendered, assert_in_order, synthetic};

#[test]
fn names_stay_text_in_every_format() {
    let name = "=1+1 <script>../x a|b \"\x1b[2J\0\u{ffff}";
    let mut result = synthetic::failing();
    let pair = &mut result.pairs[1];
    for text in [&mut pair.scenario, &mut pair.name, &mut pair.candidate.name, &mut pair.rerun] {
        *text = name.to_owned();
    }
    pair.findings[0].message = name.to_owned();
    pair.gradients[0].tensor = name.to_owned();
    pair.notes.push(name.to_owned());

    let rendered = Rendered::new(&result);
    let markup = ["report.html", "junit.xml", "summary.md"].map(|file| rendered.text(file));
    for text in markup.into_iter().chain([rendered.svg(1)]) {
        assert!(text.contains("script") && !text.contains("<script"));
        assert!(!text.contains(['\x1b', '\0', '\u{ffff}']));
    }
    assert!(rendered.text("summary.md").contains(r"a\|b"));
    assert!(rendered.text("losses.csv").contains("\n\"'=1+1"));
    assert!(!terminal_summary(&result).contains("\x1b[2J"));
    for path in &rendered.paths {
        assert!(path.components().count() <= 2 && !path.to_string_lossy().contains(".."));
    }
    assert_eq!(rendered.paths.iter().collect::<BTreeSet<_>>().len(), 4 + 2 * 4);
}

#[test]
fn degenerate_curves_are_drawn_or_explained() {
    let curve = |steps: &[i64], loss: &[f64]| Curve {
        steps: steps.to_vec(),
        loss: loss.to_vec(),
        grad_norm: Vec::new(),
    };
    let cases = [
        (curve(&[], &[]), curve(&[], &[]), "no steps"),
        (curve(&[1], &[-2.0]), curve(&[1], &[-2.0]), "exactly 0"),
        (curve(&[1], &[2.0]), curve(&[2], &[2.0]), "no step that both arms have"),
        (curve(&[1], &[f64::NAN]), curve(&[1], &[f64::NAN]), "no finite value"),
        (curve(&[1, 2, 3], &[1.0]), curve(&[3, 1], &[1.0, 1.5]), "1e-1"),
        (
            curve(&[i64::MIN, i64::MAX], &[f64::MAX, 0.0]),
            curve(&[i64::MIN, i64::MAX], &[f64::MIN, 5e-324]),
            "NaN or infinite",
        ),
    ];
    for (baseline, candidate, words) in cases {
        let mut result = synthetic::passing();
        result.pairs[1].baseline.curve = baseline;
        result.pairs[1].candidate.curve = candidate;
        result.pairs[1].band.as_mut().unwrap().loss = vec![1e-1];
        result.pairs[1].seconds = f64::NAN;
        assert_in_order(&Rendered::new(&result).svg(1), &[words]);
    }
}

#[test]
fn an_empty_result_renders_and_deletes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mine = folder.path().join("notes.txt");
    fs::write(&mine, "mine").unwrap();
    assert_eq!(write_reports(&RunResult::default(), folder.path()).unwrap().len(), 4);
    assert_eq!(fs::read_to_string(&mine).unwrap(), "mine");
}

#[test]
fn a_file_that_cannot_be_written_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = write_reports(&synthetic::passing(), file.path()).unwrap_err();
    assert_in_order(&error.to_string(), &["cannot write", "losses.csv"]);
}
