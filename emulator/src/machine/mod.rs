//! Runs a launch: a block at a time, and in it a warp at a time.
//!
//! The order is fixed, so a kernel always gives the same result and the same report. Races are found by reasoning about
//! order, not by meeting them.

mod access;
mod barrier;
mod buffer;
mod calls;
mod collective;
mod copies;
mod execute;
mod global;
mod launch;
mod matrix;
mod order;
mod printf;
mod readers;
mod report;
mod shadow;
mod traffic;
mod transfer;
mod values;
mod warp;

use std::collections::{HashMap, VecDeque};

pub(crate) use buffer::Buffer;
pub use launch::Shape;
pub(crate) use launch::{
    Launch, Limits, MAX_RESIDENT_THREADS, MAX_SHARED_BYTES, Memory, RESERVED_SHARED_BYTES, Tensor,
};
pub use traffic::Traffic;

use crate::fault::{Fault, FaultKind, Result};
use crate::program::{Position, Program};
use crate::registers::WARP;
use global::{Global, Watched};
use order::{BlockOrder, GridOrder, Stamp};
use readers::Readers;
use traffic::Request;
use warp::Warp;

/// What all blocks share.
struct Grid<'m> {
    program: &'m Program,
    launch: &'m Launch,
    global: Global<'m>,
    order: GridOrder,
    request: Request,
    traffic: Traffic,
    steps: u64,
    /// The count of steps at which the kernel is taken not to end.
    deadline: u64,
    /// The first read of unwritten memory. The launch goes on, since a later write may show that the cause is a race.
    suspicion: Option<Box<Fault>>,
    /// For some instructions, those that can come after them.
    beyond: HashMap<usize, Vec<bool>>,
}

/// What a block's warps share.
struct Block {
    position: Position,
    order: BlockOrder,
    shared: Vec<Watched>,
    readers: Readers,
    /// For each barrier, the threads that have arrived without waiting.
    arrivals: [u32; barrier::BARRIERS],
}

struct Resident {
    block: Block,
    warps: Vec<Warp>,
}

/// A warp that is running, with all that it can reach.
struct Running<'a, 'm> {
    grid: &'a mut Grid<'m>,
    block: &'a mut Block,
    warp: &'a mut Warp,
    /// The instruction.
    at: usize,
}

/// The launch's shape must have been checked.
pub(crate) fn run(program: &Program, launch: &Launch, memory: &mut dyn Memory) -> Result<Traffic> {
    if program.instructions.len() > Stamp::MAX_INSTRUCTIONS {
        return Err(Fault::unsupported("more than two million instructions").in_kernel(&program.name));
    }
    let mut grid = Grid {
        program,
        launch,
        global: Global::new(memory, program, launch),
        order: GridOrder::default(),
        request: Request::default(),
        traffic: Traffic::default(),
        steps: 0,
        deadline: launch.limits.steps,
        suspicion: None,
        beyond: HashMap::new(),
    };
    let outcome = grid.run_blocks();
    grid.global.close(&mut grid.traffic);
    let fault = match outcome {
        Err(race) if race.kind == FaultKind::Race => Some(race),
        _ => grid.suspicion.or(outcome.err()),
    };
    fault.map_or(Ok(grid.traffic), |fault| Err(fault.in_kernel(&program.name)))
}

impl Grid<'_> {
    /// A block runs to its end, unless it polls: then it may be waiting for another, which is started beside it.
    fn run_blocks(&mut self) -> Result<()> {
        let mut unstarted = 0..self.launch.shape.block_count();
        let mut waiting = VecDeque::new();
        let mut spare = None;
        let most_resident = self.launch.shape.resident_blocks(self.program, self.launch.limits);
        loop {
            if waiting.len() < most_resident
                && let Some(number) = unstarted.next()
            {
                waiting.push_front(self.start(number, spare.take()));
            }
            let Some(mut resident) = waiting.pop_front() else { return Ok(()) };
            self.order.begin_turn(&mut resident.block.order);
            if self.run_block(&mut resident)? {
                self.order.end_block(&resident.block.order);
                self.note_progress();
                spare = Some(resident);
            } else {
                waiting.push_back(resident);
            }
            if self.order.now() == order::Time::MAX {
                return Err(Fault::unsupported("more than four billion blocks and synchronizations in one launch"));
            }
        }
    }

    /// A block has ended, or a sector has been used for the first time. Neither can happen without end.
    #[inline]
    fn note_progress(&mut self) {
        self.deadline = self.steps.saturating_add(self.launch.limits.steps);
    }

    fn block_index(&self, number: u64) -> [u32; 3] {
        let [width, height, _] = self.launch.shape.blocks.map(u64::from);
        [number % width, number / width % height, number / width / height].map(|index| index as u32)
    }

    fn start(&mut self, number: u64, spare: Option<Resident>) -> Resident {
        let Shape { blocks, threads, shared_bytes, is_cooperative, .. } = self.launch.shape;
        let cluster = self.launch.shape.cluster(self.program);
        let position =
            Position { block: self.block_index(number), blocks, threads, cluster, shared_bytes, is_cooperative };
        let (mut shared, mut warps) = match spare {
            Some(Resident { block, warps }) => (block.shared, warps),
            None => {
                let count = threads.iter().product::<u32>().div_ceil(WARP as u32);
                let warps = (0..count).map(|number| Warp::new(self.program, &position, number)).collect();
                (self.program.shared.iter().map(|_| Watched::default()).collect(), warps)
            }
        };
        shared[0].reset(shared_bytes as usize);
        for (memory, region) in shared.iter_mut().zip(&self.program.shared).skip(1) {
            memory.reset(region.bytes.end);
        }
        for warp in &mut warps {
            warp.start(self.program, &position);
        }
        let order = BlockOrder { number, started_at: self.order.tick(), ..BlockOrder::default() };
        let block = Block { position, order, shared, readers: Readers::default(), arrivals: Default::default() };
        Resident { block, warps }
    }

    /// Whether it has ended. If not, it is polling.
    fn run_block(&mut self, resident: &mut Resident) -> Result<bool> {
        loop {
            let mut polls = false;
            for warp in &mut resident.warps {
                polls |= Running { grid: self, block: &mut resident.block, warp, at: 0 }.run()?;
            }
            if resident.warps.iter().all(|warp| warp.live == 0) {
                return Ok(true);
            }
            let released = self.release_barriers(resident)?;
            if polls {
                return Ok(false);
            }
            if !released {
                return Err(self.deadlock(resident));
            }
        }
    }
}
