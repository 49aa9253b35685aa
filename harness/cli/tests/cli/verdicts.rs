//! Each standard passes and fails, each check fails, and honest pairs raise no alarm.

use serde_json::{Value, json};

use crate::support::{
    MICRO, MICRO_CONFIG, Sandbox, assert_first_finding, assert_has, column, faulty, list, pair,
    preset, text,
};

const IN_BF16: &str = "{ layout = 'single', precision = 'bf16' }";

/// The result of one pair against `single`.
#[track_caller]
fn judged(candidate: &str, rest: &str, code: i32) -> Value {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", candidate, rest)].concat());
    sandbox.result("run", code)["pairs"][0].clone()
}

#[test]
fn bitwise_passes_equal_bits_and_fails_honest_rounding() {
    assert_eq!(judged("single", "expect = 'bitwise'", 0)["verdict"], "bitwise");
    let rounded = judged("tp2", "expect = 'bitwise'", 1);
    assert_first_finding(&rounded, "gradients", "equal bits are due");
}

#[test]
fn noise_passes_honest_rounding_and_fails_a_bug() {
    let honest = judged("tp2", "expect = 'noise'", 0);
    assert_eq!(honest["verdict"], "close");
    assert!(honest["band"]["loss_used"].as_f64().unwrap() < 1.0);
    let wrong = judged(&faulty("ddp2", "grad-scale"), "expect = 'noise'", 1);
    assert_first_finding(&wrong, "gradients", "2 times too large");
}

#[test]
fn two_precisions_are_judged_by_the_coarser() {
    let pair = judged(IN_BF16, "", 0);
    assert_eq!(pair["expected"], "noise");
    assert_eq!(pair["verdict"], "close");
}

#[test]
fn a_tolerance_holds_the_loss_and_compares_no_gradient() {
    for expect in ["expect = { atol = 1e-2 }", "expect = { rtol = 1e-2 }"] {
        let pair = judged(IN_BF16, expect, 0);
        assert_eq!(pair["checks"]["loss"], "passed");
        assert_eq!(pair["checks"]["grad_norm"], "not run");
        assert_eq!(pair["checks"]["gradients"], "not run");
    }
    let tight = judged(IN_BF16, "expect = { atol = 1e-9, rtol = 1e-9 }", 1);
    assert_first_finding(&tight, "loss", "the tolerance is");
}

#[test]
fn a_wide_tolerance_excuses_no_other_check() {
    let pair = judged(&faulty("fsdp2", "no-backward-gather"), "expect = { atol = 1 }", 1);
    assert_first_finding(&pair, "collectives", "0 seen");
}

#[test]
fn diverge_passes_only_a_divergence_in_the_check_that_it_names() {
    let wrong = faulty("ddp2", "grad-scale");
    assert_eq!(judged(&wrong, "expect = 'diverge'", 0)["verdict"], "diverged");
    assert_eq!(judged(&wrong, "expect = { diverge = 'gradients' }", 0)["passed"], true);
    let honest = judged("ddp2", "expect = 'diverge'", 1);
    assert_has(text(&honest["reason"]), "no check found one");
    let other = judged(&wrong, "expect = { diverge = 'collectives' }", 1);
    assert_has(text(&other["reason"]), "only other checks failed");
}

/// `routing` fails among the faults, and `golden` among the goldens.
#[test]
fn each_check_fails_under_a_fault_that_breaks_it() {
    for (layout, fault, checks) in [
        ("single", "own-init", vec!["inputs", "loss"]),
        ("ddp2", "skip-grad-sync", vec!["collectives", "replicas"]),
        ("ddp2", "grad-scale", vec!["gradients", "grad_norm"]),
        ("fsdp2", "no-weight-decay", vec!["update"]),
        ("ddp4", "unordered-sum", vec!["repeat"]),
    ] {
        let pair = judged(&faulty(layout, fault), "", 1);
        for check in checks {
            assert_eq!(pair["checks"][check], "failed", "{fault}: {check}");
            assert!(column(&pair["findings"], "check").contains(&check), "{fault}: {check}");
        }
    }
}

