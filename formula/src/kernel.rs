//! The kernels that the host calls. They find a call's sweeps, and hand each to the device's module.

use std::sync::Arc;

use opdock_sdk::kernel::Arguments;
use opdock_sdk::prelude::*;

use crate::call::{Addresses, Call};
use crate::closure::Source;
use crate::compiled::Compiled;
use crate::program::Program;
use crate::shapes::Shapes;
use crate::signature::{Set, Signature};
use crate::sweep::{Alignment, Sweep};
use crate::trace::Trace;
use crate::{cpu, cuda};

/// What an op's kernels carry.
struct Kernel {
    alignment: Alignment,
    /// A formula that takes params has this in the op's state instead.
    compiled: Option<Compiled>,
}

pub fn add_kernels(
    mut op: CustomOp,
    dtypes: &[DType],
    signature: Signature,
    source: &Source,
    shapes: &Shapes,
) -> CustomOp {
    let (inputs, outputs) = signature.origins();
    let origins = [inputs, outputs].concat();
    let lacks_last = Set::of(origins.len(), |position| shapes.lacks_last[origins[position]]);
    let reduces = source.trace.reduces();
    let keeps_rows = reduces || !lacks_last.is_empty() || shapes.is_per_row.contains(&true);

    let mut compiled = None;
    if let Some(params) = &source.params {
        let make_state = move |trace: Trace| {
            trace.check_size()?;
            // The op's shapes and independent axes were declared for a formula that does not.
            ensure!(
                reduces || !trace.reduces(),
                "the formula reduces over the last axis with these params, but not with the defaults; make that another op"
            );
            Ok(Compiled::new(signature.clone(), trace))
        };
        op = (params.declare)(op, Arc::new(make_state));
    } else {
        compiled = Some(Compiled::new(signature, source.trace.clone()));
    }

    let on_cpu = Arc::new(Kernel { alignment: Alignment { lacks_last, keeps_rows }, compiled });
    let on_cuda = on_cpu.clone();
    let op = op.compute_with(Cpu, dtypes, move |cx, arguments| {
        on_cpu.run(arguments, &|compiled, call, sweep, program| cpu::run(cx, &compiled.cpu, call, sweep, program))
    });
    op.compute_with(Cuda, dtypes, move |cx, arguments| {
        on_cuda.run(arguments, &|compiled, call, sweep, program| cuda::run(cx, &compiled.cuda, call, sweep, program))
    })
}

type RunSweep<'a> = &'a dyn Fn(&Compiled, &Call, &Sweep, &Program) -> Result<()>;

impl Kernel {
    fn run<D: Addresses>(&self, arguments: Arguments<'_, D>, run_sweep: RunSweep) -> Result<()> {
        let compiled = match &self.compiled {
            Some(compiled) => compiled,
            None => arguments.state()?,
        };
        let call = Call::new(arguments)?;
        for sweep in Sweep::all(&call, self.alignment)? {
            let program = compiled.program(sweep.variant)?;
            if sweep.rows() > 0 {
                program.check_width(sweep.width())?;
            }
            run_sweep(compiled, &call, &sweep, &program)?;
        }
        Ok(())
    }
}
