//! Which module is blamed, in forward and in backward.

use super::*;

#[test]
fn rounding_passes_in_gradients_and_activations() {
    let result = between(&baseline(), &honest());
    assert_passes(&result, Check::Gradients);
    assert_passes(&result, Check::Activations);
    assert_eq!(result.activations.len(), SITES.len());
}

#[test]
fn a_module_is_blamed_for_what_it_adds_and_not_for_what_it_inherits() {
    // The gap comes in below its bound, and only a later module takes it beyond that.
    let result = with_bug(|step, name, values| {
        spoil_gradients(step, name, values);
        let sizes = [0.0, 0.012, 0.02, 0.02];
        SITES
            .iter()
            .zip(sizes)
            .filter(|it| *it.0 == name)
            .for_each(|it| add_noise(values, it.1, "bug"));
    });
    assert_first_finding(
        &result,
        Check::Activations,
        "in layers.1: what it gives layers.1.out is off",
    );
    assert_eq!(json!(result)["findings"][0]["module"], "layers.1");
    let read: JudgedPair = serde_json::from_value(json!(result)).unwrap();
    assert_eq!(read, result);
}

#[test]
fn an_activation_that_is_slightly_off_at_every_step_fails_by_itself() {
    let result = with_bug(|_, name, values| {
        scale(values, if SITES[..4].contains(&name) { 0.99 } else { 1.0 })
    });
    assert_first_finding(&result, Check::Activations, "in layers.0: its output is scaled by 0.9");
    assert_eq!(result.checks[&Check::Gradients], Status::Passed);
}

#[test]
fn a_flip_at_one_step_and_a_partial_sum_are_no_findings() {
    let flip = with_bug(|step, name, values| {
        scale(&mut values[..SIDE], if (step, name) == (2, SITES[0]) { 0.0 } else { 1.0 });
    });
    assert_passes(&flip, Check::Activations);
    let partial: Bug = |_, name, values| scale(values, if name == SITES[2] { 0.5 } else { 1.0 });
    assert_passes(&with_bug(partial), Check::Activations);
    let beside_a_bug = with_bug(|step, name, values| {
        spoil_gradients(step, name, values);
        scale(values, if name == SITES[2] { 0.5 } else { 1.0 });
    });
    assert_eq!(beside_a_bug.checks[&Check::Activations], Status::Passed);
}

#[test]
fn a_factor_in_backward_that_the_weights_do_not_show_is_passed_over() {
    let only_the_site: Bug = |step, name, values| {
        spoil_gradients(step, name, values);
        scale(values, if name == SITES[6] { 0.25 } else { 1.0 });
    };
    let a_partial_sum: Bug = |_, name, values| {
        scale_backward(name, values, 0.25);
        add_noise(values, if name == WEIGHTS[0] { 0.4 } else { 0.0 }, "bug");
    };
    for bug in [only_the_site, a_partial_sum] {
        let result = with_bug(bug);
        assert_first_finding(&result, Check::Gradients, "is off");
        assert_eq!(result.checks[&Check::Activations], Status::Passed);
    }
}

#[test]
fn a_factor_in_backward_is_a_divisor_only_if_the_candidate_has_as_many_of_something() {
    let message = |microbatches| {
        let step = passes(&vec![(24, 0.25, 0.0); microbatches]);
        let bug: Bug = |_, name, values| scale_backward(name, values, 0.25);
        between(&baseline(), &Trainer { bug, step, ..honest() }).findings[0].message.clone()
    };
    assert!(message(4).contains("as by a wrong divisor: the candidate has as many microbatches"));
    assert!(message(3).contains("on its way to layers.0") && !message(3).contains("divisor"));
}

#[test]
fn where_forward_agrees_backward_is_searched_whatever_its_scale() {
    let result = with_bug(|_, name, values| {
        scale(values, if name.starts_with("gradient") { 4.0 } else { 1.0 });
        scale_backward(name, values, 1.2);
    });
    assert_first_finding(&result, Check::Activations, "first parts on its way to layers.0");
    assert_first_finding(&result, Check::Activations, "gradient agrees is that of layers.1");
    assert_eq!(result.finding_modules[&0], "layers.0");
}

#[test]
fn pinning_is_fair_only_on_near_ties() {
    let pinned = |margin: f64| {
        let step = json!({"flips": {SITES[4]: {"tokens": 3, "margin": margin}}});
        between(&Trainer { step, ..baseline() }, &honest())
    };
    assert_passes(&pinned(0.01), Check::Routing);
    assert_first_finding(
        &pinned(0.5),
        Check::Routing,
        "the router in head sends tokens to experts",
    );
}

#[test]
fn one_token_stands_out_sooner_where_the_others_round_alike() {
    let bug: Bug = |_, name, values| {
        let is_after = name != SITES[0] && !name.starts_with("gradient") && name.contains('|');
        add_noise(&mut values[..SIDE], if is_after { 0.012 } else { 0.0 }, "bug");
    };
    let alike = between(&baseline(), &Trainer { bug, ..baseline() });
    assert_first_finding(&alike, Check::Activations, "layers.1.out is off (a token's gap of");
    assert_passes(&with_bug(bug), Check::Activations);
}

#[test]
fn a_bias_that_the_caller_adds_and_tokens_that_get_no_gradient_are_no_findings() {
    let deferred = with_bug(|_, name, values| {
        values.iter_mut().filter(|_| name == SITES[2]).for_each(|value| *value += 0.05);
    });
    assert_passes(&deferred, Check::Activations);

    fn pad(_: i64, name: &str, values: &mut [f32]) {
        scale(&mut values[..SIDE], if name.starts_with("gradient") { 0.0 } else { 1.0 });
    }
    let skipping: Bug = |step, name, values| {
        pad(step, name, values);
        scale(&mut values[..SIDE], if [SITES[0], SITES[3]].contains(&name) { 0.0 } else { 1.0 });
    };
    let result =
        between(&Trainer { bug: pad, ..baseline() }, &Trainer { bug: skipping, ..honest() });
    assert_passes(&result, Check::Activations);
}

#[test]
fn a_gap_that_pinning_or_a_later_norm_takes_away_is_still_a_finding() {
    let scaled =
        with_bug(|_, name, values| scale(values, if name == SITES[2] { 1.02 } else { 1.0 }));
    assert_first_finding(&scaled, Check::Activations, "in layers.1.out: its output is scaled");
    let biased = with_bug(|_, name, values| {
        values.iter_mut().filter(|_| name == SITES[4]).for_each(|value| *value += 0.05);
    });
    assert_first_finding(
        &biased,
        Check::Routing,
        "in head: the scores that choose experts are off",
    );
}
