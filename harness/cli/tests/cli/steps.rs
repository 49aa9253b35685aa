//! Too few steps are no pass, and logs that merely print at other steps still are one.

use serde_json::Value;

use crate::support::{
    Sandbox, assert_first_finding, assert_has, console_log, falling, pair, steps_seen, text,
};

fn logs(
    baseline: impl IntoIterator<Item = i64>,
    candidate: impl IntoIterator<Item = i64>,
) -> Sandbox {
    let sandbox = Sandbox::empty();
    sandbox.write("a.log", console_log(baseline, falling));
    sandbox.write("b.log", console_log(candidate, falling));
    sandbox
}

/// Step 1, and then every multiple of `interval` up to 200.
fn every(interval: usize) -> Vec<i64> {
    (1..=200).filter(|step| *step == 1 || step % interval as i64 == 0).collect()
}

fn json_lines(is_null: impl Fn(i64) -> bool) -> String {
    let line = |step| {
        let loss = if is_null(step) { Value::Null } else { falling(step).into() };
        format!("{{\"step\": {step}, \"loss\": {loss}}}\n")
    };
    (1..=200).map(line).collect()
}

#[test]
fn holes_that_no_interval_explains_are_refused_on_either_side() {
    let middle: Vec<i64> = (1..=80).chain(121..=200).collect();
    let scattered: Vec<i64> = vec![1, 2, 9, 30, 34, 61, 70, 72, 110, 113, 150, 191, 200];
    for holed in
        [vec![1, 2, 3, 200], vec![1, 50, 120, 200], vec![1, 10, 20, 200], middle, scattered]
    {
        let sandbox = logs(1..=200, holed);
        sandbox.refuses("diff a.log b.log", &["no steady interval explains"]);
        sandbox.refuses("diff b.log a.log --atol 0.1", &["no steady interval explains"]);
    }
    logs(1..=200, [1, 2, 3, 200]).refuses("diff a.log b.log --steps 150", &["none from 4 to 150"]);
}

#[test]
fn a_lost_line_passes_and_is_not_claimed() {
    let sandbox = logs(1..=200, (1..=200).filter(|&step| step != 77));
    assert_eq!(steps_seen(&sandbox.first_pair("diff a.log b.log", 0), "loss"), [199, 200]);
}

#[test]
fn a_difference_is_reported_however_few_steps_show_it() {
    let sandbox = logs(1..=200, []);
    sandbox.write("b.log", console_log([1, 2, 3, 200], |step| falling(step) + 1.0));
    assert_first_finding(&sandbox.first_pair("diff a.log b.log", 1), "loss", "at step 1");
}

#[test]
fn null_losses_are_refused_since_they_may_be_nan() {
    let sandbox = Sandbox::empty();
    sandbox.write("a.jsonl", json_lines(|_| false));
    for nulls in [5..=199, 100..=100, 1..=50] {
        sandbox.write("b.jsonl", json_lines(|step| nulls.contains(&step)));
        sandbox.refuses("diff a.jsonl b.jsonl", &["the candidate's loss is empty or null"]);
    }
    sandbox.write("b.jsonl", json_lines(|step| [1, 3].contains(&(step % 5))));
    sandbox.refuses("diff a.jsonl b.jsonl", &["the candidate's loss is empty or null"]);
    sandbox.write("b.jsonl", json_lines(|step| step > 150));
    sandbox.write("c.jsonl", json_lines(|step| step > 150));
    sandbox.refuses("diff b.jsonl c.jsonl", &["null at steps 151, 152"]);
}

#[test]
fn a_table_whose_loss_is_filled_at_a_steady_interval_passes() {
    let sandbox = Sandbox::empty();
    sandbox.write("a.jsonl", json_lines(|_| false));
    sandbox.write("b.jsonl", json_lines(|step| step % 10 != 0));
    assert_eq!(steps_seen(&sandbox.first_pair("diff a.jsonl b.jsonl", 0), "loss"), [20, 200]);
    sandbox.write("b.jsonl", json_lines(|step| step % 100 != 0));
    assert_eq!(steps_seen(&sandbox.first_pair("diff a.jsonl b.jsonl", 0), "loss"), [2, 200]);
}

#[test]
fn intervals_that_never_meet_again_are_refused() {
    let offset = || (1..=201).step_by(10);
    logs(every(10), offset()).refuses("diff a.log b.log", &["1 step in common"]);
    let with_last = offset().take(20).chain([200]);
    logs(every(10), with_last).refuses("diff a.log b.log", &["none from 2 to 199"]);
    logs(every(100), [1, 101, 202]).refuses("diff a.log b.log", &["1 step in common"]);
}

#[test]
fn different_steady_intervals_and_a_late_start_pass() {
    let sparser_later: Vec<i64> = (1..=100).chain((110..=200).step_by(10)).collect();
    let doubling = || (0..8).map(|power| 1 << power);
    for (sandbox, seen) in [
        (logs(1..=200, every(10)), [21, 200]),
        (logs(every(10), every(25)), [5, 200]),
        (logs(every(7), every(10)), [3, 200]),
        (logs(1..=200, sparser_later), [110, 200]),
        (logs(1..=200, 151..=200), [50, 200]),
        (logs(doubling(), doubling()), [8, 128]),
    ] {
        assert_eq!(steps_seen(&sandbox.first_pair("diff a.log b.log", 0), "loss"), seen);
    }
}

#[test]
fn a_range_may_end_between_two_lines() {
    let pair = logs(1..=200, [100, 200]).first_pair("diff a.log b.log --steps 150", 0);
    assert_eq!(steps_seen(&pair, "loss"), [1, 150]);
}

