//! Results and errors are the same with the fast paths and without.

use std::cell::Cell;

use opdock_host::{
    Access, Argument, BoundOp, CallOptions, DType, Describe, Device, Input, InputMut, Output, Outputs, Prepared,
    Tensor, TensorSpec, TensorView, set_fast_paths,
};
use opdock_tests::{bind, in_child, seeded};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

const OPS: [&str; 8] = [
    "basic::add_one",
    "basic::add_smooth",
    "inference::accumulate",
    "inference::exchange",
    "inference::increment",
    "inference::reverse_rows",
    "inference::swap",
    "signatures::neighbours",
];

/// The floats that all of a call's tensors lie in, so that they often overlap.
const ARENA: usize = 80;

/// What the key of a tensor shows. The calls of one case share it, so that later ones find a plan.
#[derive(Clone, Debug)]
struct Form {
    shape: [usize; 2],
    strides: [isize; 2],
    dtype: DType,
}

/// What no key shows.
#[derive(Clone, Debug)]
struct Loan {
    byte: usize,
    access: Access,
    is_exclusive: bool,
    /// Now and then, another form than the planned one.
    odd: Option<Form>,
}

#[derive(Clone, Copy, Debug)]
enum Entry {
    Call,
    Single,
    Into,
    Mut,
    Prepared,
    PreparedMut,
}

#[derive(Clone, Copy, Debug)]
enum Wanted {
    Given,
    Allocate,
    Skip,
    InPlace,
}

#[derive(Clone, Debug)]
struct Case {
    op: usize,
    wanted: [Wanted; 2],
    /// The inputs, and then the outputs.
    forms: [Form; 3],
    calls: Vec<(Entry, [Loan; 3])>,
}

fn form() -> impl Strategy<Value = Form> {
    let shape = prop_oneof![30 => Just([2, 3]), 1 => Just([3, 2]), 1 => Just([0, 3])];
    let strides = prop_oneof![12 => Just([3, 1]), 6 => Just([8, 1]), 1 => Just([1, 2]), 1 => Just([0, 1])];
    let dtype = prop_oneof![30 => Just(DType::F32), 1 => Just(DType::I32)];
    (shape, strides, dtype).prop_map(|(shape, strides, dtype)| Form { shape, strides, dtype })
}

fn loan() -> impl Strategy<Value = Loan> {
    let byte =
        (0..ARENA - 20, prop::bool::weighted(0.03)).prop_map(|(at, misaligned)| 4 * at + usize::from(misaligned));
    let access = prop_oneof![15 => Just(Access::ReadWrite), 1 => Just(Access::ReadOnly)];
    (byte, access, prop::bool::weighted(0.95), prop::option::weighted(0.05, form()))
        .prop_map(|(byte, access, is_exclusive, odd)| Loan { byte, access, is_exclusive, odd })
}

fn case() -> impl Strategy<Value = Case> {
    use Entry::{Call, Into, Mut, Prepared, PreparedMut, Single};

    let entry = prop::sample::select(vec![Call, Single, Into, Mut, Mut, Prepared, PreparedMut, PreparedMut]);
    let wanted = || {
        use Wanted::{Allocate, Given, InPlace, Skip};
        prop_oneof![8 => Just(Given), 4 => Just(Allocate), 2 => Just(InPlace), 1 => Just(Skip)]
    };
    let calls = prop::collection::vec((entry, [loan(), loan(), loan()]), 12);
    (0..OPS.len(), [wanted(), wanted()], [form(), form(), form()], calls).prop_map(|(op, wanted, forms, calls)| Case {
        op,
        wanted,
        forms,
        calls,
    })
}

/// The bytes that a call returned or its error, and the arena after it.
type Outcome = (Result<Vec<Vec<u8>>, String>, Vec<u32>);

fn outcomes(op: &BoundOp, case: &Case) -> Vec<Outcome> {
    let mut prepared = None;
    let run = |(entry, loans): &(Entry, [Loan; 3])| {
        let mut arena: Vec<_> = (0..ARENA).map(|at| (at as f32).to_bits()).collect();
        let start = arena.as_mut_ptr();
        let views = [0, 1, 2].map(|at| {
            let Loan { byte, access, odd, .. } = &loans[at];
            let Form { shape, strides, dtype } = odd.as_ref().unwrap_or(&case.forms[at]);
            let data = start.wrapping_byte_add(*byte).cast();
            // SAFETY: no form reaches 20 elements far, so it lies in the arena, which only this call uses.
            unsafe { TensorView::from_raw(data, (*dtype).into(), Device::Cpu, shape, Some(strides), *access) }.unwrap()
        });
        let result = call(op, &mut prepared, *entry, case.wanted, views, loans);
        let bytes = |tensors: Vec<Tensor>| tensors.iter().map(|tensor| tensor.bytes().unwrap().to_vec()).collect();
        (result.map(bytes).map_err(|failure| format!("{failure:?}")), arena)
    };
    case.calls.iter().map(run).collect()
}

