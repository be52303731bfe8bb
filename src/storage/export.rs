//! The reference that an adapter holds while other code has a storage's address.

use super::{Access, Error, Storage};

/// Pins a storage for code that knows only its address, such as a DLPack consumer.
///
/// While an export lives, the memory is not released, resized, moved or written by safe code. While
/// a writable one lives, safe code cannot read it either.
///
/// ```
/// use tensalloc::{Storage, storage::Error};
///
/// let mut storage = Storage::zeroed(4)?;
/// let export = storage.export_mut()?;
/// // SAFETY: the export is writable, and no other thread has it.
/// unsafe { export.storage().as_ptr().write(7) };
/// assert!(matches!(storage.as_slice::<u8>(), Err(Error::OthersMayWrite)));
///
/// drop(export);
/// assert_eq!(storage.as_slice::<u8>()?, [7, 0, 0, 0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the storage is pinned only while this lives"]
pub struct Export {
    storage: Storage,
    writable: bool,
}

impl Storage {
    /// Pins the storage for code that will only read it.
    pub fn export(&self) -> Export {
        Export { storage: self.clone(), writable: false }
    }

    /// Pins the storage for code that may write it.
    ///
    /// No slice may be in use, so this needs the only reference, unless the bytes are
    /// [`Access::Shared`] already, as they are during another writable export.
    ///
    /// ```compile_fail,E0502
    /// let mut storage = tensalloc::Storage::zeroed(8).unwrap();
    /// let bytes = storage.as_slice::<u8>().unwrap();
    /// let export = storage.export_mut().unwrap();
    /// assert_eq!(bytes[0], 0);
    /// ```
    pub fn export_mut(&mut self) -> Result<Export, Error> {
        self.check_writable()?;
        // First, so that a count that overflows leaves no writer behind.
        let mut export = self.export();
        if !self.header().writers.join() {
            let counts = self.header().counts.load();
            let (others, weak) = (counts.strong() - 2, counts.weak());
            if self.memory().access != Access::Shared && others + weak > 0 {
                return Err(Error::NotUnique { others, weak });
            }
            self.header().writers.enter();
        }
        export.writable = true;
        Ok(export)
    }

    /// [`export_mut`](Self::export_mut) for a storage that has other references.
    ///
    /// # Safety
    ///
    /// No slice of this memory is in use, through any view. Whatever reads it through another
    /// reference happens before this call or after it, not during it.
    pub unsafe fn export_mut_unchecked(&self) -> Result<Export, Error> {
        self.check_writable()?;
        // SAFETY: the caller's contract.
        Ok(unsafe { Export::widest(self.clone()) })
    }
}

impl Export {
    /// An export that is writable if the memory is.
    ///
    /// # Safety
    ///
    /// As for [`Storage::export_mut_unchecked`].
    #[inline]
    pub(super) unsafe fn widest(storage: Storage) -> Self {
        let writable = storage.memory().access.is_writable();
        if writable {
            storage.header().writers.enter();
        }
        Self { storage, writable }
    }

    /// The storage that is pinned, for its address, length, device and stream.
    #[inline]
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Whether the code that gets the address may write through it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }
}

impl Clone for Export {
    fn clone(&self) -> Self {
        let storage = self.storage.clone();
        if self.writable {
            storage.header().writers.enter();
        }
        Self { storage, ..*self }
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        if self.writable {
            self.storage.header().writers.leave();
        }
    }
}
