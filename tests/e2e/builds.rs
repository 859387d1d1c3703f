//! One Rust plugin, built in the ways that authors build.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use opdock_host::{ErrorKind, Host};
use opdock_tests::{assert_error, call, library, load, quick_or, repository, skip, vector};

/// Builds `assorted` of the workspace at `root` in a target folder that these tests keep for themselves.
fn build(mut cargo: Command, root: &Path, target: &str, profile: &str, flags: &[&str]) -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join(target);
    cargo.current_dir(root).args(["build", "-p", "assorted", "--profile", profile, "--target-dir"]).arg(&target);
    let output = cargo.args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    target.join(if profile == "dev" { "debug" } else { profile }).join("libassorted.so")
}

fn assert_all_ops_run(path: &Path) {
    let plugin = load(&Host::new(), path).unwrap();
    assert_eq!(plugin.ops().map(|op| op.to_string()).collect::<Vec<_>>(), ["assorted::complain", "assorted::negate"]);
    let negated = call(&plugin.op("negate").unwrap().bind([]).unwrap(), &[&vector(&[1.0f32, -2.0])]);
    assert_eq!(negated.as_slice::<f32>().unwrap(), [-1.0, 2.0]);

    // Text goes into the plugin and comes back, and its allocator is not ours.
    let complain = plugin.op("complain").unwrap().bind([("about", "the wéather".into())]).unwrap();
    assert_error(complain.call(&[]), ErrorKind::Failed, &["assorted::complain", "a complaint about the wéather"]);
}

#[test]
fn in_release() {
    assert_all_ops_run(&library("assorted"));
}

#[test]
fn with_lto_stripped_and_aborting_on_panic() {
    let settings = ["lto=true", "strip=true", "panic='abort'", quick_or("opt-level=0", "opt-level=1")]
        .map(|each| format!("--config=profile.release.{each}"));
    let flags: Vec<_> = settings.iter().map(String::as_str).chain(["--no-default-features"]).collect();
    let path = build(Command::new(env!("CARGO")), repository(), "lto", "release", &flags);
    assert_all_ops_run(&path);
    assert!(load(&Host::new(), path).unwrap().manifest().aborts_on_panic);
}

#[test]
fn by_another_rustc() {
    let stdout =
        |command: &mut Command| command.output().map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let ours = stdout(Command::new(env!("CARGO")).arg("--version")).unwrap();
    let cargo_of = |toolchain: &str| {
        let mut cargo = Command::new("rustup");
        cargo.args(["run", toolchain, "cargo"]).env_remove("RUSTC").env_remove("CARGO");
        cargo
    };
    let installed = stdout(Command::new("rustup").args(["toolchain", "list", "--quiet"])).unwrap_or_default();
    let differs = |toolchain: &&str| {
        stdout(cargo_of(toolchain).arg("--version")).is_ok_and(|theirs| theirs != ours && !theirs.is_empty())
    };
    let Some(other) = installed.lines().find(differs) else {
        return skip("rustup has no other version of Rust on this machine");
    };
    assert_all_ops_run(&build(cargo_of(other), repository(), "other-rustc", "dev", &[]));
}

#[test]
fn in_debug_and_then_with_two_fields_swapped() {
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("swapped-source");
    fs::create_dir_all(&copy).unwrap();
    let mut cp = Command::new("cp");
    cp.current_dir(repository()).args(["-r", "--parents", "abi", "sdk", "tests/fixtures/assorted", "Cargo.lock"]);
    assert!(cp.arg(&copy).status().unwrap().success());
    let manifest = fs::read_to_string(repository().join("Cargo.toml")).unwrap();
    let inherited = &manifest[manifest.find("[workspace.package]").unwrap()..];
    let members = "[workspace]\nresolver = \"3\"\nmembers = [\"tests/fixtures/assorted\"]\n";
    fs::write(copy.join("Cargo.toml"), format!("{members}{inherited}")).unwrap();
    let build = || build(Command::new(env!("CARGO")), &copy, "swapped", "dev", &[]);
    assert_all_ops_run(&build());

    // Both are pointers, so every size stays the same.
    let (shape, strides) = ("    pub shape: *const i64,\n", "    pub strides: *const i64,\n");
    let file = copy.join("abi/src/raw/tensor.rs");
    fs::write(
        &file,
        fs::read_to_string(&file).unwrap().replace(&[shape, strides].concat(), &[strides, shape].concat()),
    )
    .unwrap();
    assert_error(load(&Host::new(), build()), ErrorKind::Incompatible, &["libassorted.so", "another layout"]);
}
