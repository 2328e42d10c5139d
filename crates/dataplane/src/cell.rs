//! Map memory that several CPUs use at once.

#![cfg_attr(target_arch = "bpf", expect(unsafe_code, reason = "BPF has no usable atomic types"))]

pub use imp::{AtomicWord, Racy};

/// Returns `value`, but hides it from the verifier, which would walk all that follows once for
/// each constant that it can be. `unknown` is any number that the verifier does not know.
#[inline(always)]
pub(crate) fn opaque(value: u64, unknown: u32) -> u64 {
    value + u64::from(core::hint::black_box(unknown).wrapping_sub(unknown))
}

#[cfg(target_arch = "bpf")]
mod imp {
    use core::{
        cell::UnsafeCell,
        intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd},
    };

    /// A value that is read and written whole, without ordering. Two CPUs can
    /// lose each other's update, so it holds only estimates.
    #[repr(transparent)]
    pub struct Racy<T>(UnsafeCell<T>);

    // SAFETY: BPF loads and stores of aligned integers do not tear.
    unsafe impl<T: Copy> Sync for Racy<T> {}

    impl<T: Copy> Racy<T> {
        #[inline(always)]
        pub fn get(&self) -> T {
            // SAFETY: an aligned integer in a live map value.
            unsafe { self.0.get().read_volatile() }
        }

        #[inline(always)]
        pub fn set(&self, value: T) {
            // SAFETY: as in `get`.
            unsafe { self.0.get().write_volatile(value) }
        }

        /// For a structure of such values, whose fields are read one at a time.
        #[inline(always)]
        pub const fn as_ptr(&self) -> *mut T {
            self.0.get()
        }
    }

    /// A number whose updates are never lost.
    #[repr(transparent)]
    pub struct AtomicWord(Racy<u64>);

    impl AtomicWord {
        #[inline(always)]
        pub fn get(&self) -> u64 {
            self.0.get()
        }

        #[inline(always)]
        pub fn set(&self, value: u64) {
            self.0.set(value);
        }

        /// Returns the value before the addition.
        #[inline(always)]
        pub fn add(&self, amount: u64) -> u64 {
            // SAFETY: an aligned integer in a live map value.
            unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.0.get(), amount) }
        }

        /// Stores `new` if the value is still `old`.
        #[inline(always)]
        pub fn replace(&self, old: u64, new: u64) -> bool {
            // SAFETY: as in `add`.
            unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.0.get(), old, new).1 }
        }
    }
}

#[cfg(not(target_arch = "bpf"))]
mod imp {
    use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

    /// In the kernel, two CPUs can lose each other's update of this value, so
    /// it holds only estimates.
    pub type Racy<T> = core::cell::Cell<T>;

    /// A number whose updates are never lost.
    #[derive(Debug, Default)]
    #[repr(transparent)]
    pub struct AtomicWord(AtomicU64);

    impl AtomicWord {
        pub const fn new(value: u64) -> Self {
            Self(AtomicU64::new(value))
        }

        pub fn get(&self) -> u64 {
            self.0.load(SeqCst)
        }

        pub fn set(&self, value: u64) {
            self.0.store(value, SeqCst);
        }

        /// Returns the value before the addition.
        pub fn add(&self, amount: u64) -> u64 {
            self.0.fetch_add(amount, SeqCst)
        }

        /// Stores `new` if the value is still `old`.
        pub fn replace(&self, old: u64, new: u64) -> bool {
            self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
        }
    }
}
