//! What a library needs to make kernels and whole ops from an op's declaration, as `opdock-formula` does.

use std::borrow::Borrow;
use std::fmt;

use anyhow::Result;
use opdock_abi::DType;
use opdock_abi::manifest::{ArgSchema, OpSchema};

use super::CustomOp;
use crate::kernel::{Arguments, Closure, Target};

impl CustomOp {
    /// Adds a kernel that carries data: a closure, which serves each of `dtypes` and asks for its [`Arguments`] when it runs.
    ///
    /// Every argument has the call's dtype, unless it declares just one. All are single dense tensors on the call's device.
    /// They are declared before it, since it finds them by position.
    /// The kernel has no preprocess or postprocess step, and a trimmed build keeps it with its op.
    ///
    /// ```
    /// # use opdock_sdk::prelude::*;
    /// fn polynomial(name: &str, coefficients: Vec<f32>) -> CustomOp {
    ///     let op = CustomOp::new(name).input(Arg::new("x")).output(Arg::new("y").like("x"));
    ///     op.compute_with(Cpu, [DType::F32], move |_, mut arguments| {
    ///         let x: In<f32> = arguments.input(0)?.context("`x` is required")?;
    ///         let y: Out<f32> = arguments.output(0)?.context("`y` is required")?;
    ///         y.into_iter().zip(x).for_each(|(y, x)| *y = coefficients.iter().fold(0.0, |sum, c| sum * x + c));
    ///         Ok(())
    ///     })
    /// }
    /// # opdock_sdk::testing::validate([polynomial("square", vec![1.0, 0.0, 0.0])]).unwrap();
    /// ```
    pub fn compute_with<D: Target>(
        mut self,
        _device: D,
        dtypes: impl IntoIterator<Item: Borrow<DType>>,
        kernel: impl Fn(&D::Context, Arguments<'_, D>) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.closures.extend(dtypes.into_iter().map(|dtype| Closure::new::<D>(*dtype.borrow(), kernel.clone())));
        self
    }

    /// Brings another op with it, such as its backward op, which then needs no [`register!`](crate::register) of its own.
    ///
    /// A companion has this op's version, and may have companions too. A trimmed build keeps all of them or none.
    pub fn companion(mut self, companion: Self) -> Self {
        self.companions.push(companion);
        self
    }

    /// Has the plugin fail to load, for this reason. It is how a method that returns the op reports a mistake in it.
    pub fn invalid(mut self, reason: impl fmt::Display) -> Self {
        self.mistake.get_or_insert_with(|| format!("{reason:#}"));
        self
    }

    /// What it has declared so far. Its kernels are listed only when the plugin loads.
    pub fn schema(&self) -> &OpSchema {
        &self.schema
    }

    /// Its inputs and its outputs, to complete their declarations.
    pub fn arguments_mut(&mut self) -> (&mut [ArgSchema], &mut [ArgSchema]) {
        (&mut self.schema.inputs, &mut self.schema.outputs)
    }

    /// A closure has no signature that would show an argument which it does not know of.
    pub(super) fn refuse_late(self, role: &str) -> Self {
        if self.closures.is_empty() {
            return self;
        }
        self.invalid(format_args!("every `.{role}(..)` must come before `.formula(..)` or `.compute_with(..)`"))
    }

    /// Hands this op to `add`, and then all its companions, so that a mistake which they inherit is blamed on it.
    pub(crate) fn flatten(mut self, add: &mut dyn FnMut(Self)) {
        let mut companions = std::mem::take(&mut self.companions);
        for companion in &mut companions {
            companion.schema.version = self.schema.version;
            companion.schema.key.clone_from(&self.schema.key);
        }
        add(self);
        for companion in companions {
            companion.flatten(add);
        }
    }
}
