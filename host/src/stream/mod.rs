//! Queued calls: streams, events, and results that are not there yet.

mod cuda;
mod event;
mod pending;
mod queue;
mod signal;
mod task;

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use opdock_abi::Device;
use smallvec::SmallVec;

pub use event::Event;
pub use pending::Pending;
use queue::{Queue, Work};
use task::{Promises, Task};

use crate::cuda::{Gpu, Queue as CudaQueue, Submission};
use crate::error::{Result, ensure};
use crate::plan::{Omitted, Plan, Request};
use crate::tensor::Keyed;
use crate::{Access, Argument, BoundOp, CallOptions, Cancellation, Describe, Output, Outputs, TensorSpec, TensorView};

/// Work that runs in the order in which it was submitted, while the caller goes on. Clones are the same stream.
///
/// What planning can find fails at submit. A kernel's failure reaches whoever waits on its results, on work that uses
/// them, on a later [`Event`] or on the stream. Work that is still queued when the stream is dropped runs to its end.
///
/// ```no_run
/// # use opdock_host::{BoundOp, Device, Stream, Tensor};
/// # fn example(add_one: &BoundOp, x: Tensor) -> opdock_host::Result<()> {
/// let stream = Stream::new(Device::Cpu)?;
/// let y = stream.submit(add_one, [x.into()])?.into_single()?;
/// let z = stream.submit(add_one, [y.into()])?.into_single()?;
/// println!("{:?}", z.wait()?.as_slice::<f32>()?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Stream {
    device: Device,
    runner: Runner,
    cancellation: Option<Cancellation>,
}

#[derive(Clone)]
enum Runner {
    Cpu(Arc<Queue>),
    Cuda(Arc<CudaQueue>),
}

impl Stream {
    /// A new stream for the ops of one device. On the CPU it has a thread of its own.
    pub fn new(device: Device) -> Result<Self> {
        let runner = match device {
            Device::Cpu => Runner::Cpu(Arc::new(Queue::start()?)),
            _ => Runner::Cuda(CudaQueue::new(Gpu::of(device)?)?),
        };
        Ok(Self { device, runner, cancellation: None })
    }

    /// Borrows an embedder's `CUstream` on the primary context of `device`, or on one of its green contexts.
    ///
    /// 0 and 1 give the legacy default stream, and 2 this thread's own. Where that is used on another thread, the work
    /// goes on the legacy stream, which keeps its order.
    ///
    /// The embedder may capture it in a CUDA graph. The graph then keeps alive the host's memory that it uses.
    ///
    /// # Safety
    /// The stream must outlive this value, its clones, and each tensor of the host's own memory that was used on it. A
    /// capture must not end while a call is using the stream.
    pub unsafe fn from_raw(device: Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let queue = unsafe { CudaQueue::lent(Gpu::of(device)?, stream) }?;
        Ok(Self { device, runner: Runner::Cuda(queue), cancellation: None })
    }

    /// The same stream, but `cancellation` stops each call that is submitted through this handle, and no other.
    ///
    /// A call that is stopped while it waits fails when its turn comes. Work that is queued on a CUDA device runs to its end.
    #[must_use]
    pub fn with_cancellation(&self, cancellation: &Cancellation) -> Self {
        let cancellation =
            self.cancellation.as_ref().map_or_else(|| cancellation.clone(), |ours| ours.or(cancellation));
        Self { cancellation: Some(cancellation), ..self.clone() }
    }