#[test]
fn a_required_check_that_did_not_run_is_an_error() {
    assert_eq!(judged("tp2", "require = ['gradients']", 0)["passed"], true);
    let pair = judged("tp2", "require = ['gradients']\nexpect = { atol = 1e-4 }", 3);
    assert_eq!(pair["verdict"], "error");
    assert_has(text(&pair["reason"]), "requires the check `gradients`");
}

#[test]
fn nan_on_both_sides_is_a_loss_finding_and_no_expected_divergence() {
    let head = MICRO.replace("steps = 3, lr = 3e-3", "steps = 8, lr = 1e6, weight_decay = 1000");
    let pairs = pair("fsdp2", "['ddp2', 'tp2']", "") + &pair("fsdp2", "ddp2", "expect = 'diverge'");
    let result = Sandbox::with(&(head + &pairs)).result("run", 1);
    for pair in list(&result["pairs"]) {
        assert_eq!(pair["baseline"]["loss"][7], "nan");
        assert_eq!(pair["candidate"]["loss"][7], "nan");
        assert_eq!(pair["checks"]["loss"], "failed");
        assert_eq!(pair["passed"], false);
    }
    assert_has(text(&result["pairs"][2]["reason"]), "the baseline's loss is not finite");
}

#[test]
fn an_honest_update_passes_however_strong_the_weight_decay() {
    let head = MICRO.replace("lr = 3e-3", "lr = 1, weight_decay = 10");
    Sandbox::with(&(head + &pair("fsdp2", "ddp2", ""))).parity("run", 0);
}

/// A slice of what scripts/false_alarms.py draws.
#[test]
fn honest_pairs_of_many_shapes_raise_no_false_alarm() {
    let sandbox = Sandbox::new();
    let arms = [
        "layout = 'tp3'",
        "layout = 'fsdp3+tp2', sequence_parallel = true",
        "layout = 'ddp2+fsdp3'",
        "layout = 'tp2', loss_parallel = true, microbatches = 3",
        "layout = 'cp3+tp2'",
        "layout = 'ddp2+pp2', schedule = 'gpipe'",
        "layout = 'fsdp2+cp2', recompute = true",
        "layout = 'tp3+pp2', resume = { step = 3, layout = 'fsdp2' }",
        "layout = 'fsdp2+ep2'",
        "layout = 'fsdp2+tp2+ep4'",
    ];
    for (seed, arm) in arms.into_iter().enumerate() {
        let mut config: Value = serde_json::from_str(MICRO_CONFIG).unwrap();
        for (key, size) in [
            ("vocab_size", 37 + 14 * seed),
            ("hidden_size", [24, 48, 36][seed % 3]),
            ("intermediate_size", 42 + 6 * seed),
            ("num_hidden_layers", 2 + seed % 2),
            ("num_attention_heads", 6),
            ("num_key_value_heads", 6),
        ] {
            config[key] = json!(size);
        }
        config["tie_word_embeddings"] = json!(seed % 3 == 1);
        sandbox.write(&format!("honest/{seed}.json"), config.to_string());
        let model = if arm.contains("+ep") {
            "preset = 'deepseek-tiny'".to_owned()
        } else {
            format!("config = '{seed}.json'")
        };
        let lr = [3e-4, 1e-3, 3e-3, 1e-2][seed % 4];
        let head = format!(
            "model = {{ {model}, seed = {seed} }}\n\
             data = {{ seed = {seed}, seq_len = 12, global_batch = 12 }}\n\
             train = {{ steps = 6, lr = {lr} }}\n"
        );
        let pairs = pair("single", &format!("{{ {arm} }}"), "precision = ['fp32', 'bf16']");
        sandbox.write(&format!("honest/{seed}.toml"), head + &pairs);
    }
    sandbox.parity("run honest", 0);
    let result = sandbox.json("parity-out/result.json");
    assert_eq!(column(&result["pairs"], "expected"), ["noise"; 20]);
}

#[test]
fn honest_routing_passes_against_noise_arms() {
    let pairs = pair("single", "tp2", "noise = ['fsdp2', 'cp2']");
    let result = Sandbox::with(&(preset("deepseek-tiny") + &pairs)).result("run", 0);
    assert_eq!(result["pairs"][0]["checks"]["routing"], "passed");
}
