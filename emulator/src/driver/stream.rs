//! Streams and events. Work runs only when something waits for it, so a missing dependency shows every time.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Driver;
use super::clock::{Clock, Moment};
use super::context::{DEVICES, Device};
use super::error::*;
use super::handles::Handle;
use super::work::{Operation, Work};

/// A real driver's queue is bounded too.
const MAX_PENDING: usize = 4096;
/// Polling must end, but the first answers are "not ready".
const POLLS_BEFORE_PROGRESS: u64 = 16;

pub(super) const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

pub(super) struct Stream {
    pub device: Device,
    pub id: usize,
    pub kind: Kind,
    clock: Clock,
    /// The graph that its work goes into.
    pub capture: Option<Handle>,
    /// The order of captured work, which says nothing of the work that runs.
    pub captured: Clock,
    /// The green context that it was made in. That shares all else with the device's primary one.
    pub green: Option<Handle>,
}

pub(super) struct Event {
    device: Device,
    clock: Clock,
    capture: Option<Handle>,
    captured: Clock,
    /// None until it is recorded, and empty until that has run.
    time: Option<Arc<OnceLock<Instant>>>,
}

impl Event {
    pub(super) fn new(device: Device) -> Self {
        Self { device, clock: Clock::default(), capture: None, captured: Clock::default(), time: None }
    }

    pub(super) fn time(&self) -> Result<Instant> {
        self.time.as_ref().ok_or(INVALID_HANDLE)?.get().copied().ok_or(NOT_READY)
    }
}

thread_local! {
    static OWN_STREAMS: [Cell<Option<Handle>>; DEVICES] = const { [const { Cell::new(None) }; DEVICES] };
}

impl Driver {
    pub(super) fn create_stream(&mut self, device: Device, kind: Kind, green: Option<Handle>) -> Handle {
        self.streams_made += 1;
        self.streams.add(Stream {
            device,
            id: self.streams_made - 1,
            kind,
            clock: Clock::default(),
            capture: None,
            captured: Clock::default(),
            green,
        })
    }

