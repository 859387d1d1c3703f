//! A call's tensors, whatever their dtype and device.

use opdock_sdk::kernel::Arguments;
use opdock_sdk::prelude::*;

/// One argument. Every element that its shape and strides lead to can be read for as long as the call lasts. An output is
/// contiguous, can be written, and overlaps nothing.
pub struct Tensor<'a> {
    pub address: *mut u8,
    pub shape: &'a [usize],
    /// In elements.
    pub strides: Vec<isize>,
}

// SAFETY: it is only an address, and each use of the memory has its own reason.
unsafe impl Sync for Tensor<'_> {}

pub struct Call<'a> {
    pub dtype: DType,
    /// The inputs, and then the outputs. An output that is empty counts as absent.
    pub tensors: Vec<Option<Tensor<'a>>>,
    pub inputs: usize,
}

impl<'a> Call<'a> {
    pub fn new<D: Addresses>(arguments: Arguments<'a, D>) -> Result<Self> {
        let dtype = arguments.dtype();
        let inputs = arguments.input_count();
        let tensors = match dtype {
            DType::F32 => tensors::<f32, D>(arguments),
            DType::F64 => tensors::<f64, D>(arguments),
            DType::F16 => tensors::<f16, D>(arguments),
            _ => tensors::<bf16, D>(arguments),
        };
        Ok(Self { dtype, tensors: tensors?, inputs })
    }

    pub fn address(&self, position: usize) -> *mut u8 {
        self.tensors[position].as_ref().expect("a program uses only the tensors that are present").address
    }
}

fn tensors<'a, T: Element, D: Addresses>(mut arguments: Arguments<'a, D>) -> Result<Vec<Option<Tensor<'a>>>> {
    let inputs = arguments.input_count();
    let outputs = arguments.output_count();
    let mut tensors = Vec::with_capacity(inputs + outputs);
    for position in 0..inputs {
        tensors.push(arguments.input::<T, Strided>(position)?.map(|input| Tensor {
            shape: input.shape(),
            strides: (0..input.rank()).map(|axis| input.stride(axis)).collect(),
            address: D::of_input(input).cast_mut().cast(),
        }));
    }
    for position in 0..outputs {
        let output = arguments.output::<T, Dense>(position)?.filter(|output| !output.is_empty());
        tensors.push(output.map(|output| Tensor {
            shape: output.shape(),
            strides: (0..output.rank()).map(|axis| output.stride(axis)).collect(),
            address: D::of_output(output).cast(),
        }));
    }
    Ok(tensors)
}

/// How a device's views give their addresses.
pub trait Addresses: Sized {
    fn of_input<T: Element>(input: In<'_, T, Strided, Self>) -> *const T;
    fn of_output<T: Element>(output: Out<'_, T, Dense, Self>) -> *mut T;
}

impl Addresses for Cpu {
    fn of_input<T: Element>(input: In<'_, T, Strided>) -> *const T {
        input.as_ptr()
    }

    fn of_output<T: Element>(output: Out<'_, T>) -> *mut T {
        output.into_slice().as_mut_ptr()
    }
}

impl Addresses for Cuda {
    fn of_input<T: Element>(input: CudaIn<'_, T, Strided>) -> *const T {
        input.as_ptr()
    }

    fn of_output<T: Element>(mut output: CudaOut<'_, T>) -> *mut T {
        output.as_mut_ptr()
    }
}
