//! What a worker tells its supervisor, as lines of JSON. It speaks before each step, since it may not outlive it.

use std::{
    cell::RefCell,
    io::Write,
    os::unix::net::UnixStream,
    process,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Fault, call::Call, recipe::Recipe, visit::Visit};

/// A line that says nothing new is only a sign of life, and one in this time is enough.
const QUIET: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// A case begins.
    Case {
        number: usize,
        is_on_cpu: bool,
    },
    /// The op is about to be asked for this call.
    Recipe(Recipe),
    /// It is about to get these arguments.
    Arguments(String),
    /// It is about to be run in this way.
    Step(String),
    /// The same, where a crash means that it left its tensors.
    FencedStep(String),
    /// The user's reference is at work, for as long as it likes.
    Waiting,
    /// A kernel ran, and the case showed no fault.
    Passed(Visit),
    /// No arguments that the op takes were found for this kernel, for this cause.
    Untested {
        kernel: usize,
        cause: String,
    },
    /// A large case was left out, since a smaller one was slow.
    TooSlow,
    Found(Fault, String),
    Done,
}

pub struct Progress {
    socket: UnixStream,
    /// The last line, and when it was sent.
    last: RefCell<(String, Instant)>,
}

impl Progress {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, last: RefCell::new((String::new(), Instant::now())) }
    }

    pub fn send(&self, event: &Event) {
        let line = serde_json::to_string(event).expect("an event is plain data") + "\n";
        let mut last = self.last.borrow_mut();
        if last.0 == line && last.1.elapsed() < QUIET {
            return;
        }
        if (&self.socket).write_all(line.as_bytes()).is_err() {
            process::exit(1);
        }
        *last = (line, Instant::now());
    }

    pub fn recipe(&self, recipe: &Recipe) {
        self.send(&Event::Recipe(recipe.clone()));
    }

    pub fn arguments(&self, call: &Call) {
        self.send(&Event::Arguments(call.to_string()));
    }

    pub fn step(&self, how: &str) {
        self.send(&Event::Step(how.into()));
    }
}
