//! The `opdock` command.
//!
//! Results go to stdout, and progress and errors to stderr, both through [`stdio`]. The exit status is 0 when done, 1 for
//! a failure or faults found, and 2 for wrong usage.

mod arguments;
mod bindgen;
mod cargo;
mod check;
mod commands;
mod cuda_sources;
mod emulate;
mod flags;
mod invent;
mod params;
mod plugin;
mod preview;
mod sdk_copy;
mod stdio;
mod stored;
mod timing;
mod toolchain;
mod trim;
mod wheel;
mod worker;

use std::{env, io, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Build, run, inspect and test tensor operators that are shipped as plugins.
#[derive(Parser)]
#[command(
    name = "opdock",
    version,
    after_help = "Set OPDOCK_LOG=debug to see what is loaded and which kernel is chosen."
)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let outcome = match Cli::try_parse() {
        Ok(Cli { command }) => start(command),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => stdio::printed(help.print()).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        let advice = error.downcast_ref().map_or("", emulate::advice);
        stdio::complain!("error: {error:#}{advice}");
        ExitCode::FAILURE
    })
}

fn start(command: commands::Command) -> Result<ExitCode> {
    start_log()?;
    // SAFETY: no thread has been started yet.
    unsafe { emulate::Flag::apply(command.emulate_flag()) }?;
    command.run()
}

fn start_log() -> Result<()> {
    let setting = ["OPDOCK_LOG", "RUST_LOG"].into_iter().flat_map(env::var).find(|filter| !filter.is_empty());
    let filter = setting.as_deref().unwrap_or("warn");
    let targets: Targets = filter.parse().ok().with_context(|| format!("`{filter}` is no log filter; try `debug`"))?;
    tracing_subscriber::registry().with(fmt::layer().without_time().with_writer(io::stderr)).with(targets).init();
    Ok(())
}
