
/// Chooses the mutant at run time. `cargo mutate` appends this module to its copy of the heap's crate.
///
/// It runs inside `malloc`, so it allocates nothing, and after loading it calls nothing.
pub mod mutant {
    use core::ffi::CStr;
    use core::sync::atomic::{AtomicPtr, AtomicU8, Ordering::Relaxed};

    /// For each mutant that is the first of its site: zero to run the original code, [`UNSEEN`], or one
    /// more than the rank of the site's mutant to run.
    static CHOICES: [AtomicU8; MUTANTS] = [const { AtomicU8::new(0) }; MUTANTS];
    /// The site has yet to be noted in [`REACHED`].
    const UNSEEN: u8 = u8::MAX;
    /// A mapped file with a byte for each entry of [`CHOICES`].
    static REACHED: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());

    #[inline(always)]
    pub fn at(site: usize) -> u8 {
        match CHOICES[site].load(Relaxed) {
            UNSEEN => note(site),
            choice => choice,
        }
    }

    #[cold]
    fn note(site: usize) -> u8 {
        // SAFETY: the mapping has a byte for each site.
        unsafe { REACHED.load(Relaxed).add(site).write_volatile(1) };
        CHOICES[site].store(0, Relaxed);
        0
    }

    // Earlier than the heap's own constructor, which has mutants too.
    crate::constructor!(@in ".init_array.00101", || {
        // SAFETY: no other thread runs yet, and the variables are `cargo mutate`'s own.
        unsafe {
            let (chosen, file) = (libc::getenv(c"MUTANT".as_ptr()), libc::getenv(c"REACHED".as_ptr()));
            if !chosen.is_null() {
                let (site, choice) = CStr::from_ptr(chosen).to_str().unwrap().split_once(' ').unwrap();
                CHOICES[site.parse::<usize>().unwrap()].store(choice.parse().unwrap(), Relaxed);
            } else if !file.is_null() && let file @ 0.. = libc::open(file, libc::O_RDWR) {
                let map = libc::mmap(core::ptr::null_mut(), MUTANTS, libc::PROT_WRITE, libc::MAP_SHARED, file, 0);
                libc::close(file);
                if map != libc::MAP_FAILED {
                    REACHED.store(map.cast(), Relaxed);
                    CHOICES.iter().for_each(|choice| choice.store(UNSEEN, Relaxed));
                }
            }
        }
    });

    const MUTANTS: usize = {MUTANTS};
}
