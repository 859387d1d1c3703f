//! The code that has been made for the variants of a call. An op meets only a few.

use std::sync::{Arc, PoisonError, RwLock};

use opdock_sdk::Result;

pub struct Cache<K, V>(RwLock<Vec<(K, Arc<V>)>>);

impl<K: PartialEq, V> Cache<K, V> {
    pub fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    /// No lock is held while `make` runs, so two threads may both make a value. Either will do.
    pub fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let entries = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = entries.iter().find(|(own, _)| *own == key) {
            return Ok(value.clone());
        }
        drop(entries);
        let value = Arc::new(make()?);
        self.0.write().unwrap_or_else(PoisonError::into_inner).push((key, value.clone()));
        Ok(value)
    }
}
