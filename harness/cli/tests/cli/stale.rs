//! Nothing that an earlier command left is taken for a later one's.

use crate::support::{
    MICRO, Sandbox, assert_first_finding, assert_has, column, console_log, falling, faulty, pair,
    text,
};

fn passing() -> String {
    [MICRO, &pair("fsdp2", "ddp2", "")].concat()
}

fn failing() -> String {
    let head = MICRO.replace("config = 'micro.json'", "preset = 'llama-tiny'");
    head + &pair("single", &faulty("ddp2", "grad-scale"), "")
}

#[test]
fn a_folder_that_once_took_output_stays_in_its_suite() {
    let sandbox = Sandbox::with(&passing());
    sandbox.write("team/bad.toml", failing());
    sandbox.parity("run team/bad.toml --out team", 1);
    sandbox.write("team/shrunk.toml", failing());
    let result = sandbox.result("run . --no-skip", 1);
    assert_eq!(column(&result["pairs"], "scenario"), ["parity", "bad"]);
}

#[test]
fn a_hidden_or_linked_folder_of_scenarios_is_a_skip() {
    let sandbox = Sandbox::new();
    sandbox.write("suite/good.toml", passing().replace("micro.json", "../micro.json"));
    sandbox.write("suite/.hidden/bad.toml", failing());
    sandbox.write("suite/.tool/settings.toml", "colour = 'red'");
    sandbox.write("elsewhere/bad.toml", failing());
    sandbox.shell("ln -s ../elsewhere suite/linked; ln -s . elsewhere/loop");
    let result = sandbox.result("run suite --no-skip", 3);
    assert_eq!(column(&result["pairs"], "scenario"), ["good", "suite/.hidden", "suite/linked"]);
    assert_has(text(&result["pairs"][2]["reason"]), "is a link, so it was not searched");
    assert_has(&sandbox.parity("check suite", 0).stdout, "suite/.hidden has scenarios");
}

#[test]
fn a_refused_command_leaves_no_pass_looking_current_and_loses_none() {
    let sandbox = Sandbox::with(&passing());
    sandbox.write("broken.toml", "[[pair");
    sandbox.write("a.log", console_log(1..=5, falling));
    for refused in [
        "run broken.toml",
        "run -k nothing",
        "run --no-such-flag",
        "sweep --ranks 999",
        "diff a.log absent.log --out parity-out",
        "diff a.log parity-out/absent.log --out parity-out",
    ] {
        let passed = sandbox.result("run", 0);
        assert_has(&sandbox.parity(refused, 2).stderr, "is now result.previous.json");
        assert_eq!(sandbox.json("parity-out/result.json")["passed"], false);
        assert_eq!(sandbox.json("parity-out/result.previous.json"), passed);
        for report in ["summary.md", "report.html"] {
            assert!(!sandbox.read(&format!("parity-out/{report}")).contains("PASS"), "{report}");
        }
        assert_has(&sandbox.read("parity-out/junit.xml"), r#"errors="1""#);
        assert_eq!(sandbox.names("parity-out/plots"), [""; 0]);
        sandbox.refuses("accept parity-out --golden goldens", &["incomplete"]);
    }
}

#[test]
fn a_refused_command_that_writes_no_verdict_leaves_the_result_alone() {
    let sandbox = Sandbox::with(&passing());
    sandbox.parity("run", 0);
    for refused in ["check absent.toml", "judge parity-out --out parity-out", "run absent --out b"]
    {
        sandbox.parity(refused, 2);
        assert_eq!(sandbox.json("parity-out/result.json")["passed"], true);
    }
}

#[test]
fn reports_are_all_of_one_run() {
    let sandbox = Sandbox::with(&passing());
    sandbox.write("bad.toml", failing());
    sandbox.parity("run --out a", 0);
    sandbox.parity("run bad.toml --out b", 1);
    sandbox.refuses("report a --out b", &["holds another run"]);
    assert_has(&sandbox.read("b/summary.md"), "FAIL");
    sandbox.parity("report b --out b", 0);

    sandbox.parity("report a b --out c", 0);
    sandbox.parity("report a --out c", 0);
    assert_eq!(sandbox.names("c/plots"), sandbox.names("a/plots"));
    assert!(!sandbox.has("c/history.html"));
}

#[test]
fn a_longer_golden_is_replaced_only_by_force() {
    let sandbox = Sandbox::with(&passing());
    sandbox.parity("run", 0);
    sandbox.parity("accept parity-out --golden goldens", 0);
    sandbox.parity("run --steps 1 --out short", 0);
    sandbox.refuses("accept short --golden goldens", &["has 1 step, and its golden has 3"]);
    sandbox.parity("run --golden goldens", 0);
    sandbox.parity("accept short --golden goldens --force", 0);
}

#[test]
fn a_golden_does_not_blame_the_code_for_later_data() {
    let sandbox = Sandbox::with(
        "model.preset = 'llama-tiny'
         data = { text = 'text.txt', seq_len = 8, global_batch = 2 }
         train = { steps = 4, lr = 3e-3 }
         [[pair]]\nbaseline = 'golden'\ncandidate = 'single'",
    );
    sandbox.write(
        "text.txt",
        "The first batch stays as it is, and a later one does not stay so at all.",
    );
    sandbox.parity("run", 1);
    sandbox.parity("accept parity-out --golden goldens", 0);
    sandbox.replace("text.txt", "later", "other");
    let pair = sandbox.first_pair("run --golden goldens", 1);
    assert_first_finding(&pair, "golden", "the data after the first batch");
    let cut = sandbox.first_pair("run --golden goldens --steps 3", 1);
    assert_first_finding(&cut, "golden", "either later data or the code");
}
