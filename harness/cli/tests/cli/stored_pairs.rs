//! A pair that `--records` has stored is judged again, with no training, as it was judged then.

use parity_spec::{TensorSet, write_tensors};
use serde_json::Value;

use crate::support::{
    MICRO, Sandbox, assert_first_finding, assert_has, column, faulty, list, pair, preset, text,
    trainer_pair,
};

const RECORDS: &str = "parity-out/records/parity";

/// Runs the sandbox's scenario, and then takes away all that training would need.
#[track_caller]
fn stored(sandbox: &Sandbox, flags: &str, code: i32) -> Value {
    let result = sandbox.result(&format!("run --records {flags}"), code);
    for name in ["parity.toml", "micro.json", "metrics.sh"] {
        std::fs::remove_file(sandbox.path(name)).unwrap();
    }
    result
}

#[track_caller]
fn assert_judged_alike(one: &Value, other: &Value) {
    for key in ["verdict", "checks", "findings", "band", "gradients"] {
        assert_eq!(one[key], other[key], "{}: {key}", one["name"]);
    }
}

fn honest_tp2() -> Sandbox {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "tp2", "")].concat());
    stored(&sandbox, "", 0);
    sandbox
}

#[test]
fn every_standard_and_every_check_gives_the_same_result_again() {
    let faults = [
        faulty("single", "own-init"),
        faulty("ddp2", "skip-grad-sync"),
        faulty("fsdp2", "no-backward-gather"),
        faulty("fsdp2", "no-weight-decay"),
        faulty("fsdp2", "stale-gather"),
        faulty("ddp4", "unordered-sum"),
        "{ layout = 'tp2', resume = { step = 1, layout = 'ddp2' }, fault = 'resume-drops-state' }"
            .into(),
    ];
    let pairs = [
        pair("single", "['single', 'tp2']", "precision = ['fp32', 'bf16']"),
        pair("single", &format!("[{}]", faults.join(", ")), ""),
        pair("fsdp2", &faulty("ddp2", "grad-scale"), "expect = 'diverge'"),
        pair("single", "tp2", "expect = { atol = 1e-3 }\nrequire = ['gradients']"),
        pair("single", "tp2", "noise = ['ddp2', 'fsdp4']"),
        pair("golden", "tp2", ""),
    ];
    let sandbox = Sandbox::with(&(MICRO.to_owned() + &pairs.concat()));
    let then = stored(&sandbox, "", 3);
    assert_eq!(sandbox.result("judge", 3), then);
    for check in ["inputs", "collectives", "repeat", "update", "replicas", "gradients", "golden"] {
        assert!(list(&then["pairs"]).iter().any(|it| it["checks"][check] == "failed"), "{check}");
    }
}

#[test]
fn between_the_probes_of_a_long_run_each_gradients_norm_is_held() {
    let long = MICRO.replace("steps = 3", "steps = 12");
    let sandbox = Sandbox::with(&(long + &pair("single", "tp2", "")));
    let then = stored(&sandbox, "", 0);
    assert_eq!(then["pairs"][0]["coverage"]["gradients"]["norm_steps"], 10);

    let file = format!("{RECORDS}/tp2.fp32/gradient_norms.jsonl");
    let mut lines: Vec<Value> =
        sandbox.read(&file).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let norm = &mut lines[6]["norms"]["model.norm.weight"];
    *norm = (0.9 * norm.as_f64().unwrap()).into();
    sandbox.write(&file, String::from_iter(lines.iter().map(|line| format!("{line}\n"))));
    let words = "at step 7 the gradient of model.norm.weight has 0.900 times the baseline's norm";
    assert_first_finding(&sandbox.first_pair("judge", 1), "gradients", words);

    sandbox.write(&file, "{\"step\": 1, \"norms\": [");
    assert_has(text(&sandbox.first_pair("judge", 3)["reason"]), "gradient_norms.jsonl: ");
    sandbox.write(&file, "");
    assert_has(text(&sandbox.first_pair("judge", 3)["reason"]), "which it now lacks");
}

#[test]
fn routing_that_was_pinned_is_judged_again() {
    let head = preset("deepseek-tiny").replace("lr =", "load_balance_rate = 0.05, lr =");
    let candidates = format!("['tp2+ep2', {}]", faulty("single", "wrong-routing"));
    let sandbox = Sandbox::with(&(head + &pair("single", &candidates, "precision = 'bf16'")));
    let then = stored(&sandbox, "", 1);
    assert_eq!(sandbox.result("judge", 1), then);
    assert_eq!(then["pairs"][0]["checks"]["routing"], "passed");
    assert_eq!(then["pairs"][1]["checks"]["routing"], "failed");
}

