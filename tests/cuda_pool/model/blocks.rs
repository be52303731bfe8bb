//! Making, writing and freeing blocks, as an allocator's and by pointer.

use std::alloc::Layout;
use std::{ptr, thread};

use tensalloc::internal::cuda::Address;
use tensalloc::storage::{Allocator, Block, Error, Stream};

use super::streams::Kind;
use super::{CAPACITY, MIB, World};

const MOST: usize = 40;

pub struct Held {
    /// `None` for a block that is known by pointer.
    block: Option<Block>,
    home: Stream,
    home_line: usize,
    address: u64,
    len: usize,
    padding: usize,
    pub serial: usize,
    /// The lines whose handles the pool was given.
    pub handles: Vec<usize>,
    /// The line that wrote it last.
    last: usize,
    /// The line on which a graph has written it since, with which only that line is ordered.
    pub launched_on: Option<usize>,
    pub byte: Option<u8>,
}

impl Held {
    pub fn taken(&self) -> usize {
        self.len.next_multiple_of(512) + self.padding
    }
}

/// Few sizes, so that caches hit, on both sides of each threshold.
fn size(argument: usize) -> usize {
    const SIZES: [usize; 8] =
        [1, 4000, 700_000, MIB, MIB + 1, 3 * MIB, 10 * MIB + 512, 33 * MIB + 77];
    SIZES[argument % 8] + [0, 0, 512, MIB][argument / 8 % 4]
}

fn pointer(address: u64) -> *mut u8 {
    ptr::without_provenance_mut(address as usize)
}

