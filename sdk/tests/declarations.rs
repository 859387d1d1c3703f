//! A Rust signature that does not fit its op is refused at load, before it could read the call wrongly.

use opdock_sdk::prelude::*;
use opdock_sdk::testing;

params! {
    struct Declared { k: i64 = 0 }
}

params! {
    struct Other { k: i64 = 0 }
}

/// Declares kernels that do nothing.
macro_rules! stubs {
    ($($name:ident($($argument:ty),*) $(-> $handed:ty)?;)+) => {$(
        fn $name(_: &CpuContext, $(_: $argument),*) -> Result<stubs!(@or $($handed,)? ())> {
            Ok(Default::default())
        }
    )+};
    (@or $first:ty $(, $rest:ty)?) => { $first };
}

stubs! {
    plain(In<f32>, Out<f32>);
    wide(In<f64>, Out<f64>);
    no_output(In<f32>);
    two_inputs(In<f32>, In<f32>, Out<f32>);
    two_outputs(In<f32>, Out<f32>, Out<f32>);
    in_place(InOut<f32>);
    first_in_place(InOut<f32>, In<f32>);
    listed(&[In<f32>], Out<f32>);
    strided(In<f32, Strided>, Out<f32>);
    mutating(Mut<f32>, Out<f32>);
    mutating_list(MutList<f32>, Out<f32>);
    with_params(In<f32>, Out<f32>, &Other);
    with_state(In<f32>, Out<f32>, State<u8>);
    with_handoff(In<f32>, Out<f32>, Handoff<u8>);
    with_two_handoffs(In<f32>, Out<f32>, Handoff<u8>, Handoff<u8>);
    returns(In<f32>, Out<f32>) -> u8;
    hands_u8() -> u8;
    hands_u16() -> u16;
}

fn op(x: Arg, y: Arg) -> CustomOp {
    CustomOp::new("op").input(x).output(y)
}

fn x() -> Arg {
    Arg::new("x")
}

fn y() -> Arg {
    Arg::new("y")
}

#[track_caller]
fn assert_refused(op: CustomOp, cause: &str) {
    let error = format!("{:#}", testing::validate([op]).expect_err("it should be refused"));
    assert!(error.starts_with("op `op`") && error.contains(cause), "{error}");
}

#[test]
fn an_example_names_only_what_the_op_has() {
    let with = |example| op(x().shape("[n]"), y()).compute(Cpu, kernels!(plain)).example(example);
    testing::validate([with(Example::new().size("n", 3).shape("x", [3]).values("x", [1.5, 2.0]))]).unwrap();
    assert_refused(with(Example::new().size("m", 3)), "example 1: no input's pattern has the size `m`");
    assert_refused(with(Example::new().param("k", 3)), "no param `k`");
    assert_refused(with(Example::new().without("x")), "cannot be absent");
    assert_refused(with(Example::new().range("x", 0..4).values("x", [1])), "both values and a range");
}

#[test]
fn a_kernel_takes_each_argument_once() {
    assert_refused(
        op(x(), y()).compute(Cpu, kernels!(no_output)),
        "`declarations::no_output`: it has no argument for `y`",
    );
    assert_refused(op(x(), y()).compute(Cpu, kernels!(two_inputs)), "more inputs than the op has");
    assert_refused(op(x(), y()).compute(Cpu, kernels!(two_outputs)), "more outputs than the op has");
}

#[test]
fn what_may_be_absent_is_an_option_and_a_list_is_a_list() {
    for (x, y, cause) in [
        (x().optional(), y(), "`x` may be absent, so take an `Option<In<_>>`"),
        (x(), y().optional(), "`y` may be absent"),
        (x(), y().intermediate(), "`y` may be absent"),
        (x().list(), y(), "take it as `&[In<_>]`"),
        (x(), y().list(), "take it as `Outputs<Out<_>>`"),
    ] {
        assert_refused(op(x, y).compute(Cpu, kernels!(plain)), cause);
    }
    assert_refused(op(x(), y()).compute(Cpu, kernels!(listed)), "not declared as a `list`");
}

#[test]
fn a_buffer_that_may_be_reused_is_never_an_in_and_an_out() {
    assert_refused(op(x(), y().reuses("x")).compute(Cpu, kernels!(plain)), "take the two as one `InOut`");
    assert_refused(op(x(), y()).compute(Cpu, kernels!(in_place)), "`reuses` no input");
    let reuses_second = op(x(), y().reuses("z")).input(Arg::new("z"));
    assert_refused(reuses_second.compute(Cpu, kernels!(first_in_place)), "`y` reuses `z`");
}

