//! `approx`'s macros, on what was recorded.

use parity_burn::approx::{
    assert_abs_diff_eq, assert_relative_eq, assert_relative_ne, assert_ulps_eq, assert_ulps_ne,
};

use crate::support::{ACCUMULATED, PLAIN, Training, pair, run};

#[test]
fn curves_and_tensors_are_near_only_if_their_numbers_and_their_shapes_are() {
    let honest = run(pair(PLAIN, ACCUMULATED));
    let (baseline, candidate) = (&honest.baseline, &honest.candidate);
    assert_relative_eq!(baseline.curve, candidate.curve, max_relative = 1e-4);
    assert_ulps_eq!(baseline.curve, candidate.curve, max_ulps = 1000);
    let gradient = baseline.gradient(1, "first.weight").unwrap();
    assert_abs_diff_eq!(gradient, candidate.gradient(1, "first.weight").unwrap(), epsilon = 1e-6);
    assert_eq!(
        baseline.weight(0, "frozen.bias").unwrap(),
        candidate.weight(0, "frozen.bias").unwrap()
    );
    assert_relative_ne!(
        baseline.weight(0, "norm.gamma").unwrap(),
        baseline.weight(5, "norm.gamma").unwrap()
    );

    let mut flat = gradient.clone();
    flat.shape = vec![flat.values.len()];
    assert_relative_ne!(gradient, flat);
    let mut without_norm = baseline.curve.clone();
    without_norm.grad_norm[2] = None;
    assert_relative_ne!(baseline.curve, without_norm);

    let faster = run(pair(PLAIN, Training { rate: 2e-2, ..PLAIN }));
    assert_relative_ne!(faster.baseline.curve, faster.candidate.curve, max_relative = 1e-4);
    assert_ulps_ne!(faster.baseline.curve, faster.candidate.curve, max_ulps = 1000);
}

#[test]
fn a_tensor_that_was_not_recorded_is_an_error_that_says_what_was() {
    let outcome = run(pair(PLAIN, PLAIN));
    let problem = |step, name| outcome.baseline.gradient(step, name).unwrap_err().to_string();
    assert!(problem(1, "norm.gama").contains("`norm.gamma`"));
    assert!(problem(6, "norm.gamma").contains("the first 5"));
}
