//! cudarc's safe interface, with the four kernels and cuBLAS.

use cudarc::cublas::sys::cublasOperation_t;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, DevicePtr, DriverError, LaunchConfig, PushKernelArg};

use crate::*;

#[test]
fn kernels_fill_copy_and_check() -> Result<(), DriverError> {
    let sim = Sim::new(Config::default());
    let context = CudaContext::new(0)?;
    let (a, b) = (context.new_stream()?, context.new_stream()?);
    let module = context.load_module(cuda_sim::PTX.into())?;
    let [fill, copy, check, spin] =
        ["fill", "copy", "check", "spin"].map(|name| module.load_function(name).unwrap());
    let (mut first, mut second) = (a.alloc_zeros::<u32>(8)?, a.clone_htod(&[1u32; 8])?);
    let (mut errors, grid) = (b.alloc_zeros::<u32>(1)?, LaunchConfig::for_num_elems(8));
    // SAFETY: the arguments are as `PTX` declares them, and within the buffers.
    unsafe {
        a.launch_builder(&spin).arg(&1000u64).launch(grid)?;
        a.launch_builder(&fill).arg(&mut first).arg(&5u64).arg(&7u32).launch(grid)?;
        b.launch_builder(&copy).arg(&mut second).arg(&first).arg(&6u64).launch(grid)?;
        b.launch_builder(&check)
            .arg(&second)
            .arg(&8u64)
            .arg(&7u32)
            .arg(&mut errors)
            .launch(grid)?;
    }
    assert_eq!(a.clone_dtoh(&second)?, [7, 7, 7, 7, 7, 0, 1, 1]);
    assert_eq!(a.clone_dtoh(&errors)?, [3]);
    sim.assert_clean();

    // SAFETY: the memory is simulated.
    let overrun =
        unsafe { a.launch_builder(&fill).arg(&mut first).arg(&9u64).arg(&0u32).launch(grid) };
    assert_eq!(overrun.unwrap_err().0, CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_eq!(kinds(&sim), [Kind::BadAccess]);
    Ok(())
}

#[test]
fn an_unknown_kernel_is_refused() -> Result<(), DriverError> {
    let _sim = Sim::new(Config::default());
    let module = CudaContext::new(0)?.load_module(cuda_sim::PTX.replace("spin", "gemm").into())?;
    assert_eq!(module.load_function("gemm").unwrap_err().0, CUDA_ERROR_NOT_SUPPORTED);
    Ok(())
}

#[test]
fn cublas_multiplies_in_stream_order() {
    caught(Kind::Race, |Run { sim, a: other, careful, .. }| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let blas = CudaBlas::new(stream.clone()).unwrap();
        let upload = |values: &[f32]| stream.clone_htod(values).unwrap();
        // By columns: `left` is 3 by 2 and transposed, and `out` has a gap after its first column.
        let (left, right) = (upload(&[1., 2., 3., 4., 5., 6.]), upload(&[1., 0., 1., 0., 1., 0.]));
        let mut out = upload(&[1., 2., 99., 3., 4.]);
        let (transa, transb) = (cublasOperation_t::CUBLAS_OP_T, cublasOperation_t::CUBLAS_OP_N);
        let (m, n, k, alpha, beta) = (2, 2, 3, 10., 1.);
        let product = GemmConfig { transa, transb, m, n, k, alpha, beta, lda: 3, ldb: 3, ldc: 3 };
        stream.synchronize().unwrap();
        // SAFETY: the buffers have these shapes.
        unsafe { blas.gemm(product, &left, &right, &mut out) }.unwrap();

        if careful {
            order(stream.cu_stream(), other);
        }
        ok!(cuMemcpyDtoDAsync_v2(block(4), out.device_ptr(&stream).0, 4, other));
        order(other, stream.cu_stream());
        assert_eq!(stream.clone_dtoh(&out).unwrap(), [41., 102., 99., 23., 54.]);
        assert_eq!(sim.calls("cublasSgemm"), 1);
    });
}
