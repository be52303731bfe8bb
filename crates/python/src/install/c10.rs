//! PyTorch's private C++ ABI, as far as its CPU allocator goes, and the checks that it is as expected.

use core::ffi::{CStr, c_int, c_void};
use core::mem::{self, MaybeUninit};
use core::ptr::{self, NonNull};
use core::slice;

/// `c10::DataPtr`.
#[repr(C)]
pub struct DataPtr {
    pub data: *mut c_void,
    pub deleter: *const c_void,
    pub context: *mut c_void,
    device: [i8; 2],
}

impl DataPtr {
    /// The device's type and index.
    const CPU: [i8; 2] = [0, -1];

    pub fn on_cpu(data: *mut c_void, deleter: Deleter) -> Self {
        Self { data, deleter: deleter as *const c_void, context: data, device: Self::CPU }
    }
}

pub type Deleter = unsafe extern "C" fn(*mut c_void);

/// A C++ object, whose first word points into a [`Vtable`].
pub type Allocator = *const usize;

/// A whole vtable, with the two words that come before its functions.
#[derive(Clone, Copy)]
pub struct Vtable(pub &'static [usize]);

impl Vtable {
    /// The offset to the top of the object, and the type's information.
    pub const HEADER: usize = 2;
    /// After the two destructors.
    pub const ALLOCATE: usize = Self::HEADER + 2;
}

/// `c10::ProfiledCPUMemoryReporter`, through which `torch.profiler` sees memory.
pub struct Reporter {
    this: usize,
    allocated: extern "C-unwind" fn(usize, *mut c_void, usize),
    freeing: extern "C-unwind" fn(usize, *mut c_void),
    refused: extern "C-unwind" fn(usize, usize),
}

impl Reporter {
    pub fn allocated(&self, block: *mut c_void, size: usize) {
        (self.allocated)(self.this, block, size);
    }

    pub fn freeing(&self, block: *mut c_void) {
        (self.freeing)(self.this, block);
    }

    pub fn refused(&self, size: usize) {
        (self.refused)(self.this, size);
    }
}

/// `c10::DefaultCPUAllocator`, verified.
pub struct DefaultAllocator {
    pub object: *mut Allocator,
    pub vtable: Vtable,
    /// The place of `raw_deleter` in `vtable`.
    pub raw_deleter: usize,
    pub deleter: Deleter,
    pub reporter: Reporter,
}

impl DefaultAllocator {
    /// Finds it in the loaded `libc10.so`. It reads all that it can before it calls into a vtable.
    pub fn find() -> Result<Self, String> {
        let c10 = Library::loaded(c"libc10.so")?;
        let getter = |name| {
            // SAFETY: each name below is of a function with no parameter, which returns a pointer.
            unsafe { c10.function::<extern "C-unwind" fn() -> *mut Allocator>(name) }.map(|f| f())
        };
        let object = getter(c"_ZN3c1022GetDefaultCPUAllocatorEv")?;
        ensure(
            getter(c"_ZN3c1015GetCPUAllocatorEv")? == object,
            "another CPU allocator is in use",
        )?;

        let vtable = c10.vtable(c"_ZTVN3c1019DefaultCPUAllocatorE")?;
        let raw_deleter = place_raw_deleter(&c10, vtable)?;
        // SAFETY: an object with virtual functions starts with a pointer to them.
        let is_untouched = unsafe { object.read() } == vtable.0[Vtable::HEADER..].as_ptr();
        ensure(is_untouched, "its default CPU allocator has been replaced")?;

        // SAFETY: the mangled names give the parameters, after `this`.
        let reporter = unsafe {
            Reporter {
                this: getter(c"_ZN3c1025profiledCPUMemoryReporterEv")?.expose_provenance(),
                allocated: c10.function(c"_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm")?,
                freeing: c10.function(c"_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv")?,
                refused: c10.function(c"_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm")?,
            }
        };
        // SAFETY: the checks above have placed both functions.
        let deleter =
            unsafe { try_out(object, vtable.0[Vtable::ALLOCATE], vtable.0[raw_deleter]) }?;
        Ok(Self { object, vtable, raw_deleter, deleter, reporter })
    }
}

/// Checks the order of the virtual functions, and says where `raw_deleter` is in `vtable`.
fn place_raw_deleter(c10: &Library, vtable: Vtable) -> Result<usize, String> {
    const UNKNOWN: &str = "c10::Allocator's virtual functions are not the known ones";

    let Ok(between) = c10.symbol(c"_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE") else {
        // PyTorch 2.2 has only the two functions, and exports no table of the base class.
        let place = Vtable::ALLOCATE + 1;
        return ensure(vtable.0.len() == place + 1, UNKNOWN).map(|()| place);
    };
    let place = Vtable::ALLOCATE + 2;
    let base = c10.vtable(c"_ZTVN3c109AllocatorE")?.0;
    let pure = c10.symbol(c"__cxa_pure_virtual")?.addr().get();
    let is_known = place < base.len().min(vtable.0.len())
        && base[Vtable::ALLOCATE] == pure
        && base[place - 1] == between.addr().get()
        && ![pure, vtable.0[place]].contains(&base[place]);
    ensure(is_known, UNKNOWN).map(|()| place)
}

/// Allocates one block, to see that a `DataPtr` is as expected. Returns the function that frees it.
///
/// # Safety
///
/// The addresses are those of `object`'s `allocate` and `raw_deleter`.
unsafe fn try_out(
    object: *mut Allocator,
    allocate: usize,
    raw_deleter: usize,
) -> Result<Deleter, String> {
    /// With room for a `DataPtr` that has grown.
    #[repr(C)]
    struct Roomy(DataPtr, MaybeUninit<[usize; 16]>);

    // SAFETY: the caller's contract. C++ returns a `DataPtr` through memory, as C does a `Roomy`.
    let (block, deleter) = unsafe {
        let allocate: extern "C-unwind" fn(*mut Allocator, usize) -> Roomy =
            mem::transmute(allocate);
        let raw_deleter: extern "C-unwind" fn(*mut Allocator) -> Option<Deleter> =
            mem::transmute(raw_deleter);
        (allocate(object, 1).0, raw_deleter(object))
    };
    let is_plain = !block.data.is_null() && block.data == block.context;
    let deleter = deleter
        .filter(|&deleter| deleter as *const c_void == block.deleter)
        .filter(|_| is_plain && block.device == DataPtr::CPU)
        .ok_or("c10::DataPtr's layout is not the known one")?;
    // SAFETY: the block's own deleter.
    unsafe { deleter(block.data) };
    Ok(deleter)
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// A library whose failures say what is missing.
struct Library(tensalloc_hooks::Library);

fn missing(symbol: &CStr) -> String {
    format!("its library has no symbol {symbol:?}")
}

impl Library {
    fn loaded(name: &CStr) -> Result<Self, String> {
        let library = tensalloc_hooks::Library::loaded(name);
        library.map(Self).ok_or_else(|| format!("{name:?} is not loaded"))
    }

    fn symbol(&self, name: &CStr) -> Result<NonNull<c_void>, String> {
        self.0.address(name).ok_or_else(|| missing(name))
    }

    /// # Safety
    ///
    /// `F` is a pointer to a function of the symbol's type.
    unsafe fn function<F>(&self, name: &CStr) -> Result<F, String> {
        // SAFETY: the caller's contract.
        unsafe { self.0.get(name) }.ok_or_else(|| missing(name))
    }

    fn vtable(&self, name: &CStr) -> Result<Vtable, String> {
        /// Asks `dladdr1` for the symbol's ELF entry.
        const RTLD_DL_SYMENT: c_int = 1;

        let start = self.symbol(name)?.as_ptr();
        let (mut info, mut entry) = (MaybeUninit::uninit(), ptr::null_mut());
        // SAFETY: both results have room. The entry gives the size of the symbol, a table of
        // constant words that lives as long as the library.
        unsafe {
            libc::dladdr1(start, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT);
            let entry = entry.cast::<libc::Elf64_Sym>().as_ref();
            let bytes = entry.ok_or_else(|| format!("{name:?} has no size"))?.st_size as usize;
            Ok(Vtable(slice::from_raw_parts(start.cast(), bytes / size_of::<usize>())))
        }
    }
}
