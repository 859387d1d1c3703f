//! `opdock new`

use std::{
    collections::BTreeMap,
    fs::{self, DirEntry},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use opdock_cli::files::Staged;

use crate::{
    bindgen::rust::syntax::RESERVED,
    sdk_copy,
    stdio::{complain, say},
    wheel,
};

const LIBRARY: &str = include_str!("../../templates/lib.rs.in");
/// Not named Cargo.toml, since `cargo package` leaves out a folder that has one.
const MANIFEST: &str = include_str!("../../templates/manifest.toml");
const CI_SCRIPT: &str = include_str!("../../templates/ci.sh");
const CUDA_FILES: [(&str, &str); 3] = [
    ("cuda/add_one.cu", include_str!("../../templates/cuda/add_one.cu")),
    ("cuda/add_one.ptx", include_str!("../../templates/cuda/add_one.ptx")),
    ("cuda/build-ptx", include_str!("../../templates/cuda/build-ptx")),
];

const TAKEN_NAMES: &str = "alloc core proc_macro std test half opdock_abi opdock_formula opdock_sdk";

#[derive(clap::Args)]
pub struct Args {
    /// A new or empty folder, whose name the crate and the plugin take
    dir: PathBuf,
    /// Add a CUDA kernel
    #[arg(long)]
    cuda: bool,
    /// Where opdock-sdk comes from (default: a copy in the new folder)
    #[arg(long, value_name = "PATH|GIT_URL")]
    sdk: Option<String>,
}

pub fn run(Args { dir, cuda, sdk }: Args) -> Result<ExitCode> {
    require_empty(&dir)?;
    let name = crate_name(&dir)?;
    let manifest = manifest(&name, sdk.as_deref())?;
    let library = library(&name, cuda);
    let ci_script = choose_lines(CI_SCRIPT, cuda);
    let copy = if sdk.is_none() { sdk_copy::files()? } else { BTreeMap::new() };

    let mut own = vec![("Cargo.toml", manifest.as_str()), ("src/lib.rs", &library)];
    own.extend([(".gitignore", "/dist\n/target\n"), ("ci.sh", &ci_script)]);
    own.extend(CUDA_FILES.into_iter().filter(|_| cuda));
    let own = own.into_iter().map(|(file, text)| (dir.join(file), text));
    let copied = copy.iter().map(|(file, text)| (dir.join(sdk_copy::FOLDER).join(file), text.as_str()));
    let mut staged = Staged::default();
    for (path, text) in own.chain(copied) {
        staged.make_folders_for(&path)?;
        staged.write(&path, |file| {
            if text.starts_with("#!/") {
                // Whoever the umask lets read a script may run it.
                let mode = file.get_ref().metadata()?.permissions().mode();
                file.get_ref().set_permissions(PermissionsExt::from_mode(mode | (mode & 0o444) >> 2))?;
            }
            Ok(file.write_all(text.as_bytes())?)
        })?;
    }
    say!("Made the plugin `{name}` in `{}`. There, try `cargo test` and `opdock check .`", dir.display())?;
    staged.commit()?;
    if let Err(cause) = wheel::names::check_module(&name.replace('-', "_")) {
        complain!("warning: `opdock package` will refuse it: {cause}");
    }
    Ok(ExitCode::SUCCESS)
}

fn require_empty(dir: &Path) -> Result<()> {
    // A folder that has only been through `git init` looks empty to its owner.
    let is_git = |entry: &io::Result<DirEntry>| entry.as_ref().is_ok_and(|entry| entry.file_name() == ".git");
    match dir.read_dir().map(|mut entries| entries.find(|entry| !is_git(entry))) {
        Ok(None) => Ok(()),
        Ok(Some(_)) => bail!("the folder {} is not empty; name a new or empty one", dir.display()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot use {} as a folder", dir.display())),
    }
}

fn crate_name(dir: &Path) -> Result<String> {
    let dir = if dir.file_name().is_some() { path::absolute(dir) } else { dir.canonicalize() }?;
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let is_allowed = |each: char| each.is_ascii_alphanumeric() || matches!(each, '_' | '-');
    ensure!(
        name.starts_with(|first: char| first.is_ascii_alphabetic()) && name.chars().all(is_allowed),
        "{name:?} is no crate name: it must start with a letter, and have only ASCII letters, digits, `_` and `-`"
    );
    let mut reserved = RESERVED.split_whitespace().chain(TAKEN_NAMES.split_whitespace());
    ensure!(
        reserved.all(|word| word != name.replace('-', "_")),
        "{name:?} is no crate name: Rust or opdock uses it already"
    );
    Ok(name.into())
}

fn manifest(name: &str, sdk: Option<&str>) -> Result<String> {
    let manifest = MANIFEST.replace("{{name}}", name);
    if let Some(sdk) = sdk {
        return Ok(manifest
            .replace("{{optional}}", "")
            .replace("{{exclude}}", "")
            .replace("{{sdk}}", &sdk_source(sdk)?));
    }
    let folder = sdk_copy::FOLDER;
    let optional = sdk_copy::crates().filter(|name| !["abi", "sdk"].contains(name));
    let optional = optional.map(|name| format!("# opdock-{name} = {{ path = \"{folder}/{name}\" }}\n"));
    Ok(manifest
        .replace("{{optional}}", &optional.collect::<String>())
        .replace("{{exclude}}", &format!("exclude = [\"{folder}\"]\n"))
        .replace("{{sdk}}", &format!("path = \"{folder}/sdk\"")))
}

/// The key of the SDK's entry under `[dependencies]` that `--sdk` stands for.
fn sdk_source(given: &str) -> Result<String> {
    let (key, value) = if given.contains("://") {
        ("git", given.into())
    } else {
        let found = [PathBuf::from(given), Path::new(given).join("sdk")].iter().find_map(|folder| sdk_at(folder));
        let wanted = "the folder of opdock-sdk or of its repository, nor a git URL (https://, ssh:// or file://)";
        ("path", found.with_context(|| format!("--sdk {given} is not {wanted}"))?)
    };
    // JSON's escapes are all TOML's too.
    Ok(format!("{key} = {}", serde_json::to_string(&value)?))
}

/// The absolute path of `folder`, if the SDK is in it.
fn sdk_at(folder: &Path) -> Option<String> {
    let manifest = fs::read_to_string(folder.join("Cargo.toml")).ok()?;
    let is_sdk = manifest.lines().any(|line| line.trim() == "name = \"opdock-sdk\"");
    folder.canonicalize().ok().filter(|_| is_sdk)?.into_os_string().into_string().ok()
}

/// A template's lines that start with `#cuda` are only for `--cuda`.
fn choose_lines(template: &str, cuda: bool) -> String {
    let lines = template.lines().filter_map(|line| match line.strip_prefix("#cuda") {
        Some(rest) => cuda.then(|| rest.strip_prefix(' ').unwrap_or(rest)),
        None => Some(line),
    });
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn library(name: &str, cuda: bool) -> String {
    let is_snake_case = !name.contains(char::is_uppercase) && !name.replace('-', "_").contains("__");
    let allow = if is_snake_case { "" } else { "#![allow(non_snake_case, reason = \"the crate's name\")]\n" };
    choose_lines(LIBRARY, cuda).replace("{{allow}}", allow)
}
