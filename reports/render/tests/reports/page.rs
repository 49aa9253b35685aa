use std::time::{Duration, Instant};

use crate::{Rendered, assert_in_order, synthetic};

#[test]
fn the_page_opens_with_the_matrix_and_failures_are_on_top() {
    let html = Rendered::new(&synthetic::failing()).text("report.html");
    let links = ["#pair-2", "#pair-3", "#pair-4", "#pair-1"];
    assert_in_order(&html, &[&[r#"id="matrix""#][..], &links, &["<svg"]].concat());
    assert_in_order(
        &html,
        &[
            r#"id="pair-2""#,
            "ran in bf16, not fp32",
            "not run: repeat",
            "noise band",
            "judged through step 16",
            "Gradient norm",
            "Share of each bound used",
            "model.layers.N.mlp.experts.*.up.weight",
            "bound 1.0e-5, share",
            "≠ 5",
            "parity run layouts.toml -k",
            "baseline loss",
            "5f1d0c9a77e2b384",
            "seq_len = 32",
        ],
    );
}

#[test]
fn a_failing_expert_is_not_hidden_by_the_others() {
    let mut result = synthetic::passing();
    let name = "model.layers.2.mlp.experts.0.up.weight";
    let expert = result.pairs[1].gradients.iter_mut().find(|it| it.tensor == name).unwrap();
    expert.gap = 3e-4;
    expert.passed = false;
    assert_in_order(&Rendered::new(&result).text("report.html"), &[name, "gap 3.0e-4", "✗ 30x"]);
}

#[test]
fn a_gap_that_is_always_zero_says_so() {
    let rendered = Rendered::new(&synthetic::passing());
    assert!(rendered.svg(0).contains("the gap is exactly 0 at every step"));
    assert!(!rendered.svg(1).contains("exactly 0"));
}

#[test]
fn a_png_shows_the_candidate_and_a_title() {
    let bytes = Rendered::new(&synthetic::passing()).files(".png").swap_remove(0);
    let mut reader = png::Decoder::new(bytes.as_slice()).read_info().unwrap();
    let mut pixels = vec![0_u8; reader.output_buffer_size()];
    let width = reader.next_frame(&mut pixels).unwrap().width as usize;
    let pixels = pixels.as_chunks::<3>().0;
    assert!(pixels.iter().filter(|&&pixel| pixel == [0xb8, 0x4a, 0x00]).count() > 20);
    assert!(pixels[..40 * width].iter().filter(|pixel| pixel[0] < 128).count() > 200);
}

#[test]
fn a_nan_is_marked_and_never_plotted() {
    let svg = Rendered::new(&synthetic::not_a_number()).svg(0);
    assert!(svg.contains("NaN or infinite"));
    assert_eq!(svg.matches("NaN").count(), 1);
}

#[test]
fn a_hundred_thousand_steps_stay_small_and_keep_their_spike() {
    let mut result = synthetic::long();
    let started = Instant::now();
    let rendered = Rendered::new(&result);
    // The promise of 2 s is for a release build.
    assert!(started.elapsed() < Duration::from_secs(if cfg!(debug_assertions) { 20 } else { 2 }));
    let html = rendered.text("report.html");
    assert!(html.len() < 2_000_000, "{} bytes", html.len());
    assert_in_order(&html, &["<td>61804</td>", "✗ 5.0e-1"]);

    // Halving the spike leaves the axes as they are, so only a drawn spike can tell the two apart.
    result.pairs[0].candidate.curve.loss[61_803] -= 0.25;
    assert!(Rendered::new(&result).svg(0) != rendered.svg(0));
}

#[test]
fn a_sweep_gets_one_overlay_that_names_its_failures_first() {
    let rendered = Rendered::new(&synthetic::sweep());
    assert_eq!(rendered.files(".png").len(), 101);
    assert_eq!(rendered.files(".overlay.svg").len(), 1);
    let legend = ["100 candidates against fsdp2", "A: ddp4+tp8 (fp32), FAIL", "94 others"];
    assert_in_order(&rendered.svg(100), &legend);
    let html = rendered.text("report.html");
    assert!(html.len() < 4_000_000, "{} bytes", html.len());
    assert!(html.contains("tp3, fsdp2+tp3"));
}
