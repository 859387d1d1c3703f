//! The closures that can be formulas.

use std::sync::Arc;

use opdock_sdk::manifest::ParamSchema;
use opdock_sdk::params::Params;
use opdock_sdk::prelude::*;

use crate::compiled::Compiled;
use crate::expr::Expr;
use crate::trace::Trace;

/// A formula without its types.
pub struct Source {
    pub inputs: usize,
    /// With example params, if it takes any.
    pub trace: Trace,
    pub params: Option<TakenParams>,
}

/// What a formula that takes params needs of each op that runs it.
pub struct TakenParams {
    pub schema: Vec<ParamSchema>,
    /// Declares the params, and a state that is made from the formula's trace for their values.
    pub declare: Box<dyn Fn(CustomOp, MakeState) -> CustomOp>,
}

pub type MakeState = Arc<dyn Fn(Trace) -> Result<Compiled> + Send + Sync>;

fn with_params<P: Params>(inputs: usize, formula: impl Fn(&[Expr], &P) -> Vec<Expr> + Send + Sync + 'static) -> Source {
    let trace_for = Arc::new(move |params: &P| Trace::of(inputs, |inputs| formula(inputs, params)));
    let trace = trace_for(&P::example());
    let declare = move |op: CustomOp, make_state: MakeState| {
        let trace_for = trace_for.clone();
        let on_cpu = move |params: &P| make_state(trace_for(params));
        let on_cuda = on_cpu.clone();
        op.params::<P>()
            .state(Cpu, move |_: &CpuContext, params: &P| on_cpu(params))
            .state(Cuda, move |_: &CudaContext, params: &P| on_cuda(params))
    };
    Source { inputs, trace, params: Some(TakenParams { schema: P::schema(), declare: Box::new(declare) }) }
}

/// A closure or function that takes one to eight [`Expr`]s, then a reference to the op's params if it wants them, and
/// returns [`Results`].
#[diagnostic::on_unimplemented(
    message = "this is not a formula",
    note = "a formula takes an `Expr` for each of one to eight inputs, then the params if it has any: `|x: Expr, w: Expr, p: &MyParams|`",
    note = "write out the type of each argument",
    note = "it returns an `Expr`, or a tuple or an array of them; `Expr::from` makes one of a number or a condition"
)]
pub trait Formula<Signature> {
    #[doc(hidden)]
    fn into_source(self) -> Source;
}

/// What a formula returns: an [`Expr`] for each of the op's outputs, alone or in a tuple or an array.
#[diagnostic::on_unimplemented(
    message = "a formula cannot return a `{Self}`",
    note = "return an `Expr`, or a tuple or an array of them; `Expr::from` makes one of a number or a condition"
)]
pub trait Results {
    #[doc(hidden)]
    fn into_vec(self) -> Vec<Expr>;
}

impl Results for Expr {
    fn into_vec(self) -> Vec<Expr> {
        vec![self]
    }
}

impl<const N: usize> Results for [Expr; N] {
    fn into_vec(self) -> Vec<Expr> {
        self.into()
    }
}

/// `Expr`, once for each of a macro's positions.
macro_rules! expr_at {
    ($position:tt) => {
        Expr
    };
}

macro_rules! arities {
    ($($count:literal: [$($at:tt)+];)+) => {$(
        impl Results for ($(expr_at!($at),)+) {
            fn into_vec(self) -> Vec<Expr> {
                vec![$(self.$at),+]
            }
        }

        #[diagnostic::do_not_recommend]
        impl<F: Fn($(expr_at!($at)),+) -> R, R: Results> Formula<[Expr; $count]> for F {
            fn into_source(self) -> Source {
                let trace = Trace::of($count, |inputs| self($(inputs[$at]),+).into_vec());
                Source { inputs: $count, trace, params: None }
            }
        }

        #[diagnostic::do_not_recommend]
        impl<F, P: Params, R: Results> Formula<([Expr; $count], P)> for F
        where
            F: Fn($(expr_at!($at),)+ &P) -> R + Send + Sync + 'static,
        {
            fn into_source(self) -> Source {
                with_params($count, move |inputs: &[Expr], params: &P| self($(inputs[$at],)+ params).into_vec())
            }
        }
    )+};
}

arities! {
    1: [0];
    2: [0 1];
    3: [0 1 2];
    4: [0 1 2 3];
    5: [0 1 2 3 4];
    6: [0 1 2 3 4 5];
    7: [0 1 2 3 4 5 6];
    8: [0 1 2 3 4 5 6 7];
}