    /// Its work goes on, and the legacy stream still waits for that of a blocking one.
    pub(super) fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        let Stream { device, kind, clock, .. } = self.streams.remove(stream)?;
        if kind == Kind::Blocking {
            let legacy = self.legacy_stream(device);
            self.streams.get_mut(legacy)?.clock.join(&clock);
        }
        Ok(())
    }

    fn legacy_stream(&mut self, device: Device) -> Handle {
        let known = self.contexts[device.0].legacy_stream;
        let stream = known.unwrap_or_else(|| self.create_stream(device, Kind::Legacy, None));
        *self.contexts[device.0].legacy_stream.insert(stream)
    }

    /// Turns what the application gave into a key of `streams`. The default streams are made on first use.
    pub(super) fn resolve(&mut self, given: Handle) -> Result<Handle> {
        if given > PER_THREAD {
            return self.require_alive(self.streams.get(given)?.device).map(|()| given);
        }
        let device = self.current()?;
        if given == PER_THREAD {
            return Ok(OWN_STREAMS.with(|own| {
                let stream = own[device.0].get().unwrap_or_else(|| self.create_stream(device, Kind::Blocking, None));
                own[device.0].set(Some(stream));
                stream
            }));
        }
        Ok(self.legacy_stream(device))
    }

    pub(super) fn stream(&mut self, given: Handle) -> Result<&mut Stream> {
        let handle = self.resolve(given)?;
        self.streams.get_mut(handle)
    }

    /// Queues `work`, or records it if the stream is being captured.
    pub(super) fn submit(&mut self, stream: Handle, work: Work) -> Result<Moment> {
        if let Some(graph) = self.stream(stream)?.capture {
            return self.record(graph, stream, work).map(|()| Moment::default());
        }
        if self.pending.len() >= MAX_PENDING
            && let Some(oldest) = self.pending.pop_front()
        {
            self.execute(&oldest);
            self.contexts[oldest.device.0].ran_unasked.join(&oldest.moment.after);
        }
        let stream = self.ordered_implicitly(stream)?;
        let operation = Operation { device: stream.device, moment: stream.clock.advance(stream.id), work };
        let moment = operation.moment.clone();
        self.pending.push_back(operation);
        Ok(moment)
    }

    /// The legacy stream and the blocking streams wait for each other.
    fn ordered_implicitly(&mut self, given: Handle) -> Result<&mut Stream> {
        let Stream { device, kind, .. } = *self.stream(given)?;
        if kind == Kind::Legacy
            && let Some(graph) = self.blocking_capture(device)
        {
            return Err(self.invalidate(graph, STREAM_CAPTURE_IMPLICIT));
        }
        let mut earlier = self.observed.clone();
        for other in self.streams.0.values().filter(|other| other.device == device) {
            if matches!((kind, other.kind), (Kind::Legacy, Kind::Blocking) | (Kind::Blocking, Kind::Legacy)) {
                earlier.join(&other.clock);
            }
        }
        let stream = self.stream(given)?;
        stream.clock.join(&earlier);
        Ok(stream)
    }

    fn run_until(&mut self, clock: &Clock) {
        for operation in std::mem::take(&mut self.pending) {
            if operation.moment.precedes(clock) {
                self.execute(&operation);
            } else {
                self.pending.push_back(operation);
            }
        }
        self.observed.join(clock);
    }

    /// With `only_asks`, it may say that the work is not ready.
    fn wait(&mut self, device: Device, clock: &Clock, only_asks: bool) -> Result<()> {
        if only_asks && self.pending.iter().any(|operation| operation.moment.precedes(clock)) {
            self.polls += 1;
            require(self.polls.is_multiple_of(POLLS_BEFORE_PROGRESS), NOT_READY)?;
        }
        self.run_until(clock);
        self.require_alive(device)
    }

    pub(super) fn wait_for_stream(&mut self, stream: Handle, only_asks: bool) -> Result<()> {
        if let Some(graph) = self.stream(stream)?.capture {
            return Err(self.invalidate(graph, STREAM_CAPTURE_UNSUPPORTED));
        }
        self.forbid_during_capture()?;
        let stream = self.ordered_implicitly(stream)?;
        let device = stream.device;
        let clock = stream.clock.clone();
        self.wait(device, &clock, only_asks)
    }

    pub(super) fn wait_for_event(&mut self, event: Handle, only_asks: bool) -> Result<()> {
        let Event { device, ref clock, capture, .. } = *self.events.get(event)?;
        let clock = clock.clone();
        if let Some(graph) = capture.filter(|&graph| self.graphs.get(graph).is_ok()) {
            return Err(self.invalidate(graph, CAPTURED_EVENT));
        }
        self.forbid_during_capture()?;
        self.wait(device, &clock, only_asks)
    }

    pub(super) fn wait_for_device(&mut self, device: Device) -> Result<()> {
        if let Some(graph) = self.streams.0.values().filter(|it| it.device == device).find_map(|it| it.capture) {
            return Err(self.invalidate(graph, STREAM_CAPTURE_UNSUPPORTED));
        }
        // Newest first: the order in which a consumer that forgot to wait runs before its producer.
        while let Some(newest) = self.pending.iter().rfind(|operation| operation.device == device) {
            self.run_until(&newest.moment.after.clone());
        }
        self.observed.join(&self.contexts[device.0].ran_unasked);
        self.require_alive(device)
    }

    pub(super) fn record_event(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let Stream { device, capture, .. } = *self.stream(stream)?;
        require(self.events.get(event)?.device == device, INVALID_HANDLE)?;
        let time = Arc::new(OnceLock::new());
        let clock = self.submit(stream, Work::Stamp(time.clone()))?.after;
        let captured = self.stream(stream)?.captured.clone();
        *self.events.get_mut(event)? = Event { device, clock, capture, captured, time: Some(time) };
        Ok(())
    }

    pub(super) fn follow_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        let own_capture = self.stream(stream)?.capture;
        let event = self.events.get(event)?;
        let capture = event.capture.filter(|&graph| self.is_capturing(graph));
        let clock = event.clock.clone();
        let captured = event.captured.clone();
        if let Some(own) = own_capture.filter(|_| own_capture != capture) {
            return Err(self.invalidate(own, STREAM_CAPTURE_ISOLATION));
        }
        let stream = self.stream(stream)?;
        stream.capture = capture;
        stream.captured.join(&captured);
        stream.clock.join(&clock);
        Ok(())
    }
}
