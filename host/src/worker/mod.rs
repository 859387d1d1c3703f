//! The worker's side: it loads one plugin as any host would, and does what it is asked until the host hangs up.

mod link;
mod memory;

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr;

use opdock_abi::{Device, Dim, DimOp, Value, raw};
use smallvec::SmallVec;

use link::Link;

use crate::error::{Result, ensure, error};
use crate::ffi::{self, Caller, Instance, Services};
use crate::isolate::wire::{self, Answer, Launch, Lent, Question, Reply, Request};
use crate::library::{Hash, LibraryFile};
use crate::linux::{fork, loader::PrivateCopy, process::exit_at_once};
use crate::load;
use crate::plugin::Binding;
use crate::tensor::{Algebra, Keyed, Shape};
use crate::{BoundOp, CallOptions, Plugin, Symbols, lock};

/// Makes this process the worker of the host that started it, and exits when that host is done with it or dies.
///
/// Started in any other way, it says so and exits with status 2.
///
/// # Safety
/// This runs the native code that the host sends. Call it only in a process that exists for that, and that is started by
/// an [`Isolation`](crate::Isolation)'s command.
pub unsafe fn run_worker() -> ! {
    let (link, library) = Link::open().unwrap_or_else(|failure| {
        eprintln!("error: {failure}");
        std::process::exit(2)
    });
    ffi::REDIRECTED_LOG.get_or_init(|| forward_log);
    link.tell(&wire::GREETING);

    let mut session = Session { link, library: Some(library), plugin: None, ops: HashMap::new() };
    let process = fork::generation();
    while let Some(request) = link.next_request() {
        let is_load = matches!(request, Request::Load { .. });
        // SAFETY: the caller vouches for the host, which sends only calls that it has planned.
        let outcome = unsafe { session.serve(request) };
        if fork::generation() != process {
            // The plugin forked, and this is the child. A second reply would be taken for the next request's.
            exit_at_once();
        }
        link.tell(&Reply::Done(outcome.map_err(Into::into)));
        if let Some(plugin) = session.plugin.as_ref().filter(|_| is_load) {
            link.tell(&plugin.exported_json());
        }
    }
    // Dropping the ops runs the plugin's code once more, so the last outputs must be out of its reach.
    if lock(&link.memory).begin([].iter()).is_ok() {
        drop(session);
    }
    std::process::exit(0)
}

struct Session {
    link: &'static Link,
    /// `None` once it is loaded.
    library: Option<PrivateCopy>,
    plugin: Option<Plugin>,
    ops: HashMap<u64, BoundOp>,
}

impl Session {
    /// # Safety
    /// This runs the plugin's code. A launch's tensors must be those of a plan for its kernel.
    unsafe fn serve(&mut self, request: Request) -> Result<()> {
        if !matches!(request, Request::Launch(_)) {
            lock(&self.link.memory).begin([].iter())?;
        }
        match request {
            Request::Load { hash, is_pinned, in_place } => {
                // SAFETY: the caller vouches for the code.
                self.plugin = Some(unsafe { self.load(hash, is_pinned, in_place.map(Into::into)) }?)
            }
            Request::Bind { instance, op, params } => _ = self.ops.insert(instance, self.bind(op, &params)?),
            Request::Unbind { instances } => instances.iter().for_each(|id| drop(self.ops.remove(id))),
            Request::Infer { instance, hook, inputs, list_lengths, output_count } => {
                let specs: Vec<_> = inputs.iter().map(|spec| spec.as_ref().map(|spec| spec.0.spec_ref())).collect();
                let specs: Vec<_> = specs.iter().map(Option::as_ref).collect();
                let mut symbols = self.link;
                let algebra = &mut Algebra::symbolic(&mut symbols);
                let answers = self.op(instance)?.1.infer(hook, &specs, &list_lengths, output_count, algebra)?;
                self.link.tell(&Reply::Answers(answers.into_iter().map(Answer).collect()));
            }
            // SAFETY: the caller vouches for the tensors.
            Request::Launch(launch) => unsafe { self.launch(launch) }?,
        }
        Ok(())
    }

