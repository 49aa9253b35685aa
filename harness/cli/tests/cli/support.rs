//! A scratch folder to run `parity` in, and the scenario text that most tests share.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// Turns a hang into a failure. No test that works comes near it.
const PATIENCE: Duration = Duration::from_secs(300);

/// A Llama of about a thousand parameters, which every sandbox has as `micro.json`.
pub(crate) const MICRO_CONFIG: &str = r#"{
  "model_type": "llama", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8,
  "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
  "max_position_embeddings": 64, "rms_norm_eps": 1e-5
}"#;

/// A scenario without its pairs.
pub(crate) const MICRO: &str = "\
model.config = 'micro.json'
data = { seq_len = 8, global_batch = 4 }
train = { steps = 3, lr = 3e-3 }
";

/// `sh metrics.sh OUT LOSS LOSS` is a trainer of two steps.
pub(crate) const METRICS_SH: &str = r#"printf '{"step": 1, "loss": %s}\n{"step": 2, "loss": %s}\n' "$2" "$3" > "$1/metrics.jsonl"
"#;

/// In a shell script, `lines FIRST LAST` prints a line of JSON for each of those steps.
const LINES_SH: &str = r#"lines() {
    for s in $(seq "$1" "$2"); do echo "{\"step\": $s, \"loss\": ${BASE:-3}.$((1000 - s))}"; done
}
"#;

/// A loss that falls as a small model's does.
pub(crate) fn falling(step: i64) -> f64 {
    2.0 + 8.0 * (-step as f64 / 60.0).exp()
}

/// A console log of these steps, to four decimals.
pub(crate) fn console_log(
    steps: impl IntoIterator<Item = i64>,
    loss: impl Fn(i64) -> f64,
) -> String {
    steps.into_iter().map(|step| format!("step {step} loss {:.4}\n", loss(step))).collect()
}

/// A `[[pair]]`. Each arm is a bare layout, or a TOML table or list.
pub(crate) fn pair(baseline: &str, candidate: &str, rest: &str) -> String {
    let arm = |text: &str| {
        if text.starts_with(['{', '[']) { text.to_owned() } else { format!("'{text}'") }
    };
    format!("[[pair]]\nbaseline = {}\ncandidate = {}\n{rest}\n", arm(baseline), arm(candidate))
}

pub(crate) fn faulty(layout: &str, fault: &str) -> String {
    format!("{{ layout = '{layout}', fault = '{fault}' }}")
}

/// A trainer, and a pair that has it on both sides.
pub(crate) fn trainer_pair(name: &str, keys: &str) -> String {
    format!("[trainer.{name}]\n{keys}\n")
        + &pair("single", "single", &format!("trainer = '{name}'"))
}

/// The start of a scenario for a preset.
pub(crate) fn preset(name: &str) -> String {
    MICRO
        .replace("config = 'micro.json'", &format!("preset = '{name}'"))
        .replace("seq_len = 8, global_batch = 4", "seq_len = 32, global_batch = 8")
}

#[track_caller]
pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

#[track_caller]
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}

/// One key of each item of a list.
#[track_caller]
pub(crate) fn column<'a>(items: &'a Value, key: &str) -> Vec<&'a str> {
    list(items).iter().map(|item| text(&item[key])).collect()
}

/// All that the candidates of a result computed.
pub(crate) fn bits(result: &Value) -> Vec<[Value; 3]> {
    let of_pair = |pair: &Value| {
        assert!(pair["candidate"]["final_weights_digest"].is_string());
        ["loss", "grad_norm", "final_weights_digest"].map(|key| pair["candidate"][key].clone())
    };
    list(&result["pairs"]).iter().map(of_pair).collect()
}

#[track_caller]
pub(crate) fn assert_has(whole: &str, part: &str) {
    assert!(whole.contains(part), "`{part}` is not in:\n{whole}");
}

#[track_caller]
pub(crate) fn assert_first_finding(pair: &Value, check: &str, words: &str) {
    assert_eq!(pair["verdict"], "diverged", "{}: {}", pair["name"], pair["reason"]);
    assert_eq!(pair["findings"][0]["check"], check, "{}: {:#}", pair["name"], pair["findings"]);
    assert_eq!(pair["checks"][check], "failed");
    assert_has(text(&pair["findings"][0]["message"]), words);
}

