//! The cache of bound ops, for frameworks that give the params anew with each call.

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};

use smallvec::SmallVec;

use crate::{BoundOp, Op, Result, Value, lock};

/// The params that a caller gave, each with its position in the schema.
pub type Params = SmallVec<[(usize, Value); 4]>;

/// The sets of params that one op was last called with. Each keeps its plans and its state while it is here.
#[derive(Default)]
pub struct Bindings {
    defaults: OnceLock<BoundOp>,
    /// It is not locked while an op is bound.
    recent: Mutex<Recent>,
}

/// Both are newest first.
#[derive(Default)]
struct Recent {
    bindings: VecDeque<Binding>,
    /// Of their params. They spare a new set the comparison with each old one.
    digests: VecDeque<u64>,
}

struct Binding {
    params: Box<[(usize, Value)]>,
    bound: BoundOp,
}

impl Bindings {
    const MOST: usize = 64;

    /// Larger params are bound anew for each call, so that they hold no memory after it.
    const MOST_BYTES: usize = 1 << 20;

    /// The op with no params given, if it has been called so.
    #[inline(always)]
    pub fn defaults(&self) -> Option<&BoundOp> {
        self.defaults.get()
    }

    /// The newest, if the caller knows its params for its own, without converting those. `is_same` runs under a lock.
    #[inline(always)]
    pub fn newest_if(&self, is_same: impl FnOnce(&[(usize, Value)]) -> bool) -> Option<BoundOp> {
        let recent = lock(&self.recent);
        recent.bindings.front().filter(|newest| is_same(&newest.params)).map(|newest| newest.bound.clone())
    }

    /// The op with these params. If they are new, `bind` is to call [`bind_params`], which may wait for a worker.
    #[inline]
    pub fn get(&self, params: &mut Params, bind: impl FnOnce(&mut Params) -> Result<BoundOp>) -> Result<BoundOp> {
        if !params.is_sorted_by_key(|(index, _)| *index) {
            params.sort_unstable_by_key(|(index, _)| *index);
        }
        let digest = params.iter().fold(0, |digest, (_, value)| mix(digest, value));
        self.recall(digest, params).map_or_else(|| self.add(digest, params, bind), Ok)
    }

    #[inline]
    fn recall(&self, digest: u64, params: &[(usize, Value)]) -> Option<BoundOp> {
        let Recent { bindings, digests } = &mut *lock(&self.recent);
        if !digests.contains(&digest) {
            return None;
        }
        let position = (0..digests.len()).find(|&at| digests[at] == digest && *bindings[at].params == *params)?;
        for at in (0..position).rev() {
            bindings.swap(at, at + 1);
            digests.swap(at, at + 1);
        }
        Some(bindings[0].bound.clone())
    }

    #[inline(never)]
    fn add(
        &self,
        digest: u64,
        given: &mut Params,
        bind: impl FnOnce(&mut Params) -> Result<BoundOp>,
    ) -> Result<BoundOp> {
        if given.iter().map(|(_, value)| bytes_in(value)).sum::<usize>() > Self::MOST_BYTES {
            return bind(given);
        }
        let params = Box::<[_]>::from(&given[..]);
        let bound = bind(given)?;
        if params.is_empty() {
            self.defaults.get_or_init(|| bound.clone());
        }
        let Recent { bindings, digests } = &mut *lock(&self.recent);
        bindings.truncate(Self::MOST - 1);
        digests.truncate(Self::MOST - 1);
        bindings.push_front(Binding { params, bound: bound.clone() });
        digests.push_front(digest);
        Ok(bound)
    }
}

/// It takes the values out of `params`.
pub fn bind_params(op: &Op, params: &mut Params) -> Result<BoundOp> {
    op.bind(params.drain(..).map(|(index, value)| (op.schema().params[index].name.as_str(), value)))
}

/// Equal values give equal digests.
fn mix(digest: u64, value: &Value) -> u64 {
    let word = match value {
        Value::Int(number) => *number as u64,
        Value::Float(number) => number.to_bits(),
        Value::List(items) => items.iter().fold(0, mix),
        _ => 0,
    };
    digest.rotate_left(17) ^ word
}

fn bytes_in(value: &Value) -> usize {
    let items = value.as_list().unwrap_or_default().iter().map(bytes_in);
    size_of::<Value>() + value.as_str().map_or(0, str::len) + items.sum::<usize>()
}
