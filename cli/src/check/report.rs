//! What `opdock check` found, for people and as JSON.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;
use opdock_host::{Op, manifest::ArgSchema};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Fault, Subject, reach::Reach, visit::Visit};

#[derive(Serialize)]
pub struct Finding {
    pub kind: Fault,
    pub message: String,
    /// The inputs and params that showed it.
    pub case: String,
    /// The same, as `--case` takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
    /// A shell command that shows it again.
    pub reproduce: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Untested,
    Trimmed,
}

pub struct OpReport {
    op: Op,
    /// As the command line takes it.
    pub name: String,
    /// False if only one case ran, which leaves nearly all untested.
    is_whole: bool,
    /// The numbers of the cases in which a kernel ran with no fault.
    passed: BTreeSet<usize>,
    reach: Reach,
    /// For each kernel, why its first case was refused.
    refusals: Vec<Option<String>>,
    /// The name of each start, and how it fared.
    starts: Vec<(String, Tried)>,
    /// How many elements of gradients were compared with finite differences.
    gradients: usize,
    pub slow_cases: usize,
    /// Those that the time limit left out.
    pub late_cases: usize,
    pub findings: Vec<Finding>,
}

enum Tried {
    NotYet,
    Refused(String),
    Ran,
}

impl OpReport {
    pub fn new(subject: &Subject, is_whole: bool) -> Result<Self> {
        let op = &subject.op;
        let schema = op.schema();
        let is_newest = op.plugin().manifest().is_newest(schema);
        Ok(Self {
            op: op.clone(),
            name: if is_newest { schema.name.clone() } else { format!("{}@{}", schema.name, schema.version) },
            is_whole,
            passed: BTreeSet::new(),
            reach: Reach::new(op)?,
            refusals: vec![None; schema.kernels.len()],
            starts: subject.starts.iter().map(|(name, _)| (name.clone(), Tried::NotYet)).collect(),
            gradients: 0,
            slow_cases: 0,
            late_cases: 0,
            findings: Vec::new(),
        })
    }

    pub(super) fn pass(&mut self, case: usize, start: Option<usize>, visit: &Visit) {
        self.passed.extend((!visit.is_idle).then_some(case));
        self.reach.add(visit);
        self.gradients += visit.gradients;
        if let Some(at) = start {
            self.starts[at].1 = Tried::Ran;
        }
    }

    /// Keeps the first cause, which is of the smallest case.
    pub(super) fn refuse(&mut self, kernel: usize, start: Option<usize>, cause: String) {
        match start.map(|at| &mut self.starts[at].1) {
            Some(tried @ Tried::NotYet) => *tried = Tried::Refused(cause),
            Some(_) => {}
            None => _ = self.refusals[kernel].get_or_insert(cause),
        }
    }

    /// Why no kernel took a start.
    pub(super) fn refusal_of_start(&self, start: usize) -> Option<&str> {
        if let Some((_, Tried::Refused(cause))) = self.starts.get(start) { Some(cause) } else { None }
    }

    pub fn status(&self) -> Status {
        if !self.findings.is_empty() {
            return Status::Failed;
        }
        if self.op.schema().kernels.iter().all(|kernel| kernel.trimmed) {
            return Status::Trimmed;
        }
        // Calls with empty tensors alone show too little to be called a pass.
        let has_run = if self.is_whole { !self.reach.kernels.is_empty() } else { !self.passed.is_empty() };
        if has_run { Status::Passed } else { Status::Untested }
    }

    /// What this run says nothing about, each with the cause.
    fn gaps(&self) -> Vec<String> {
        let schema = self.op.schema();
        let mut by_cause: Vec<(&str, Vec<String>)> = Vec::new();
        let kernels = schema.kernels.iter().enumerate();
        for (at, kernel) in kernels.filter(|(at, kernel)| !kernel.trimmed && !self.reach.kernels.contains(at)) {
            let cause = self.refusals[at].as_deref().unwrap_or("no valid input was found that reaches it");
            match by_cause.iter_mut().find(|(known, _)| *known == cause) {
                Some((_, kernels)) => kernels.push(schema.describe_kernel(kernel)),
                None => by_cause.push((cause, vec![schema.describe_kernel(kernel)])),
            }
        }
        let mut gaps = Vec::from_iter(by_cause.into_iter().map(|(cause, kernels)| match &kernels[..] {
            [only] => format!("kernel {only}: {cause}"),
            _ => format!("kernel {} and {} more: {cause}", kernels[0], kernels.len() - 1),
        }));
        if schema.backward.is_some() && self.gradients == 0 {
            gaps.push("the gradient: no finite difference was precise enough, or the backward op did not run".into());
        }
        if let Ok((_, wiring)) = self.op.backward_op() {
            for (at, ArgSchema { name, dtypes, mutated, derived, .. }) in schema.inputs.iter().enumerate() {
                let is_differentiable = !(*mutated || *derived) && dtypes.iter().any(|dtype| dtype.is_float());
                if is_differentiable && !wiring.targets.contains(&at) {
                    gaps.push(format!("the gradient of `{name}`: the backward op has no `grad_{name}`"));
                }
            }
        }
        for (at, (name, _)) in self.starts.iter().enumerate() {
            gaps.extend(self.refusal_of_start(at).map(|cause| format!("{name}: {cause}")));
        }
        if self.late_cases > 0 {
            gaps.push(format!(
                "the last {} cases on the CPU: the time was up, which --time-limit sets",
                self.late_cases
            ));
        }
        if self.slow_cases > 0 {
            gaps.push(format!("{} large cases: smaller ones were slow", self.slow_cases));
        }
        gaps
    }

    pub fn to_json(&self) -> Value {
        json!({
            "op": self.op.schema().name,
            "version": self.op.schema().version,
            "status": self.status(),
            "cases": self.passed.len(),
            "findings": self.findings,
            "gaps": self.relevant_gaps(),
            "reached": self.reach.to_json(),
        })
    }

    pub fn to_text(&self) -> String {
        let mut text = match (self.status(), self.passed.len()) {
            (Status::Passed, 1) => format!("passed    {} (1 case)", self.name),
            (Status::Passed, cases) => format!("passed    {} ({cases} cases)", self.name),
            (Status::Failed, _) => format!("FAILED    {}", self.name),
            (Status::Untested, _) => format!("UNTESTED  {}", self.name),
            (Status::Trimmed, _) => format!("trimmed   {}", self.name),
        };
        text.extend(self.findings.iter().map(|finding| format!("\n{finding}")));
        if self.is_whole && !self.reach.kernels.is_empty() {
            text.extend(self.reach.to_lines().into_iter().map(|(title, line)| format!("\n  {title}: {line}")));
        }
        text.extend(self.relevant_gaps().iter().map(|gap| format!("\n  not run: {gap}")));
        text
    }

    fn relevant_gaps(&self) -> Vec<String> {
        match self.status() {
            Status::Passed | Status::Untested if self.is_whole => self.gaps(),
            Status::Untested => self.refusals.iter().flatten().map(|cause| format!("the case: {cause}")).collect(),
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}: {}", self.kind, self.message)?;
        if !self.case.is_empty() {
            writeln!(f, "    case: {}", self.case)?;
        }
        write!(f, "    reproduce: {}", self.reproduce)
    }
}