/// How many steps a check judged, and of how many.
#[track_caller]
pub(crate) fn steps_seen(pair: &Value, check: &str) -> [u64; 2] {
    ["steps", "of"].map(|key| pair["coverage"][check][key].as_u64().unwrap())
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub(crate) fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn new() -> Self {
        let sandbox = Self::empty();
        sandbox.write("micro.json", MICRO_CONFIG);
        sandbox.write("metrics.sh", METRICS_SH);
        sandbox
    }

    /// With `scenario` as its `parity.toml`.
    pub(crate) fn with(scenario: &str) -> Self {
        let sandbox = Self::new();
        sandbox.write("parity.toml", scenario);
        sandbox
    }

    /// With `fsdp2` against `ddp2` for 20 steps, to the bit. Both run `script`, which has `lines`,
    /// `$out`, `$steps` and `$layout`.
    pub(crate) fn with_script(script: &str, trainer_keys: &str, pair_keys: &str) -> Self {
        let command = "command = ['sh', 't.sh', '{out}', '{steps}', '{layout}']";
        let pair_keys = format!("trainer = 't'\nexpect = 'bitwise'\n{pair_keys}");
        let sandbox = Self::with(&format!(
            "train = {{ steps = 20, lr = 3e-3 }}\n[trainer.t]\n{command}\n{trainer_keys}\n{}",
            pair("fsdp2", "ddp2", &pair_keys)
        ));
        sandbox.write("t.sh", format!("out=$1 steps=$2 layout=$3\n{LINES_SH}{script}\n"));
        sandbox
    }

    #[track_caller]
    pub(crate) fn shell(&self, script: &str) {
        Running::start(self.program("sh").args(["-ec", script])).exits(0);
    }

    /// The first pair of what `line` gives.
    #[track_caller]
    pub(crate) fn first_pair(&self, line: &str, code: i32) -> Value {
        self.result(line, code)["pairs"][0].clone()
    }

    /// Holds `run` to a first pair that could not be judged, for a reason with these words.
    #[track_caller]
    pub(crate) fn cannot_judge(&self, words: &str) {
        assert_has(text(&self.first_pair("run", 3)["reason"]), words);
    }

    /// With a link to one of the repository's top folders.
    pub(crate) fn linked_to(folder: &str) -> Self {
        let sandbox = Self::new();
        let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
        std::os::unix::fs::symlink(target, sandbox.path(folder)).unwrap();
        sandbox
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub(crate) fn replace(&self, name: &str, from: &str, to: &str) {
        let contents = self.read(name);
        assert_has(&contents, from);
        self.write(name, contents.replace(from, to));
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// The names in a folder, in order.
    pub(crate) fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().unwrap();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A program that sees no launcher, no CI job, no GPU and none of the user's settings.
    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null()).env_clear();
        for name in ["PATH", "TMPDIR", "LLVM_PROFILE_FILE"] {
            command.envs(std::env::var_os(name).map(|value| (name, value)));
        }
        command.env("HOME", self.0.path()).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    /// `parity` with the words of `line`, on the CPU unless they say otherwise.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_parity"));
        command.args(line.split_whitespace());
        let trains = ["run", "check", "sweep", "faults"].iter().any(|verb| line.starts_with(verb));
        if trains && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command
    }

    pub(crate) fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    #[track_caller]
    pub(crate) fn parity(&self, line: &str, code: i32) -> Output {
        self.start(line).exits(code)
    }

    /// What `line` prints with `--json`.
    #[track_caller]
    pub(crate) fn result(&self, line: &str, code: i32) -> Value {
        serde_json::from_str(&self.parity(&format!("{line} --json"), code).stdout).unwrap()
    }

    /// Holds `line` to exit 2, with all of `words` in its message, before any training.
    #[track_caller]
    pub(crate) fn refuses(&self, line: &str, words: &[&str]) {
        let output = self.parity(line, 2);
        assert!(output.stderr.starts_with("error: "), "{}", output.stderr);
        assert_eq!(output.stdout, "");
        for word in words {
            assert_has(&output.stderr, word);
        }
    }

    /// A pair whose trainer makes `NAME.waiting`, and then waits for `NAME.open`.
    pub(crate) fn gate(&self, name: &str) -> String {
        self.write(
            "gate.sh",
            "touch \"$2.waiting\"\n\
             until [ -e \"$2.open\" ]; do sleep 0.05; done\n\
             sh metrics.sh \"$1\" 2.5 2.25\n",
        );
        trainer_pair(name, &format!("command = ['sh', 'gate.sh', '{{out}}', '{name}']"))
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, name: &str) {
        wait_until(&format!("{name} is there"), || self.has(name));
    }

    /// The live processes that work in this folder, which only its test can have started.
    pub(crate) fn processes(&self) -> Vec<Pid> {
        let here = self.0.path().canonicalize().unwrap();
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.path().join("cwd").read_link().is_ok_and(|it| it == here))
            .filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok())
            .map(Pid::from_raw)
            .collect()
    }

    #[track_caller]
    pub(crate) fn assert_no_process_is_left(&self) {
        wait_until("no process is left", || self.processes().is_empty());
    }
}

impl Drop for Sandbox {
    /// A test that fails leaves nothing running.
    fn drop(&mut self) {
        for process in self.processes() {
            let _ = kill(process, Signal::SIGKILL);
        }
    }
}

pub(crate) struct Output {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) struct Running {
    child: Child,
    /// Standard output and standard error. Unlike a pipe, a file never fills.
    files: [File; 2],
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let files = [tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap()];
        command.stdout(files[0].try_clone().unwrap()).stderr(files[1].try_clone().unwrap());
        Self { child: command.spawn().unwrap(), files }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub(crate) fn interrupt(&self) {
        kill(self.pid(), Signal::SIGINT).unwrap();
    }

    pub(crate) fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Waits for the end, which must have this exit code and no panic.
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Output {
        let Self { mut child, files } = self;
        wait_until("the command ends", || child.try_wait().unwrap().is_some());
        let [stdout, stderr] = files.map(|mut file| {
            let mut contents = String::new();
            file.rewind().unwrap();
            file.read_to_string(&mut contents).unwrap();
            contents
        });
        let shown: String = stdout.chars().take(6000).collect();
        assert_eq!(child.wait().unwrap().code(), Some(code), "\n{stderr}\n{shown}");
        assert!(!stderr.contains("panicked"), "{stderr}");
        Output { stdout, stderr }
    }
}
