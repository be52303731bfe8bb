//! Each model has threads make random calls, and keeps the truth about them in plain cells. Threads switch
//! only at an atomic operation of the product's or at a [`pause`](crate::runner::pause), so the cells need
//! no lock.

mod cuda;
mod heap;
mod shared;
mod storage;

use std::cell::RefCell;

use fastrand::Rng;

/// Values that one thread leaves for any other.
struct Shelf<T>(RefCell<Vec<T>>);

impl<T> Shelf<T> {
    fn new(values: impl IntoIterator<Item = T>) -> Self {
        Self(RefCell::new(Vec::from_iter(values)))
    }

    fn put(&self, value: T) {
        self.0.borrow_mut().push(value);
    }

    fn take(&self, rng: &mut Rng) -> Option<T> {
        take_any(&mut self.0.borrow_mut(), rng)
    }

    fn len(&self) -> usize {
        self.0.borrow().len()
    }
}

fn take_any<T>(values: &mut Vec<T>, rng: &mut Rng) -> Option<T> {
    (!values.is_empty()).then(|| values.swap_remove(rng.usize(..values.len())))
}
