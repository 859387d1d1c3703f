//! CPU tensors of any dtype and format, as lists of numbers and back.
//!
//! An element that is a pair, as a complex one is, counts as one more axis, of size 2.

use anyhow::{Context, Result, ensure};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use opdock_cli::scalar::{self, Scalar};
use opdock_host::{Argument, DType, Element, ElementType, Format, Layout, Tensor, TensorView};

/// Sparse outputs with more positions than this are not spread out.
const MOST_POSITIONS: usize = 1 << 24;

/// One entry of a sparse matrix: its row, its column and its value.
pub type Entry = (usize, usize, f64);

/// The elements of a dense tensor, or the values of a sparse one.
pub fn stored(tensor: &TensorView) -> Result<Vec<f64>> {
    // Most of a check's time would go here, so the usual dtypes have loops of their own.
    Ok(match tensor.dtype() {
        DType::F64 => tensor.as_slice()?.to_vec(),
        DType::F32 => widen(tensor.as_slice::<f32>()?),
        DType::F16 => tensor.as_slice::<f16>()?.to_f64_vec(),
        DType::BF16 => tensor.as_slice::<bf16>()?.iter().map(|number| number.to_f32().into()).collect(),
        DType::I32 => widen(tensor.as_slice::<i32>()?),
        dtype if scalar::is_pair(dtype) => scalar::elements(tensor)?.flat_map(Scalar::numbers).collect(),
        _ => scalar::elements(tensor)?.map(Scalar::as_f64).collect(),
    })
}

fn widen<T: Copy + Into<f64>>(numbers: &[T]) -> Vec<f64> {
    numbers.iter().map(|&number| number.into()).collect()
}

/// A number for each position, in row-major order, whatever the format.
pub fn spread(tensor: &TensorView) -> Result<Vec<f64>> {
    if tensor.layout() == Layout::Dense {
        return stored(tensor);
    }
    let (height, width) = (tensor.shape()[0], tensor.shape()[1]);
    ensure!(height.saturating_mul(width) <= MOST_POSITIONS, "a sparse tensor is too large to compare");
    let mut numbers = vec![0.0; height * width];
    entries(tensor)?.into_iter().for_each(|(row, column, value)| numbers[row * width + column] += value);
    Ok(numbers)
}

/// The entries of a sparse tensor, as they are stored.
pub fn entries(tensor: &TensorView) -> Result<Vec<Entry>> {
    require_single_numbers(tensor.dtype())?;
    let mut entries = Vec::new();
    scalar::for_each_entry(tensor, usize::MAX, |row, column, value| {
        entries.push((row, column, value.as_f64()));
        Ok(())
    })?;
    Ok(entries)
}

/// A tensor with these row-major numbers, rounded to its dtype. A sparse one stores those that are not zero.
pub fn tensor(shape: &[usize], element: ElementType, layout: Layout, numbers: &[f64]) -> Result<Tensor> {
    if layout == Layout::Dense {
        return dense(shape, element, numbers);
    }
    require_single_numbers(element.dtype())?;
    let width = shape.last().copied().unwrap_or(1);
    let present = numbers.iter().enumerate().filter(|(_, number)| **number != 0.0);
    sparse(shape, element, layout, present.map(|(at, &number)| (at / width, at % width, number)).collect())
}

/// 16-bit floats are rounded through f32, which is much quicker and nearly always the same.
fn dense(shape: &[usize], element: ElementType, numbers: &[f64]) -> Result<Tensor> {
    fn through_f32<T: Element + Default>(shape: &[usize], numbers: &[f64]) -> Result<Tensor>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut narrow = vec![T::default(); numbers.len()];
        narrow.convert_from_f32_slice(&Vec::from_iter(numbers.iter().map(|&number| number as f32)));
        Ok(Tensor::from_vec(shape, narrow)?)
    }
    match element.dtype() {
        DType::F64 => Ok(Tensor::from_vec(shape, numbers.to_vec())?),
        DType::F32 => Ok(Tensor::from_vec(shape, numbers.iter().map(|&number| number as f32).collect())?),
        DType::F16 => through_f32::<f16>(shape, numbers),
        DType::BF16 => through_f32::<bf16>(shape, numbers),
        _ => scalar::filled(shape, element, |at| numbers[at]),
    }
}

