//! The guarded memory of one call: its inputs, its outputs and its scratch.

use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;
use opdock_cli::scalar;
use opdock_host::{
    Access, Allocation, Allocator, DType, Device, Error, ErrorKind, Layout, Result, Stream, Tensor, TensorSpec,
    TensorView,
    manifest::{ArgSchema, KernelArg},
};

use super::{
    Fault, Outcome, Stop,
    guard::{Damage, Guarded, Placement, Request},
    numbers, recipe,
    setup::{Arrangement, Setup},
};
use crate::arguments::device_of;

/// What a kernel may ask for in one call beyond 16 times its inputs: elements in an output, and bytes of guarded scratch.
const MOST_ASKED_ELEMENTS: usize = 1 << 22;
const MOST_GUARDED_SCRATCH: usize = 1 << 25;

pub struct Memory<'a> {
    setup: Setup<'a>,
    device: Device,
    input_elements: usize,
    /// With each tensor's name for people, and its shape.
    placed: Mutex<Vec<(String, Vec<usize>, Guarded)>>,
}

impl<'a> Memory<'a> {
    pub fn new(setup: Setup<'a>, device: Device, input_elements: usize) -> Self {
        Self { setup, device, input_elements, placed: Mutex::default() }
    }

    pub fn input(&self, input: &ArgSchema, key: KernelArg, tensor: &Tensor, access: Access) -> Outcome<Tensor> {
        let name = &input.name;
        let place = |name: String, tensor: &TensorView, access, placement| {
            let request = Request {
                shape: tensor.shape(),
                element: tensor.element(),
                device: device_of(input, self.device),
                contents: Some(tensor.bytes()?),
                access,
                placement,
                fill: self.setup.input_fill,
            };
            self.place(name, &request)
        };
        if tensor.layout() == Layout::Dense {
            return Ok(place(format!("input `{name}`"), tensor, access, self.placement(key))?);
        }
        let [rows, columns, values] = scalar::sparse_parts(tensor)?;
        let part = |part, view, access| place(format!("the {part} of input `{name}`"), view, access, self.contiguous());
        let parts = [
            part("rows", &rows, Access::ReadOnly)?,
            part("columns", &columns, Access::ReadOnly)?,
            part("values", &values, access)?,
        ];
        Ok(numbers::join(tensor.layout(), [tensor.shape()[0], tensor.shape()[1]], parts)?)
    }

    pub fn output(&self, output: &ArgSchema, key: KernelArg, spec: &TensorSpec) -> Result<Tensor> {
        self.blank(format!("output `{}`", output.name), spec, self.placement(key))
    }

    /// Memory for the kernel to write.
    fn blank(&self, name: String, spec: &TensorSpec, placement: Placement) -> Result<Tensor> {
        let unknown = || Error::new(ErrorKind::Contract, format!("{name} has no known size: {spec}"));
        let request = Request {
            shape: spec.shape().ok_or_else(unknown)?,
            element: spec.element(),
            device: spec.device(),
            contents: None,
            access: Access::ReadWrite,
            placement,
            fill: self.setup.output_fill,
        };
        self.place(name, &request)
    }

    fn placement(&self, key: KernelArg) -> Placement {
        use Placement::{
            ColumnMajor, Contiguous, Gapped, OffsetByAnElement, Reversed, ReversedRows, SpacedRows, SwappedRows,
        };

        let seed = match self.setup.arrangement {
            Arrangement::Alike(placement) => return placement,
            Arrangement::Mixed(seed) => seed,
        };
        let position = self.placed().len();
        let spaced = [SpacedRows { gap: 16 * (position + 1) }, SpacedRows { gap: position + 1 }];
        let mut choices = vec![Contiguous, OffsetByAnElement];
        if key.rows || key.strided {
            choices.extend(spaced.into_iter().chain([ReversedRows, SwappedRows]));
        }
        if key.strided {
            choices.extend([ColumnMajor, Gapped, Reversed]);
        }
        choices[Rng::with_seed(seed.wrapping_add(position as u64)).usize(..choices.len())]
    }

    /// The setup's placement, as far as it serves for memory that must be contiguous, and aligned for an element.
    fn contiguous(&self) -> Placement {
        match self.setup.arrangement {
            Arrangement::Alike(placement @ (Placement::OffsetByAnElement | Placement::Fenced { .. })) => placement,
            _ => Placement::Contiguous,
        }
    }

    fn place(&self, name: String, request: &Request) -> Result<Tensor> {
        let (tensor, guarded) = Guarded::place(request)?;
        self.placed().push((name, request.shape.into(), guarded));
        Ok(tensor)
    }

    fn placed(&self) -> MutexGuard<'_, Vec<(String, Vec<usize>, Guarded)>> {
        self.placed.lock().expect("no holder panics")
    }

    /// Puts back all that its CUDA memory held before the call, in the order of `stream`.
    pub fn restore(&self, stream: &Stream) -> Result<()> {
        self.placed().iter().try_for_each(|(.., guarded)| guarded.restore(stream))
    }

    pub fn audit(&self) -> Outcome<()> {
        for (name, shape, guarded) in self.placed().iter() {
            let place = match guarded.damage()? {
                None => continue,
                Some(Damage::Element(at)) => {
                    let at = numbers::coordinates(shape, at);
                    return Err(Stop::Found(Fault::InputChanged, format!("it changed {name} at {at:?}")));
                }
                Some(Damage::After(0)) => "just past the end".into(),
                Some(Damage::After(bytes)) => format!("{bytes} bytes past the end"),
                Some(Damage::Before(1)) => "just before the start".into(),
                Some(Damage::Before(bytes)) => format!("{bytes} bytes before the start"),
                Some(Damage::Between) => "between the elements".into(),
            };
            return Err(Stop::Found(Fault::OutOfBounds, format!("it wrote out of bounds, {place} of {name}")));
        }
        Ok(())
    }
}

impl Allocator for Memory<'_> {
    fn allocate(&self, &Allocation { spec, shape, .. }: &Allocation<'_>) -> Result<Tensor> {
        if recipe::elements(shape) > MOST_ASKED_ELEMENTS + 16 * self.input_elements {
            return Err(Error::new(ErrorKind::Limit, format!("an output of {spec} is too large to test")));
        }
        self.blank(format!("an output of {spec}"), spec, self.contiguous())
    }

    fn allocates_sparse_parts(&self) -> bool {
        true
    }

    fn allocate_scratch(&self, device: Device, bytes: usize) -> Result<Option<Tensor>> {
        let guarded: usize = self.placed().iter().map(|(.., guarded)| guarded.bytes()).sum();
        if guarded.saturating_add(bytes) > MOST_GUARDED_SCRATCH + 16 * self.input_elements {
            return Ok(None);
        }
        let spec = TensorSpec::new([bytes], DType::U8).with_device(device);
        self.blank(format!("scratch of {bytes} bytes"), &spec, Placement::Contiguous).map(Some)
    }
}
