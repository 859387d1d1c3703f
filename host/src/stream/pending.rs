//! Results that may not be there yet.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, sync::Arc};

use super::{event::Event, signal::Claim};
use crate::cuda::Queue;
use crate::error::Result;
use crate::tensor::{Key, Keyed, SpecRef};
use crate::{Argument, Describe, Device, Dim, Layout, Tensor, TensorSpec};

/// A tensor that queued work may not have computed yet. It can be an input on any stream at once.
///
/// [`Describe::spec`] tells its type without waiting.
///
/// It is a [`Future`] under any executor, with the result of [`wait`](Self::wait). Dropping it leaves the call to run; see
/// [`Stream::with_cancellation`](crate::Stream::with_cancellation) to stop it.
#[derive(Clone)]
pub struct Pending(State);

#[derive(Clone)]
enum State {
    Ready(Tensor),
    Queued(Claim, Expected),
    /// It has its memory, which work on this CUDA stream writes. Awaiting it records an event after that work.
    Enqueued(Tensor, Arc<Queue>, Option<Box<Event>>),
}

/// The type of a queued result.
#[derive(Clone)]
enum Expected {
    /// A dense tensor on the CPU, whose key tells all.
    Plain(Key),
    Other(Arc<TensorSpec>),
}

impl Pending {
    /// `key` is that of `spec`.
    #[inline]
    pub(super) fn queued(claim: Claim, spec: &TensorSpec, key: Key) -> Self {
        let tells_all = key.is_known() && key.is_plain();
        Self(State::Queued(claim, if tells_all { Expected::Plain(key) } else { Expected::Other(spec.clone().into()) }))
    }

    pub(super) fn enqueued(tensor: Tensor, queue: &Arc<Queue>) -> Self {
        Self(State::Enqueued(tensor, queue.clone(), None))
    }

    /// The tensor, for later work on `queue`. Only CPU work has to be waited for.
    pub(super) fn ordered_before(self, queue: &Queue) -> Result<Tensor> {
        match &self.0 {
            // The host's own memory knows its streams, and orders them when it is used.
            State::Enqueued(tensor, _, _) if tensor.lender().is_none() => Ok(tensor.clone()),
            State::Enqueued(tensor, writer, _) => queue.follow(writer).map(|()| tensor.clone()),
            _ => self.wait(),
        }
    }

    /// Waits for the tensor, or for the failure of the work that it depends on.
    ///
    /// On a CUDA stream it waits for later work too, as a call records no event. [`Event`](crate::Event) marks an exact point.
    #[inline]
    pub fn wait(self) -> Result<Tensor> {
        match self.0 {
            State::Ready(tensor) => Ok(tensor),
            State::Enqueued(tensor, queue, _) => queue.synchronize().map(|()| tensor),
            State::Queued(claim, _) => claim.wait(),
        }
    }

    /// Waits, and tells whether the work that it depends on succeeded. It leaves the tensor here.
    pub fn outcome(&self) -> Result<()> {
        match &self.0 {
            State::Ready(_) => Ok(()),
            State::Enqueued(_, queue, _) => queue.synchronize(),
            State::Queued(claim, _) => claim.outcome(),
        }
    }

    /// Waits for the tensor, and gives a mutated input back even if its call failed.
    ///
    /// Any other result of failed work is `None`. [`outcome`](Self::outcome) tells the failure.
    pub fn recover(self) -> Option<Tensor> {
        match self.0 {
            State::Queued(claim, _) => claim.recover(),
            _ => self.wait().ok(),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Ready(_) => true,
            State::Enqueued(_, queue, _) => queue.is_settled(),
            State::Queued(claim, _) => claim.is_done(),
        }
    }

    /// The same tensor, once its shape is known.
    #[inline]
    pub(super) fn sized(self) -> Result<Self> {
        match &self.0 {
            State::Queued(_, Expected::Other(spec)) if spec.shape().is_none() => self.wait().map(Self::from),
            _ => Ok(self),
        }
    }

    /// About how much memory it has, or will have.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        /// The entries of a sparse result are not known until it is computed.
        const GUESSED_ENTRIES: usize = 1 << 20;

        let (count, dtype, layout) = match &self.0 {
            State::Ready(tensor) | State::Enqueued(tensor, _, _) => (tensor.len(), tensor.dtype(), tensor.layout()),
            State::Queued(_, Expected::Plain(key)) => {
                (key.sizes().fold(1, usize::saturating_mul), key.dtype(), Layout::Dense)
            }
            State::Queued(_, Expected::Other(spec)) => {
                let sizes = spec.shape().unwrap_or_default().iter().copied();
                let most = if spec.layout == Layout::Dense { usize::MAX } else { GUESSED_ENTRIES };
                (sizes.fold(1, usize::saturating_mul).min(most), spec.dtype(), spec.layout)
            }
        };
        count.saturating_mul(dtype.size() + layout.index_type().map_or(0, |index| 2 * index.dtype().size()))
    }

    pub(super) fn is_read_only(&self) -> bool {
        matches!(&self.0, State::Ready(tensor) if tensor.is_read_only())
    }
}

impl Future for Pending {
    type Output = Result<Tensor>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Tensor>> {
        match &mut self.get_mut().0 {
            State::Ready(tensor) => Poll::Ready(Ok(tensor.clone())),
            State::Queued(claim, _) => claim.poll(context),
            State::Enqueued(tensor, queue, event) => {
                let event = match event {
                    Some(event) => event,
                    None => event.insert(Box::new(Event::recorded(queue.mark()?))),
                };
                Pin::new(event).poll(context).map_ok(|()| tensor.clone())
            }
        }
    }
}

impl From<Tensor> for Pending {
    fn from(tensor: Tensor) -> Self {
        Self(State::Ready(tensor))
    }
}

impl From<Tensor> for Argument<Pending> {
    fn from(tensor: Tensor) -> Self {
        Self::One(tensor.into())
    }
}

impl From<Pending> for Argument<Pending> {
    fn from(pending: Pending) -> Self {
        Self::One(pending)
    }
}

impl Keyed for Pending {
    #[inline]
    fn key(&self) -> Key {
        match &self.0 {
            State::Ready(tensor) | State::Enqueued(tensor, _, _) => tensor.key(),
            State::Queued(_, Expected::Plain(key)) => *key,
            State::Queued(_, Expected::Other(spec)) => spec.key(),
        }
    }

    #[inline]
    fn spec_ref(&self) -> SpecRef<'_> {
        match &self.0 {
            State::Ready(tensor) | State::Enqueued(tensor, _, _) => tensor.spec_ref(),
            State::Queued(_, Expected::Plain(key)) => SpecRef {
                dims: key.sizes().map(Dim::from).collect(),
                element: key.dtype().into(),
                layout: Layout::Dense,
                device: Device::Cpu,
            },
            State::Queued(_, Expected::Other(spec)) => spec.spec_ref(),
        }
    }
}

impl Describe for Pending {}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pending({})", self.spec())
    }
}
