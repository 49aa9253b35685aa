//! `parity compare`, as far as it goes with no Python. harness/python/tests has the rest.

use crate::support::*;

fn compare(sandbox: &Sandbox, words: &[&str], code: i32) -> Output {
    Running::start(sandbox.command("compare").args(words)).exits(code)
}

#[test]
fn a_command_is_split_as_a_shell_would_and_never_given_to_one() {
    let sandbox = Sandbox::empty();
    sandbox.write("show.sh", r#"printf '<%s>' "$WORD" "$@""#);
    let command = r#"WORD='a {b}' sh show.sh 'c d' {out} $HOME "$(id)" X=1 ';'"#;
    let output = compare(&sandbox, &[command, "true"], 3);
    assert_has(&output.stdout, "<a {b}><c d><{out}><$HOME><$(id)><X=1><;>");
    assert_has(&output.stdout, "started no Python");
    assert_has(&output.stderr, "running WORD=");
}

#[test]
fn bad_commands_are_refused_before_any_runs() {
    let sandbox = Sandbox::empty();
    let refusals: [(&[&str], &str); 6] = [
        (&["touch ran"], "2 values required"),
        (&["touch ran", "python 'train.py"], "ends inside a quote"),
        (&["touch ran", "A=1"], "names no program"),
        (&["touch ran", "cd there && python train.py"], "has `&&`, and no shell runs it"),
        (&["touch ran", "true", "--expect", "close"], "give auto, bitwise"),
        (&["touch ran", "true", "--require", "luck"], "luck"),
    ];
    for (words, cause) in refusals {
        assert_has(&compare(&sandbox, words, 2).stderr, cause);
    }
    assert!(!sandbox.has("ran"));
}

#[test]
fn a_command_that_fails_or_hangs_is_an_error_for_each_candidate() {
    let sandbox = Sandbox::empty();
    let output = compare(&sandbox, &["sh -c 'echo no data; exit 4'", "true", "false", "--json"], 3);
    let result: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(column(&result["pairs"], "verdict"), ["error", "error"]);
    assert_has(text(&result["pairs"][1]["reason"]), "ends:\nno data");
    assert_has(&compare(&sandbox, &["sleep 60", "true", "--timeout", "1"], 3).stdout, "--timeout");
    sandbox.assert_no_process_is_left();
}

#[test]
fn a_saved_comparison_is_a_scenario_and_replaces_no_file() {
    let sandbox = Sandbox::empty();
    let words = [
        "A=1 true {x}",
        "false",
        "--keep-dropout",
        "--expect",
        "atol=1e-3",
        "--save",
        "deep/it.toml",
    ];
    compare(&sandbox, &words, 3);
    for line in ["attach = true", "keep_dropout = true", "cwd = \"..\"", "atol = 0.001"] {
        assert_has(&sandbox.read("deep/it.toml"), line);
    }
    assert_has(&sandbox.parity("check deep/it.toml", 0).stdout, "A=1 true '{x}'");
    sandbox.write("deep/it.toml", "mine");
    assert_has(&compare(&sandbox, &words, 2).stderr, "exists already");
    assert_eq!(sandbox.read("deep/it.toml"), "mine");
}

#[test]
fn the_keys_of_an_attached_trainer_are_checked() {
    let scenario = |keys: &str| {
        let trainer = format!("[trainer.t]\ncommand = ['true']\n{keys}\n");
        Sandbox::with(&(trainer + "[[pair]]\ntrainer = 't'\nbaseline = {}\ncandidate = {}"))
    };
    scenario("keep_dropout = true").refuses("check", &["keep_dropout", "attach = true"]);
    scenario("attach = true\nlog = 'it.log'").refuses("check", &["records an attached trainer"]);
}