    /// # Safety
    /// This runs the plugin's code.
    unsafe fn load(&mut self, hash: Hash, is_pinned: bool, in_place: Option<PathBuf>) -> Result<Plugin> {
        let copy = self.library.take().ok_or_else(|| error!(Contract, "the worker has loaded its plugin already"))?;
        let file = match &in_place {
            Some(path) => LibraryFile::read(path, is_pinned.then_some(hash))?,
            None => LibraryFile::new(copy.bytes().map_err(|cause| error!(Io, "{cause}"))?, None)?,
        };
        let is_same = in_place.is_none() || file.hash == hash;
        ensure!(is_same, Conflict, "its file, which is mapped in place, has changed; reload it");
        // SAFETY: the caller vouches for the code.
        unsafe { load::into_this_process(&file, in_place.as_deref(), || Ok(copy)) }
            .map(|code| Plugin::new(code, None, Default::default()))
    }

    fn bind(&self, op: usize, params: &str) -> Result<BoundOp> {
        let unreadable = || error!(Contract, "the worker cannot read the op to bind");
        let op = self.plugin.as_ref().and_then(|plugin| plugin.ops().nth(op)).ok_or_else(unreadable)?;
        let params: Vec<(String, Value)> = serde_json::from_str(params).map_err(|_| unreadable())?;
        op.bind(params.iter().map(|(name, value)| (name.as_str(), value.clone())))
    }

    fn op(&self, id: u64) -> Result<(&BoundOp, &Instance)> {
        match self.ops.get(&id).map(|op| (op, op.binding())) {
            Some((op, Binding::Native(instance))) => Ok((op, instance)),
            _ => Err(error!(Contract, "the op is not bound in the worker")),
        }
    }

    /// # Safety
    /// The tensors must be those of a plan for this kernel.
    unsafe fn launch(&self, Launch { instance, kernel, threads, list_lengths, inputs, outputs }: Launch) -> Result<()> {
        let (op, _) = self.op(instance)?;
        let counts = [inputs.len(), outputs.len()];
        let mut memory = lock(&self.link.memory);
        memory.begin(inputs.iter().chain(&outputs).flatten())?;
        let open = |tensor: Option<Lent>| tensor.map_or(Ok(ptr::null()), |tensor| memory.open(tensor));
        let places = inputs.into_iter().chain(outputs).map(open).collect::<Result<SmallVec<[_; 16]>>>()?;
        drop(memory);

        crate::set_num_threads(threads);
        let launcher = op.launcher(kernel, Device::Cpu, counts, &CallOptions::DEFAULT)?;
        let caller = RemoteCaller { link: self.link, op };
        // SAFETY: the caller vouches for the tensors, which stay mapped and described until the next request.
        unsafe { launcher.launch_all(&places, &list_lengths, &Services::new(&caller, &CallOptions::DEFAULT)) }
    }
}

/// The host, as a kernel in the worker sees it.
struct RemoteCaller<'a> {
    link: &'a Link,
    op: &'a BoundOp,
}

impl Caller for RemoteCaller<'_> {
    fn plugin_name(&self) -> &str {
        self.op.plugin_name()
    }

    fn allocate_output(&self, place: usize, shape: Shape, entries: usize) -> Result<*const raw::Tensor> {
        let lent = self.link.ask(&Reply::Allocate { place, shape, entries })?;
        lock(&self.link.memory).open(lent)
    }
}

/// Sends a plugin's message to the host's log.
fn forward_log(level: u32, message: &str) {
    if let Some(link) = Link::get() {
        link.tell(&Reply::Log { level, message: wire::shortened(message) });
    }
}

/// The symbols are those of the host's framework.
impl Symbols for &Link {
    fn apply(&mut self, op: DimOp, a: Dim, b: Dim) -> Result<Dim> {
        self.ask(&Reply::Symbol(Question::Apply(op, a.to_raw(), b.to_raw()))).map(Dim::from_raw)
    }

    fn require_equal(&mut self, a: Dim, b: Dim) -> Result<bool> {
        self.ask(&Reply::Symbol(Question::RequireEqual(a.to_raw(), b.to_raw()))).map(|equal: i64| equal != 0)
    }

    fn value(&mut self, symbol: Dim) -> Result<i64> {
        self.ask(&Reply::Symbol(Question::Value(symbol.to_raw())))
    }
}
