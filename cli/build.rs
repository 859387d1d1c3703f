//! Puts the source of the crates that a plugin needs into the command, for `opdock new` to copy.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

/// The folders of those crates.
const CRATES: &[&str] = &["abi", "formula", "sdk", "simd"];
/// What is copied of each, where it has that.
const PARTS: &[&str] = &["Cargo.toml", "LICENSE-APACHE", "LICENSE-MIT", "cuda", "include", "src"];

fn main() -> io::Result<()> {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it")).join("..");
    let mut parts = Vec::new();
    // A packaged crate has none of them beside it.
    if CRATES.iter().all(|name| root.join(name).is_dir()) {
        parts.push(root.join("Cargo.toml"));
        for name in CRATES {
            parts.extend(PARTS.iter().map(|part| root.join(name).join(part)));
        }
    }

    println!("cargo::rerun-if-changed=build.rs");
    let mut files = Vec::new();
    for part in parts.into_iter().filter(|part| part.exists()) {
        println!("cargo::rerun-if-changed={}", part.display());
        collect(part, &mut files)?;
    }
    files.sort();

    let entry = |file: &PathBuf| {
        let name = file.strip_prefix(&root).expect("it was found there");
        format!("({name:?}, include_str!({file:?})),\n")
    };
    let list = format!("&[\n{}]", files.iter().map(entry).collect::<String>());
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("sdk_files.rs"), list)
}

fn collect(path: PathBuf, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if !path.is_dir() {
        files.push(path);
        return Ok(());
    }
    for entry in path.read_dir()? {
        let entry = entry?;
        // Editors leave hidden files.
        if !entry.file_name().to_string_lossy().starts_with('.') {
            collect(entry.path(), files)?;
        }
    }
    Ok(())
}
