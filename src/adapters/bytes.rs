//! Storages as [`Bytes`], and back.

use bytes::{Bytes, BytesMut};

use crate::storage::{Error, Export, Storage};

/// A pin on host bytes that nothing else could write when it was made.
struct Frozen(Export);

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        // Writing them takes the only reference, or unsafe code that vouches for there being no slice.
        self.0.storage().as_slice().expect("checked when the pin was made")
    }
}

/// Shares the storage's bytes, which nothing can write or move while a `Bytes` of them lives.
/// Refused for memory that is not the host's, or that others may write.
///
/// ```
/// let storage = tensalloc::Storage::from_slice(b"payload")?;
/// let bytes = bytes::Bytes::try_from(&storage)?;
/// assert_eq!(bytes.as_ptr(), storage.as_ptr());
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
impl TryFrom<&Storage> for Bytes {
    type Error = Error;

    fn try_from(storage: &Storage) -> Result<Self, Error> {
        storage.as_slice::<u8>()?;
        Ok(Self::from_owner(Frozen(storage.export())))
    }
}

/// A read-only storage, which is only as aligned as the bytes happen to be.
impl TryFrom<Bytes> for Storage {
    type Error = Error;

    fn try_from(bytes: Bytes) -> Result<Self, Error> {
        Self::from_owner::<u8, _>(bytes)
    }
}

/// A writable storage, which is only as aligned as the bytes happen to be.
impl TryFrom<BytesMut> for Storage {
    type Error = Error;

    fn try_from(bytes: BytesMut) -> Result<Self, Error> {
        Self::from_owner_mut::<u8, _>(bytes)
    }
}