#[test]
fn the_op_at_which_exact_arms_part_is_named_again() {
    let head = MICRO.replace("steps = 3,", "steps = 4, arithmetic = 'exact',");
    let sandbox = Sandbox::with(&(head + &pair("single", &faulty("fsdp2", "stale-gather"), "")));
    let then = stored(&sandbox, "", 1);
    assert_eq!(sandbox.result("judge", 1), then);
    let findings = column(&then["pairs"][0]["findings"], "message").join("\n");
    assert_has(&findings, "the bits first part at step 2");
}

#[test]
fn trainers_and_logs_are_stored_with_the_digits_that_they_printed() {
    let arm = |loss: &str| format!("{{ trainer = 'mine', args = ['2.50', '{loss}'] }}");
    let scenario = [
        "[trainer.mine]\ncommand = ['sh', 'metrics.sh', '{out}']\n".to_owned(),
        pair(&arm("2.25"), &arm("2.25"), "require = ['repeat']"),
        pair(&arm("2.25"), &arm("2.25"), ""),
        pair(&arm("2.25"), &arm("2.27"), &format!("noise = {}", arm("2.26"))),
        pair(
            "{ log = 'a.csv' }",
            "[{ log = 'b.csv' }, { log = 'b.csv', layout = 'single' }]",
            "expect = { atol = 0 }",
        ),
    ];
    let sandbox = Sandbox::with(&scenario.concat());
    sandbox.write("a.csv", "step,loss\n1,2.51\n2,2.25\n");
    sandbox.write("b.csv", "step,loss\n1,2.5142\n2,2.2531\n");
    let then = stored(&sandbox, "", 0);
    std::fs::remove_dir_all(sandbox.path("parity-out/trainers")).unwrap();
    assert_eq!(sandbox.result("judge", 0), then);
    assert_eq!(
        column(&then["pairs"], "verdict"),
        ["bitwise", "bitwise", "close", "close", "close"]
    );
}

#[test]
fn diff_and_a_scenario_hold_two_folders_to_the_pair_that_they_were_stored_as() {
    for (candidate, code) in [("tp2".into(), 0), (faulty("ddp2", "skip-grad-sync"), 1)] {
        let sandbox = Sandbox::with(&[MICRO, &pair("single", &candidate, "")].concat());
        let then = &stored(&sandbox, "", code)["pairs"][0];
        for name in sandbox.names(RECORDS) {
            let role = if name == "single.fp32" { "baseline" } else { "candidate" };
            std::fs::rename(sandbox.path(&format!("{RECORDS}/{name}")), sandbox.path(role))
                .unwrap();
        }
        let diffed = &sandbox.result("diff baseline candidate", code)["pairs"][0];
        assert_judged_alike(diffed, then);
        assert_has(&diffed["notes"].to_string(), "were stored as `single vs ");

        sandbox
            .write("again.toml", pair("{ record = 'baseline' }", "{ record = 'candidate' }", ""));
        assert_judged_alike(&sandbox.result("run again.toml", code)["pairs"][0], then);
    }
}

#[test]
fn diff_fails_a_divergence_that_was_expected() {
    let pairs = pair("single", &faulty("ddp2", "grad-scale"), "expect = 'diverge'");
    let sandbox = Sandbox::with(&[MICRO, &pairs].concat());
    let then = &stored(&sandbox, "", 0)["pairs"][0];
    assert_judged_alike(&sandbox.result(&diff_line(&sandbox), 1)["pairs"][0], then);
}

#[test]
fn stored_noise_serves_only_its_own_pair_and_only_if_nothing_else_is_asked() {
    let sandbox = honest_tp2();
    let expected = |arguments: &str, code| {
        let line = format!("diff {}", arguments.replace('@', &format!("{RECORDS}/")));
        text(&sandbox.result(&line, code)["pairs"][0]["expected"]).to_owned()
    };
    assert_eq!(expected("@single.fp32 @tp2.fp32", 0), "noise");
    assert_eq!(expected("@tp2.fp32 @single.fp32", 1), "printed");
    assert_eq!(expected("@single.fp32 @tp2.fp32 --steps 2", 1), "printed");
    assert_eq!(expected("@single.fp32 @tp2.fp32 --atol 1e-3", 0), "tolerance");
}

