//! What the names in an op's shape patterns stand for in one call.

use opdock_abi::manifest::{Axis, Expr, Pattern};
use opdock_abi::{Dim, DimOp};
use smallvec::SmallVec;

use crate::BoundOp;
use crate::error::{Result, ensure, error};
use crate::tensor::{Algebra, Shape};

pub(super) struct Sizes<'a, 'b> {
    op: &'a BoundOp,
    pub(super) algebra: &'a mut Algebra<'b>,
    named: SmallVec<[Named<'a>; 8]>,
    /// The axes of `...`, and the argument that gave them.
    ellipsis: Option<(Shape, &'a str)>,
}

#[derive(Clone, Copy)]
struct Named<'a> {
    name: &'a str,
    size: Dim,
    source: &'a str,
}

impl<'a, 'b> Sizes<'a, 'b> {
    #[inline(always)]
    pub(super) fn new(op: &'a BoundOp, algebra: &'a mut Algebra<'b>) -> Self {
        Self { op, algebra, named: SmallVec::new(), ellipsis: None }
    }

    /// Checks the shape of `argument` against its pattern, and learns the names that are new.
    pub(super) fn fit(&mut self, argument: &'a str, pattern: &'a Pattern, shape: &[Dim]) -> Result<()> {
        let mismatch = |why: &str| error!(WrongValue, "expected shape {pattern}{why}, got {shape:?}");
        let spare = shape.len().checked_sub(pattern.min_rank()).filter(|&spare| spare == 0 || pattern.has_ellipsis());
        let spare = spare.ok_or_else(|| mismatch(""))?;

        let mut rest = shape;
        for axis in pattern.axes() {
            let dims;
            (dims, rest) = rest.split_at(if *axis == Axis::Ellipsis { spare } else { 1 });
            match (axis, &self.ellipsis) {
                (Axis::Ellipsis, None) => self.ellipsis = Some((Shape::from_slice(dims), argument)),
                (Axis::Ellipsis, Some((known, source))) if !self.algebra.require_same_shape(known, dims)? => {
                    return Err(mismatch(&format!(" with ... = {known:?} from `{source}`")));
                }
                (Axis::Size(expr), _) => match (self.evaluate(expr)?, expr) {
                    (Some(size), _) if !self.algebra.require_equal(size, dims[0])? => {
                        return Err(mismatch(&self.explain(expr, size)));
                    }
                    (None, Expr::Name(name)) => self.named.push(Named { name, size: dims[0], source: argument }),
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks that no division in an input's pattern leaves a remainder, as far as its sizes are known.
    pub(super) fn require_exact_divisions(&mut self, pattern: &Pattern) -> Result<()> {
        pattern.axes().iter().try_for_each(|axis| match axis {
            Axis::Size(expr) => self.require_exact(expr, pattern),
            _ => Ok(()),
        })
    }

    fn require_exact(&mut self, expr: &Expr, pattern: &Pattern) -> Result<()> {
        let Expr::Apply(op, left, right) = expr else { return Ok(()) };
        self.require_exact(left, pattern)?;
        self.require_exact(right, pattern)?;
        if let (DimOp::Div, Some(whole), Some(divisor)) = (op, self.evaluate(left)?, self.evaluate(right)?) {
            let quotient = self.algebra.apply(DimOp::Div, whole, divisor)?;
            let rounded = self.algebra.apply(DimOp::Mul, quotient, divisor)?;
            let is_exact = self.algebra.require_equal(rounded, whole)?;
            ensure!(
                is_exact,
                WrongValue,
                "its shape is {pattern}{}, but {whole} is not a multiple of {divisor}",
                self.explain(left, whole)
            );
        }
        Ok(())
    }

    /// Adds the sizes that an output's pattern gives, and says whether it could: it may need an argument that is absent.
    pub(super) fn shape(&mut self, pattern: &Pattern, shape: &mut Shape) -> Result<bool> {
        for axis in pattern.axes() {
            match (axis, &self.ellipsis) {
                (Axis::Ellipsis, Some((dims, _))) => shape.extend_from_slice(dims),
                (Axis::Ellipsis, None) => return Ok(false),
                (Axis::Size(expr), _) => {
                    let Some(size) = self.evaluate(expr)? else { return Ok(false) };
                    ensure!(
                        size.as_number().is_none_or(|size| size >= 0),
                        WrongValue,
                        "its size {expr} comes to {size}"
                    );
                    shape.push(size);
                }
                _ => shape.push(Dim::DATA_DEPENDENT),
            }
        }
        Ok(true)
    }

    fn evaluate(&mut self, expr: &Expr) -> Result<Option<Dim>> {
        Ok(match expr {
            Expr::Number(number) => Dim::number(*number),
            Expr::Name(name) => self.look_up(name)?.map(|named| named.size),
            Expr::Apply(op, a, b) => match (self.evaluate(a)?, self.evaluate(b)?) {
                (Some(a), Some(b)) => Some(self.algebra.apply(*op, a, b)?),
                _ => None,
            },
            _ => None,
        })
    }

    fn look_up<'n>(&'n self, name: &'n str) -> Result<Option<Named<'n>>> {
        let Some(value) = self.op.param(name).and_then(|value| value.as_int()) else {
            return Ok(self.named.iter().copied().find(|named| named.name == name));
        };
        let size = i64::try_from(value).ok().and_then(Dim::number);
        let size =
            size.ok_or_else(|| error!(WrongValue, "param `{name}` is {value}, which is too large for a size"))?;
        Ok(Some(Named { name, size, source: name }))
    }

    #[cold]
    fn explain(&self, expr: &Expr, size: Dim) -> String {
        match expr {
            Expr::Number(_) => String::new(),
            Expr::Name(name) => match self.look_up(name) {
                Ok(Some(Named { source, .. })) if source != name => format!(" with {name} = {size} from `{source}`"),
                _ => format!(" with {name} = {size}"),
            },
            _ => format!(" with {expr} = {size}"),
        }
    }
}
