//! Buffers in cudarc's cuBLAS wrapper, over the simulator's stand-in for the library.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use tensalloc::cuda::{Buffer, Pool};

use crate::support::{Outcome, cudarc_stream, lent, stalled};

#[test]
fn the_operands_of_a_product_may_be_dropped_while_it_is_queued() -> Outcome {
    let _sim = stalled();
    let pool = Pool::new(0)?;
    let (own, second) = (pool.stream()?, pool.stream()?);
    for stream in [lent(&own)?.clone(), lent(&second)?.clone(), cudarc_stream(0)?] {
        let a = Buffer::from_slice(&own, &[1.0, 2.0, 3.0, 4.0f32])?;
        let b = Buffer::from_slice(&own, &[9.0, 5.0, 6.0, 7.0, 8.0f32])?;
        let mut c = Buffer::<f32>::zeroed(&own, 4)?;
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let shape = GemmConfig {
            transa,
            transb,
            m: 2,
            n: 2,
            k: 2,
            alpha: 1.0,
            lda: 2,
            ldb: 2,
            beta: 0.0,
            ldc: 2,
        };
        // SAFETY: each operand has two rows and two columns.
        unsafe { CudaBlas::new(stream)?.gemm(shape, &a, &b.part(1..)?, &mut c) }?;
        drop((a, b));
        let _successors = [Buffer::<f32>::zeroed(&own, 4)?, Buffer::zeroed(&own, 4)?];
        assert_eq!(lent(&own)?.clone_dtoh(&c)?, [23.0, 34.0, 31.0, 46.0]);
    }
    Ok(())
}
