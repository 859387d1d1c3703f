//! Arithmetic on sizes that may be symbols.

use opdock_abi::{Dim, DimOp};

use crate::error::{Result, error};

/// A framework's symbolic sizes. Each method is called only when a symbol is involved.
///
/// The framework names its symbols with [`Dim::symbol`], and keeps what each id stands for.
pub trait Symbols {
    /// The result of `a op b`: a number, or a symbol that stands for it.
    fn apply(&mut self, op: DimOp, a: Dim, b: Dim) -> Result<Dim>;

    /// False if the two differ. Otherwise the framework holds them equal from now on.
    fn require_equal(&mut self, a: Dim, b: Dim) -> Result<bool>;

    /// The number behind a symbol, which fixes it.
    fn value(&mut self, symbol: Dim) -> Result<i64>;
}

/// Computes with numbers itself, and asks the framework about symbols.
pub(crate) struct Algebra<'a>(Option<&'a mut dyn Symbols>);

impl<'a> Algebra<'a> {
    pub(crate) fn concrete() -> Self {
        Self(None)
    }

    pub(crate) fn symbolic(symbols: &'a mut dyn Symbols) -> Self {
        Self(Some(symbols))
    }

    pub(crate) fn apply(&mut self, op: DimOp, a: Dim, b: Dim) -> Result<Dim> {
        match (a.as_number(), b.as_number()) {
            (Some(a), Some(b)) => op
                .apply(a, b)
                .and_then(Dim::number)
                .ok_or_else(|| error!(WrongValue, "cannot compute the size {a} {op} {b}")),
            _ if [a, b].contains(&Dim::DATA_DEPENDENT) => Ok(Dim::DATA_DEPENDENT),
            _ => self.symbols()?.apply(op, a, b),
        }
    }

    /// A size that depends on the data may turn out equal to anything.
    pub(crate) fn require_equal(&mut self, a: Dim, b: Dim) -> Result<bool> {
        if a == b || [a, b].contains(&Dim::DATA_DEPENDENT) {
            return Ok(true);
        }
        if a.as_number().is_some() && b.as_number().is_some() { Ok(false) } else { self.symbols()?.require_equal(a, b) }
    }

    #[inline]
    pub(crate) fn require_same_shape(&mut self, a: &[Dim], b: &[Dim]) -> Result<bool> {
        if a == b { Ok(true) } else { self.require_each_equal(a, b) }
    }

    fn require_each_equal(&mut self, a: &[Dim], b: &[Dim]) -> Result<bool> {
        a.iter().zip(b).try_fold(a.len() == b.len(), |same, (&a, &b)| Ok(same && self.require_equal(a, b)?))
    }

    pub(crate) fn value(&mut self, dim: Dim) -> Result<i64> {
        match dim.as_number() {
            Some(number) => Ok(number),
            None if dim == Dim::DATA_DEPENDENT => {
                Err(error!(Contract, "a size that depends on the data has no value yet"))
            }
            None => self.symbols()?.value(dim),
        }
    }

    /// Whether `dim` can be the size of an axis.
    #[inline]
    pub(crate) fn is_size(&self, dim: Dim) -> bool {
        dim.as_size().is_some() || dim.as_symbol().is_some() && self.0.is_some()
    }

    fn symbols(&mut self) -> Result<&mut (dyn Symbols + 'a)> {
        self.0.as_deref_mut().ok_or_else(|| error!(Contract, "a size is a symbol, but this call has none"))
    }
}