#[test]
fn what_is_judged_again_is_what_the_files_say() {
    let sandbox = honest_tp2();
    let path = sandbox.path(&format!("{RECORDS}/tp2.fp32/grads/step-3.safetensors"));
    let set = TensorSet::open(std::slice::from_ref(&path)).unwrap();
    let mut tensors: Vec<_> =
        set.names().map(|it| (it.to_owned(), set.read(it).unwrap())).collect();
    tensors[0].1.values.iter_mut().for_each(|value| *value *= 1.01);
    write_tensors(&path, &tensors).unwrap();
    let result = sandbox.result("judge --out again", 1);
    assert_first_finding(&result["pairs"][0], "gradients", "is scaled by 1.01");
    assert_eq!(sandbox.json("again/result.json"), result);
}

#[test]
fn a_pair_whose_records_are_damaged_or_replaced_has_no_verdict() {
    let damaged = |damage: &dyn Fn(&Sandbox), words: &str| {
        let sandbox = honest_tp2();
        damage(&sandbox);
        assert_has(text(&sandbox.result("judge", 3)["pairs"][0]["reason"]), words);
    };
    let remove = |name: &'static str| {
        move |sandbox: &Sandbox| {
            let path = sandbox.path(&format!("{RECORDS}/{name}"));
            std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).unwrap();
        }
    };
    damaged(&remove("tp2.fp32/repeat"), "has lost its repeat");
    damaged(&remove("single.fp32/parity-record.json"), "is no longer the record");
    damaged(&remove("tp2.fp32/grads/step-3.safetensors"), "step-3.safetensors");
    damaged(&remove("tp2.fp32/replicas.json"), "replicas.json");
    damaged(&remove("single.fp32/digests.json"), "digests.json");
    let cut_short = |sandbox: &Sandbox| {
        for arm in ["single", "tp2"] {
            let name = format!("{RECORDS}/{arm}.fp32/metrics.jsonl");
            sandbox.write(&name, sandbox.read(&name).lines().next().unwrap());
        }
    };
    damaged(&cut_short, "metrics.jsonl with 3 steps");
}

#[test]
fn a_run_without_records_or_of_a_newer_format_cannot_be_judged_again() {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "tp2", "")].concat());
    sandbox.parity("run", 0);
    sandbox.refuses("judge", &["none of its pairs was stored", "--records"]);
    sandbox.parity("run --records", 0);
    sandbox.replace(
        &format!("{RECORDS}/tp2.fp32/parity-record.json"),
        "\"format\": 1",
        "\"format\": 9",
    );
    sandbox.refuses(&format!("diff {RECORDS}/single.fp32 {RECORDS}/tp2.fp32"), &["upgrade parity"]);
}

/// Compares `single` with the one other arm that is stored.
fn diff_line(sandbox: &Sandbox) -> String {
    let candidate = sandbox.names(RECORDS).into_iter().find(|name| name != "single.fp32").unwrap();
    format!("diff {RECORDS}/single.fp32 {RECORDS}/{candidate}")
}

#[test]
fn diff_inherits_neither_a_tolerance_nor_goldens() {
    let tolerant = pair("single", &faulty("ddp2", "grad-scale"), "expect = { atol = 1 }");
    let sandbox = Sandbox::with(&[MICRO, &tolerant].concat());
    stored(&sandbox, "", 0);
    let diffed = sandbox.result(&diff_line(&sandbox), 1);
    assert_first_finding(&diffed["pairs"][0], "gradients", "");

    let sandbox = Sandbox::with(&[MICRO, &pair("single", "tp2", "")].concat());
    stored(&sandbox, "--golden none-yet", 1);
    sandbox.parity(&diff_line(&sandbox), 0);
}

#[test]
fn noise_that_was_vouched_for_yields_to_measured_noise_and_goes_with_its_pair() {
    let wrong = faulty("ddp2", "grad-scale");
    let lenient = format!("name = 'lenient'\nnoise = {}", faulty("ddp4", "grad-scale"));
    let lenient = pair("single", &wrong, &lenient);
    let sandbox = Sandbox::with(&[MICRO, &lenient].concat());
    sandbox.parity("run --records", 0);
    sandbox.parity(&diff_line(&sandbox), 0);
    for strict in [
        pair("single", &wrong, "name = 'strict'\nnoise = 'tp2'"),
        lenient.clone() + &pair("single", &wrong, "name = 'strict'"),
        lenient.clone() + &pair("single", &wrong, "name = 'strict'\nnoise = 'tp2'"),
    ] {
        sandbox.write("parity.toml", [MICRO, &strict].concat());
        sandbox.parity("run --records", 1);
        sandbox.parity(&diff_line(&sandbox), 1);
    }
}

