//! One cuBLAS routine, so that a test can see a library's work in stream order.

use super::contents::Data;
use super::memory::Place;
use super::{Handle, Machine, Mode, Route, Work};
use crate::status::{Result, require};

/// A matrix of `f32`, stored by columns.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    /// Elements from one stored column to the next.
    pub stride: usize,
    pub transposed: bool,
}

impl Matrix {
    fn index(self, row: usize, column: usize) -> usize {
        if self.transposed { column + row * self.stride } else { row + column * self.stride }
    }
}

/// `c = alpha * a * b + beta * c`, where `a` is `m` by `k` and `b` is `k` by `n`.
#[derive(Clone, Copy)]
pub struct Product {
    /// `a`, `b` and `c`.
    pub matrices: [Matrix; 3],
    /// `m`, `n` and `k`.
    pub shape: [usize; 3],
    pub alpha: f32,
    pub beta: f32,
}

impl Machine {
    /// A handle is only the stream that it was last given.
    pub fn create_blas(&mut self) -> Result<Handle> {
        self.current().map(|_| self.blas.insert(Handle::NULL))
    }

    pub fn destroy_blas(&mut self, blas: Handle) -> Result {
        self.blas.remove(blas).map(drop)
    }

    pub fn set_blas_stream(&mut self, blas: Handle, stream: Handle) -> Result {
        self.blas.get_mut(blas).map(|current| *current = stream)
    }

    /// A matrix counts as accessed from its first element to its last, gaps included.
    pub fn multiply(&mut self, blas: Handle, product: Product) -> Result {
        let stream = self.stream(*self.blas.get(blas)?)?;
        let (route, [m, n, k]) = (Route::Direct(self.current()?), product.shape);
        let locate = |matrix: Matrix, rows, columns, mode| {
            let height = if matrix.transposed { columns } else { rows };
            require!(matrix.stride >= height, "the columns at {:#x} overlap", matrix.address);
            let len = (matrix.index(rows - 1, columns - 1) + 1) * size_of::<f32>();
            self.locate(matrix.address, len as u64, mode, route)
        };
        let [a, b, c] = product.matrices;
        let places = [
            locate(a, m, k, Mode::Read)?,
            locate(b, k, n, Mode::Read)?,
            locate(c, m, n, Mode::Write)?,
        ];
        self.enqueue(stream, Work::Multiply(product, Box::new(places)))
    }

    /// What `c` is to hold.
    pub(super) fn evaluate(&self, product: Product, places: &[Place; 3]) -> Data {
        let Product { matrices: [a, b, c], shape: [m, n, k], alpha, beta } = product;
        let [left, right, mut out] = places.each_ref().map(|place| {
            let mut words = vec![[0; 4]; place.len as usize / 4];
            self.load(place).copy_to(words.as_flattened_mut());
            words
        });
        let value = f32::from_ne_bytes;
        for (row, column) in (0..n).flat_map(|column| (0..m).map(move |row| (row, column))) {
            let term = |at| value(left[a.index(row, at)]) * value(right[b.index(at, column)]);
            let cell = &mut out[c.index(row, column)];
            // With a `beta` of 0, `c` may hold anything.
            let old = if beta == 0.0 { 0.0 } else { beta * value(*cell) };
            *cell = (alpha * (0..k).map(term).sum::<f32>() + old).to_ne_bytes();
        }
        Data::of(out.as_flattened())
    }
}
