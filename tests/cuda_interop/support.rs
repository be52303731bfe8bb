use std::process::Command;
use std::sync::Arc;
use std::{env, thread};

use cuda_sim::{Config, Schedule, Sim};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use tensalloc::Storage;
use tensalloc::cuda::{Buffer, KernelArg, PinnedPool, PoolStream};
use tensalloc::storage::{Allocator, Error};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub const MIB: usize = 1 << 20;

/// A simulator on which no work runs until the host waits for it.
pub fn stalled() -> Sim {
    Sim::new(Config { schedule: Schedule::Manual, ..Config::default() })
}

/// A stream that no pool knows of.
pub fn cudarc_stream(ordinal: usize) -> Outcome<Arc<CudaStream>> {
    Ok(CudaContext::new(ordinal)?.new_stream()?)
}

pub fn lent(stream: &PoolStream) -> Result<&Arc<CudaStream>, Error> {
    // SAFETY: these tests capture a pool's stream only through the pool.
    unsafe { stream.cudarc() }
}

pub fn allocator(pool: &PinnedPool) -> Arc<dyn Allocator> {
    // SAFETY: these tests copy a block on its own streams, and leave it alone meanwhile.
    unsafe { pool.allocator() }
}

pub fn download(storage: &Storage) -> Outcome<Vec<u8>> {
    Ok(Storage::builder().copy_of(storage)?.as_slice()?.to_vec())
}

pub struct Kernels {
    fill: CudaFunction,
    copy: CudaFunction,
}

impl Kernels {
    pub fn load() -> Outcome<Self> {
        let module = CudaContext::new(0)?.load_module(Ptx::from_src(cuda_sim::PTX))?;
        Ok(Self { fill: module.load_function("fill")?, copy: module.load_function("copy")? })
    }

    pub fn fill_at(&self, stream: &CudaStream, to: KernelArg, words: usize, value: u32) -> Outcome {
        let mut launch = stream.launch_builder(&self.fill);
        // SAFETY: these are the kernel's parameters.
        unsafe { launch.arg(&to).arg(&words).arg(&value).launch(LaunchConfig::for_num_elems(1)) }?;
        Ok(())
    }

    pub fn fill(&self, stream: &CudaStream, to: &mut Buffer<u32>, value: u32) -> Outcome {
        let words = to.len();
        self.fill_at(stream, to.arg_mut(stream)?, words, value)
    }

    pub fn copy(&self, stream: &CudaStream, to: &mut Buffer<u32>, from: &Buffer<u32>) -> Outcome {
        // SAFETY: these are the kernel's parameters.
        unsafe {
            let words = from.len().min(to.len());
            (stream.launch_builder(&self.copy).arg(&to.arg_mut(stream)?).arg(&from.arg(stream)?))
                .arg(&words)
                .launch(LaunchConfig::for_num_elems(1))?;
        }
        Ok(())
    }
}

/// Runs the calling test's `body` in a process of its own, which `prepare` sets up.
pub fn alone(prepare: impl FnOnce(&mut Command), body: impl FnOnce() -> Outcome) -> Outcome {
    const MARK: &str = "TENSALLOC_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", thread::current().name().expect("a test's thread")]).env(MARK, "1");
    prepare(&mut command);
    let output = command.output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
