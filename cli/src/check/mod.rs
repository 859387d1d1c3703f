//! Tests a plugin with no test code from its author.
//!
//! The [`supervisor`] starts a [`worker`] process for each op, and a [`watch`] turns its crashes and silences into findings.
//! The worker's [`search`] finds calls that the op takes, each written down as a [`recipe`]. It makes each [`call`] on memory
//! with a [`guard`], repeats it in the [`trials`], and tests its [`gradient`]. The supervisor then has a failing recipe
//! [`shrink`], and keeps count of what the cases [`reach`].

mod call;
mod compare;
mod fill;
mod form;
mod gradient;
mod guard;
mod memory;
mod numbers;
mod oracle;
mod outcome;
mod pieces;
mod progress;
mod reach;
mod recipe;
pub mod report;
mod search;
mod sensitivity;
mod setup;
mod shrink;
mod subject;
pub mod supervisor;
mod threads;
mod trials;
mod visit;
mod watch;
pub mod worker;

pub use outcome::Fault;
use outcome::{Outcome, Stop, unless_refused};
use progress::Progress;
pub use search::schedule;
pub use subject::{Given, Subject};
pub use watch::LONG_TIMEOUT;
