//! `opdock ptx`

mod architecture;
mod nvrtc;
mod tools;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use architecture::Architecture;
use nvrtc::Nvrtc;
use opdock_cli::files::Staged;
use tools::Tools;

use crate::cuda_sources;
use crate::stdio::complain;

/// Earlier versions ended the PTX with a symbol that named its source. It does not make a file out of date.
const OLD_MARKER: &str = "\n.visible .global .b8 opdock_source_";

#[derive(clap::Args)]
pub struct Args {
    /// .cu files, or folders to look for them in
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,
    /// Write nothing; fail unless the files are current and ptxas accepts the PTX
    #[arg(long)]
    check: bool,
    /// A folder of headers. CUDA's own, and CUB's, need none
    #[arg(short = 'I', long = "include", value_name = "DIR")]
    includes: Vec<PathBuf>,
    /// The lowest compute capability, such as 80, 90a or 100
    #[arg(long, value_name = "A", default_value = "80")]
    arch: Architecture,
    /// Also write NAME.sm_A.cubin, which spares the driver its compilation. Repeat it for several
    #[arg(long = "cubin", value_name = "A")]
    cubins: Vec<Architecture>,
    /// Fail if ptxas must spill registers for compute capability 8.0 or 9.0, or for --arch if that is later
    #[arg(long)]
    deny_spills: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut sources = Vec::new();
    for path in &args.paths {
        sources.extend(cuda_sources::find(path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let named: Vec<_> = args.paths.iter().map(|path| path.display().to_string()).collect();
    ensure!(!sources.is_empty(), "there is no .cu file in {}", named.join(", "));
    sources.sort();
    sources.dedup();
    for folder in &args.includes {
        ensure!(folder.is_dir(), "-I {} is no folder", folder.display());
    }

    let tools = Tools::for_architecture(&args.arch)?;
    let nvrtc = Nvrtc::open(&tools)?;
    nvrtc.require_known(&args.arch)?;
    let includes = [args.includes.clone(), tools.includes()?].concat();
    let mut staged = Staged::default();
    let mut written = Vec::new();
    for source in &sources {
        for (path, contents) in products(source, nvrtc.compile(source, &args.arch, &includes)?, &args)? {
            if !is_current(&path, &contents) {
                ensure!(!args.check, "{} is out of date: run `opdock ptx` without --check", path.display());
                staged.write(&path, |file| Ok(file.write_all(&contents)?))?;
                written.push(path);
            }
        }
    }
    staged.commit()?;
    if !args.check {
        sources.iter().for_each(|source| cuda_sources::mark_current(source));
    }
    for path in written {
        complain!("wrote {}", path.display());
    }
    Ok(ExitCode::SUCCESS)
}

/// Each file that belongs beside a source, with its contents.
fn products(source: &Path, ptx: String, args: &Args) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let assemble = |architecture: &Architecture| {
        let tools = Tools::for_architecture(architecture.max(&args.arch))?;
        let cubin = tools.assemble(&ptx, architecture, args.deny_spills);
        cubin.with_context(|| format!("ptxas refuses the PTX of {} for sm_{architecture}", source.display()))
    };
    if args.check || args.deny_spills {
        for architecture in args.arch.checked() {
            assemble(&architecture)?;
        }
    }
    let mut files = Vec::new();
    for architecture in &args.cubins {
        files.push((source.with_extension(format!("sm_{architecture}.cubin")), assemble(architecture)?));
    }
    files.push((source.with_extension("ptx"), ptx.into()));
    Ok(files)
}

fn is_current(path: &Path, contents: &[u8]) -> bool {
    let Ok(stored) = fs::read(path) else { return false };
    let text = || String::from_utf8_lossy(&stored).replace("\r\n", "\n");
    stored == contents || text().split(OLD_MARKER).next().is_some_and(|text| text.as_bytes() == contents)
}
