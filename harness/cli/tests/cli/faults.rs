//! Every planted fault is caught, and its first finding points at its cause.

use serde_json::Value;

use crate::support::{
    MICRO, Sandbox, assert_first_finding, assert_has, column, faulty, list, pair, preset, text,
};

/// Each fault, the check of its first finding, and words of that finding.
const FIRST_FINDINGS: [(&str, &str, &str); 42] = [
    ("uncast-collective", "collectives", "over ddp ran in bf16, and is due in"),
    ("no-backward-gather", "collectives", "backward all-gather over fsdp due, 0 seen"),
    ("unwaited-collective", "collectives", "was never waited for"),
    ("read-before-wait", "collectives", "was read before its wait"),
    ("own-init", "inputs", "different weights"),
    ("grad-scale", "gradients", "every gradient is exactly 2 times too large"),
    ("skip-grad-sync", "collectives", "backward all-reduce over ddp due, 0 seen"),
    ("mean-of-means", "gradients", "takes a mean of means: its ranks weigh alike"),
    ("local-clip-norm", "update", "clipped by a gradient norm"),
    ("replicated-norm-twice", "update", "clipped by a gradient norm"),
    ("no-weight-decay", "update", "weight decay was left out"),
    ("stale-gather", "update", "stale weights"),
    ("partial-input-grad", "collectives", "backward all-reduces over tp due"),
    ("fused-split", "inputs", "different weights"),
    ("tied-grad-twice", "gradients", "embed_tokens.weight is exactly 2 times too large"),
    ("cleared-accumulation", "gradients", "some of the batch is missing"),
    ("last-microbatch-unsynced", "gradients", "a missing reduction"),
    ("bf16-accumulation", "gradients", "bf16"),
    ("unordered-sum", "repeat", "no fixed order"),
    ("extra-all-to-all", "collectives", "forward all-to-alls over ep due"),
    ("missing-all-to-all", "collectives", "backward all-to-alls over ep due"),
    ("expert-grad-unscattered", "collectives", "reduce-scatter over expert_fsdp due, 0 seen"),
    ("expert-scatter-first", "collectives", "reduce-scatter over expert_fsdp came before"),
    ("wrong-routing", "routing", "the scores that choose experts"),
    ("expert-grad-scale", "gradients", "exactly 2 times too large"),
    ("router-grad-unsummed", "collectives", "all-reduce over tp due, 0 seen"),
    ("experts-left-out-of-norm", "update", "clipped by a gradient norm"),
    ("rope-key-unsummed", "collectives", "backward all-reduces over tp due"),
    ("sp-norm-unsummed", "collectives", "root: 1 backward all-reduce over tp due, 0 seen"),
    ("cp-no-grad-sync", "collectives", "all-reduce over cp due, 0 seen"),
    ("cp-loss-scale", "gradients", "every gradient is exactly 2 times too large"),
    ("pp-rescale", "gradients", "% of the baseline's in it"),
    ("pp-tied-unsynced", "collectives", "tied embedding"),
    ("resume-drops-state", "update", "resumed state is not its saved state"),
    ("one-ulp-gradient", "gradients", "model.norm.weight differs in one element, number "),
    ("head-norm-unsummed", "collectives", "1 backward all-reduce over tp due, 0 seen"),
    ("zero2-last-microbatch", "gradients", "some of the batch is missing"),
    ("aux-loss-times-ranks", "gradients", "so it is scaled by the number of ranks"),
    ("microbatch-mean-of-means", "gradients", "a mean of means: its microbatches weigh alike"),
    ("attention-crosses-documents", "activations", "model.layers.0.self_attn.o_proj"),
    ("overflow-not-skipped", "update", "rank 1 did not skip the update"),
    ("grads-left-scaled", "gradients", "that is the loss scale, so it was never unscaled"),
];

/// Replays the catalogue. `exceptions` take the place of rows, each in one precision.
fn assert_replay(flags: &str, left_out: &[&str], exceptions: &[[&str; 4]]) {
    let result = Sandbox::empty().result(&format!("faults --run --steps 3 {flags}"), 0);
    for (fault, check, words) in FIRST_FINDINGS {
        let pairs: Vec<&Value> =
            list(&result["pairs"]).iter().filter(|pair| pair["scenario"] == fault).collect();
        let precisions = match fault {
            _ if left_out.contains(&fault) => 0,
            "uncast-collective" | "overflow-not-skipped" | "grads-left-scaled" => 1,
            _ => 2,
        };
        assert_eq!(pairs.len(), precisions, "{fault}");
        for pair in pairs {
            let precision = text(&pair["candidate"]["precision"]);
            match exceptions.iter().find(|row| row[0] == fault && row[1] == precision) {
                Some(row) => assert_first_finding(pair, row[2], row[3]),
                None => assert_first_finding(pair, check, words),
            }
        }
    }
}

