//! Causes in the loss and the microbatches, which are named only by evidence.

use super::*;

#[test]
fn a_cause_in_the_loss_is_named_only_if_it_explains_the_gradients() {
    let scaled: Bug =
        |_, name, values| scale(values, if name.ends_with("weight") { 0.96 } else { 1.0 });
    let message = |bug, step| {
        let due = Trainer { step: passes(&[(96, 1.0, 0.1)]), ..baseline() };
        between(&due, &Trainer { bug, step, ..honest() }).findings[0].message.clone()
    };
    let means = passes(&[(36, 0.5, 0.05), (60, 0.5, 0.05)]);
    let divided = passes(&[(96, 0.96, 0.096)]);
    assert!(message(spoil_gradients, means.clone()).contains("from 36 to 60 targets"));
    assert!(message(scaled, divided.clone()).contains("a divisor of 100 and the baseline's of 96"));
    let in_backward: Bug = |_, name, values| scale_backward(name, values, 1.2);
    for bug in [spoil_gradients, in_backward] {
        assert!(message(bug, passes(&[(96, 1.0, 0.2)])).contains("is 2.00 times the"));
    }
    let one_tensor: Bug =
        |_, name, values| scale(values, if name == WEIGHTS[0] { 2.0 } else { 1.0 });
    assert!(!message(one_tensor, means).contains("mean of means"));
    let fewer = Trainer { bug: spoil_gradients, step: passes(&[(90, 1.0, 0.0)]), ..honest() };
    let result = between(&Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() }, &fewer);
    assert_first_finding(&result, Check::Gradients, "counts 90 targets, and the baseline's 96");
    assert!(!message(one_tensor, passes(&[(48, 0.5, 2.5)])).contains("term"));
    assert!(!message(spoil_gradients, divided).contains("divisor"));
}

#[test]
fn a_term_is_compared_though_two_ranks_have_the_same_rows() {
    let tensors = Tensors::new();
    let due = Trainer { step: passes(&[(96, 1.0, 0.04)]), ..baseline() };
    let message = |ranks, pass| {
        let seen = Trainer { bug: spoil_gradients, step: passes(&[pass]), ..honest() };
        let mut seen = seen.run(&tensors);
        seen.observed.ranks = Some(ranks);
        judged(&due.run(&tensors), &Shadow(&due, &tensors), &seen).findings[0].message.clone()
    };
    assert!(message(2, (48, 1.0, 0.08)).contains("scaled by the number of ranks"));
    assert!(!message(1, (48, 1.0, 0.08)).contains("term"));
    // Each rank has half of the same rows' tokens, and their sum as its loss.
    assert!(!message(2, (48, 0.5, 2.54)).contains("term"));
    // Or their mean, which is a little off each half's own.
    assert!(!message(2, (48, 1.0, 0.06)).contains("term"));
}

#[test]
fn ranks_that_weigh_alike_are_named_though_their_microbatches_go_by_tokens() {
    let mut step =
        passes(&[(12, 0.5 / 3.0, 0.0), (24, 1.0 / 3.0, 0.0), (30, 0.25, 0.0), (30, 0.25, 0.0)]);
    for pass in [2, 3] {
        step["microbatches"][pass]["rank"] = 1.into();
    }
    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let result = between(&due, &Trainer { bug: spoil_gradients, step, ..honest() });
    let words = "its ranks weigh alike, though they have from 36 to 60 targets";
    assert_first_finding(&result, Check::Gradients, words);
}

#[test]
fn a_term_or_a_weight_that_is_too_small_for_the_gradients_is_read_directly() {
    let against = |due: f64, seen: &[(u64, f64, f64)]| {
        let due = Trainer { step: passes(&[(96, 1.0, due)]), ..baseline() };
        between(&due, &Trainer { step: passes(seen), ..honest() })
    };
    assert_first_finding(&against(0.0, &[(96, 1.0, 0.003)]), Check::Loss, "of 6.0e-4 of that");
    assert_first_finding(&against(0.003, &[(96, 1.0, 0.006)]), Check::Loss, "is 2.00 times");
    let means = [(47, 0.5, 0.0), (49, 0.5, 0.0)];
    assert_first_finding(&against(0.0, &means), Check::Loss, "from 47 to 49 targets");
    let weighted = [(48, 0.51, 0.0), (48, 0.49, 0.0)];
    assert_first_finding(&against(0.0, &weighted), Check::Loss, "vary by 2.00%");

    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let step = over(passes(&means), &json!({"changes_gradients": true}));
    let rescaling = between(&due, &Trainer { step, ..honest() });
    assert_passes(&rescaling, Check::Loss);
    assert!(rescaling.notes.iter().any(|note| note.contains("a mean of means")));
    let following = Trainer { step: passes(&[(48, 0.505, 0.0), (48, 0.495, 0.0)]), ..baseline() };
    assert_passes(
        &between(&following, &Trainer { step: passes(&weighted), ..honest() }),
        Check::Loss,
    );

    // Part of the cross-entropy was not read; a term has its own backward; weights are put right later.
    assert_passes(&against(0.0, &[(48, 0.5, 2.5)]), Check::Loss);
    assert_passes(&against(0.003, &[(96, 1.0, 0.0), (0, 0.0, 0.003)]), Check::Loss);
    assert_passes(&against(0.0, &[(36, 0.5, 0.0), (60, 0.5, 0.0)]), Check::Loss);
}

#[test]
fn a_cause_at_a_later_step_is_read_from_the_shadow() {
    let tensors = Tensors::new();
    let shadow = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let bug: Bug = |step, name, values| {
        if step == 4 {
            spoil_gradients(step, name, values);
        }
    };
    let seen = Trainer { bug, step: passes(&[(36, 0.5, 0.0), (60, 0.5, 0.0)]), ..honest() };
    let result = judged(&baseline().run(&tensors), &Shadow(&shadow, &tensors), &seen.run(&tensors));
    assert_first_finding(&result, Check::Gradients, "takes a mean of means");
}

#[test]
fn label_smoothing_is_another_term_and_no_divisor() {
    let scaled: Bug =
        |_, name, values| scale(values, if name.ends_with("weight") { 0.9 } else { 1.0 });
    let due = Trainer { step: passes(&[(96, 1.0, 0.0)]), ..baseline() };
    let smoothed = Trainer { bug: scaled, step: passes(&[(96, 0.9, 0.5)]), ..honest() };
    let words = "only the candidate's loss has a term beside the cross-entropy";
    assert_first_finding(&between(&due, &smoothed), Check::Gradients, words);
}

#[test]
fn missing_parts_are_named_and_after_different_data_nothing_is_guessed() {
    let mut step = passes(&[(48, 0.5, 0.0); 3]);
    step["missing_parts"] = json!({"head.weight": [[0, 1], [0, 2]]});
    let lacking = Trainer { bug: spoil_gradients, step, ..honest() };
    let result = between(&baseline(), &lacking);
    assert_first_finding(&result, Check::Gradients, "keeps only the last of 3 microbatches");
    let result = between(&baseline(), &Trainer { batch: "other", ..lacking });
    assert_first_finding(&result, Check::Inputs, "different batches");
    assert!(result.findings.iter().all(|finding| !finding.message.contains("partial sum")));
}
