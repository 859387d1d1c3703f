//! Inputs made up from an op's schema, and from what a [`Start`] already knows of them.

mod start;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use fastrand::Rng;
use opdock_cli::scalar::{filled, is_inexact};
use opdock_host::{
    DType, DimOp, Format, Tensor,
    manifest::{ArgSchema, Axis, Expr, KernelArg, OpSchema, Pattern},
};

pub use start::{Declared, InputShapes, Start};

/// How far a size is raised at a time, and how often, in search of sizes that a pattern's arithmetic allows.
const LONGEST_RAISE: usize = 4096;
const MOST_RAISES: usize = 64;

/// The sizes that an op's input patterns leave open.
#[derive(Clone, Debug)]
pub struct Sizes {
    /// By name. The values of integer params that patterns use belong here too.
    pub named: BTreeMap<String, usize>,
    /// What `...` stands for, which is also the shape of an input that declares none.
    pub ellipsis: Vec<usize>,
    /// Any size that the other two do not give.
    pub other: usize,
}

impl Sizes {
    /// A shape for each of the op's inputs.
    pub fn shapes(&self, op: &OpSchema) -> Result<Vec<Vec<usize>>> {
        let patterns = op.inputs.iter().map(pattern).collect::<Result<Vec<_>>>()?;
        // `...` is the same everywhere, so one input with both `...` and a rank fixes its length for all.
        let fixed_length = op.inputs.iter().zip(&patterns).find_map(|(input, pattern)| {
            let pattern = pattern.as_ref().filter(|pattern| pattern.has_ellipsis())?;
            Some(input.rank? as usize - pattern.min_rank())
        });

        let mut shapes: Vec<Vec<usize>> = Vec::new();
        for (input, pattern) in op.inputs.iter().zip(&patterns) {
            let sparse_rank = input.formats.iter().any(|&format| format != Format::Dense).then_some(2);
            shapes.push(match (pattern, input.shape_of.as_deref().and_then(|name| op.input_index(name))) {
                (Some(pattern), _) => self.fill(pattern, &self.ellipsis_of_length(fixed_length)),
                (None, Some(source)) => shapes[source].clone(),
                (None, None) => self.ellipsis_of_length(input.rank.map(|rank| rank as usize).or(sparse_rank)),
            });
        }
        Ok(shapes)
    }

    fn ellipsis_of_length(&self, length: Option<usize>) -> Vec<usize> {
        let mut sizes = self.ellipsis.clone();
        sizes.resize(length.unwrap_or(sizes.len()), self.other);
        sizes
    }

    fn fill(&self, pattern: &Pattern, ellipsis: &[usize]) -> Vec<usize> {
        let sizes = pattern.axes().iter().flat_map(|axis| match axis {
            Axis::Ellipsis => ellipsis.to_vec(),
            // The host says what is wrong with sizes that are not whole.
            Axis::Size(expr) => vec![self.size_of(expr).unwrap_or(self.other)],
            _ => vec![self.other],
        });
        sizes.collect()
    }

    /// Raises named sizes, but not the `fixed` ones, until each axis such as `k / 32` is a whole number, if that can be.
    pub fn make_whole(&mut self, op: &OpSchema, fixed: &[&str]) -> Result<()> {
        let patterns = op.inputs.iter().filter_map(|input| pattern(input).transpose()).collect::<Result<Vec<_>>>()?;
        for _ in 0..MOST_RAISES {
            let unfit = patterns.iter().flat_map(Pattern::axes).find_map(|axis| match axis {
                Axis::Size(expr) if !self.is_whole(expr) => Some(expr),
                _ => None,
            });
            let Some(raised) = unfit.and_then(|expr| self.raised_for(expr, fixed)) else { break };
            *self = raised;
        }
        Ok(())
    }

    /// These sizes, with one of those in `expr` raised just enough to make it whole.
    fn raised_for(&self, expr: &Expr, fixed: &[&str]) -> Option<Self> {
        for name in expr.names().into_iter().filter(|name| !fixed.contains(name)) {
            let (mut raised, start) = (self.clone(), self.named_size(name));
            for raise in 1..=LONGEST_RAISE {
                raised.named.insert(name.into(), start.saturating_add(raise));
                if raised.is_whole(expr) {
                    return Some(raised);
                }
            }
        }
        None
    }

