use std::fs;

use parity_render::{history_summary, write_history};

use crate::{assert_in_order, synthetic};

#[test]
fn every_format_points_at_the_night_and_commit_that_changed_a_pair() {
    let nights = synthetic::nights();
    let folder = tempfile::tempdir().unwrap();
    let paths = write_history(&nights, folder.path()).unwrap();
    assert_eq!(paths.len(), 2);
    let files = paths.iter().map(|path| fs::read_to_string(folder.path().join(path)).unwrap());
    for text in files.chain([history_summary(&nights)]) {
        assert!(text.contains("1 of 2 pairs changed in 3 runs"));
        assert_in_order(
            &text,
            &[
                "first changed on wednesday (commit c0ffee1), after tuesday (commit b0bb1e5)",
                "the verdict went from bitwise to diverged",
                "the bits of the baseline curve differ from step 5",
                "golden (step 5): the loss is not the accepted one",
            ],
        );
    }
}

#[test]
fn one_moved_bit_is_a_change_even_across_a_night_without_the_pair() {
    let mut nights = synthetic::nights();
    nights[1].1.pairs.clear();
    nights[2].1 = synthetic::passing();
    let loss = &mut nights[2].1.pairs[1].candidate.curve.loss[6];
    *loss = loss.next_up();
    let account = "first changed on wednesday, after monday (commit a11ce00): \
                   the bits of the candidate curve differ from step 7";
    assert_in_order(&history_summary(&nights), &["PASS close (changed)", account]);
}

#[test]
fn no_runs_make_an_empty_history() {
    assert!(history_summary(&[]).contains("0 of 0 pairs changed in 0 runs"));
}
