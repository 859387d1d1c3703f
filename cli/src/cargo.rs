//! Builds a plugin's crate with cargo.

use std::{
    env,
    io::BufReader,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::{Message, MetadataCommand, Package};

use crate::{
    cuda_sources,
    toolchain::{self, Recipe},
};

const NO_CARGO: &str = "cannot run cargo, which a plugin's folder needs; install Rust, or name a built library";

/// A crate that builds a cdylib.
pub struct PluginCrate {
    dir: PathBuf,
    pub package: Package,
    /// The folder that cargo builds it in.
    pub target_dir: PathBuf,
}

impl PluginCrate {
    pub fn open(dir: &Path) -> Result<Self> {
        let shown = dir.display();
        let dir = dir.canonicalize().with_context(|| format!("cannot open the folder {shown}"))?;
        ensure!(dir.is_dir(), "{shown} is a file; expected the folder of a crate");
        let manifest = dir.join("Cargo.toml");
        ensure!(manifest.is_file(), "{shown} is not a crate's folder: it has no Cargo.toml");

        let mut query = in_folder(toolchain::cargo(), &dir)?;
        let output = query.args(["metadata", "--no-deps", "--format-version=1"]).output().context(NO_CARGO)?;
        ensure!(output.status.success(), "cargo cannot read the crate in {shown}");
        let metadata = MetadataCommand::parse(String::from_utf8_lossy(&output.stdout))?;

        let Some(package) = metadata.packages.into_iter().find(|package| package.manifest_path == manifest) else {
            bail!("{shown} is a workspace, not a crate: name the folder of one of its members");
        };
        ensure!(
            package.targets.iter().any(|target| target.is_cdylib()),
            "the crate in {shown} is no cdylib: a plugin's Cargo.toml needs `crate-type = [\"cdylib\"]` under `[lib]`"
        );
        cuda_sources::warn_of_stale_ptx(&dir);
        Ok(Self { dir, package, target_dir: metadata.target_directory.into() })
    }

    /// Builds the crate, with cargo's progress and errors on stderr, and returns the library's path.
    ///
    /// `configure` may add to the `cargo build` command.
    pub fn build(&self, recipe: &Recipe, configure: impl FnOnce(&mut Command)) -> Result<PathBuf> {
        let Package { id, name, .. } = &self.package;
        let mut build = in_folder(recipe.command(&self.dir)?, &self.dir)?;
        build.args(["--lib", "--message-format=json-render-diagnostics", "--package", &id.repr]);
        configure(&mut build);
        let mut child = build.stdout(Stdio::piped()).spawn().context(NO_CARGO)?;

        let messages = Message::parse_stream(BufReader::new(child.stdout.take().expect("stdout is piped")));
        let files = messages.map_while(Result::ok).flat_map(|message| match message {
            Message::CompilerArtifact(built) if built.package_id == *id && built.target.is_cdylib() => built.filenames,
            _ => Vec::new(),
        });
        let library = files.filter(|file| file.extension() == Some(env::consts::DLL_EXTENSION)).last();
        if !child.wait()?.success() {
            toolchain::require_native_linker(&self.dir)?;
            bail!("cargo could not build `{name}`");
        }
        library.map(Into::into).with_context(|| format!("cargo built no shared library for `{name}` on this platform"))
    }
}

/// Runs in the crate's folder, so that its own `.cargo/config.toml` and toolchain file apply.
fn in_folder(mut command: Command, dir: &Path) -> Result<Command> {
    command.current_dir(dir).stdin(Stdio::null()).stderr(Stdio::inherit());
    // A relative target folder is meant from where the user stands.
    if let Some(target) = env::var_os("CARGO_TARGET_DIR").filter(|target| !target.is_empty()) {
        command.env("CARGO_TARGET_DIR", path::absolute(target)?);
    }
    Ok(command)
}