impl World<'_> {
    pub fn allocate(&mut self, slot: usize, argument: usize, by_pointer: bool) {
        if self.blocks.len() == MOST {
            return;
        }
        let (line, len) = (&self.lines[slot], size(argument));
        let by_pointer = by_pointer && line.goes_by_handle();
        let align = if argument >= 224 && !by_pointer { 1 << (argument % 23) } else { 1 };
        let (home, stream, before) = (line.stream(), line.driver(), self.pool.stats().resident);
        let made = self.call(|pool| {
            if by_pointer {
                // SAFETY: `replace` frees the block before it destroys the stream.
                return Ok((None, unsafe { pool.allocate_raw(len, stream.handle()) }?.addr()));
            }
            let block = pool.allocate(Layout::from_size_align(len, align).unwrap(), &home)?;
            let address = block.start().addr().get();
            Ok((Some(block), address))
        });
        let reserved = self.pool.stats().resident;
        assert!(reserved <= before || self.limit.is_none_or(|limit| reserved <= limit));
        let (block, address) = match made {
            Ok(Some((block, address))) => (block, address as u64),
            Ok(None) => return,
            Err(error) => return self.assert_is_short(&error, len + align),
        };
        assert_eq!(address % align.max(512) as u64, 0);
        self.assert_is_unused(address, len);
        let home_line = line.serial;
        let handles = Vec::from_iter((by_pointer || home.as_raw().is_some()).then_some(home_line));
        let (serial, padding) = (self.next_serial(), align.saturating_sub(512));
        self.blocks.push(Held {
            block,
            home,
            home_line,
            address,
            len,
            padding,
            serial,
            handles,
            last: home_line,
            launched_on: None,
            byte: None,
        });
        self.fill(self.blocks.len() - 1, slot);
    }

    fn assert_is_unused(&self, address: u64, len: usize) {
        let apart =
            |it: &Held| it.address + it.len as u64 <= address || address + len as u64 <= it.address;
        assert!(self.blocks.iter().all(apart));
        self.sim.expect_private(address, len);
    }

    /// Memory runs out only when the blocks, and a handle on either side of each, fill the device.
    fn assert_is_short(&self, error: &Error, len: usize) {
        assert!(matches!(error, Error::OutOfMemory(_)), "{error}");
        let needed = self.blocks.iter().map(|it| it.taken() + 4 * MIB).sum::<usize>() + len;
        let stats = self.sim.stats();
        let may_strand =
            !self.has_range || stats.injected > 0 || self.sim.calls("cuStreamBegin*") > 0;
        assert!(may_strand || needed + 2 * MIB > self.limit.unwrap_or(CAPACITY), "{error}");
    }

    fn fill(&mut self, index: usize, slot: usize) {
        let byte = self.next_serial() as u8;
        let (held, line) = (&mut self.blocks[index], &mut self.lines[slot]);
        // SAFETY: the simulator checks the access.
        unsafe { line.driver().fill(Address(held.address), held.len, byte) }.unwrap();
        match &mut line.captured {
            Some(captured) => captured.push(held.serial),
            None => (held.byte, held.last) = (Some(byte), line.serial),
        }
    }

    pub fn write(&mut self, index: usize, slot: usize) {
        let Some(index) = index.checked_rem(self.blocks.len()) else { return };
        let (held, line) = (&mut self.blocks[index], &self.lines[slot]);
        if held.launched_on.is_some_and(|only| only != line.serial) {
            return;
        }
        if held.block.is_none() || !matches!(line.kind, Kind::Counted(_)) {
            held.handles.push(line.serial);
        }
        if self.announce(index, slot) {
            self.fill(index, slot);
        }
    }

    /// Tells the pool of a use, and says whether it may go ahead.
    fn announce(&self, index: usize, slot: usize) -> bool {
        let (held, line) = (&self.blocks[index], &self.lines[slot]);
        let (stream, driver, address) = (line.stream(), line.driver(), held.address);
        if let Some(block) = &held.block {
            // SAFETY: the pool made the block.
            return match self.call(|pool| unsafe { pool.record_use(block, &stream) }) {
                Ok(done) => done.is_some(),
                Err(Error::Unsupported(_)) if self.is_capturing() => false,
                Err(error) => panic!("{error}"),
            };
        }
        let last = self.lines.iter().find(|it| it.serial == held.last).unwrap();
        if !line.goes_by_handle() {
            return false;
        }
        if line.captured.is_none() {
            if last.serial != line.serial {
                if last.captured.is_some() {
                    return false;
                }
                driver.wait_for(last.driver()).unwrap();
            }
            if line.serial == held.home_line {
                return true;
            }
        }
        // SAFETY: `replace` frees the block before it destroys the stream.
        let told =
            self.call(|pool| unsafe { pool.record_stream(pointer(address), driver.handle()) });
        told.unwrap().is_some()
    }

    pub fn resize(&mut self, index: usize, argument: usize) {
        let Some(index) = index.checked_rem(self.blocks.len()) else { return };
        let held = &self.blocks[index];
        let slot = self.lines.iter().position(|line| line.serial == held.home_line);
        let is_plain = held.block.is_some() && held.launched_on.is_none() && !self.is_capturing();
        if !is_plain || !slot.is_some_and(|slot| self.announce(index, slot)) {
            return;
        }
        let (mut held, len) = (self.blocks.remove(index), size(argument));
        let (block, home) = (held.block.as_mut().unwrap(), &held.home);
        // SAFETY: the pool made the block on this stream, which now follows its other uses.
        let resized = self.call(|pool| unsafe { pool.resize(block, len, home) });
        let address = Address::of(block.start()).0;
        if address != held.address {
            self.assert_is_unused(address, len);
            held.serial = self.next_serial();
        }
        held.byte = held.byte.filter(|_| block.size() <= held.len);
        (held.address, held.len) = (address, block.size());
        self.blocks.push(held);
        if let Err(error) = resized {
            self.assert_is_short(&error, len + 4 * MIB);
        }
    }

    pub fn free(&mut self, index: usize) {
        let Some(index) = index.checked_rem(self.blocks.len()) else { return };
        let Held { block, home, address, .. } = self.blocks.swap_remove(index);
        // SAFETY: the pool made the block on `home`, and the model has forgotten it.
        self.call(|pool| unsafe {
            match block {
                Some(block) => pool.deallocate(block, &home),
                None => pool.free_raw(pointer(address)).unwrap(),
            }
            Ok(())
        })
        .unwrap();
    }

    /// Two threads make, write and free blocks at once, perhaps on one stream.
    pub fn race(&self, slot: usize, argument: usize) {
        let lines = [slot, argument % self.lines.len()].map(|slot| &self.lines[slot]);
        let streams = lines.iter().filter(|line| line.captured.is_none()).map(|line| line.stream());
        let pool = &self.pool;
        let churn = |stream: Stream| {
            for round in 0..6 {
                let layout = Layout::from_size_align(size(argument / 8 + round / 2), 1).unwrap();
                match pool.allocate_zeroed(layout, &stream) {
                    // SAFETY: the block is new.
                    Ok(block) => unsafe { pool.deallocate(block, &stream) },
                    Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
                }
            }
        };
        thread::scope(|scope| streams.for_each(|stream| _ = scope.spawn(move || churn(stream))));
    }

    pub fn check_contents(&self) {
        self.sim.complete();
        for held in &self.blocks {
            let Some(byte) = held.byte else { continue };
            for offset in (0..held.len).step_by(MIB).chain([held.len - 1]) {
                assert_eq!(self.sim.peek(held.address + offset as u64, 1), [byte]);
            }
        }
    }
}
