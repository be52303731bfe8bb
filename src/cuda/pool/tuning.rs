//! The pool's constants, each with the reason for its value.

/// What every block's size and address are multiples of. It is what `cuMemAlloc` gives, so kernels
/// that were written for the driver's memory find the same here.
pub const UNIT: usize = 512;

/// Blocks up to this size have addresses of their own, so that a long-lived scalar never splits the
/// room that a large tensor needs.
pub const SMALL_MAX: usize = 1 << 20;

/// No device maps memory in smaller pieces. Most have a granularity of 2 MiB.
pub const HANDLE_MIN: usize = 64 << 10;

/// Copies run at full speed over handles of this size, and larger ones only strand more memory.
pub const HANDLE_MAX: usize = 32 << 20;

/// A new handle is at most this fraction of the pool. Each gap between live blocks strands about one
/// handle, while each handle costs about 40 µs to make.
pub const HANDLES_PER_POOL: usize = 128;

/// And at most this fraction of the room that is left, so that a full pool strands about 1%.
pub const HANDLES_PER_HEADROOM: usize = 4096;

/// Once memory has been refused, something else holds part of the device, and handles shrink by this.
pub const PRESSED_DIVISOR: usize = 4;

/// The addresses of large blocks, in multiples of the device's memory. Moving memory leaves holes.
pub const ADDRESS_ROOM: usize = 8;

/// How many pieces of one bin a search compares.
pub const BIN_SCAN: usize = 16;

/// How many entries of any list one growth looks at, so that its time does not depend on the pool's size.
/// Real models have far fewer. In a shortage it looks at all.
pub const GROWTH_SCAN: usize = 256;

/// The events that one stream may have pending. Beyond that, the newest is recorded again.
pub const FENCES: usize = 8;

/// Foreign streams are remembered, idle, up to this many. PyTorch has 32 for each priority.
pub const IDLE_LANES: usize = 128;

/// Joint marks that no memory bears are remembered up to this many. Finding them visits each free piece.
pub const IDLE_JOINTS: usize = 16;

/// How many large requests the pool remembers: more than a step of any model makes.
pub const REMEMBERED_REQUESTS: usize = 1 << 16;

/// Idle memory up to this fraction of the peak is not worth moving: the gaps that it leaves make
/// later blocks fit worse.
pub const TOLERATED_WASTE: usize = 32;

/// A loop that still grows takes this fraction of the peak besides, since its blocks do not fall in
/// quite the same places each time round.
pub const LOOP_MARGIN: usize = 256;

/// So many familiar requests in a row are a step that repeats, and not just a layer.
pub const LONG_STREAK: usize = 128;

/// The pauses before a thread tries the device's lock again: a microsecond or two, which is less than
/// launching a kernel takes. Each round doubles it.
pub const BACKOFF_SPINS: usize = 64;

/// After this many rounds the holder is in the driver, or preempted, and the waiter sleeps.
pub const BACKOFF_ROUNDS: u32 = 5;

/// The regions that a pool may have. Each reserves nine times the device's memory in addresses, and eight
/// GPUs of 80 GiB with this many each fill most of a process's 128 TiB.
pub const REGIONS: usize = 16;
