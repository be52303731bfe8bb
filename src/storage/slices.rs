//! Who may touch a storage's bytes, and the typed slices that they get.

use core::ptr::NonNull;

use bytemuck::Pod;

use super::{Access, Error, Storage};
use crate::Device;

impl Storage {
    /// Who may write the bytes now. A writable [`Export`](super::Export) makes them
    /// [`Access::Shared`] while it lasts.
    #[inline]
    pub fn access(&self) -> Access {
        match self.memory().access {
            Access::Exclusive if self.header().writers.any() => Access::Shared,
            access => access,
        }
    }

    /// The bytes as `T`s, if they are on the host and nothing else may write them.
    ///
    /// The slice cannot outlive the storage, nor be held across a change to it:
    ///
    /// ```compile_fail,E0502
    /// let mut storage = tensalloc::Storage::zeroed(8).unwrap();
    /// let bytes = storage.as_slice::<u8>().unwrap();
    /// storage.resize(1 << 20).unwrap();
    /// assert_eq!(bytes[0], 0);
    /// ```
    ///
    /// Every bit pattern must be a valid `T`:
    ///
    /// ```compile_fail,E0277
    /// let storage = tensalloc::Storage::zeroed(8).unwrap();
    /// storage.as_slice::<bool>().unwrap();
    /// ```
    #[inline]
    pub fn as_slice<T: Pod>(&self) -> Result<&[T], Error> {
        self.check_stable()?;
        // SAFETY: nothing writes the bytes now, and starting to needs the only reference.
        unsafe { self.as_slice_unchecked() }
    }

    /// The bytes as mutable `T`s, if they are on the host and writable, and this is the only
    /// reference to them. [`make_mut`](Self::make_mut) copies rather than fail.
    ///
    /// No second reference can be made while the slice lives:
    ///
    /// ```compile_fail,E0502
    /// let mut storage = tensalloc::Storage::zeroed(8).unwrap();
    /// let bytes = storage.as_mut_slice::<u8>().unwrap();
    /// let reader = storage.clone();
    /// bytes[0] = 1;
    /// ```
    #[inline]
    pub fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T], Error> {
        self.check_exclusive()?;
        // SAFETY: nothing else can reach the bytes while `self` is borrowed.
        unsafe { self.as_mut_slice_unchecked() }
    }

    /// [`as_slice`](Self::as_slice) for memory that another process or framework may write.
    ///
    /// # Safety
    ///
    /// Earlier writes to these bytes happen before this call, and none is made while the slice lives.
    ///
    /// ```compile_fail,E0133
    /// let storage = tensalloc::Storage::zeroed(8).unwrap();
    /// storage.as_slice_unchecked::<u8>().unwrap();
    /// ```
    #[inline]
    pub unsafe fn as_slice_unchecked<T: Pod>(&self) -> Result<&[T], Error> {
        // SAFETY: the elements are aligned, initialised and alive; the caller rules out writes.
        Ok(unsafe { self.elements()?.as_ref() })
    }

    /// [`as_mut_slice`](Self::as_mut_slice) for memory that is shared with other storages, processes
    /// or frameworks. Read-only memory is still refused.
    ///
    /// # Safety
    ///
    /// Earlier uses of these bytes happen before this call, and nothing else reads them, writes them
    /// or holds a slice of them while this slice lives.
    #[inline]
    pub unsafe fn as_mut_slice_unchecked<T: Pod>(&mut self) -> Result<&mut [T], Error> {
        self.check_writable()?;
        // SAFETY: the elements are aligned, initialised and alive; the caller rules out other uses.
        Ok(unsafe { self.elements()?.as_mut() })
    }

    #[inline]
    pub(super) fn elements<T>(&self) -> Result<NonNull<[T]>, Error> {
        const { assert!(size_of::<T>() != 0, "bytes cannot be counted in elements of size 0") };
        if self.device() != Device::Host {
            return Err(Error::NotOnHost(self.device()));
        }
        let start = if self.is_empty() { NonNull::dangling() } else { self.start.cast::<T>() };
        if !start.is_aligned() || !self.len.is_multiple_of(size_of::<T>()) {
            return Err(Error::ElementMismatch {
                element: core::any::type_name::<T>(),
                address: self.start.addr().get(),
                len: self.len,
            });
        }
        Ok(NonNull::slice_from_raw_parts(start, self.len / size_of::<T>()))
    }

    /// Succeeds if nothing can write the bytes while `self` is borrowed.
    #[inline]
    pub(super) fn check_stable(&self) -> Result<(), Error> {
        if self.access().others_may_write() { Err(Error::OthersMayWrite) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn check_writable(&self) -> Result<(), Error> {
        if self.memory().access.is_writable() { Ok(()) } else { Err(Error::ReadOnly) }
    }

    /// Takes `&mut self`, or a clone could be made before the answer is used.
    #[inline]
    pub(super) fn check_unique(&mut self) -> Result<(), Error> {
        match self.header().counts.load() {
            counts if counts.is_unique() => Ok(()),
            counts => Err(Error::NotUnique { others: counts.strong() - 1, weak: counts.weak() }),
        }
    }

    /// Succeeds if the bytes may be written, and only through `self`.
    #[inline]
    pub(super) fn check_exclusive(&mut self) -> Result<(), Error> {
        self.check_writable()?;
        self.check_unique()?;
        self.check_stable()
    }
}
