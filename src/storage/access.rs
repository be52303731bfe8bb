//! Who may write a storage's bytes.

/// Who may write a storage's bytes.
///
/// | | Through the storage | Others | Safe slices |
/// |---|---|---|---|
/// | `Exclusive` | read, write | nothing | yes |
/// | `ReadOnly` | read | read | immutable |
/// | `Shared` | read, write | read, write | no |
/// | `SharedReadOnly` | read | read, write | no |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// The bytes are read and written only through the storage.
    Exclusive,
    /// Nothing writes the bytes.
    ReadOnly,
    /// Another process or framework may write the bytes, and so may the storage's holder.
    Shared,
    /// Another process or framework may write the bytes, but the storage's holder may not.
    SharedReadOnly,
}

impl Access {
    /// Whether the storage's holder may write.
    #[inline]
    pub fn is_writable(self) -> bool {
        matches!(self, Self::Exclusive | Self::Shared)
    }

    /// Whether the bytes can change under the storage's holder.
    #[inline]
    pub fn others_may_write(self) -> bool {
        matches!(self, Self::Shared | Self::SharedReadOnly)
    }
}
