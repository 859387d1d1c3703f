//! Modules, their kernels, and launches.

use std::collections::HashMap;
use std::sync::Arc;

use super::Driver;
use super::context::{Device, driver_version};
use super::error::*;
use super::handles::Handle;
use super::work::Work;
use crate::machine::{Buffer, Launch, Shape, Tensor};
use crate::program::{Loaded, Program};
use crate::{address, ptx};

/// The shared memory that a kernel may use without asking for more.
pub(super) const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub(super) struct Module {
    device: Device,
    pub loaded: Loaded,
    functions: HashMap<String, Handle>,
}

pub(super) struct Function {
    module: Handle,
    pub program: Arc<Program>,
    pub max_dynamic_shared_bytes: usize,
}

/// A launch as it was asked for.
pub(super) struct Request {
    pub stream: Handle,
    pub shape: Shape,
    pub tensors: Vec<Tensor>,
}

fn parse(text: &str) -> Result<ptx::Module> {
    // What does not look like PTX never reaches a real driver's compiler, so there is no log.
    let (major, minor) = ptx::version(text).ok_or(INVALID_IMAGE)?;
    // CUDA 12.4 knows PTX 8.4.
    let too_new =
        UNSUPPORTED_PTX_VERSION.because(format!("unsupported .version {major}.{minor}: newer than this driver"));
    require((major + 4) * 1000 + minor * 10 <= driver_version(), too_new)?;
    ptx::parse(text).map_err(|fault| INVALID_PTX.because(fault))
}

impl Driver {
    /// `None` stands for a cubin or a fat binary.
    pub(super) fn load(&mut self, text: Option<String>) -> Result<Handle> {
        self.forbid_during_capture()?;
        let device = self.current()?;
        let text = text.or_else(|| self.stand_in_for_cubin.take());
        let text = text.ok_or(NO_BINARY_FOR_GPU.because("the emulator runs PTX, and no machine code"))?;
        let loaded = Loaded::new(parse(&text)?, |size| self.heap.add(device, size))?;
        for initial in loaded.initial_values() {
            let (start, bytes) = initial.map_err(|fault| INVALID_PTX.because(fault))?;
            self.heap.allocations.entry(start).and_modify(|it| it.buffer = Some(Buffer::written(bytes)));
        }
        Ok(self.modules.add(Module { device, loaded, functions: HashMap::new() }))
    }

    pub(super) fn unload(&mut self, module: Handle) -> Result<()> {
        let module = self.modules.remove(module)?;
        for &variable in module.loaded.addresses.iter().flatten() {
            self.heap.allocations.remove(&address::allocation_at(variable));
        }
        module.functions.into_values().try_for_each(|function| self.functions.remove(function).map(drop))
    }

    /// Kernels are decoded one by one, so an instruction that the emulator lacks keeps no other kernel from running.
    pub(super) fn function(&mut self, handle: Handle, name: &str) -> Result<Handle> {
        let module = self.modules.get_mut(handle)?;
        if let Some(&known) = module.functions.get(name) {
            return Ok(known);
        }
        let kernel = module.loaded.kernel(name).ok_or(NOT_FOUND)?;
        let program = Arc::new(module.loaded.link(kernel).map_err(|fault| INVALID_PTX.because(fault))?);
        let max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES.saturating_sub(program.static_shared_bytes());
        let function = self.functions.add(Function { module: handle, program, max_dynamic_shared_bytes });
        module.functions.insert(name.into(), function);
        Ok(function)
    }

    /// `argument` reads the one with a number and a size.
    pub(super) fn launch(
        &mut self,
        function: Handle,
        Request { stream, shape, tensors }: Request,
        argument: impl Fn(usize, usize) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let device = self.stream(stream)?.device;
        let Function { module, ref program, max_dynamic_shared_bytes } = *self.functions.get(function)?;
        require(self.current()? == device && self.modules.get(module)?.device == device, INVALID_HANDLE)?;
        shape.check(program).map_err(|fault| INVALID_VALUE.because(fault))?;
        require(shape.shared_bytes as usize <= max_dynamic_shared_bytes, INVALID_VALUE)?;
        shape.check_residence(program).map_err(|fault| COOPERATIVE_LAUNCH_TOO_LARGE.because(fault))?;

        let arguments = program.parameters.iter().enumerate();
        let arguments =
            arguments.map(|(number, parameter)| argument(number, parameter.bytes.len()).map(Buffer::written));
        let launch = Launch { shape, arguments: arguments.collect::<Result<_>>()?, tensors, limits: shape.limits() };
        self.submit(stream, Work::Launch { module, program: program.clone(), launch }).map(drop)
    }
}
