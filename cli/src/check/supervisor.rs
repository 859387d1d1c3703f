//! Runs one op's cases in worker processes, survives them, and shrinks what they find.

use std::{
    env,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use indicatif::ProgressBar;
use opdock_host::manifest::DeviceKind;

use super::{
    Fault,
    report::{Finding, OpReport},
    search::{self, Aim, Case},
    shrink,
    subject::{Given, Subject},
    watch::{LONG_TIMEOUT, News, Symptom, Watch},
    worker::{Choice, Job, Work},
};

/// After this many crashes of one op, more would tell nothing new.
const MOST_CRASHES: usize = 8;

pub struct Supervisor<'a> {
    /// The plugin as the user named it, and its library.
    pub plugin: &'a Path,
    pub library: &'a Path,
    pub given: &'a Given,
    /// The socket of `opdock.testing`.
    pub reference: Option<&'a Path>,
    pub seed: u64,
    pub only_case: Option<&'a Choice>,
    pub timeout: Option<Duration>,
    /// For one op's cases on the CPU. Shrinking gets a third as much.
    pub time_limit: Duration,
    pub bar: &'a ProgressBar,
}

impl Supervisor<'_> {
    pub fn check(&self, subject: &Subject) -> Result<OpReport> {
        let mut report = OpReport::new(subject, self.only_case.is_none())?;
        let cases = search::schedule(subject);
        if cases.is_empty() {
            return Ok(report);
        }
        match self.only_case {
            Some(&Choice::Number(number)) => {
                let count = cases.len();
                ensure!(
                    (1..=count).contains(&number),
                    "{} has no case {number}; its cases are 1 to {count}",
                    subject.op
                );
            }
            Some(Choice::Recipe(recipe)) => subject.require_fit(recipe)?,
            None => {}
        }
        let bar_start = self.bar.position();
        self.bar.set_message(report.name.clone());
        let symptoms = self.run_cases(subject, &cases, &mut report)?;
        self.bar.set_position(bar_start + cases.len() as u64);
        if let Some(cause) = report.refusal_of_start(0).filter(|_| subject.has_files() && symptoms.is_empty()) {
            bail!("{} refuses the given inputs: {cause}", subject.op);
        }

        let start = Instant::now();
        for mut symptom in symptoms {
            // Each smaller call that hangs would cost the whole timeout.
            if symptom.fault != Fault::Hang && !matches!(self.only_case, Some(Choice::Recipe(_))) {
                while let Some(smaller) = self.smaller(subject, &report.name, &symptom, start)? {
                    symptom = smaller;
                }
            }
            report.findings.push(self.finding(subject, &report.name, symptom));
        }
        Ok(report)
    }

    /// Gives the first symptom of each kind.
    fn run_cases(&self, subject: &Subject, cases: &[Case], report: &mut OpReport) -> Result<Vec<Symptom>> {
        let is_on_cpu = |case: &&Case| subject.schema().kernels[case.kernel].device == DeviceKind::Cpu;
        let cpu_cases = cases.iter().filter(is_on_cpu).count();
        let bar_start = self.bar.position();
        let start = Instant::now();
        let mut symptoms: Vec<Symptom> = Vec::new();
        let mut crashes = 0;
        let mut watch = self.start(&report.name, &[], self.only_case.cloned().map_or(Work::From(1), Work::Alone))?;
        loop {
            let news = watch.next()?;
            self.bar.set_position(bar_start + watch.case as u64);
            let start_number = match cases.get(watch.case.wrapping_sub(1)) {
                Some(&Case { aim: Aim::Start(at), .. }) if self.only_case.is_none() => Some(at),
                _ => None,
            };
            let mut resume_at = None;
            match news {
                News::Passed(visit) => report.pass(watch.case, start_number, &visit),
                News::Untested { kernel, cause } => report.refuse(kernel, start_number, cause),
                News::TooSlow => report.slow_cases += 1,
                News::Found(symptom) => keep(&mut symptoms, symptom),
                // The first case always ends, however long the user's inputs take.
                News::Alive if watch.is_on_cpu && watch.case > 1 && start.elapsed() > self.time_limit => {
                    if self.only_case.is_none() {
                        report.late_cases = cpu_cases + 1 - watch.case;
                        resume_at = Some(cpu_cases + 1);
                    }
                }
                News::Alive => {}
                News::Died(symptom) => {
                    if let Some(symptom) = symptom {
                        keep(&mut symptoms, symptom);
                    }
                    crashes += 1;
                    resume_at = Some(watch.case + 1);
                }
                // Each further hang would cost the whole timeout.
                News::Hung(symptom) => {
                    keep(&mut symptoms, symptom);
                    break;
                }
                News::Done => break,
            }
            match resume_at {
                Some(next) if next > cases.len() || crashes == MOST_CRASHES || self.only_case.is_some() => break,
                Some(next) => watch = self.start(&report.name, &symptoms, Work::From(next))?,
                None => {}
            }
        }
        Ok(symptoms)
    }

    /// The same fault in a smaller call, if one shows it before the time for shrinking is up.
    fn smaller(&self, subject: &Subject, op: &str, symptom: &Symptom, start: Instant) -> Result<Option<Symptom>> {
        let Some(recipe) = &symptom.recipe else { return Ok(None) };
        let is_on_cpu = subject.schema().kernels[recipe.kernel].device == DeviceKind::Cpu;
        let limit = if is_on_cpu { self.time_limit } else { self.time_limit.max(LONG_TIMEOUT) } / 3;
        let mut untried = shrink::smaller(subject, recipe)?;
        while !untried.is_empty() {
            let mut watch = self.start(op, &[], Work::Recipes(untried.clone()))?;
            loop {
                // A fault that a CUDA case showed on the CPU is not this one.
                let is_same = |found: &Symptom| {
                    found.is_like(symptom) && found.recipe.as_ref().is_some_and(|own| own.kernel == recipe.kernel)
                };
                match watch.next()? {
                    News::Found(found) | News::Died(Some(found)) if is_same(&found) => return Ok(Some(found)),
                    News::Hung(_) | News::Done => return Ok(None),
                    _ if start.elapsed() > limit => return Ok(None),
                    News::Died(_) => break,
                    _ => {}
                }
            }
            untried.drain(..watch.case);
        }
        Ok(None)
    }

    fn start(&self, op: &str, known: &[Symptom], work: Work) -> Result<Watch> {
        let known = known.iter().map(|symptom| symptom.fault).collect();
        let job = Job { op: op.into(), seed: self.seed, given: self.given.clone(), known, work };
        Watch::start(self.library, self.reference, &job, self.timeout)
    }

    fn finding(&self, subject: &Subject, op: &str, symptom: Symptom) -> Finding {
        let Symptom { fault, message, recipe, arguments, .. } = symptom;
        let case = arguments.or_else(|| recipe.as_ref().map(|recipe| recipe.describe(subject.schema())));
        let recipe = recipe.map(|recipe| recipe.to_string());

        let mut words = vec![op.to_owned()];
        words.extend(
            self.given.inputs.iter().flat_map(|input| ["-i".into(), format!("{}={}", input.name, input.value)]),
        );
        words.extend(recipe.iter().flat_map(|recipe| ["--case".into(), recipe.clone()]));
        if let Some(timeout) = self.timeout.filter(|_| fault == Fault::Hang) {
            words.extend(["--timeout".into(), timeout.as_secs_f64().to_string()]);
        }
        Finding { kind: fault, message, case: case.unwrap_or_default(), recipe, reproduce: self.command(&words) }
    }

    /// A shell command that checks this plugin again.
    pub fn command(&self, arguments: &[String]) -> String {
        let program = env::args_os().next().unwrap_or_default();
        let plugin = if self.plugin.to_string_lossy().starts_with('-') {
            Path::new(".").join(self.plugin)
        } else {
            self.plugin.into()
        };
        let words = [program.to_string_lossy(), "check".into(), plugin.to_string_lossy()];
        let words = words.iter().map(AsRef::as_ref).chain(arguments.iter().map(String::as_str));
        let words = words.chain(crate::emulate::is_asked_for().then_some("--emulate"));
        shlex::try_join(words).expect("arguments have no NUL")
    }
}

fn keep(symptoms: &mut Vec<Symptom>, symptom: Symptom) {
    if !symptoms.iter().any(|known| known.is_like(&symptom)) {
        symptoms.push(symptom);
    }
}
