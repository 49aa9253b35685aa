//! What is read from a model directly: dtypes, epsilons, dropout and rotary frequencies.

use super::*;

#[test]
fn a_coarser_softmax_and_another_epsilon_are_named() {
    let with = |dtype: &str, epsilon: f64| {
        let ops = json!([{"op": "softmax", "module": "layers.1", "dtype": dtype}]);
        Trainer { recording: json!({"ops": ops, "epsilons": {"norm": epsilon}}), ..baseline() }
    };
    let (fine, coarse) = (with("float32", 1e-6), with("bfloat16", 1e-6));
    let result = between(&fine, &coarse);
    assert_first_finding(&result, Check::Activations, "the softmax in layers.1 in bf16");
    assert_passes(&between(&coarse, &fine), Check::Activations);
    // A fused kernel has no softmax to be held to.
    assert!(between(&baseline(), &coarse).notes.iter().any(|note| note.contains("softmax")));
    let result = between(&fine, &with("float32", 1e-5));
    assert_first_finding(&result, Check::Activations, "norm has an epsilon of 1e-5");
}

#[test]
fn a_tolerance_lets_the_settings_differ_unless_a_control_hides_that() {
    let tensors = Tensors::new();
    let due = baseline().run(&tensors);
    let mut seen = Trainer { recording: json!({"drop_rates": [0.1]}), ..honest() }.run(&tensors);
    let terms = Terms::new(Criterion::Tolerance { atol: 0.1, rtol: 0.0 });
    assert_passes(&verdict_of(&Evidence::new(Some(&due), &seen, &terms)), Check::Loss);
    seen.observed.run.as_mut().unwrap().controls = vec!["no_dropout".into()];
    let result = verdict_of(&Evidence::new(Some(&due), &seen, &terms));
    assert_first_finding(&result, Check::Activations, "dropout of 0.1");
}

#[test]
fn rotary_frequencies_are_read_and_their_rounding_is_named() {
    let with = |values: [f64; 2], autocasts: bool| {
        let recording = json!({"frequencies": {"rotary": values}, "autocasts": autocasts});
        Trainer { recording, ..baseline() }
    };
    let (due, rounded) = ([1.0, 0.1], [1.0, 0.100_097_656_25]);
    let against = |seen, autocasts| between(&with(due, true), &with(seen, autocasts));
    assert_passes(&against([0.100_000_001, 1.0], true), Check::Activations);
    assert_first_finding(&against([1.0, 0.08], false), Check::Activations, "up to 25.00% from");
    assert_first_finding(&against(rounded, true), Check::Activations, "been rounded to bf16");
    assert_passes(&against([0.25, 0.025], true), Check::Activations);
    assert_passes(&against(rounded, false), Check::Activations);
}

#[test]
fn dropout_that_compiled_code_may_hide_and_a_small_reduction_are_no_findings() {
    let dropping = Trainer { recording: json!({"drop_rates": [0.1]}), ..baseline() };
    let compiled = Trainer { recording: json!({"is_partly_compiled": true}), ..honest() };
    assert_passes(&between(&dropping, &compiled), Check::Activations);
    assert_first_finding(&between(&dropping, &honest()), Check::Activations, "with no dropout");

    let recording = json!({"tensors": [{"name": "w", "elements": 9999, "is_trained": true}]});
    let calls = &["backward all_reduce bf16 gradients waited"];
    let logging = Trainer { recording, calls, ..honest() };
    assert_passes(&between(&baseline(), &logging), Check::Collectives);
}