#[test]
fn logs_that_both_end_before_the_range_are_refused() {
    logs(1..=2, 1..=2).refuses("diff a.log b.log --steps 200", &["the records end at step 2"]);
}

#[test]
fn a_shift_excuses_no_short_run() {
    let sandbox = logs(1..=200, []);
    for (shift, last) in [(100, 2), (1, 198)] {
        sandbox.write("b.log", console_log(1..=last, |step| falling(step + shift)));
        let pair = sandbox.first_pair(&format!("diff a.log b.log --shift {shift}"), 1);
        assert_first_finding(&pair, "loss", "the candidate stops at step");
    }
    sandbox.write("b.log", console_log(1..=200, |step| falling(step + 1)));
    sandbox.parity("diff a.log b.log --shift 1", 0);
}

#[test]
fn trainers_that_both_stop_early_are_an_error_however_they_learn_their_steps() {
    let sandbox = Sandbox::with_script("lines 1 2 > $out/metrics.jsonl", "", "");
    sandbox.cannot_judge("20 steps were asked for, and the records end at step 2");
    sandbox.replace("parity.toml", "'{steps}'", "'unnamed'");
    sandbox.cannot_judge("pass {steps} to the trainer");
}

#[test]
fn a_trainers_record_of_the_last_steps_alone_is_an_error() {
    let from = |first: u32| {
        let script = format!("[ $layout = ddp2 ] && first={first}; lines ${{first:-1}} 20");
        Sandbox::with_script(&script, "", "")
    };
    from(20).cannot_judge("the candidate has step 20 alone");
    from(18).cannot_judge("none in common before step 18");
    assert_eq!(steps_seen(&from(11).first_pair("run", 0), "loss"), [10, 20]);
}

#[test]
fn a_hole_that_both_trainers_have_is_an_error() {
    Sandbox::with_script("lines 1 3; lines 20 20", "", "").cannot_judge("none from 4 to 19");
}

#[test]
fn an_arm_that_stops_early_is_not_the_divergence_that_was_expected() {
    let sandbox = logs(1..=200, 1..=2);
    let logs = pair("{ log = 'a.log' }", "{ log = 'b.log' }", "expect = 'diverge'");
    sandbox.write("parity.toml", logs);
    assert_has(text(&sandbox.first_pair("run", 1)["reason"]), "only stopped early");
}

#[test]
fn a_short_repeat_does_not_meet_require() {
    let script = "[ -e seen$layout ] && steps=1; touch seen$layout; lines 1 $steps";
    Sandbox::with_script(script, "", "require = ['repeat']")
        .cannot_judge("lacks 19 of the 20 steps of the candidate's repeat");
    let whole = Sandbox::with_script("lines 1 $steps", "", "require = ['repeat']");
    assert_eq!(steps_seen(&whole.first_pair("run", 0), "repeat"), [20, 20]);
}

#[test]
fn a_run_that_is_shorter_than_it_was_cut_to_does_not_pass_its_golden() {
    let sandbox = Sandbox::with_script("lines 1 $(cat n)", "", "");
    let trainer = "[trainer.t]\ncommand = ['sh', 't.sh']\n";
    sandbox.write("parity.toml", [trainer, &pair("golden", "{ trainer = 't' }", "")].concat());
    sandbox.write("n", "20");
    sandbox.parity("run", 1);
    sandbox.parity("accept parity-out --golden goldens", 0);
    for (steps, code) in [("10", 0), ("9", 1), ("1", 3)] {
        sandbox.write("n", steps);
        sandbox.parity("run --golden goldens --steps 10", code);
    }
}

#[test]
fn one_or_two_lines_excuse_no_early_stop_and_no_null() {
    logs(1..=200, [1, 120]).refuses("diff a.log b.log", &["has only 2 steps"]);
    logs(1..=200, [1, 200]).refuses("diff a.log b.log", &["has steps 1 and 200 alone"]);
    logs(1..=10, [1, 10]).parity("diff a.log b.log", 0);
    for script in ["lines 1 1; lines 11 11", "lines 11 11"] {
        Sandbox::with_script(script, "", "").cannot_judge("the last at step 11 of 20");
    }
    let sandbox = Sandbox::empty();
    sandbox.write("a.jsonl", json_lines(|_| false));
    sandbox.write("b.jsonl", json_lines(|step| step != 1 && step != 200));
    sandbox.refuses("diff a.jsonl b.jsonl", &["empty or null"]);
}

#[test]
fn a_console_log_whose_loss_turns_to_none_is_refused() {
    let sandbox = Sandbox::empty();
    let numbered = console_log(1..=10, falling) + "step 11 loss None\nstep 12 loss None\n";
    let dicts = "{'loss': 2.5001}\n{'loss': 2.2501}\n{'loss': None}\n{'loss': None}\n";
    for log in [numbered.as_str(), dicts] {
        sandbox.write("a.log", log);
        sandbox.refuses("diff a.log a.log", &["empty or null"]);
    }
}

#[test]
fn sampled_exports_and_counts_by_epoch_pass() {
    let sampled: Vec<i64> =
        (1..=2000).filter(|step| step * step % 13 < 2 || *step == 2000).collect();
    let by_epoch = (0..3).flat_map(|epoch| (1..5).map(move |line| 469 * epoch + 100 * line));
    for sandbox in [
        logs(1..=2000, sampled),
        logs(1..=1407, by_epoch),
        logs(1..=300, (1..=10).chain([100, 200, 300])),
        logs(1..=1024, (0..=10).map(|power| 1 << power)),
    ] {
        sandbox.parity("diff a.log b.log", 0);
    }
}