    fn named_size(&self, name: &str) -> usize {
        *self.named.get(name).unwrap_or(&self.other)
    }

    pub fn size_of(&self, expr: &Expr) -> Option<usize> {
        self.value_of(expr)?.try_into().ok()
    }

    /// Whether `expr` is a size, and none of its divisions leaves a remainder.
    fn is_whole(&self, expr: &Expr) -> bool {
        self.size_of(expr).is_some() && self.divides(expr)
    }

    fn divides(&self, expr: &Expr) -> bool {
        let Expr::Apply(op, a, b) = expr else { return true };
        let remainder = || self.value_of(a)?.checked_rem(self.value_of(b)?);
        self.divides(a) && self.divides(b) && (*op != DimOp::Div || remainder() == Some(0))
    }

    fn value_of(&self, expr: &Expr) -> Option<i64> {
        match expr {
            Expr::Number(number) => Some(*number),
            Expr::Name(name) => self.named_size(name).try_into().ok(),
            Expr::Apply(op, a, b) => op.apply(self.value_of(a)?, self.value_of(b)?),
            _ => None,
        }
    }
}

/// The names in an op's input patterns, each once, integer params included.
pub fn size_names(op: &OpSchema) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for input in &op.inputs {
        names.extend(pattern(input)?.iter().flat_map(Pattern::names).map(String::from));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

pub fn pattern(arg: &ArgSchema) -> Result<Option<Pattern>> {
    Ok(arg.shape.as_deref().map(str::parse).transpose()?)
}

/// What a pattern says of each axis of a tensor with this rank. If it does not fit that, it says nothing.
pub fn axes_at_rank(pattern: &Pattern, rank: usize) -> Vec<&Axis> {
    let spare = rank.checked_sub(pattern.min_rank()).filter(|&spare| spare == 0 || pattern.has_ellipsis());
    let Some(spare) = spare else { return vec![&Axis::Any; rank] };
    pattern.axes().iter().flat_map(|axis| vec![axis; if *axis == Axis::Ellipsis { spare } else { 1 }]).collect()
}

/// Makes tensors of random values, the same for the same seed.
pub struct Random {
    pub rng: Rng,
    /// Integers are below this, so that they can serve as indices. Floats are in `-1..1`.
    pub integer_bound: usize,
    /// The entries in each row of a sparse tensor, if it has that many columns.
    pub row_entries: usize,
}

impl Random {
    /// A tensor as a kernel takes it. A sparse one is sorted, with no repeats.
    pub fn tensor(&mut self, shape: &[usize], key: KernelArg) -> Result<Tensor> {
        let Some(index) = key.index else { return self.dense(shape, key.dtype) };
        let &[height, width] = shape else { bail!("a sparse tensor has rank 2, but its shape would be {shape:?}") };
        let per_row = self.row_entries.min(width);
        let count = [height.saturating_mul(per_row)];

        // One column from each of `per_row` bands.
        let band = width / per_row.max(1);
        let columns = integers(&count, index.dtype(), |at| at % per_row * band + self.rng.usize(..band))?;
        let values = self.dense(&count, key.dtype)?;
        Ok(match key.format {
            Format::Csr => {
                let row_offsets = integers(&[height.saturating_add(1)], index.dtype(), |row| row * per_row)?;
                Tensor::csr([height, width], row_offsets, columns, values)?
            }
            _ => Tensor::coo([height, width], integers(&count, index.dtype(), |at| at / per_row)?, columns, values)?,
        })
    }

    fn dense(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        if is_inexact(dtype) {
            return filled(shape, dtype.into(), |_| self.rng.f64() * 2.0 - 1.0);
        }
        let positives = usize::MAX >> (usize::BITS as usize + 1).saturating_sub(8 * dtype.size());
        let bound = if dtype == DType::Bool { 2 } else { self.integer_bound.clamp(1, positives) };
        integers(shape, dtype, |_| self.rng.usize(..bound))
    }
}

fn integers(shape: &[usize], dtype: DType, mut value: impl FnMut(usize) -> usize) -> Result<Tensor> {
    filled(shape, dtype.into(), |at| value(at) as f64)
}
