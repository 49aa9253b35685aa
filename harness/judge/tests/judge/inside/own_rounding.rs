//! What a trainer's own rounding excuses, and what it does not.

use parity_judge::{is_near_miss, needs_own_rounding};

use super::*;

/// As from a long sum early in backward.
fn round_more(step: i64, name: &str, values: &mut [f32]) {
    let seed = format!("own {step} {name}");
    if name.ends_with("weight") {
        add_noise(values, 5.5 * GRADIENT_NOISE, &seed);
    } else if name == "gradient|32|0|layers.0" {
        add_noise(values, 10.0 * SITE_NOISE, &seed);
    }
}

/// Allows for the rounding of a trainer whose step in a finer precision is the baseline's.
fn with_own_rounding(bug: Bug) -> JudgedPair {
    let tensors = Tensors::new();
    let seen = Trainer { bug, ..honest() }.run(&tensors);
    let own = Trainer { bug: round_more, ..honest() }.run(&tensors);
    let mut fine = baseline().run(&tensors);
    fine.measured.curve.loss[0] += 1e-6;
    let adjust = |noise: Noise| noise.with_own(&own.measured, &fine.measured).unwrap();
    judged_with(&baseline().run(&tensors), &Shadow(&baseline(), &tensors), &seen, adjust)
}

#[test]
fn a_narrow_miss_is_one_even_if_its_place_in_backward_is_named() {
    let narrow = with_bug(round_more);
    assert_first_finding(&narrow, Check::Activations, "backward first parts");
    assert!(is_near_miss(&narrow));
    assert!(needs_own_rounding(&narrow));
    assert!(!needs_own_rounding(&between(&baseline(), &honest())));
    assert!(with_own_rounding(round_more).passed);
}

#[test]
fn a_trainers_own_rounding_excuses_nothing_in_forward() {
    let scaled: Bug = |_, name, values| {
        scale(values, if name == "output|32|0|layers.0" { 1.03 } else { 1.0 });
    };
    assert!(!is_near_miss(&with_bug(scaled)));
    assert_first_finding(&with_own_rounding(scaled), Check::Activations, "part in layers.0");

    let at_one_step = with_bug(|step, name, values| {
        round_more(step, name, values);
        let is_off = step == 1 && name == "output|32|0|layers.0";
        scale(values, if is_off { 1.03 } else { 1.0 });
    });
    assert_first_finding(&at_one_step, Check::Activations, "part in layers.0");
    assert!(!needs_own_rounding(&at_one_step));
}

#[test]
fn a_trainers_own_rounding_is_not_named_ahead_of_its_bug() {
    let halved: Bug = |step, name, values| {
        round_more(step, name, values);
        scale(values, if name == "layers.0.weight" { 0.5 } else { 1.0 });
    };
    assert!(needs_own_rounding(&with_bug(halved)));
    assert_first_finding(&with_own_rounding(halved), Check::Gradients, "layers.0.weight is half");

    let in_backward: Bug = |step, name, values| {
        round_more(step, name, values);
        if ["gradient|32|0|layers.0", "layers.0.weight"].contains(&name) {
            add_noise(values, 0.5, "bug");
        }
    };
    assert_first_finding(&with_own_rounding(in_backward), Check::Activations, "way to layers.0");
}
