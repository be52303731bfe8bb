//! What a dependant relies on and no other test would miss: auto traits, errors, and the floors.

use std::error::Error;
use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::time::Duration;

use tensalloc::adapters::{dlpack, ndarray};
use tensalloc::profile::{self, trace};
use tensalloc::{
    Device, HugePages, ParseDeviceError, Stats, Storage, Tensalloc, ThreadStats, WeakStorage, plan,
    storage,
};

/// Fails to compile unless each type has the bounds.
macro_rules! each_is {
    ([$($bounds:tt)+]: $($type:ty),+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

each_is!([Debug + Send + Sync + Unpin]:
    Tensalloc, Stats, ThreadStats, HugePages, Device, Storage, WeakStorage, dlpack::Tensor,
    storage::Access, storage::Block, storage::Builder, storage::Deferred<Vec<u8>>,
    storage::DropQueue, storage::Export, storage::Stream, storage::Usage, storage::ViewMut<f32>,
    storage::Appender, storage::Writer<'static, f32>,
    plan::Arena, plan::Buffer, plan::Compaction, plan::Lease<'static>, plan::Plan, plan::Problem,
    plan::Progress, plan::Recording, plan::Replay, plan::ReplayStats, plan::Run,
    profile::Event, profile::Profile, profile::Profiler,
    trace::Reader<&'static [u8]>, trace::Writer<Vec<u8>>
);

each_is!([Copy + Default + Eq]: Stats, ThreadStats, HugePages);

/// The calls that a service steers and watches the heap with.
const _: () = {
    let _: fn(HugePages) = tensalloc::set_huge_pages;
    let _: [fn(bool); 2] = [tensalloc::set_move_pages, tensalloc::set_reclaim];
    let _: fn(Duration) = tensalloc::set_decay_time;
    let _: fn() = tensalloc::reset_peak;
    let _: fn() -> ThreadStats = tensalloc::thread_stats;
};

each_is!([Error + Send + Sync + 'static]:
    ParseDeviceError, storage::Error, storage::OutOfMemory, plan::LeaseError, plan::PlanError,
    profile::AlreadyProfiling, trace::Error, dlpack::Error, ndarray::Error, storage::IntoError,
    tensalloc::host::GuardError
);

#[test]
fn an_error_that_wraps_another_keeps_its_chain() {
    #[derive(Debug)]
    struct Outer(std::fmt::Error);

    impl std::fmt::Display for Outer {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("outer")
        }
    }

    impl Error for Outer {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(&self.0)
        }
    }

    let failure = || storage::Error::Backend(Box::new(Outer(std::fmt::Error)));
    let errors: [&dyn Error; 4] = [
        &failure(),
        &plan::LeaseError::from(failure()),
        &dlpack::Error::from(failure()),
        &ndarray::Error::from(failure()),
    ];
    for error in errors {
        assert_eq!(error.to_string(), "outer");
        assert!(error.source().is_some_and(<dyn Error>::is::<std::fmt::Error>), "{error:?}");
    }
}

/// The crate's modules, lowest first.
const FLOORS: [&[&str]; 8] = [
    &["device", "on_load", "sync"],
    &["os"],
    &["heap"],
    &["global", "interpreter"],
    &["profile"],
    &["storage"],
    &["shared"],
    &["adapters", "cuda", "host", "plan"],
];

/// The module that a name at the crate's root is, or comes from.
fn module_of(name: &str) -> &str {
    match name {
        "Device" | "ParseDeviceError" => "device",
        "Stats" | "Tensalloc" | "set_limit" | "stats" | "trim" => "global",
        "Storage" | "WeakStorage" => "storage",
        module => module,
    }
}

fn floor_of(module: &str) -> usize {
    let floor = FLOORS.iter().position(|floor| floor.contains(&module));
    floor.unwrap_or_else(|| panic!("give `{module}` a floor"))
}

/// The names at the crate's root that `code` uses.
fn roots(code: &str) -> Vec<&str> {
    let mut paths = Vec::new();
    for path in code.split("crate::").skip(1) {
        let Some(list) = path.strip_prefix('{') else {
            paths.push(path);
            continue;
        };
        paths.push(list);
        let mut depth = 1;
        for (at, byte) in list.bytes().enumerate() {
            match (byte, depth) {
                (b'}', 1) => break,
                (b',', 1) => paths.push(&list[at + 1..]),
                _ => depth += i32::from(byte == b'{') - i32::from(byte == b'}'),
            }
        }
    }
    let is_outside_name = |c: char| !c.is_alphanumeric() && c != '_';
    let names = paths.into_iter().filter_map(|it| it.trim_start().split(is_outside_name).next());
    names.filter(|name| !name.is_empty()).collect()
}

fn check_imports(path: &Path, module: &str) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.for_each(|entry| check_imports(&entry.unwrap().path(), module));
    }
    let text = fs::read_to_string(path).unwrap();
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    for used in roots(&code).into_iter().map(module_of) {
        let is_allowed = used == module || floor_of(used) < floor_of(module);
        assert!(is_allowed, "{} imports `{used}`, which is not below it", path.display());
    }
}

#[test]
fn a_module_imports_only_from_the_floors_below() {
    assert_eq!(roots("use crate::{a::{x, y}, B,}; crate::c::z(p, q)"), ["a", "B", "c"]);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        match path.file_stem().unwrap().to_str().unwrap() {
            "lib" => {}
            module => check_imports(&path, module),
        }
    }
}
