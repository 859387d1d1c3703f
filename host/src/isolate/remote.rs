//! A bound op in a worker, as the host drives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use opdock_abi::manifest::{Hook, OpSchema};
use opdock_abi::{Dim, MAX_TENSORS, Value};

use super::launch::{Frame, Loans};
use super::loan::SharedOutputs;
use super::supervisor::{Supervisor, Worker};
use super::wire::{Failure, Question, Reply, Request, Spec};
use crate::error::{Result, error};
use crate::ffi::{HookAnswer, contain};
use crate::tensor::{Algebra, Shape, SpecRef};
use crate::{Allocator, Tensor};

pub(crate) struct Remote {
    supervisor: Arc<Supervisor>,
    id: u64,
    /// With `params`, what binds it again in a fresh worker.
    op: usize,
    params: String,
    /// Workers watch it, to learn that the op was dropped. It is `None` only during that drop.
    alive: Option<Arc<()>>,
}

impl Remote {
    /// `values` must have been accepted by `schema`, which is that of the op at this position in the manifest.
    pub(crate) fn bind(
        supervisor: &Arc<Supervisor>,
        op: usize,
        schema: &OpSchema,
        values: &[Option<Value>],
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let names = schema.params.iter().map(|param| &param.name);
        let named: Vec<_> = names.zip(values).filter(|(_, value)| value.is_some()).collect();
        let params = serde_json::to_string(&named).map_err(|cause| error!(WrongValue, "{cause}"))?;
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let remote = Self { supervisor: supervisor.clone(), id, op, params, alive: Some(Arc::new(())) };
        remote.in_worker(|_| Ok(())).map(|()| remote)
    }

    /// Runs `work` with a worker in which this op is bound.
    fn in_worker<T>(&self, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
        self.supervisor.with_worker(|worker| {
            if !worker.instances.contains_key(&self.id) {
                let bind = Request::Bind { instance: self.id, op: self.op, params: self.params.clone() };
                worker.process.request(&bind, |_, _| Ok(false))?;
                worker.instances.extend(self.alive.as_ref().map(|alive| (self.id, Arc::downgrade(alive))));
            }
            work(worker)
        })
    }

    /// As [`Instance::infer`](crate::ffi::Instance::infer).
    pub(crate) fn infer(
        &self,
        hook: Hook,
        inputs: &[Option<&SpecRef<'_>>],
        list_lengths: &[u32],
        output_count: usize,
        algebra: &mut Algebra<'_>,
    ) -> Result<Vec<HookAnswer>> {
        let inputs = inputs.iter().map(|spec| spec.map(|spec| Spec(spec.to_spec()))).collect();
        let request =
            Request::Infer { instance: self.id, hook, inputs, list_lengths: list_lengths.into(), output_count };
        let mut answers = Vec::new();
        self.in_worker(|worker| {
            worker.process.request(&request, |process, reply| {
                match reply {
                    Reply::Answers(all) if all.len() <= MAX_TENSORS => {
                        answers = all.into_iter().map(|answer| answer.0).collect()
                    }
                    Reply::Symbol(question) => {
                        process.send(&contain(|| answer(question, algebra)).map_err(Failure::from))?
                    }
                    _ => return Ok(false),
                }
                Ok(true)
            })
        })?;
        Ok(answers)
    }

    /// Puts large outputs in shared memory, if that was asked for.
    pub(crate) fn allocator(&self) -> Option<&'static dyn Allocator> {
        self.supervisor.isolation.settings.shared_outputs.then_some(&SharedOutputs)
    }

    /// Runs a kernel. `allocate` makes each output that it asks for, from a place, a shape and a number of entries.
    ///
    /// # Safety
    /// The outputs and mutated inputs must be ours to write.
    pub(crate) unsafe fn launch(
        &self,
        frame: &Frame<'_>,
        allocate: &dyn Fn(usize, Shape, usize) -> Result<Tensor>,
    ) -> Result<()> {
        self.in_worker(|Worker { process, staging, .. }| {
            let mut loans = Loans::new(staging.lender(), frame);
            let request = Request::Launch(loans.lend_all(self.id)?);
            let outcome = process.request(&request, |process, reply| {
                match reply {
                    Reply::Allocate { place, shape, entries } => {
                        let tensor = contain(|| allocate(place, shape, entries));
                        process.send(&loans.lend_asked_for(place, tensor))?;
                    }
                    Reply::Fault { region, displacement } => loans.fault = Some((region, displacement)),
                    _ => return Ok(false),
                }
                Ok(true)
            });
            outcome.map_err(|failure| loans.explain(failure))?;
            // SAFETY: the kernel has returned, and the caller vouches for the tensors.
            let collected = unsafe { loans.collect() };
            if collected.is_err() {
                // A kernel that wrote where it should not may have damaged its process too.
                process.kill();
            }
            collected
        })
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.alive = None;
        self.supervisor.unbound.fetch_add(1, Ordering::Release);
    }
}

fn answer(question: Question, algebra: &mut Algebra<'_>) -> Result<i64> {
    match question {
        Question::Apply(op, a, b) => algebra.apply(op, Dim::from_raw(a), Dim::from_raw(b)).map(Dim::to_raw),
        Question::RequireEqual(a, b) => algebra.require_equal(Dim::from_raw(a), Dim::from_raw(b)).map(i64::from),
        Question::Value(symbol) => algebra.value(Dim::from_raw(symbol)),
    }
}
