//! Errors in the gradients that are smaller than a whole tensor's bound.

use super::*;

#[test]
fn one_percent_on_every_gradient_shows_over_the_steps() {
    let result = with_bug(|_, name, values| {
        scale(values, if name.ends_with("weight") { 1.01 } else { 1.0 })
    });
    assert_first_finding(
        &result,
        Check::Gradients,
        "over 6 steps the whole gradient is scaled by 1.010",
    );
}

#[test]
fn three_percent_on_one_gradient_shows_at_one_step() {
    let result = with_bug(|step, name, values| {
        scale(values, if (step, name) == (4, WEIGHTS[0]) { 1.03 } else { 1.0 });
    });
    assert_first_finding(
        &result,
        Check::Gradients,
        "at step 4 the gradient of layers.0.weight is scaled by 1.03",
    );
}

#[test]
fn one_row_shows_though_the_tensor_is_within_its_bound() {
    let result = with_bug(|_, name, values| {
        scale(&mut values[5 * SIDE..6 * SIDE], if name == WEIGHTS[2] { 0.8 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "is scaled by 0.80 in row 5 (a row's gap");
}

#[test]
fn rows_that_one_gradient_alone_has_lost_are_no_missing_batch() {
    let result = with_bug(|_, name, values| {
        scale(&mut values[..5 * SIDE], if name == WEIGHTS[0] { 0.0 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "is scaled by 0.00 in rows 0 to 4");
}

#[test]
fn a_finding_that_repeats_in_every_layer_is_made_once() {
    let result = with_bug(|_, name, values| {
        scale(values, if WEIGHTS[..2].contains(&name) { 0.7 } else { 1.0 });
    });
    assert_first_finding(&result, Check::Gradients, "the same holds for 1 more of layers.*.weight");
    assert_eq!(result.findings.len(), 1);
    assert!(!result.findings[0].message.contains("reduction"));
}