#[test]
fn exactly_a_mutated_input_is_taken_as_mut() {
    testing::validate([op(x().mutated(), y()).compute(Cpu, kernels!(mutating))]).unwrap();
    assert_refused(op(x(), y()).compute(Cpu, kernels!(mutating)), "not declared `mutated`");
    assert_refused(op(x().list(), y()).compute(Cpu, kernels!(mutating_list)), "not declared `mutated`");
    assert_refused(op(x().mutated(), y()).compute(Cpu, kernels!(plain)), "take it as `Mut<_>`");
    assert_refused(op(x().mutated(), y().reuses("x")).compute(Cpu, kernels!(in_place)), "take it as `Mut<_>`");
    assert_refused(op(x().mutated().optional(), y()).compute(Cpu, kernels!(mutating)), "`Option<Mut<_>>`");
    assert_refused(op(x().mutated().list(), y()).compute(Cpu, kernels!(mutating)), "`MutList<_>`");
    let reading_step = op(x().mutated(), y()).compute(Cpu, kernels!(mutating)).preprocess(Cpu, kernels!(plain));
    assert_refused(reading_step, "takes the same tensors");
}

#[test]
fn a_cuda_kernel_reads_exactly_the_inputs_that_are_on_the_cpu() {
    fn reads(_: &CudaContext, _: In<f32>, _: CudaOut<f32>) -> Result<()> {
        Ok(())
    }
    fn launches(_: &CudaContext, _: CudaIn<f32>, _: CudaOut<f32>) -> Result<()> {
        Ok(())
    }
    testing::validate([op(x().on_cpu(), y()).compute(Cuda, kernels!(reads)).compute(Cpu, kernels!(plain))]).unwrap();
    assert_refused(op(x(), y()).compute(Cuda, kernels!(reads)), "`x` is on the device");
    assert_refused(op(x().on_cpu(), y()).compute(Cuda, kernels!(launches)), "`x` is on the CPU");
}

#[test]
fn params_and_state_have_the_declared_types() {
    let declared = || op(x(), y()).params::<Declared>();
    assert_refused(op(x(), y()).compute(Cpu, kernels!(with_params)), "the op lacks `.params::<..>()`");
    assert_refused(declared().compute(Cpu, kernels!(with_params)), "is `declarations::Declared`");
    assert_refused(declared().infer_dtype(|_: &Infer, _: &Other| Ok(DType::F32)), "the dtype hook: it takes params");
    assert_refused(declared().state(Cpu, |_: &CpuContext, _: &Other| Ok(0u8)), "its cpu state: it takes params");
    assert_refused(declared().compute(Cpu, kernels!(with_state)), "state of type `u8`");
    assert_refused(declared().state(Cpu, |_: &CpuContext| Ok(0u16)).compute(Cpu, kernels!(with_state)), "is `u16`");
}

#[test]
fn a_handoff_comes_from_an_earlier_step_and_is_taken_once() {
    let after = |step| op(x(), y()).preprocess(Cpu, step);
    testing::validate([after(kernels!(hands_u8)).compute(Cpu, kernels!(with_handoff))]).unwrap();
    assert_refused(op(x(), y()).compute(Cpu, kernels!(with_handoff)), "a handoff of type `u8`");
    assert_refused(after(kernels!(hands_u16)).compute(Cpu, kernels!(with_handoff)), "is `u16`");
    assert_refused(after(kernels!(hands_u8)).compute(Cpu, kernels!(with_two_handoffs)), "is nothing");
    assert_refused(op(x(), y()).compute(Cpu, kernels!(returns)), "returns a `u8`, but no step follows");
}

#[test]
fn each_kernel_has_one_step_that_takes_its_very_tensors() {
    let base = || op(x().any_strides(), y()).compute(Cpu, kernels!(plain));
    assert_refused(base().preprocess(Cpu, kernels!(wide)), "takes the same tensors as `declarations::wide`");
    assert_refused(base().postprocess(Cpu, kernels!(strided)), "takes the same tensors as `declarations::strided`");
    assert_refused(base().compute(Cpu, kernels!(wide)).postprocess(Cpu, kernels!(plain)), "no postprocess step takes");
    assert_refused(base().preprocess(Cpu, kernels!(plain)).preprocess(Cpu, kernels!(hands_u8)), "two preprocess steps");
}

#[test]
fn validation_includes_the_hosts_checks() {
    assert_refused(op(x(), y().shape("[n]")).compute(Cpu, kernels!(plain)), "gives the size `n`");
    assert_refused(op(x(), y()).compute(Cpu, kernels!(strided)), "any strides");
    assert_refused(op(x().dtype(DType::F64), y()).compute(Cpu, kernels!(plain)), "does not allow f32");
}
