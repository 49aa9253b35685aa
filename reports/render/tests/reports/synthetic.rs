//! Made-up results that look like real ones. The tests and the gallery share them.

use parity_schema::arm::Precision;
use parity_schema::collective::{Axis, Count, Dtype, Kind, Phase};
use parity_schema::record::Curve;
use parity_schema::result::{
    ArmResult, Band, Check, Expected, Finding, LeftOut, PairResult, Platform, RunResult,
    ScenarioInfo, Status, TensorGap, Verdict,
};
use parity_schema::settings::Training;

/// A pair with equal bits, and one within its noise.
pub(crate) fn passing() -> RunResult {
    run(vec![pair("ddp2", 20, 0.0), pair("ddp2+tp2", 20, 1e-7)])
}

/// In order: a pass, a divergence, a crash and a skip.
pub(crate) fn failing() -> RunResult {
    let stopped = |candidate: &str, verdict: Verdict, reason: &str| PairResult {
        verdict,
        reason: Some(reason.to_owned()),
        ..PairResult::unjudged("layouts".into(), format!("fsdp2 vs {candidate}"), Expected::Noise)
    };
    run(vec![
        pair("ddp2", 20, 0.0),
        wrong_dtype("ddp2+tp2"),
        stopped("pp2", Verdict::Error, "rank 1 panicked:\nindex out of range"),
        stopped("cp2", Verdict::Skipped, "needs a GPU"),
    ])
}

pub(crate) fn not_a_number() -> RunResult {
    let mut pair = pair("ddp2+tp2", 20, 1e-7);
    pair.candidate.curve.loss[12..].fill(f64::NAN);
    pair.candidate.curve.grad_norm[11..].fill(Some(f64::INFINITY));
    pair.max_loss_gap = Some(f64::NAN);
    fail(&mut pair, Check::Loss, "the candidate's loss is nan", 13);
    run(vec![pair])
}

/// 100 pairs, two of which fail.
pub(crate) fn sweep() -> RunResult {
    let pairs = (0..100).map(|index: i32| {
        let layout = format!("ddp{}+tp{}", index / 10 + 1, index % 10 + 1);
        match index {
            37 | 81 => wrong_dtype(&layout),
            _ => pair(&layout, 20, 1e-8 * f64::from(1 + index % 17)),
        }
    });
    let reason = "3 does not divide the 4 key/value heads";
    let left_out =
        ["tp3", "fsdp2+tp3"].map(|it| LeftOut { layout: it.into(), reason: reason.into() });
    RunResult { left_out: left_out.into(), ..run(pairs.collect()) }
}

/// 100,000 steps, whose only fault is a spike at step 61,804.
pub(crate) fn long() -> RunResult {
    let mut pair = pair("ddp2+tp2", 100_000, 1e-7);
    pair.candidate.curve.loss[61_803] += 0.5;
    pair.max_loss_gap = Some(0.5);
    fail(&mut pair, Check::Loss, "the losses differ by 0.5", 61_804);
    run(vec![pair])
}

/// Two equal nights, and then one on which both arms of the first pair moved alike.
pub(crate) fn nights() -> Vec<(String, RunResult)> {
    let mut drifted = passing();
    let moved = &mut drifted.pairs[0];
    moved.baseline.curve.loss[4] += 1e-6;
    moved.candidate.curve.loss[4] += 1e-6;
    fail(moved, Check::Golden, "the loss is not the accepted one", 5);
    drifted.passed = false;
    let runs = [
        ("monday", "a11ce00", passing()),
        ("tuesday", "b0bb1e5", passing()),
        ("wednesday", "c0ffee1", drifted),
    ];
    runs.map(|(night, commit, run)| {
        (night.to_owned(), RunResult { commit: Some(commit.into()), ..run })
    })
    .into()
}

fn run(pairs: Vec<PairResult>) -> RunResult {
    RunResult {
        format: parity_schema::FORMAT,
        passed: pairs.iter().all(|pair| pair.passed),
        complete: true,
        started: "2025-01-06T02:00:00Z".into(),
        seconds: 4.2,
        command: "parity run layouts.toml".into(),
        platform: Platform {
            key: "cpu-x86_64".into(),
            device: "cpu".into(),
            ..Platform::default()
        },
        scenarios: vec![ScenarioInfo {
            name: "layouts".into(),
            path: "layouts.toml".into(),
            model: Some("llama-tiny".into()),
            checkpoint_digest: Some("5f1d0c9a77e2b384".into()),
            settings: Some(Training::new(32, 8, 20, 3e-3)),
            ..ScenarioInfo::default()
        }],
        pairs,
        ..RunResult::default()
    }
}

