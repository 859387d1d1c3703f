//! Kernels run through `opdock_emulator::run`. Expected values are worked out from the PTX manual, or come from the CPU's
//! own arithmetic and the `half` crate.

mod damaged;
mod faults;
mod floats;
mod instructions;
mod library;
mod matrices;
mod threads;
mod traffic;
mod undefined;

use opdock_emulator::{Argument, Fault, Shape, Traffic};

/// How many lines come before a body's first.
const PRELUDE_LINES: u32 = 8;

/// A kernel `k` with pointers in `%x` and `%y`, and in `%xi` and `%yi` to the thread's own words of them. `%t` is the
/// thread's number in its block, `%i` that in the grid, `%s` the address of `s`, and `%si` that of the thread's word in it.
fn module(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_90
        .shared .align 16 .b8 s[4096];
        .entry k(.param .u64 x, .param .u64 y) {{
        .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<32>, %t, %i, %s, %si; .reg .b64 %d<4>, %x, %y, %xi, %yi;
        ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %tid.x; mov.u32 %s, s;
        mov.u32 %i, %ctaid.x; mov.u32 %si, %ntid.x; mad.lo.u32 %i, %i, %si, %t;
        mad.wide.u32 %xi, %i, 4, %x; mad.wide.u32 %yi, %i, 4, %y; mad.lo.u32 %si, %t, 4, %s;
        {body}
        }}"
    )
}

/// `y` starts unwritten, with this many words.
fn try_run(
    body: &str,
    [blocks, threads]: [u32; 2],
    x: &[u32],
    words: usize,
) -> Result<(Vec<u32>, Traffic), Box<Fault>> {
    let mut x = x.to_vec();
    let mut y = vec![0u32; words];
    let arguments =
        &mut [Argument::Memory(bytemuck::cast_slice_mut(&mut x)), Argument::Output(bytemuck::cast_slice_mut(&mut y))];
    let traffic = opdock_emulator::run(
        &module(body),
        "k",
        &Shape::new([blocks, 1, 1], [threads, 1, 1]).max_steps(3_000_000),
        arguments,
    )?;
    Ok((y, traffic))
}

#[track_caller]
fn run(body: &str, shape: [u32; 2], x: &[u32], words: usize) -> Vec<u32> {
    try_run(body, shape, x, words).unwrap_or_else(|fault| panic!("{fault}\n{body}")).0
}

fn random(seed: u64) -> impl FnMut() -> u64 {
    let mut state = seed;
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}
