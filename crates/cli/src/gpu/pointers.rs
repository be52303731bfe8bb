//! Checks of what the frameworks' hooks need of the driver: that its two ways to learn of all the
//! device's work do cover a stream that the pool has never seen, and that memory can be exported.

use std::time::Duration;

use anyhow::{Result, ensure};
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::internal::cuda::{Address, CaptureMode, Captures, StreamRef};
use tensalloc::storage::Allocator;

use super::kernels::{Kernels, cudarc};

const LEN: usize = 8 << 20;

/// Far longer than the pool takes to grow, or to trim if that did not wait.
const DELAY: Duration = Duration::from_millis(50);

/// A pool, and streams of another pool, which are strangers to it.
struct Bench<'a> {
    kernels: &'a Kernels,
    pool: Pool,
    streams: [PoolStream; 3],
}

impl<'a> Bench<'a> {
    fn new(kernels: &'a Kernels) -> Result<Self> {
        let other = Pool::new(0)?;
        let streams = [other.stream()?, other.stream()?, other.stream()?];
        Ok(Self { kernels, pool: Pool::new(0)?, streams })
    }

    fn stream(&self, index: usize) -> StreamRef<'_> {
        // SAFETY: the bench keeps the stream alive.
        unsafe { StreamRef::new(self.kernels.context, self.streams[index].handle()) }
    }

    /// Makes a block on a stream, fills it, waits for that, gives it to `use_it` and frees it.
    fn with_block<T>(
        &self,
        stream: usize,
        byte: u8,
        use_it: impl FnOnce(*mut u8) -> Result<T>,
    ) -> Result<T> {
        let stream = self.stream(stream);
        // SAFETY: the block is new. No check reuses it on its own stream while another has work on it.
        unsafe {
            let block = self.pool.allocate_pointer(LEN, stream.handle(), Captures::Announced)?;
            stream.fill(address(block), LEN, byte)?;
            stream.synchronize()?;
            let outcome = use_it(block);
            self.pool.free_pointer(block)?;
            outcome
        }
    }

    /// Queues a delayed read of `source` on the last stream. The result waits for it, and requires `byte`.
    fn read_late(&self, source: Address, byte: u8) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let (reader, device) = (&self.streams[2], self.pool.device());
        let copy = reader.builder().zeroed(LEN)?;
        self.kernels.spin(cudarc(reader)?, DELAY)?;
        let ends = [source, address(copy.as_ptr())].map(|it| it.as_ptr().expect("not null"));
        // SAFETY: the copy is this stream's, and whether the source stays is what is being checked.
        unsafe { self.stream(2).copy((device, ends[0]), (device, ends[1]), LEN) }?;
        Ok(move || {
            let read = tensalloc::Storage::builder().copy_of(&copy)?;
            ensure!(read.as_slice::<u8>()?.iter().all(|&it| it == byte), "a block was overwritten");
            Ok(())
        })
    }
}

fn address(block: *mut u8) -> Address {
    Address(block.addr() as u64)
}

pub fn unseen_reader(kernels: &Kernels, _: usize) -> Result<String> {
    let bench = Bench::new(kernels)?;
    let verify = bench.with_block(0, 1, |block| bench.read_late(address(block), 1))?;
    bench.with_block(1, 2, |_| Ok(()))?;
    verify()?;
    let before = bench.pool.stats().resident;
    bench.with_block(2, 3, |_| Ok(()))?;
    Ok(match bench.pool.stats().resident == before {
        true => "memory changes streams once the device has caught up, and no sooner".into(),
        false => {
            "memory stays with its stream, since this driver has no event for the device".into()
        }
    })
}

pub fn trim_in_capture(kernels: &Kernels, _: usize) -> Result<String> {
    let bench = Bench::new(kernels)?;
    let verify = bench.with_block(0, 1, |block| bench.read_late(address(block), 1))?;
    bench.stream(1).begin_capture(CaptureMode::Global)?;
    let (released, is_idle) = (bench.pool.trim(), bench.stream(2).is_idle());
    bench.stream(1).end_capture()?;
    ensure!(is_idle? && released >= LEN, "a trim did not wait for the device");
    verify()?;
    Ok("it waits for a stream that the pool has never seen, and the capture is intact".into())
}

#[cfg(unix)]
pub fn export(kernels: &Kernels, _: usize) -> Result<String> {
    use std::os::fd::AsFd;

    use tensalloc::internal::cuda::Imported;

    let bench = Bench::new(kernels)?;
    bench.with_block(0, 4, |block| {
        if let Err(error) = bench.pool.export(block, 0) {
            return Ok(format!(
                "not possible, so PyTorch cannot send tensors to other processes: {error}"
            ));
        }
        let (mut handles, mut offset) = (Vec::new(), 0);
        while let Some((range, descriptor)) = bench.pool.export(block, offset)? {
            handles.push(
                kernels.context.import(descriptor.as_fd(), (range.end - range.start) as usize)?,
            );
            offset = range.end as usize - block.addr();
        }
        let imported = Imported::map(kernels.context, handles)?;
        bench.read_late(imported.start(), 4)?()?;
        Ok("a block's handles are exported, imported and read".into())
    })
}

#[cfg(not(unix))]
pub fn export(_: &Kernels, _: usize) -> Result<String> {
    Ok("not tried, since it needs file descriptors".into())
}