/// A passing pair whose gaps are about `noise`.
fn pair(candidate: &str, steps: i64, noise: f64) -> PairResult {
    let (expected, verdict) = if noise > 0.0 {
        (Expected::Noise, Verdict::Close)
    } else {
        (Expected::Bitwise, Verdict::Bitwise)
    };
    let mut pair =
        PairResult::unjudged("layouts".into(), format!("fsdp2 vs {candidate}"), expected);
    for check in [Check::Inputs, Check::Collectives, Check::Gradients, Check::GradNorm, Check::Loss]
    {
        pair.checks.insert(check, Status::Passed);
    }
    let limits: Vec<f64> = (1..=steps).map(|step| 2e-6 * (step as f64).sqrt()).collect();
    let band = Band {
        steps: (1..=steps).collect(),
        loss: limits.clone(),
        grad_norm: limits,
        loss_used: noise / 2e-6,
        grad_norm_used: Some(noise / 4e-6),
    };
    PairResult {
        verdict,
        passed: true,
        max_loss_gap: Some(noise * (steps as f64).sqrt()),
        first_differing_step: (noise > 0.0).then_some(2),
        judged_through_step: Some(steps * 4 / 5),
        baseline: arm("fsdp2", steps, 0.0),
        candidate: arm(candidate, steps, noise),
        notes: vec!["a scale error below 1e-5 would not be seen".into()],
        band: (noise > 0.0).then_some(band),
        gradients: gradients(noise),
        rerun: format!("parity run layouts.toml -k 'fsdp2 vs {candidate}'"),
        ..pair
    }
}

fn wrong_dtype(candidate: &str) -> PairResult {
    let mut pair = pair(candidate, 20, 2e-4);
    pair.candidate.collectives[0].dtype = Dtype::Bf16;
    fail(&mut pair, Check::Collectives, "the backward all_reduce ran in bf16, not fp32", 1);
    fail(&mut pair, Check::Gradients, "the gradient was rounded to bf16", 1);
    pair
}

fn fail(pair: &mut PairResult, check: Check, message: &str, step: i64) {
    pair.verdict = Verdict::Diverged;
    pair.passed = false;
    pair.checks.insert(check, Status::Failed);
    pair.findings.push(Finding { check, message: message.into(), step: Some(step), tensor: None });
}

fn arm(layout: &str, steps: i64, noise: f64) -> ArmResult {
    let times = || (0..steps).map(|step| step as f64);
    let drift = |time: f64| noise * time.sqrt() * (time * 2.3 + noise * 1e8).sin();
    let fall = |time: f64| (-3.0 * time / steps as f64).exp() + 0.01 * (time * 1.7).sin();
    let curve = Curve {
        steps: (1..=steps).collect(),
        loss: times().map(|time| 2.5 + 3.0 * fall(time) + drift(time)).collect(),
        grad_norm: times().map(|time| Some(1.0 + 2.0 * fall(time) - drift(time))).collect(),
    };
    let phase = Phase::Backward;
    let kind = Kind::AllReduce;
    let axis = Axis::Ddp;
    let seen = Count { phase, kind, axis, dtype: Dtype::Fp32, count: 5, elements: 184_832 };
    ArmResult {
        name: layout.into(),
        layout: Some(layout.into()),
        precision: Some(Precision::Fp32),
        curve,
        collectives_due: vec![Count { elements: 0, ..seen }],
        collectives: vec![seen],
        ..ArmResult::default()
    }
}

fn gradients(noise: f64) -> Vec<TensorGap> {
    let parts = ["self_attn.q_proj", "self_attn.o_proj", "mlp.experts.0.up", "mlp.experts.1.up"];
    let mut names = vec!["model.embed_tokens.weight".to_owned()];
    for layer in 0..4 {
        names.extend(parts.map(|part| format!("model.layers.{layer}.{part}.weight")));
    }
    names.push("lm_head.weight".to_owned());
    let bound = if noise > 0.0 { 1e-5 } else { 0.0 };
    let gaps = names.into_iter().rev().enumerate().map(|(index, tensor)| {
        let gap = noise * (1 + index * 7 % 50) as f64;
        TensorGap { step: 1, tensor, gap, bound, scale: 1.0, passed: gap <= bound }
    });
    gaps.collect()
}
