//! Runs one kernel on slices, with no driver and no state that outlives the call.

use crate::address;
use crate::fault::{Fault, Result};
use crate::machine::{self, Buffer, Launch, Memory, Shape, Tensor, Traffic};
use crate::program::Loaded;

/// One argument of [`run`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// A number or a struct, by value.
    Value(&'a [u8]),
    /// A pointer to a copy of these bytes, which the kernel may only read.
    Input(&'a [u8]),
    /// A pointer to a copy of these bytes, which is copied back.
    Memory(&'a mut [u8]),
    /// A pointer to as many bytes that are not written yet. They are copied back.
    Output(&'a mut [u8]),
}

/// Runs the kernel `name` of a PTX module.
///
/// ```
/// use opdock_emulator::{Argument, FaultKind, Shape};
///
/// let ptx = "
///     .version 8.0
///     .target sm_80
///     .address_size 64
///     .entry count(.param .u64 y) {
///         .reg .u32 %t;
///         .reg .u64 %p;
///         ld.param.u64 %p, [y];
///         mov.u32 %t, %tid.x;
///         mad.wide.u32 %p, %t, 1, %p;
///         st.global.u8 [%p], %t;
///     }";
/// let mut y = [0; 4];
/// let mut count = |threads| {
///     opdock_emulator::run(ptx, "count", &Shape::new([1; 3], [threads, 1, 1]), &mut [Argument::Output(&mut y)])
/// };
/// assert_eq!(count(5).unwrap_err().kind, FaultKind::OutOfBounds);
/// assert_eq!(count(4)?.sectors_written, 1);
/// assert_eq!(y, [0, 1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn run(ptx: &str, name: &str, shape: &Shape, arguments: &mut [Argument]) -> Result<Traffic, Box<Fault>> {
    let mut memory = Buffers(Vec::new());
    let loaded = Loaded::new(crate::ptx::parse(ptx)?, |_| memory.add(Buffer::default()))?;
    for initial in loaded.initial_values() {
        let (start, bytes) = initial?;
        memory.close(start, Buffer::written(bytes));
    }
    let kernel = loaded.kernel(name).ok_or_else(|| Fault::invalid(format!("the module has no kernel `{name}`")))?;
    let program = loaded.link(kernel)?;
    shape.check(&program)?;
    shape.check_residence(&program)?;

    let mut values = Vec::new();
    let mut tensors = Vec::new();
    for argument in arguments.iter() {
        let buffer = match argument {
            Argument::Value(bytes) => {
                values.push(Buffer::written(bytes.to_vec()));
                continue;
            }
            Argument::Input(bytes) => Buffer::written(bytes.to_vec()),
            Argument::Memory(bytes) => Buffer::written(bytes.to_vec()),
            Argument::Output(bytes) => Buffer::unwritten(bytes.len()),
        };
        let length = buffer.bytes().len() as u64;
        let start = memory.add(buffer)?;
        values.push(Buffer::written(start.to_le_bytes().into()));
        let is_writable = !matches!(argument, Argument::Input(_));
        tensors.push(Tensor { name: String::new(), bytes: start..start + length, is_writable });
    }
    let wanted: Vec<_> = program.parameters.iter().map(|parameter| parameter.bytes.len()).collect();
    let given: Vec<_> = values.iter().map(|value| value.bytes().len()).collect();
    if wanted != given {
        return Err(Fault::invalid(format!("it takes arguments of {wanted:?} bytes, not {given:?}")).in_kernel(name));
    }

    let launch = Launch { shape: *shape, arguments: values, tensors, limits: shape.limits() };
    let traffic = machine::run(&program, &launch, &mut memory)?;
    for (argument, value) in arguments.iter_mut().zip(&launch.arguments) {
        if let Argument::Memory(bytes) | Argument::Output(bytes) = argument
            && let Some(buffer) = value.bytes().first_chunk().and_then(|start| memory.at(u64::from_le_bytes(*start)))
        {
            bytes.copy_from_slice(buffer.bytes());
        }
    }
    Ok(traffic)
}

/// Each with its address.
struct Buffers(Vec<(u64, Buffer)>);

impl Buffers {
    fn add(&mut self, buffer: Buffer) -> Result<u64> {
        let start = address::of_allocation(self.0.len() as u64).ok_or_else(|| Fault::unsupported("so many buffers"))?;
        self.0.push((start, buffer));
        Ok(start)
    }

    fn at(&mut self, start: u64) -> Option<&mut Buffer> {
        let found = self.0.binary_search_by_key(&start, |(start, _)| *start).ok()?;
        Some(&mut self.0[found].1)
    }
}

impl Memory for Buffers {
    fn open(&mut self, address: u64) -> Result<(u64, Buffer), &'static str> {
        let start = address::allocation_at(address);
        Ok((start, std::mem::take(self.at(start).ok_or("that is not mapped")?)))
    }

    fn close(&mut self, start: u64, buffer: Buffer) {
        if let Some(place) = self.at(start) {
            *place = buffer;
        }
    }
}
