//! What a team keeps in shared memory, where its registers will not do.
//!
//! Each array has a value for each column. Within a row, a thread reads only the columns that it wrote. So they need barriers
//! only between rows, and only if those are shifted.

use crate::graph::needed;
use crate::program::{Program, Variant};

/// Declares the memory, whose size each launch gives.
pub const DECLARATION: &str = "\n.extern .shared .align 16 .b8 stash[];\n";

#[derive(Clone, Copy)]
pub struct Array {
    /// Of the argument whose row or sum it holds.
    position: usize,
    /// The bytes that the arrays before it have for each column.
    pub before: usize,
    /// Of an element.
    pub size: usize,
}

#[derive(Default)]
pub struct Stash(Vec<Array>);

impl Stash {
    /// It has the weights, the inputs that several passes read, and the sums over rows. `size` is that of an element.
    pub fn new(program: &Program, variant: Variant, size: usize) -> Self {
        let mut reading_passes = vec![0; program.nodes.len()];
        for pass in 0..program.passes {
            for id in needed(&program.nodes, program.roots_of(pass), |id| !program.is_wide(id)) {
                reading_passes[id] += 1;
            }
        }
        let mut stash = Self::default();
        for (id, node) in program.nodes.iter().enumerate() {
            if let Some(position) = node.input()
                && program.is_wide(id)
                && (variant.steady.has(position) || reading_passes[id] > 1)
            {
                stash.add(position, size);
            }
        }
        for output in &program.outputs {
            if variant.summed.has(output.position) && program.is_wide(output.value) {
                stash.add(output.position, size.max(size_of::<f32>()));
            }
        }
        stash
    }

    fn add(&mut self, position: usize, size: usize) {
        self.0.push(Array { position, before: self.column_bytes(), size });
    }

    pub fn column_bytes(&self) -> usize {
        self.0.iter().map(|array| array.size).sum()
    }

    pub fn find(&self, position: usize) -> Option<Array> {
        self.0.iter().copied().find(|array| array.position == position)
    }
}
