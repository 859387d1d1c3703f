//! Follows one worker process, and turns its crash or its silence into a finding.

use std::{
    fs::File,
    io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::{Child, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use opdock_host::linux::process::this_program;

use super::{Fault, progress::Event, recipe::Recipe, visit::Visit, worker::Job};

const CPU_TIMEOUT: Duration = Duration::from_secs(10);
/// For loading a plugin, and for calls on CUDA, of which the first compiles its PTX.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(60);
/// Lines gather for this long. To be woken for each would cost more than the calls that they tell of.
const NAP: Duration = Duration::from_millis(2);

/// A fault, as a worker showed it.
pub struct Symptom {
    pub fault: Fault,
    /// What tells it from others of its kind: how the process ended, if it did.
    pub variety: String,
    pub message: String,
    /// There is none if the fault came before the first proposal.
    pub recipe: Option<Recipe>,
    /// The arguments for people, if it got as far as making them.
    pub arguments: Option<String>,
}

impl Symptom {
    pub fn is_like(&self, other: &Self) -> bool {
        self.fault == other.fault && (self.fault != Fault::Crash || self.variety == other.variety)
    }
}

pub enum News {
    /// It is still at work.
    Alive,
    Passed(Visit),
    Untested {
        kernel: usize,
        cause: String,
    },
    TooSlow,
    Found(Symptom),
    /// It has ended before its work did, perhaps with a fault that it could not tell of.
    Died(Option<Symptom>),
    Hung(Symptom),
    Done,
}

pub struct Watch {
    process: Child,
    events: BufReader<UnixStream>,
    stderr: File,
    timeout: Option<Duration>,
    /// The number of the case that it is in, or 0 before the first.
    pub case: usize,
    pub is_on_cpu: bool,
    recipe: Option<Recipe>,
    arguments: Option<String>,
    step: Step,
    has_told_of_crash: bool,
}

enum Step {
    First,
    Run { how: String, is_fenced: bool },
    Waiting,
}

impl Watch {
    pub fn start(library: &Path, reference: Option<&Path>, job: &Job, timeout: Option<Duration>) -> Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let stderr = tempfile::tempfile()?;
        let mut command = this_program("opdock");
        command.args(["check-worker", "--"]).arg(library).args(reference);
        // The host's copies of strided tensors are meant, and must not pass for the plugin's last words.
        command.env("OPDOCK_LOG", "warn,opdock::copy=off");
        // Otherwise the C library hands each large vector back to the system, and page faults take most of the time.
        command.env("MALLOC_MMAP_THRESHOLD_", "16777216").env("MALLOC_TRIM_THRESHOLD_", "67108864");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        let process = command.spawn().context("cannot start a worker process")?;
        drop(command);
        // A worker that does not take its job has ended, which the first read then says.
        _ = ours.write_all((serde_json::to_string(job)? + "\n").as_bytes());
        Ok(Self {
            process,
            events: BufReader::with_capacity(1 << 16, ours),
            stderr,
            timeout,
            case: 0,
            is_on_cpu: false,
            recipe: None,
            arguments: None,
            step: Step::First,
            has_told_of_crash: false,
        })
    }

    pub fn next(&mut self) -> Result<News> {
        if self.events.buffer().is_empty() {
            thread::sleep(NAP);
            self.events.get_ref().set_read_timeout(self.patience())?;
        }
        let mut line = String::new();
        let event = match self.events.read_line(&mut line) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => return self.hang(),
            _ => serde_json::from_str(&line),
        };
        let Ok(event) = event else { return self.death() };
        match event {
            Event::Case { number, is_on_cpu } => {
                self.case = number;
                self.is_on_cpu = is_on_cpu;
                self.begin(None);
            }
            Event::Recipe(recipe) => self.begin(Some(recipe)),
            Event::Arguments(arguments) => {
                self.arguments = Some(arguments);
                self.step = Step::First;
            }
            Event::Step(how) => self.step = Step::Run { how, is_fenced: false },
            Event::FencedStep(how) => self.step = Step::Run { how, is_fenced: true },
            Event::Waiting => self.step = Step::Waiting,
            Event::Passed(visit) => return Ok(News::Passed(visit)),
            Event::Untested { kernel, cause } => return Ok(News::Untested { kernel, cause }),
            Event::TooSlow => return Ok(News::TooSlow),
            Event::Found(fault, message) => {
                self.has_told_of_crash |= fault == Fault::Crash;
                return Ok(News::Found(self.symptom(self.cause_of(fault), message)));
            }
            Event::Done => return Ok(News::Done),
        }
        Ok(News::Alive)
    }

    fn begin(&mut self, recipe: Option<Recipe>) {
        self.recipe = recipe;
        self.arguments = None;
        self.step = Step::First;
    }

    fn patience(&self) -> Option<Duration> {
        match self.step {
            Step::Waiting => None,
            _ if self.case == 0 => Some(LONG_TIMEOUT),
            _ => Some(self.timeout.unwrap_or(if self.is_on_cpu { CPU_TIMEOUT } else { LONG_TIMEOUT })),
        }
    }

    fn hang(&self) -> Result<News> {
        ensure!(self.case > 0, "the plugin hangs while it is loaded");
        let message = format!("it hangs: a call took over {:?}{}", self.patience().unwrap_or_default(), self.when());
        Ok(News::Hung(self.symptom(Fault::Hang, message)))
    }

    fn death(&mut self) -> Result<News> {
        // A process closes its socket only after its status is settled, so this ends just one that spoke nonsense.
        self.process.kill()?;
        let status = self.process.wait()?.to_string();
        let last_words = self.last_words()?;
        ensure!(self.case > 0, "the worker process ended before its first case ({status}){last_words}");
        if self.has_told_of_crash {
            return Ok(News::Died(None));
        }
        let fault = self.cause_of(Fault::Crash);
        let what = if fault == Fault::Crash { "it crashes the process" } else { "it goes out of bounds, and crashes" };
        let message = format!("{what} ({status}){}{last_words}", self.when());
        Ok(News::Died(Some(Symptom { variety: status, ..self.symptom(fault, message) })))
    }

    /// A call that worked before it was fenced in has crashed into the fence.
    fn cause_of(&self, fault: Fault) -> Fault {
        match (fault, &self.step) {
            (Fault::Crash, Step::Run { is_fenced: true, .. }) => Fault::OutOfBounds,
            _ => fault,
        }
    }

    fn when(&self) -> String {
        if let Step::Run { how, .. } = &self.step { format!(", when run {how}") } else { String::new() }
    }

    fn symptom(&self, fault: Fault, message: String) -> Symptom {
        Symptom {
            fault,
            variety: String::new(),
            message,
            recipe: self.recipe.clone(),
            arguments: self.arguments.clone(),
        }
    }

    /// The last line on its stderr, to be put after a message.
    fn last_words(&mut self) -> Result<String> {
        let length = self.stderr.metadata()?.len();
        self.stderr.seek(SeekFrom::Start(length.saturating_sub(400)))?;
        let mut bytes = Vec::new();
        self.stderr.read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let line = text.lines().rfind(|line| !line.trim().is_empty() && !line.starts_with("note: "));
        Ok(line.map(|line| format!("; it last printed {:?}", line.trim())).unwrap_or_default())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
