//! `opdock check`

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use opdock_host::{LoadOptions, cuda};
use serde_json::json;

use crate::{
    check::{
        self, Fault, Given, LONG_TIMEOUT, Subject,
        report::{Finding, OpReport, Status},
        supervisor::Supervisor,
        worker::Choice,
    },
    emulate,
    flags::seconds,
    plugin,
    stdio::say,
};

/// Of the JSON report.
const REPORT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// A plugin's library, or its crate's folder
    plugin: PathBuf,
    /// The ops to test, each as NAME or NAME@VERSION (default: all)
    #[arg(value_name = "OP")]
    ops: Vec<String>,
    #[command(flatten)]
    given: Given,
    /// Decides the invented inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run only one case: as a finding gives it, or by its number
    #[arg(long, value_name = "CASE", requires = "ops", value_parser = case)]
    case: Option<Choice>,
    /// An op that could not be tested is a failure
    #[arg(long)]
    strict: bool,
    /// How long one op's cases may take on the CPU. The rest are left out, and the report says so
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "7")]
    time_limit: Duration,
    /// A call that takes longer counts as a hang (default: 10, and 60 on CUDA)
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    pub(super) emulate: emulate::Flag,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The socket on which `opdock.testing` answers for the user's reference function
    #[arg(long, hide = true)]
    reference: Option<PathBuf>,
}

fn case(text: &str) -> Result<Choice> {
    text.parse().map(Choice::Number).or_else(|_| text.parse().map(Choice::Recipe))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let library = plugin::library(&args.plugin)?;
    // None of the plugin's code runs in this process, not even its registration.
    let isolation = crate::worker::isolation().timeout(LONG_TIMEOUT);
    let plugin = plugin::load_with(&library, &LoadOptions::new().isolate(isolation))?;
    if args.ops.is_empty() {
        plugin::warn_of_skipped_ops(plugin.manifest());
    }
    let named = args.ops.iter().map(|name| plugin::op(&plugin, name));
    let ops: Vec<_> = if args.ops.is_empty() { plugin.ops().collect() } else { named.collect::<Result<_>>()? };

    let has_arguments = !(args.given.inputs.is_empty() && args.given.params.is_empty());
    ensure!(ops.len() == 1 || !has_arguments, "-i and -p are for one op, but {} are named", ops.len());
    let subjects = ops.into_iter().map(|op| Subject::new(op, &args.given)).collect::<Result<Vec<_>>>()?;

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} cases  {msg}")?;
    let cases: usize = subjects.iter().map(|subject| check::schedule(subject).len()).sum();
    let bar = ProgressBar::new(cases as u64).with_style(style);
    let supervisor = Supervisor {
        plugin: &args.plugin,
        library: &library,
        given: &args.given,
        reference: args.reference.as_deref(),
        seed: args.seed,
        only_case: args.case.as_ref(),
        timeout: args.timeout,
        time_limit: args.time_limit,
        bar: &bar,
    };

    let build_fault = plugin.manifest().aborts_on_panic.then(|| Finding {
        kind: Fault::PanicAbort,
        message: "it was built with panic=abort, so a panic in it ends the host's process".into(),
        case: String::new(),
        recipe: None,
        reproduce: supervisor.command(&[]),
    });
    if let Some(finding) = build_fault.as_ref().filter(|_| !args.json) {
        say!("FAILED    the build\n{finding}")?;
    }
    let mut reports = Vec::new();
    for subject in &subjects {
        let report = supervisor.check(subject)?;
        if !args.json {
            bar.suspend(|| say!("{}", report.to_text()))?;
        }
        reports.push(report);
    }
    bar.finish_and_clear();

    let count = |status| reports.iter().filter(|report| report.status() == status).count();
    let [passed, failed, untested] = [Status::Passed, Status::Failed, Status::Untested].map(count);
    let is_emulated = cuda::driver().is_ok() && cuda::is_emulated();
    // Trimmed ops, and those that need a newer opdock, were not run either.
    let skipped = if args.ops.is_empty() { plugin.manifest().skipped_ops.len() } else { 0 };
    let untested = untested + if args.strict { count(Status::Trimmed) + skipped } else { 0 };
    if args.json {
        let report = json!({
            "report_version": REPORT_VERSION,
            "plugin": plugin.name(),
            "seed": args.seed,
            "strict": args.strict,
            "emulated": is_emulated,
            "findings": build_fault.as_slice(),
            "ops": reports.iter().map(OpReport::to_json).collect::<Vec<_>>(),
        });
        say!("{report:#}")?;
    } else {
        let untested_means = if args.strict { "untested, which fails with --strict" } else { "untested" };
        let counts = [(passed, "passed"), (failed, "failed"), (untested, untested_means)];
        let counts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
        say!("\n{}: {}", plugin.name(), if counts.is_empty() { "no op to test".into() } else { counts.join(", ") })?;
        if is_emulated {
            say!("{}", emulate::LABEL)?;
        }
    }
    // A case that found a fault may be refused or empty once that is mended.
    let has_tested = (passed > 0 || args.case.is_some()) && !(args.strict && untested > 0);
    Ok(if has_tested && failed == 0 && build_fault.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
