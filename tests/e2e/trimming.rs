//! Usage files, and the trimmed builds that `opdock build --keep` makes from them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use opdock_host::ErrorKind::Trimmed;
use opdock_host::Host;
use opdock_tests::{artifact, assert_error, bind, call, library, load, quick_or, repository, tensor, vector};
use serde_json::{Value, json};

fn opdock() -> Command {
    let mut command = Command::new(artifact("opdock-cli", "opdock"));
    command.current_dir(repository());
    command
}

/// A run of an op of `signatures` that records into `usage`. Its inputs are vectors from the sample.
fn traced(usage: &Path, op: &str, inputs: &[&str]) -> Command {
    let mut run = opdock();
    run.env("OPDOCK_TRACE", usage).arg("run").arg(library("signatures")).arg(op);
    run.args(inputs.iter().flat_map(|name| ["-i".into(), format!("{name}=samples/llm.safetensors:weight")]));
    run
}

#[track_caller]
fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && stderr.contains(cause), "{}: {stderr}", output.status);
}

fn trim(fixture: &str, files: &[&Path]) -> Command {
    let mut build = opdock();
    // The full build comes first, and must not replace the library that other tests are loading.
    build.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("trimming"));
    build.arg("build").arg(Path::new("tests/fixtures").join(fixture)).args(quick_or(Some("--debug"), None));
    build.arg("--keep").args(files);
    build
}

#[test]
fn processes_merge_into_one_sorted_file() {
    let folder = tempfile::tempdir().unwrap();
    let usage = folder.path().join("usage.json");
    let ops = ["shift", "negate", "describe", "diagonal", "above", "all_positive", "answers", "shift@1"];
    let mut commands: Vec<_> = ops.iter().chain(&ops).map(|op| traced(&usage, op, &["x"])).collect();
    std::thread::scope(|scope| {
        commands.iter_mut().for_each(|command| drop(scope.spawn(|| command.output().unwrap())));
    });

    let document: Value = serde_json::from_slice(&fs::read(&usage).unwrap()).unwrap();
    let kernels = document["kernels"].as_array().unwrap();
    let names: Vec<_> = kernels.iter().map(|kernel| kernel["op"].as_str().unwrap()).collect();
    assert_eq!(names, ["above", "all_positive", "answers", "describe", "diagonal", "negate", "shift", "shift"]);
    let diagonal = json!({
        "plugin": "signatures", "op": "diagonal", "op_version": 1,
        "device": "cpu", "inputs": ["f32"], "outputs": ["csr<i32> f32"],
    });
    assert_eq!((&document["opdock_usage"], &kernels[4]), (&json!(1), &diagonal));
    assert_eq!(document["regions"], json!([{"plugin": "signatures", "key": "signatures::arguments::vector"}]));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn tracing_never_overwrites_another_file() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("notes.json");
    fs::write(&notes, "{\"mine\": true}").unwrap();
    assert_fails(&mut traced(&notes, "negate", &["x"]), "no usage file");
    assert_eq!(fs::read_to_string(&notes).unwrap(), "{\"mine\": true}");
    assert_fails(&mut traced(&folder.path().join("missing/usage.json"), "negate", &["x"]), "OPDOCK_TRACE");
}