fn call(
    op: &BoundOp,
    prepared: &mut Option<Prepared>,
    entry: Entry,
    wanted: [Wanted; 2],
    mut views: [TensorView<'_>; 3],
    loans: &[Loan; 3],
) -> opdock_host::Result<Vec<Tensor>> {
    let (given, outputs) = views.split_at_mut(op.schema().inputs.len());
    let outputs = outputs.iter_mut().zip(wanted).map(|(output, wanted)| match wanted {
        Wanted::Given => output.output(),
        Wanted::Allocate => Output::Allocate,
        Wanted::Skip => Output::Skip,
        Wanted::InPlace => Output::InPlace(output.to_mut()),
    });
    let outputs = &mut outputs.take(op.schema().outputs.len()).collect::<Vec<_>>()[..];
    let is_reused = matches!(outputs, [Output::InPlace(_)]);

    let mut inputs: Vec<Input<'_>> = given.iter().map(TensorView::input).collect();
    if is_reused {
        inputs[0] = Argument::Absent;
    }
    if matches!(entry, Entry::Prepared | Entry::PreparedMut) && prepared.is_none() {
        let specs: Vec<_> = outputs.iter_mut().map(|output| output.map_mut(|given| given.spec())).collect();
        *prepared = Some(op.prepare(&inputs, &specs)?);
    }
    let options = CallOptions::new();
    match (entry, prepared) {
        (Entry::Call, _) => op.call_with(&inputs, outputs, &options).map(Outputs::into_vec),
        (Entry::Single, _) => op.call_single(&inputs).map(|y| vec![y]),
        (Entry::Into, _) => op.call_into(&inputs, outputs).map(|()| Vec::new()),
        (Entry::Prepared, Some(prepared)) => prepared.run(&inputs, outputs).map(|()| Vec::new()),
        (_, prepared) => {
            let lent = given.iter_mut().zip(loans);
            let mut borrows: Vec<InputMut<'_>> =
                lent.map(|(view, loan)| if loan.is_exclusive { view.mutated() } else { view.input().into() }).collect();
            if is_reused {
                borrows[0] = Argument::Absent;
            }
            match (entry, prepared) {
                (Entry::PreparedMut, Some(prepared)) => prepared.run_mut_with(&mut borrows, outputs, &options),
                _ => op.call_mut_with(&mut borrows, outputs, &options),
            }
            .map(Outputs::into_vec)
        }
    }
}

#[test]
fn turning_them_off_changes_no_result_and_no_error() {
    in_child(|| {
        let ops = OPS.map(|name| bind(name, []));
        let (results, errors) = (Cell::new(0), Cell::new(0));
        let compare = |case: Case| {
            let [fast, general] = [true, false].map(|on| {
                set_fast_paths(on);
                outcomes(&ops[case.op], &case)
            });
            for (outcome, _) in &general {
                let counter = if outcome.is_ok() { &results } else { &errors };
                counter.set(counter.get() + 1);
            }
            prop_assert_eq!(fast, general);
            Ok(())
        };
        TestRunner::new(seeded(700)).run(&case(), compare).unwrap();
        assert!(results.get() > 1500 && errors.get() > 1500, "{results:?} results and {errors:?} errors");
    });
}

/// A tensor's sizes, and whether it has another rank or dtype than it should.
type Drawn = (Vec<usize>, bool, bool);

/// Small sizes are often equal by chance, so an outline is first made from a call that shows more equalities than it needs.
#[test]
fn a_plan_from_an_outline_is_the_one_that_would_be_made_afresh() {
    in_child(|| {
        // Each op with the ranks of its inputs, and of the output that may be given.
        let ops = [
            ("basic::add_one", &[2, 2][..]),
            ("basic::matmul_scale", &[2, 2, 2]),
            ("nn::rms_norm", &[3, 1, 3]),
            ("llm::quantize_fp8", &[2, 0, 2]),
        ];
        let ops = ops.map(|(name, ranks)| (bind(name, []), ranks));
        let tensor = (prop::collection::vec(1..3usize, 3), prop::bool::weighted(0.05), prop::bool::weighted(0.05));
        let plans = Cell::new(0);
        let compare = |(op, tensors, gives_output): (usize, [Drawn; 3], bool)| {
            let (op, ranks) = &ops[op];
            let specs = tensors.iter().zip(*ranks).map(|((sizes, has_other_rank, has_other_dtype), &rank)| {
                let rank = if *has_other_rank { (rank + 1) % 4 } else { rank };
                TensorSpec::new(sizes[..rank].iter().copied(), if *has_other_dtype { DType::F64 } else { DType::F32 })
            });
            let mut specs: Vec<_> = specs.collect();
            let outputs: Vec<_> = specs.pop().filter(|_| gives_output).map(Output::Given).into_iter().collect();
            let inputs: Vec<_> = specs.into_iter().map(Argument::One).collect();
            let [fast, general] = [true, false].map(|on| {
                set_fast_paths(on);
                // A new binding has no plans yet.
                let op = op.op().bind([]).unwrap();
                op.infer_with(&inputs, &outputs, None).map_err(|failure| failure.to_string())
            });
            plans.set(plans.get() + usize::from(general.is_ok()));
            prop_assert_eq!(fast, general);
            Ok(())
        };
        let calls = (0..ops.len(), [tensor.clone(), tensor.clone(), tensor], any::<bool>());
        TestRunner::new(seeded(2000)).run(&calls, compare).unwrap();
        assert!((500..1500).contains(&plans.get()), "{plans:?} calls had a plan");
    });
}