#[test]
fn the_catalogue_lists_the_faults_that_are_pinned_here() {
    let catalogue = Sandbox::empty().result("faults", 0);
    assert_eq!(column(&catalogue, "name"), FIRST_FINDINGS.map(|row| row.0));
}

#[test]
fn every_fault_is_caught_by_the_check_nearest_its_cause() {
    let exceptions = [
        // bf16 noise hides these ones' gradients.
        ["mean-of-means", "bf16", "update", "a mean of ranks' means"],
        ["microbatch-mean-of-means", "bf16", "update", "or of microbatches'"],
        ["aux-loss-times-ranks", "fp32", "activations", "so it is scaled by the number of ranks"],
    ];
    assert_replay("", &[], &exceptions);
}

#[test]
fn under_exact_arithmetic_every_fault_is_caught_and_a_wrong_op_is_named() {
    let op = "the bits first part at step 1, in the gradient of lm_head";
    let attention =
        "the bits first part at step 1, in the output of model.layers.0.self_attn.softmax";
    let mut located = Vec::new();
    for (fault, words) in [
        ("mean-of-means", op),
        ("microbatch-mean-of-means", op),
        ("cp-loss-scale", op),
        ("aux-loss-times-ranks", "so it is scaled by the number of ranks"),
        ("attention-crosses-documents", attention),
    ] {
        located.extend(["fp32", "bf16"].map(|precision| [fault, precision, "gradients", words]));
    }
    let native = ["unordered-sum", "overflow-not-skipped", "grads-left-scaled"];
    assert_replay("--exact", &native, &located);
}

#[test]
fn the_replay_shows_what_fixed_tolerances_would_have_missed() {
    let table = Sandbox::empty().parity("faults --run --steps 2 -k no-backward-gather", 0).stdout;
    assert_has(&table, "loss within 5%");
    let row: Vec<&str> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, ["no-backward-gather", "fp32", "missed", "missed", "missed", "collectives"]);
}

#[test]
fn a_missing_gather_fails_the_pair_though_the_losses_are_equal() {
    let pairs = pair("fsdp4+ep2", &faulty("fsdp4+ep2", "no-backward-gather"), "");
    let result = Sandbox::with(&(preset("deepseek-tiny") + &pairs)).result("run --steps 2", 1);
    let pair = &result["pairs"][0];
    assert_eq!(pair["baseline"]["loss"], pair["candidate"]["loss"]);
    assert!(pair["first_differing_step"].is_null());
    assert_eq!(pair["verdict"], "diverged");
    assert_has(
        &column(&pair["findings"], "message").join("\n"),
        "layer 2 experts: 1 backward all-gather over expert_fsdp due, 0 seen",
    );
}

#[test]
fn a_fault_that_the_precision_makes_inert_runs_honestly_and_says_so() {
    let pairs = pair("fsdp2", &faulty("ddp2", "uncast-collective"), "");
    let output = Sandbox::with(&[MICRO, &pairs].concat()).parity("run", 0);
    assert_has(&output.stdout, "`uncast-collective` is inert in this precision");
}

#[test]
fn a_fault_that_the_arm_cannot_host_is_bad_input() {
    for (layout, fault, words) in [
        ("single", "grad-scale", "needs ddp or fsdp"),
        ("ddp2", "mean-of-means", "needs an ignore_id"),
        ("ddp2", "wrong-routing", "needs a routing bias"),
        ("ddp2", "grad-scael", "did you mean `grad-scale`?"),
    ] {
        Sandbox::with(&[MICRO, &pair("single", &faulty(layout, fault), "")].concat())
            .refuses("run", &["parity.toml:6:", words]);
    }
}

#[test]
fn a_bf16_accumulation_is_caught_even_where_an_fp32_reduction_follows() {
    let arm = "{ layout = 'ddp2', microbatches = 2, fault = 'bf16-accumulation' }";
    let result = Sandbox::with(&(MICRO.to_owned() + &pair("single", arm, "precision = 'bf16'")))
        .result("run", 1);
    assert_first_finding(&result["pairs"][0], "gradients", "holds only bf16 values");
}

#[test]
fn a_fault_that_could_never_strike_is_refused() {
    let scenario =
        |fault| Sandbox::with(&(MICRO.to_owned() + &pair("single", &faulty("fsdp2", fault), "")));
    scenario("stale-gather").refuses("run --steps 1", &["two steps"]);
    let never_ignored = scenario("mean-of-means");
    never_ignored.replace("parity.toml", "seq_len = 8", "ignore_id = -100, seq_len = 8");
    never_ignored.refuses("run", &["uneven counts"]);
}
