//! Stream capture and graphs. A graph replays its nodes in the order in which they were captured.

use std::cell::Cell;
use std::sync::Arc;

use super::Driver;
use super::clock::Moment;
use super::context::Device;
use super::error::*;
use super::foreign::UserObject;
use super::handles::Handle;
use super::stream::{Kind, Stream};
use super::work::Work;

// The values of `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    pub(super) static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

#[derive(Clone, Default)]
pub(super) struct Graph {
    pub nodes: Vec<Arc<Work>>,
    pub retained: Vec<Arc<UserObject>>,
}

/// A capture in progress.
pub(super) struct Capture {
    graph: Handle,
    /// The stream on which it began.
    origin: Handle,
    mode: u32,
    thread: usize,
    is_invalid: bool,
    /// Of its work, all of which the origin must have waited for by the end.
    moments: Vec<Moment>,
}

/// It works while a thread exits too.
fn this_thread() -> usize {
    THREAD_MODE.with(|mode| mode.as_ptr().addr())
}

impl Driver {
    pub(super) fn begin_capture(&mut self, stream: Handle, mode: u32) -> Result<()> {
        let origin = self.resolve(stream)?;
        let stream = self.streams.get_mut(origin)?;
        require(stream.kind != Kind::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        require(stream.capture.is_none(), ILLEGAL_STATE)?;
        let graph = *stream.capture.insert(self.graphs.add(Graph::default()));
        self.captures.push(Capture {
            graph,
            origin,
            mode,
            thread: this_thread(),
            is_invalid: false,
            moments: Vec::new(),
        });
        Ok(())
    }

    pub(super) fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let origin = self.resolve(stream)?;
        let at = self.captures.iter().position(|capture| capture.origin == origin).ok_or(ILLEGAL_STATE)?;
        let Capture { graph, is_invalid, moments, .. } = self.captures.remove(at);
        for joined in self.streams.0.values_mut() {
            joined.capture.take_if(|capture| *capture == graph);
        }
        let clock = &self.streams.get(origin)?.captured;
        if is_invalid || !moments.iter().all(|moment| moment.precedes(clock)) {
            self.graphs.remove(graph)?;
            return Err(if is_invalid { STREAM_CAPTURE_INVALIDATED } else { STREAM_CAPTURE_UNJOINED });
        }
        Ok(graph)
    }

    pub(super) fn is_capturing(&self, graph: Handle) -> bool {
        self.captures.iter().any(|capture| capture.graph == graph)
    }

    fn is_invalid(&self, graph: Handle) -> bool {
        self.captures.iter().any(|capture| capture.graph == graph && capture.is_invalid)
    }

    /// A `CUstreamCaptureStatus`, and the graph if the capture is active.
    pub(super) fn capture_status(&mut self, stream: Handle) -> Result<(u32, Option<Handle>)> {
        let Stream { device, kind, capture, .. } = *self.stream(stream)?;
        require(kind != Kind::Legacy || self.blocking_capture(device).is_none(), STREAM_CAPTURE_IMPLICIT)?;
        Ok(match capture {
            None => (0, None),
            Some(graph) if self.is_invalid(graph) => (2, None),
            Some(graph) => (1, Some(graph)),
        })
    }

    pub(super) fn record(&mut self, graph: Handle, stream: Handle, work: Work) -> Result<()> {
        require(!self.is_invalid(graph), STREAM_CAPTURE_INVALIDATED)?;
        // In a capture, an event only marks a place.
        if !matches!(work, Work::Stamp(_)) {
            let stream = self.stream(stream)?;
            let moment = stream.captured.advance(stream.id);
            let capture = self.captures.iter_mut().find(|capture| capture.graph == graph);
            capture.ok_or(ILLEGAL_STATE)?.moments.push(moment);
        }
        self.graphs.get_mut(graph)?.nodes.push(Arc::new(work));
        Ok(())
    }

    /// Spoils a capture, for a call that it does not allow, and gives that call's error back.
    pub(super) fn invalidate(&mut self, graph: Handle, error: Error) -> Error {
        self.captures.iter_mut().filter(|capture| capture.graph == graph).for_each(|capture| capture.is_invalid = true);
        error
    }

    /// For calls that a capture forbids on other streams too, unless its mode or the thread's is relaxed.
    pub(super) fn forbid_during_capture(&mut self) -> Result<()> {
        let own_mode = THREAD_MODE.get();
        let forbids = |capture: &&Capture| match capture.thread == this_thread() {
            true => capture.mode != RELAXED && own_mode != RELAXED,
            false => capture.mode == GLOBAL && own_mode == GLOBAL,
        };
        match self.captures.iter().find(forbids) {
            Some(capture) => Err(self.invalidate(capture.graph, STREAM_CAPTURE_UNSUPPORTED)),
            None => Ok(()),
        }
    }

    /// A capture that the device's legacy stream would depend on.
    pub(super) fn blocking_capture(&self, device: Device) -> Option<Handle> {
        let is_blocking = |stream: &Stream| stream.device == device && stream.kind == Kind::Blocking;
        let found = self.captures.iter().find(|capture| self.streams.get(capture.origin).is_ok_and(is_blocking));
        found.map(|capture| capture.graph)
    }
}
