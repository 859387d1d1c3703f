//! The ways to make a call of one element.

use std::hint::black_box;
use std::thread;

use anyhow::{Result, bail};
use opdock_host::{BoundOp, Device, Host, Output, Pending, Stream, Tensor, TensorView};

const MOST_ELEMENTS: usize = 256;

pub struct Calls {
    host: Host,
    add_one: BoundOp,
    axpb: BoundOp,
    stream: Stream,
    x: Tensor,
    z: Tensor,
}

fn one_element(shape: &[usize], value: f32) -> Result<Tensor> {
    Ok(Tensor::from_slice(shape, &[value])?)
}

/// Each shape of rank 3 with few elements, and their number. There are several times more than a thread keeps plans.
fn small_shapes() -> Vec<([usize; 3], usize)> {
    let sizes = |used: usize| 1..=MOST_ELEMENTS / used;
    let shapes = sizes(1).flat_map(|a| sizes(a).flat_map(move |b| sizes(a * b).map(move |c| [a, b, c])));
    shapes.map(|shape| (shape, shape.iter().product())).collect()
}

/// Each case gets a function of its own, as a call site in an application has. `black_box` keeps the compiler from
/// moving any check out of the loop.
#[inline(never)]
fn repeat(count: u64, mut call: impl FnMut() -> opdock_host::Result<()>) -> Result<()> {
    Ok((0..count).try_for_each(|_| call())?)
}

impl Calls {
    pub fn new(host: Host) -> Result<Self> {
        Ok(Self {
            add_one: host.op("add_one")?.bind([])?,
            axpb: host.op("axpb")?.bind([("alpha", 2.0.into()), ("k", 1.into())])?,
            stream: Stream::new(Device::Cpu)?,
            x: one_element(&[1], 3.0)?,
            z: one_element(&[1], 5.0)?,
            host,
        })
    }

    /// Makes `count` calls, and returns the last one's result.
    pub fn run(&self, case: &str, count: u64) -> Result<f32> {
        let Self { host, add_one, axpb, stream, x, z } = self;
        let mut y = one_element(&[1], 0.0)?;
        match case {
            "add_one" => repeat(count, || black_box(add_one).call_into(&[x.input()], &mut [y.output()]))?,
            "axpb" => repeat(count, || black_box(axpb).call_into(&[x.input(), z.input()], &mut [y.output()]))?,
            "add_one_prepared" => {
                let mut prepared = add_one.prepare(&[x.input()], &[y.output()])?;
                repeat(count, || black_box(&mut prepared).run(&[x.input()], &mut [y.output()]))?;
            }
            "axpb_prepared" => {
                let mut prepared = axpb.prepare(&[x.input(), z.input()], &[y.output()])?;
                repeat(count, || black_box(&mut prepared).run(&[x.input(), z.input()], &mut [y.output()]))?;
            }
            "add_one_allocating" => repeat(count, || black_box(add_one).call_single(&[x.input()]).map(|new| y = new))?,
            "add_one_on_views" => {
                let (x, y) = (x.as_slice::<f32>()?, y.as_mut_slice::<f32>()?);
                repeat(count, || {
                    let shape = &[black_box(1)];
                    let x = TensorView::from_slice(shape, black_box(x))?;
                    let mut y = TensorView::from_mut_slice(shape, black_box(&mut *y))?;
                    black_box(add_one).call_into(&[x.input()], &mut [y.output()])
                })?;
            }
            "add_one_new_shapes" => {
                let (shapes, x, mut results) = (small_shapes(), [3.0f32; MOST_ELEMENTS], [0.0f32; MOST_ELEMENTS]);
                let mut shapes = shapes.iter().cycle();
                repeat(count, || {
                    let (shape, length) = shapes.next().expect("the cycle has no end");
                    let x = TensorView::from_slice(shape, &x[..*length])?;
                    let mut y = TensorView::from_mut_slice(shape, &mut results[..*length])?;
                    black_box(add_one).call_into(&[x.input()], &mut [y.output()])
                })?;
                return Ok(results[0]);
            }
            "add_one_every_step" => {
                opdock_host::set_fast_paths(false);
                let result = self.run("add_one_new_shapes", count);
                opdock_host::set_fast_paths(true);
                return result;
            }
            "add_one_unplanned" => {
                // No plan is kept for a tensor of so many axes, so each call gets a new one.
                let x = one_element(&[1; 13], 3.0)?;
                y = one_element(&[1; 13], 0.0)?;
                repeat(count, || black_box(add_one).call_into(&[x.input()], &mut [y.output()]))?;
            }
            "add_one_queued" => {
                let mut last = Pending::from(y);
                for _ in 0..count {
                    last = stream.submit_into(add_one, [x.clone().into()], [Output::Given(last)])?.into_single()?;
                }
                y = last.wait()?;
            }
            "add_one_on_two_threads" => {
                return thread::scope(|scope| {
                    scope.spawn(|| self.run("add_one", count));
                    self.run("add_one", count)
                });
            }
            "look_up" => {
                repeat(count, || host.op(black_box("add_one")).map(drop))?;
                return self.run("add_one", 1);
            }
            _ => bail!("unknown case `{case}`"),
        }
        Ok(y.as_slice()?[0])
    }
}
