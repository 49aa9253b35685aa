//! Every later version must open what format 1 stored. The engine's tests open its checkpoint.

use serde_json::Value;

use crate::support::{MICRO, Sandbox, assert_first_finding, assert_has, column, list, pair, text};

const RESULT: &str = "fixtures/format-1/result/result.json";
const GOLDENS: &str = "fixtures/format-1/goldens/cpu-x86_64/stored";

/// Holds `now` to all that `then` has. It may have more keys.
fn assert_keeps(then: &Value, now: &Value, place: &str) {
    match then {
        Value::Object(fields) => {
            for (key, value) in fields {
                assert_keeps(value, &now[key.as_str()], &format!("{place}/{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(items.len(), list(now).len(), "{place}");
            for (item, kept) in items.iter().zip(list(now)) {
                assert_keeps(item, kept, place);
            }
        }
        _ => assert_eq!(then, now, "{place}"),
    }
}

#[test]
fn a_result_of_format_1_is_read_with_nothing_lost() {
    let sandbox = Sandbox::linked_to("fixtures");
    let result = parity_schema::result::RunResult::from_json(&sandbox.read(RESULT)).unwrap();
    assert_keeps(&sandbox.json(RESULT), &serde_json::to_value(result).unwrap(), "");
}

#[test]
fn report_renders_a_result_of_format_1() {
    let sandbox = Sandbox::linked_to("fixtures");
    let table = sandbox.parity("report fixtures/format-1/result --out out", 0).stdout;
    assert_has(&table, "every gradient is exactly 2 times too large");
    let stored = sandbox.json(RESULT);
    let page = sandbox.read("out/report.html");
    for name in column(&stored["pairs"], "name") {
        assert_has(&table, name);
        assert_has(&page, name);
    }
    let losses = sandbox.read("out/losses.csv");
    assert_eq!(losses.lines().count(), 1 + 3 * 3);
    assert_has(&losses, &stored["pairs"][0]["candidate"]["loss"][2].to_string());
}

#[test]
fn record_folders_of_format_1_are_compared_with_their_gradients() {
    let line = "diff fixtures/format-1/records/baseline fixtures/format-1/records/candidate";
    let pair = &Sandbox::linked_to("fixtures").result(line, 1)["pairs"][0];
    assert_first_finding(pair, "gradients", "every gradient is exactly 2 times too large");
    assert_eq!(pair["checks"]["inputs"], "passed");
}

#[test]
fn a_stored_pair_of_format_1_is_judged_as_it_was() {
    let sandbox = Sandbox::linked_to("fixtures");
    let then = sandbox.json("fixtures/format-1/stored-pair/result.json");
    let now = sandbox.result("judge fixtures/format-1/stored-pair", 0);
    for key in ["verdict", "checks", "findings", "band", "gradients"] {
        assert_keeps(&then["pairs"][0][key], &now["pairs"][0][key], key);
    }
    assert_eq!(now["pairs"][0]["verdict"], "close");
}

/// Bits depend on the processor, so another model is held to it, and must be shown its curve.
#[test]
fn a_golden_of_format_1_is_read() {
    let sandbox = Sandbox::linked_to("fixtures");
    sandbox.write("stored.toml", [MICRO, &pair("golden", "tp2", "")].concat());
    let result = sandbox.result("run stored.toml", 1);
    let name = sandbox.names(GOLDENS).into_iter().find(|name| name.starts_with("tp2")).unwrap();
    let stored = format!("{GOLDENS}/{name}");
    let platform = text(&result["platform"]["key"]);
    sandbox.write(&format!("goldens/{platform}/stored/{name}"), sandbox.read(&stored));

    let pair = &sandbox.result("run stored.toml --golden goldens", 1)["pairs"][0];
    assert_has(text(&pair["findings"][0]["message"]), "checkpoint digest from");
    for key in ["steps", "loss", "grad_norm"] {
        assert_eq!(pair["baseline"][key], sandbox.json(&stored)[key]);
    }
}

#[test]
fn a_result_of_a_newer_format_or_a_damaged_one_is_refused() {
    let sandbox = Sandbox::linked_to("fixtures");
    sandbox.write("newer/result.json", r#"{ "format": 99, "pairs": "another shape" }"#);
    sandbox.write("cut/result.json", &sandbox.read(RESULT)[..500]);
    for verb in ["report --out out", "accept --golden goldens"] {
        sandbox.refuses(&format!("{verb} newer"), &["it has format 99", "upgrade parity"]);
        sandbox.refuses(&format!("{verb} cut"), &["result.json: it is damaged"]);
    }
}

#[test]
fn a_damaged_result_is_refused_with_the_line_of_the_damage() {
    let sandbox = Sandbox::linked_to("fixtures");
    let damaged = sandbox.read(RESULT).replacen("\"verdict\": \"", "\"verdict\": \"odd ", 1);
    let line = 1 + damaged.lines().position(|line| line.contains("\"odd ")).unwrap();
    sandbox.write("damaged/result.json", damaged);
    sandbox.refuses("report damaged --out out", &[&format!("at line {line} column")]);
}

#[test]
fn a_golden_of_a_newer_format_is_an_error_and_no_divergence() {
    let sandbox = Sandbox::with(&[MICRO, &pair("golden", "single", "")].concat());
    let result = sandbox.result("run", 1);
    sandbox.parity("accept parity-out --golden goldens", 0);
    let folder = format!("goldens/{}/parity", text(&result["platform"]["key"]));
    let golden = format!("{folder}/{}", sandbox.names(&folder)[0]);
    sandbox.replace(&golden, "\"format\": 1", "\"format\": 99");
    let pair = &sandbox.result("run --golden goldens", 3)["pairs"][0];
    assert_eq!(pair["verdict"], "error");
    assert_has(text(&pair["reason"]), "upgrade parity");
}