/// The same numbers, rounded to another dtype.
pub fn converted(original: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor(original.shape(), dtype.into(), original.layout(), &spread(original)?)
}

/// A sparse matrix with these entries, in this order as far as its format allows.
pub fn sparse(shape: &[usize], element: ElementType, layout: Layout, mut entries: Vec<Entry>) -> Result<Tensor> {
    let shape: [usize; 2] = shape.try_into().ok().context("a sparse tensor has rank 2")?;
    let index = layout.index_type().context("the layout is not sparse")?.dtype().into();
    let vector = |element, numbers: Vec<f64>| scalar::filled(&[numbers.len()], element, |at| numbers[at]);
    let rows = if layout.format() == Format::Csr {
        entries.sort_by_key(|entry| entry.0);
        (0..=shape[0]).map(|row| entries.partition_point(|entry| entry.0 < row) as f64).collect()
    } else {
        entries.iter().map(|entry| entry.0 as f64).collect()
    };
    let (columns, values) = entries.iter().map(|&(_, column, value)| (column as f64, value)).unzip();
    join(layout, shape, [vector(index, rows)?, vector(index, columns)?, vector(element, values)?])
}

/// A sparse matrix over its rows, columns and values.
pub fn join(layout: Layout, shape: [usize; 2], [rows, columns, values]: [Tensor; 3]) -> Result<Tensor> {
    let make = if layout.format() == Format::Csr { Tensor::csr } else { Tensor::coo };
    Ok(make(shape, rows, columns, values)?)
}

fn require_single_numbers(dtype: DType) -> Result<()> {
    ensure!(!scalar::is_pair(dtype), "sparse tensors of {dtype} cannot be tested");
    Ok(())
}

/// The shape of the numbers in a tensor of this shape and dtype.
pub fn shape(shape: &[usize], dtype: DType) -> Vec<usize> {
    shape.iter().copied().chain(scalar::is_pair(dtype).then_some(2)).collect()
}

/// Whether a slight change of its numbers survives rounding.
pub fn is_smooth(dtype: DType) -> bool {
    dtype.is_float() || scalar::is_complex(dtype)
}

/// The gap between a number of an fp8 or fp4 dtype and the next. Other dtypes have none that counts.
pub fn narrow_step(dtype: DType, magnitude: f64) -> f64 {
    let (epsilon, smallest) = match dtype {
        DType::F8E4M3 => (0.125, 2_f64.powi(-9)),
        DType::F8E5M2 => (0.25, 2_f64.powi(-16)),
        DType::F8E8M0 => (1.0, 0.0),
        DType::F4E2M1x2 => (0.5, 0.5),
        _ => return 0.0,
    };
    (epsilon * magnitude).max(smallest)
}

pub fn flatten(arguments: &[Argument<Tensor>]) -> impl Iterator<Item = &Tensor> {
    arguments.iter().flat_map(Argument::as_slice)
}

/// How far two results may differ, relative to their size.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 | DType::C128 => 1e-10,
        DType::F32 | DType::C64 => 1e-4,
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        _ => 0.0,
    }
}

/// The gap between 1 and the next number of a float dtype.
pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        DType::F32 | DType::C64 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

/// Zero between two NaNs, and infinite between a NaN and a number.
pub fn distance(a: f64, b: f64) -> f64 {
    match (a - b).abs() {
        _ if a == b || a.is_nan() && b.is_nan() => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    }
}

/// A number with no more digits than its dtype has.
pub fn show(number: f64, dtype: DType) -> String {
    match dtype {
        DType::F64 | DType::C128 => format!("{number:?}"),
        _ if scalar::is_inexact(dtype) => format!("{:?}", number as f32),
        _ => number.to_string(),
    }
}

/// The mean magnitude of the numbers that are finite and not zero.
pub fn typical(numbers: &[f64]) -> f64 {
    let counted = numbers.iter().filter(|number| number.is_finite() && **number != 0.0);
    let (sum, count) = counted.fold((0.0, 0), |(sum, count), number| (sum + number.abs(), count + 1));
    sum / f64::from(count.max(1))
}

/// The coordinates of a row-major position.
pub fn coordinates(shape: &[usize], mut position: usize) -> Vec<usize> {
    let mut coordinates = vec![0; shape.len()];
    for (coordinate, &size) in coordinates.iter_mut().zip(shape).rev() {
        (position, *coordinate) = (position / size, position % size);
    }
    coordinates
}
