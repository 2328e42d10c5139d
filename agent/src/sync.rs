//! Locking for state that threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic on one thread must not stop the others from reading.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
