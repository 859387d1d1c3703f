//! One op's formula for one set of params, with the code that its calls have needed so far.

use std::sync::Arc;

use opdock_sdk::Result;

use crate::cache::Cache;
use crate::program::{Program, Variant};
use crate::signature::Signature;
use crate::trace::Trace;
use crate::{cpu, cuda};

pub struct Compiled {
    signature: Signature,
    trace: Trace,
    programs: Cache<Variant, Program>,
    pub cpu: cpu::Codes,
    pub cuda: cuda::Modules,
}

impl Compiled {
    pub fn new(signature: Signature, trace: Trace) -> Self {
        Self { signature, trace, programs: Cache::new(), cpu: Cache::new(), cuda: Cache::new() }
    }

    pub fn program(&self, variant: Variant) -> Result<Arc<Program>> {
        self.programs.get_or_make(variant, || Program::new(&self.signature, &self.trace, variant))
    }
}
