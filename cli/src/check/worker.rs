//! The process in which one op's cases run. Its stdin is a socket to the supervisor, which first sends it a [`Job`].

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Read},
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use opdock_host::{Device, Op, manifest::KernelSchema};
use serde::{Deserialize, Serialize};

use super::{
    Fault, Outcome, Progress, Stop,
    call::Call,
    compare::Reference,
    gradient::{self, Backward},
    numbers::flatten,
    oracle::Oracle,
    progress::Event,
    reach,
    recipe::{self, Recipe},
    search::{self, Accepted, Aim, Case, Search},
    setup::Setup,
    subject::{Given, Subject},
    trials::Trials,
    unless_refused,
    visit::Visit,
};
use crate::plugin;

/// Once a call takes this long, larger cases of its sort are left out.
const SLOW: Duration = Duration::from_millis(30);
/// The same for the user's reference, which is called once in a case.
const SLOW_REFERENCE: Duration = Duration::from_millis(300);
/// A case that is run alone is run until it fails, for up to this long, since a race does not show each time.
const PATIENCE: Duration = Duration::from_secs(1);
/// Few cases have the sizes of an earlier one, so the host need not keep much of their memory.
const MOST_CACHED_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    library: PathBuf,
    /// The socket of `opdock.testing`
    reference: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    /// As the command line takes it.
    pub op: String,
    pub seed: u64,
    pub given: Given,
    /// The kinds of faults that earlier workers found.
    pub known: BTreeSet<Fault>,
    pub work: Work,
}

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// The case with this number, and all after it.
    From(usize),
    Alone(Choice),
    /// Each of these, numbered from 1.
    Recipes(Vec<Recipe>),
}

/// What `--case` names.
#[derive(Clone, Serialize, Deserialize)]
pub enum Choice {
    Number(usize),
    Recipe(Recipe),
}

pub fn run(args: Args) -> Result<ExitCode> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lifeline = BufReader::new(socket.try_clone()?);
    let mut line = String::new();
    lifeline.read_line(&mut line)?;
    let job: Job = serde_json::from_str(&line)?;
    // The supervisor writes no more, so this returns when it is gone. A hung kernel must not outlive it.
    thread::spawn(move || {
        _ = lifeline.read(&mut [0]);
        process::exit(1)
    });

    opdock_host::set_num_threads(1);
    opdock_host::set_memory_cache_limit(MOST_CACHED_BYTES);
    let subject = &Subject::new(plugin::op(&plugin::load(&args.library)?, &job.op)?, &job.given)?;
    let progress = &Progress::new(socket);
    let oracle = args.reference.as_deref().map(Oracle::connect).transpose()?;
    let search = Search::new(subject, progress);
    let mut worker =
        Worker { subject, progress, search, oracle, seed: job.seed, known: job.known, slow_tracks: Vec::new() };
    let cases = search::schedule(subject);
    let is_spoilt = match job.work {
        Work::From(first) => cases.into_iter().skip(first - 1).any(|case| worker.case(case) == Next::Worker),
        Work::Recipes(recipes) => recipes.iter().zip(1..).any(|(recipe, at)| worker.recipe(at, recipe) == Next::Worker),
        Work::Alone(choice) => {
            let start = Instant::now();
            loop {
                worker.search = Search::new(subject, progress);
                worker.slow_tracks.clear();
                let next = match &choice {
                    Choice::Number(number) => worker.case(cases[number - 1]),
                    Choice::Recipe(recipe) => worker.recipe(1, recipe),
                };
                if next != Next::Case || start.elapsed() > PATIENCE {
                    break false;
                }
            }
        }
    };
    if !is_spoilt {
        progress.send(&Event::Done);
    }
    Ok(ExitCode::SUCCESS)
}

struct Worker<'a> {
    subject: &'a Subject,
    progress: &'a Progress,
    search: Search<'a>,
    oracle: Option<Oracle>,
    seed: u64,
    /// The kinds of faults that earlier cases showed.
    known: BTreeSet<Fault>,
    /// Where a call was slow: the device, and the size that was varied, if one was.
    slow_tracks: Vec<(Device, Option<usize>)>,
}

#[derive(PartialEq)]
enum Next {
    Case,
    /// After a fault from which this process can go on.
    CaseAfterFault,
    /// After a fault that may have spoilt its memory or its CUDA context.
    Worker,
}