    /// The `CUstream`, or null on the CPU.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.cuda_queue().map_or(ptr::null_mut(), |queue| queue.raw().cast())
    }

    #[inline]
    fn cuda_queue(&self) -> Option<&Arc<CudaQueue>> {
        match &self.runner {
            Runner::Cpu(_) => None,
            Runner::Cuda(queue) => Some(queue),
        }
    }

    /// The device whose ops it runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Queues a call that allocates its outputs.
    ///
    /// It waits for the size of an input that depends on the data, and while the queue is full. On the CPU it holds 1,024
    /// calls, or 256 MiB of their tensors.
    ///
    /// Each mutated input is handed back as a result, after the op's own. It is never copied: if it still has a clone when
    /// the call runs, the call fails. After a failure [`Pending::recover`] gives it back, but a call that is refused here
    /// drops it.
    pub fn submit(
        &self,
        op: &BoundOp,
        inputs: impl IntoIterator<Item = Argument<Pending>>,
    ) -> Result<Outputs<Pending>> {
        self.submit_into(op, inputs, [])
    }

    /// Queues a call, with outputs as for [`BoundOp::call_with`]. Given outputs come back among the results.
    ///
    /// A given tensor that still has a clone when the call runs is left alone, and the result goes into a new one.
    pub fn submit_into(
        &self,
        op: &BoundOp,
        inputs: impl IntoIterator<Item = Argument<Pending>>,
        outputs: impl IntoIterator<Item = Output<Pending>>,
    ) -> Result<Outputs<Pending>> {
        let cancellation = self.cancellation.clone();
        let mut task = Task { op: op.clone(), cancellation, inputs: SmallVec::new(), outputs: SmallVec::new() };
        for input in inputs {
            task.inputs.push(input.try_map(Pending::sized)?);
        }
        for output in outputs {
            task.outputs.push(output.try_map(Pending::sized)?);
        }
        match &self.runner {
            Runner::Cpu(queue) => {
                let mut promises = Promises::new();
                let results = self.plan(&task, |plan| {
                    let mut slots = queue.slots()?;
                    let mut promise = |spec: &TensorSpec, key| {
                        let (promise, claim) = slots.open();
                        promises.push(promise);
                        Pending::queued(claim, spec, key)
                    };
                    let mut results = plan.gather(op, |_, place| {
                        let given = task.outputs.get(place.argument).and_then(|output| output.given().get(place.item));
                        Some(promise(place.spec.as_ref()?, given.map_or(place.key, Keyed::key)))
                    });
                    for (position, _) in op.schema().mutated_inputs() {
                        let input = task.inputs.get(position).unwrap_or(&Argument::Absent);
                        results.push(input.map_ref(|tensor| promise(&tensor.spec(), tensor.key())));
                    }
                    Ok(results)
                })?;
                queue.push(Work::Call(task, promises)).map(|()| results)
            }
            Runner::Cuda(queue) => self.plan(&task, |_| Ok(())).and_then(|()| self.enqueue(queue, task)),
        }
    }

    /// Queues a contiguous copy of `tensor`, from any device, to this stream's.
    ///
    /// A CUDA stream cannot wait for CPU work, so there this waits until a CPU stream has computed `tensor`.
    pub fn fetch(&self, tensor: impl Into<Pending>) -> Result<Pending> {
        let source = tensor.into().sized()?;
        match &self.runner {
            Runner::Cpu(queue) => {
                let spec = source.spec().with_device(Device::Cpu);
                let (promise, claim) = queue.slots()?.open();
                queue.push(Work::Fetch(source, promise)).map(|()| Pending::queued(claim, &spec, spec.key()))
            }
            Runner::Cuda(queue) => self.enqueue_copy(queue, source),
        }
    }

    /// Lets the embedder's own work on this CUDA stream use a tensor in the host's memory, through its pointer.
    ///
    /// That work comes after the queued writes to the tensor, and if `access` lets it write, after the queued reads too.
    /// Later calls that conflict with it, and the tensor's free, come after it.
    pub fn claim(&self, tensor: &TensorView<'_>, access: Access) -> Result<()> {
        let device = tensor.device();
        ensure!(device == self.device, WrongValue, "the tensor is on {device}, and the stream on {}", self.device);
        self.cuda_queue().map_or(Ok(()), |queue| tensor.announce(&Submission::on(device, Some(queue))?, access))
    }

    /// Finds all that can be found before the call runs, and then hands its plan to `accept`.
    #[inline]
    fn plan<T>(&self, Task { op, inputs, outputs, .. }: &Task, accept: impl FnOnce(&Plan) -> Result<T>) -> Result<T> {
        op.with_plan(Request { inputs, outputs, omitted: Omitted::Allocate }, |plan| {
            let device = plan.device;
            ensure!(device == self.device, WrongValue, "the call is on {device}, and the stream on {}", self.device);
            for (output, declared) in outputs.iter().zip(&op.schema().outputs) {
                require_writable(output.given()).map_err(|failure| failure.about("output", &declared.name))?;
            }
            for (input, declared) in inputs.iter().zip(&op.schema().inputs).filter(|(_, declared)| declared.mutated) {
                require_writable(input.as_slice()).map_err(|failure| failure.about("input", &declared.name))?;
            }
            accept(plan)
        })
    }

    /// An event that happens when all work submitted so far is done.
    pub fn record(&self) -> Result<Event> {
        self.mark(false)
    }

    /// Makes later work on this stream wait for `event`, and a failure before it count as this stream's.
    ///
    /// A CUDA stream cannot wait for a CPU stream's event, so then this call does.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        match (&self.runner, event.marker()) {
            (Runner::Cpu(queue), _) => queue.push(Work::Wait(event.clone())),
            (Runner::Cuda(queue), Some(marker)) => queue.wait_for(marker),
            (Runner::Cuda(_), None) => event.synchronize(),
        }
    }

    /// Waits for all work submitted so far, and returns the first failure since the last time.
    pub fn synchronize(&self) -> Result<()> {
        self.cuda_queue().map_or_else(|| self.mark(true)?.synchronize(), |queue| queue.synchronize())
    }

    fn mark(&self, clears_failure: bool) -> Result<Event> {
        match &self.runner {
            Runner::Cpu(queue) => {
                let event = Event::new();
                queue.push(Work::Record { event: event.clone(), clears_failure }).map(|()| event)
            }
            Runner::Cuda(queue) => queue.mark().map(Event::recorded),
        }
    }
}

#[inline]
fn require_writable(tensors: &[Pending]) -> Result<()> {
    ensure!(!tensors.iter().any(Pending::is_read_only), WrongValue, "the tensor is read-only");
    Ok(())
}

impl<'a> CallOptions<'a> {
    /// Queues the work of a call on a CUDA device on `stream`, and not on the default stream. A CPU call ignores it.
    #[must_use]
    #[inline]
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.workspace.queue = stream.cuda_queue();
        self.stream_device = Some(stream.device);
        self
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.device)
    }
}
