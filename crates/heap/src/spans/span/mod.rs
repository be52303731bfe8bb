//! A span: a run of pages cut into blocks of one class, and the protocol on its descriptor.
//!
//! A bitmap says which blocks are free. Any thread may set bits, and one at a time, the *holder*,
//! clears them. Each word of the bitmap has a *level*: 0 with no bit set, 2 with all, otherwise 1.
//! The state word has the sum of the levels, and a thread that changes a level adds the change
//! afterwards. So most frees write one word, however scattered they are.
//!
//! While there is no holder the sum can only be too low. Above zero it therefore proves that a block
//! is free, and at its highest that all are, and that no thread has a change left to add.

mod descriptor;
mod hold;
mod state;

pub use self::descriptor::{Actions, Span, level};
pub use self::hold::Refusal;
pub use self::state::Levels;