impl Worker<'_> {
    fn case(&mut self, case: Case) -> Next {
        let outcome = self.begin(case.number, case.kernel).and_then(|device| {
            let track = (device, if let Aim::Widths { first, .. } = case.aim { Some(first) } else { None });
            if case.aim.is_large() && self.slow_tracks.contains(&track) {
                return Ok(Event::TooSlow);
            }
            let seed = Rng::with_seed(self.seed).u64(..) ^ Rng::with_seed(case.number as u64).u64(..);
            let rng = &mut Rng::with_seed(seed);
            let found = self.search.find(case, rng);
            let wild = found.as_ref().ok().and_then(|found| Search::wild_variant(found, rng));
            let (visit, is_slow) = self.examine(found)?;
            if let Some(recipe) = wild.filter(|_| !case.aim.is_large()) {
                unless_refused(self.examine_recipe(&recipe))?;
            }
            // The user's own call says nothing of the invented ones.
            if is_slow && !matches!(case.aim, Aim::Start(_)) {
                self.slow_tracks.push(track);
            }
            Ok(Event::Passed(visit))
        });
        if let Err(Stop::Found(fault, _)) = &outcome {
            self.known.insert(*fault);
        }
        self.report(case.kernel, outcome)
    }

    fn recipe(&mut self, number: usize, recipe: &Recipe) -> Next {
        let outcome = self.begin(number, recipe.kernel).and_then(|_| self.examine_recipe(recipe));
        self.report(recipe.kernel, outcome.map(Event::Passed))
    }

    fn examine_recipe(&mut self, recipe: &Recipe) -> Outcome<Visit> {
        let reference = self.search.attempt(recipe);
        let found = reference.map(|reference| Accepted { recipe: recipe.clone(), reference, limits: Vec::new() });
        Ok(self.examine(found)?.0)
    }

    /// Announces a case, and gives its device.
    fn begin(&self, number: usize, kernel: usize) -> Outcome<Device> {
        let device = recipe::device_of(&self.subject.schema().kernels[kernel]);
        self.progress.send(&Event::Case { number, is_on_cpu: device == Device::Cpu });
        if device != Device::Cpu && opdock_host::cuda::driver()?.devices.is_empty() {
            return Err(Stop::Refused("there is no CUDA device".into()));
        }
        Ok(device)
    }

    fn report(&self, kernel: usize, outcome: Outcome<Event>) -> Next {
        match outcome {
            Ok(event) => self.progress.send(&event),
            Err(Stop::Refused(cause)) => {
                self.progress.send(&Event::Untested { kernel: self.own_kernel(kernel), cause })
            }
            Err(Stop::Found(fault, message)) => {
                self.progress.send(&Event::Found(fault, message));
                return if fault == Fault::Crash { Next::Worker } else { Next::CaseAfterFault };
            }
        }
        Next::Case
    }

    /// The kernel of the op that a case is meant for. Of a backward op, it is the one nearest to the forward kernel.
    fn own_kernel(&self, kernel: usize) -> usize {
        let wanted = &self.subject.schema().kernels[kernel];
        let kernels = &self.subject.op.schema().kernels;
        let traits = |kernel: &KernelSchema| (kernel.device, kernel.inputs.first().map(|key| key.dtype));
        let near = kernels.iter().position(|kernel| traits(kernel) == traits(wanted));
        kernels.iter().position(|kernel| kernel == wanted).or(near).unwrap_or(0)
    }

    /// All that happens from here on is decided by the recipe, so that it can be repeated. It also tells whether the call is slow.
    fn examine(&mut self, found: Outcome<Accepted>) -> Outcome<(Visit, bool)> {
        let Accepted { recipe, reference, limits } = found.map_err(|stop| self.blame(&self.subject.source, stop))?;
        let rng = &mut Rng::with_seed(recipe.seed.into());
        let (reference, origin) = self.follow_to_op(reference, rng)?;
        let mut visit = reach::visit(&reference);
        // Results that depend on chance or on stray memory would differ in any trial.
        let is_erratic =
            [Fault::Unwritten, Fault::OutOfBounds, Fault::Repeat].iter().any(|each| self.known.contains(each));
        if reference.is_idle || is_erratic {
            return Ok((visit, false));
        }
        if origin.is_none() {
            visit.limits = limits.into_iter().map(|(input, limit)| (input, limit.to_string())).collect();
        }

        let trials = Trials::new(&reference, &recipe, &self.known, self.progress);
        visit.independent_axis = trials.run(rng)?;
        let mut is_slow = false;
        if let Some(oracle) = &mut self.oracle {
            let start = Instant::now();
            trials.against(oracle)?;
            is_slow = start.elapsed() > SLOW_REFERENCE;
        }
        visit.checks = trials.checks();

        let samples = match flatten(&reference.call.inputs).map(|tensor| tensor.len()).sum() {
            0..=64 => 3,
            65..=4096 => 2,
            4097..=65_536 => 1,
            _ => 0,
        };
        let has_gradient = reference.call.schema().backward.is_some() && !self.known.contains(&Fault::Gradient);
        if has_gradient && recipe.is_smooth() && samples > 0 {
            let judged = gradient::check(&reference, origin.as_ref(), samples, rng, self.progress);
            visit.gradients = unless_refused(judged)?.unwrap_or(0);
        }
        Ok((visit, is_slow || self.is_slow(&reference)))
    }

    /// The call to test, and for a backward op the call that it follows.
    fn follow_to_op(&self, mut reference: Reference, rng: &mut Rng) -> Outcome<(Reference, Option<Call>)> {
        let mut origin = None;
        while !self.is_under_test(&reference.call.op) {
            let mut backward = Backward::after(&reference, rng)?;
            if self.is_under_test(&backward.call.op) && rng.usize(..4) == 0 {
                backward.drop_a_gradient(rng);
            }
            let call = backward.call;
            self.progress.arguments(&call);
            let op = call.op.clone();
            let next = Reference::new(call).map_err(|stop| self.blame(&op, stop))?;
            origin = Some(std::mem::replace(&mut reference, next).call);
        }
        Ok((reference, origin))
    }

    fn is_under_test(&self, op: &Op) -> bool {
        let own = self.subject.op.schema();
        op.schema().name == own.name && op.schema().version == own.version
    }

    /// A fault of a forward op is reported with that op.
    fn blame(&self, op: &Op, stop: Stop) -> Stop {
        match stop {
            Stop::Found(Fault::Crash, _) => stop,
            _ if self.is_under_test(op) => stop,
            Stop::Refused(cause) | Stop::Found(_, cause) => Stop::Refused(format!("in its forward op: {cause}")),
        }
    }

    /// A busy machine can delay one call, so it takes three.
    fn is_slow(&self, reference: &Reference) -> bool {
        let is_slow_again = |_| {
            self.progress.step("a second time");
            let start = Instant::now();
            reference.call.run(Setup::PLAIN).is_ok() && start.elapsed() > SLOW
        };
        reference.duration > SLOW && (0..2).all(is_slow_again)
    }
}