#[test]
fn a_trimmed_build_runs_what_was_used_and_says_what_was_not() {
    let folder = tempfile::tempdir().unwrap();
    let [usage, saved] = ["usage.json", "call.json"].map(|name| folder.path().join(name));
    stdout(traced(&usage, "shift", &["x"]).output().unwrap());
    stdout(traced(&usage, "centered", &["a", "b"]).output().unwrap());
    // As an editor on Windows would save it.
    fs::write(&usage, format!("\u{feff}{}", fs::read_to_string(&usage).unwrap().replace('\n', "\r\n"))).unwrap();
    fs::write(&saved, bind("signatures::describe", []).save().to_bytes().unwrap()).unwrap();

    let build =
        |files: &[&Path]| PathBuf::from(stdout(trim("signatures", files).output().unwrap()).lines().last().unwrap());
    let (from_usage, from_both) = (build(&[&usage]), build(&[&usage, &saved]));
    let plugin = load(&Host::new(), &from_usage).unwrap();
    let op = |name| plugin.op(name).unwrap().bind([]).unwrap();
    let (x, wide) = (vector(&[0.1f32, 0.7, -3.3]), vector(&[1.0f64]));

    for (name, inputs) in [("shift", &[&x][..]), ("centered", &[&x, &x])] {
        let full = call(&bind(&format!("signatures::{name}"), []), inputs);
        assert_eq!(call(&op(name), inputs).bytes().unwrap(), full.bytes().unwrap());
    }
    assert_error(op("centered").call(&[wide.input(), wide.input()]), Trimmed, &["trimmed", "a: f64"]);
    assert_error(op("shift").call(&[tensor(&[1, 1], &[1.0f32]).input()]), Trimmed, &["trimmed", "other"]);
    for (name, version) in [("describe", 1), ("shift", 1), ("from_library", 1)] {
        assert_error(plugin.op_version(name, version).and_then(|op| op.bind([])), Trimmed, &["trimmed", name]);
    }

    let has = |library: &Path, text: &[u8]| fs::read(library).unwrap().windows(text.len()).any(|part| part == text);
    assert!(has(&library("signatures"), b"panic in a drop") && !has(&from_usage, b"panic in a drop"));

    let describe = load(&Host::new(), from_both).unwrap().op("describe").unwrap();
    assert!(describe.schema().kernels.iter().all(|kernel| !kernel.trimmed));
    assert_eq!(call(&describe.bind([]).unwrap(), &[&wide]).as_slice::<i64>().unwrap(), [8, 0, 0]);
}

#[test]
fn a_trimmed_build_keeps_kernels_that_are_newer_than_abi_1_0() {
    let folder = tempfile::tempdir().unwrap();
    let usage = folder.path().join("usage.json");
    let mut run = opdock();
    run.env("OPDOCK_TRACE", &usage).arg("run").arg(library("inference")).arg("assign");
    run.args(["-itarget=samples/llm.safetensors:weight", "-ix=samples/llm.safetensors:weight"]);
    stdout(run.output().unwrap());

    let built = stdout(trim("inference", &[&usage]).output().unwrap());
    let plugin = load(&Host::new(), built.lines().last().unwrap()).unwrap();
    let (assign, mut target) = (plugin.op("assign").unwrap(), vector(&[0.0f32]));
    assert_eq!(assign.schema().kernels.iter().filter(|kernel| !kernel.trimmed).count(), 1);
    assign.bind([]).unwrap().call_mut(&mut [target.mutated(), vector(&[3.0f32]).input().into()]).unwrap();
    assert_eq!(target.as_slice::<f32>().unwrap(), [3.0]);
    assert_error(plugin.op("accumulate").and_then(|op| op.bind([])), Trimmed, &["trimmed", "accumulate"]);
}

#[test]
fn a_file_that_keeps_nothing_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("keep.json");
    let foreign = r#"{"opdock_call":1,"plugin":"nn","op":"softmax","op_version":1,"params":{}}"#;
    for (text, cause) in [
        (r#"{"opdock_usage": 1, "kernels": []}"#, "names nothing in the plugin `signatures`"),
        (r#"{"opdock_usage": 2}"#, "format version 2"),
        (r#"{"opdock_usage": 1, "kernels": [3]}"#, "no usage file"),
        (r#"{"opdock_usage": 1, "kern"#, "no usage file or saved call"),
        ("[]", "no usage file or saved call"),
        (foreign, "nn::softmax"),
    ] {
        fs::write(&file, text).unwrap();
        assert_fails(&mut trim("signatures", &[&file]), cause);
    }
}
