//! As much of cuBLAS as `CudaBlas::gemm` on `f32` needs. Scalars are on the host.

use super::{Out, given};
use crate::model::{Handle, Matrix, Product};
use crate::process::call;
use crate::status::{Status, require};

/// The nearest `cublasStatus_t`.
fn translate(status: Status) -> u32 {
    match status {
        Status::SUCCESS => 0,
        Status::OUT_OF_MEMORY => 3,
        Status::INVALID_VALUE => 7,
        _ => 13,
    }
}

/// Makes `libcublas.so` a name of this library, if it was loaded from a directory with such a link.
///
/// The loader searches that directory only for a request from here, and then remembers the name.
#[unsafe(no_mangle)]
extern "C" fn cudasim_stand_in_for_cublas() -> bool {
    // SAFETY: the strings end in NUL, and neither library is closed.
    let [cublas, cuda] = [c"libcublas.so", c"libcuda.so"]
        .map(|name| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) });
    cublas == cuda
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(blas: Out<Handle>) -> u32 {
    translate(call!(cublasCreate, |machine| blas.set(machine.create_blas()?)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(blas: Handle) -> u32 {
    translate(call!(cublasDestroy, |machine| machine.destroy_blas(blas)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(blas: Handle, stream: Handle) -> u32 {
    translate(call!(cublasSetStream, |machine| machine.set_blas_stream(blas, stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSgemm_v2(
    blas: Handle,
    a_operation: u32,
    b_operation: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: Option<&f32>,
    a: u64,
    a_stride: i32,
    b: u64,
    b_stride: i32,
    beta: Option<&f32>,
    c: u64,
    c_stride: i32,
) -> u32 {
    translate(call!(cublasSgemm, |machine| {
        let sizes = [m, n, k, a_stride, b_stride, c_stride];
        require!(sizes.iter().all(|&size| size > 0), "only positive sizes are simulated");
        let matrices = [(a, a_stride, a_operation), (b, b_stride, b_operation), (c, c_stride, 0)];
        let matrices = matrices.map(|(address, stride, operation)| Matrix {
            address,
            stride: stride as usize,
            transposed: operation != 0,
        });
        let (shape, alpha, beta) = ([m, n, k].map(|it| it as usize), *given(alpha)?, *given(beta)?);
        machine.multiply(blas, Product { matrices, shape, alpha, beta })
    }))
}