#[test]
fn the_pairs_that_a_resumed_run_keeps_stay_stored() {
    let candidates = format!("[{}, 'tp2']", faulty("ddp2", "grad-scale"));
    let pairs = pair("single", &candidates, "") + &pair("tp2", &faulty("ddp2", "grad-scale"), "");
    let sandbox = Sandbox::with(&[MICRO, &pairs].concat());
    sandbox.parity("run --records --fail-fast", 1);
    let then = sandbox.result("run --records --resume", 1);
    assert_eq!(sandbox.result("judge", 1), then);
}

#[test]
fn what_a_scenario_states_of_a_stored_record_is_checked() {
    let sandbox = Sandbox::with(&[MICRO, &pair("single", "fsdp2", "")].concat());
    sandbox.parity("run --records", 0);
    for (stated, code) in [
        ("layout = 'fsdp2'", 0),
        ("layout = 'ddp2'", 1),
        ("layout = 'fsdp2', precision = 'bf16'", 1),
        ("layout = 'fsdp2', microbatches = 2", 1),
    ] {
        let arm = format!("{{ record = '{RECORDS}/fsdp2.fp32', {stated} }}");
        sandbox.write("stated.toml", [MICRO, &pair("single", &arm, "")].concat());
        let result = sandbox.result("run stated.toml --out stated", code);
        assert_eq!(
            result["pairs"][0]["checks"]["collectives"],
            ["passed", "failed"][code as usize]
        );
    }
}

#[test]
fn stored_noise_does_not_excuse_a_precision_that_a_scenario_rules_out() {
    let coarse = "{ layout = 'ddp2', reduce_precision = 'bf16' }";
    let sandbox = Sandbox::with(&[MICRO, &pair("single", coarse, "")].concat());
    sandbox.parity("run --records", 0);
    let baseline = format!("{{ record = '{RECORDS}/single.fp32', layout = 'single' }}");
    let folder = format!("record = '{RECORDS}/{}', layout = 'ddp2'", sandbox.names(RECORDS)[0]);
    for (precision, code) in [("bf16", 0), ("fp32", 1)] {
        let candidate = format!("{{ {folder}, reduce_precision = '{precision}' }}");
        sandbox.write("stated.toml", [MICRO, &pair(&baseline, &candidate, "")].concat());
        sandbox.parity("run stated.toml --out stated", code);
    }
}

#[test]
fn an_earlier_runs_records_never_stand_in_for_a_later_runs() {
    let trainer = "[trainer.mine]\ncommand = ['sh', '-c', '. ./$1.sh', '{out}', '{layout}']\n";
    let pairs = pair("single", "ddp2", "trainer = 'mine'\nexpect = 'bitwise'");
    let sandbox = Sandbox::with(&[MICRO, trainer, &pairs, &pair("fsdp2", "ddp2", "")].concat());
    for layout in ["single", "ddp2"] {
        sandbox.write(&format!("{layout}.sh"), "sh metrics.sh \"$0\" 2.5 2.25");
    }
    sandbox.parity("run --records", 0);

    sandbox.replace("ddp2.sh", "2.25", "9.5");
    sandbox.parity("run", 1);
    sandbox.refuses("judge", &["none of its pairs was stored"]);
    sandbox.write("ddp2.sh", "exit 7");
    let crashed = sandbox.result("run --records", 3);
    assert_eq!(sandbox.result("judge", 3), crashed);
}

#[test]
fn a_run_that_was_to_skip_nothing_fails_again() {
    let unmet = trainer_pair("absent", "command = ['true']\nneeds = [['false']]");
    let sandbox = Sandbox::with(&[MICRO, &unmet, &pair("fsdp2", "ddp2", "")].concat());
    for (flags, code) in [("", 0), ("--no-skip", 3)] {
        sandbox.parity(&format!("run --records {flags}"), code);
        sandbox.parity("judge", code);
    }
}
