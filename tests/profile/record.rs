mod faults;

use std::alloc::{self, Layout};
use std::hint::black_box;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{env, fs, ptr, thread};

use tensalloc::profile::trace::Reader;
use tensalloc::profile::{self, Action, start_recording, stop_recording};

use crate::process::{forked, rerun};

/// Sizes from here to 99 above are the tests' own, among whatever else the process allocates.
const MARK: usize = 777_700;

fn block(mark: usize) -> Vec<u8> {
    black_box(Vec::with_capacity(MARK + mark))
}

/// Checks a whole trace, and returns its marked events, steps and failures, as in `+1 -1 step`.
fn marks(trace: impl AsRef<Path>) -> String {
    let mark = |sign, bytes: u64| {
        let mark = bytes.checked_sub(MARK as u64).filter(|&mark| mark < 100)?;
        Some(format!("{sign}{mark}"))
    };
    let words = Reader::open(trace).unwrap().filter_map(|event| match event.unwrap().action {
        Action::Alloc(block) => mark('+', block.bytes),
        Action::Free(block) => mark('-', block.bytes),
        Action::Step => Some("step".into()),
        _ => Some("failed".into()),
    });
    words.collect::<Vec<_>>().join(" ")
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// Returns its standard error.
#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{}: {messages}", output.status);
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"));
    messages
}

/// Runs `body` in a process and a folder of its own, and returns its standard error.
#[track_caller]
fn alone(body: impl FnOnce()) -> String {
    let (mut command, _folder) = rerun(body);
    succeed(&mut command)
}

fn set_limit(resource: libc::c_int, bytes: u64) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}

fn churn(pairs: usize) {
    (0..pairs).for_each(|n| drop(black_box(Box::new(n))));
}

/// Starts threads that free each other's blocks until the process ends. Returns their count of
/// calls.
fn start_trading() -> &'static AtomicUsize {
    static SLOT: AtomicPtr<Vec<u8>> = AtomicPtr::new(ptr::null_mut());
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    for size in [24, 24, 300_000, 300_000] {
        thread::spawn(move || {
            loop {
                let other = SLOT.swap(Box::into_raw(Box::new(Vec::with_capacity(size))), AcqRel);
                // SAFETY: the swap took sole ownership of a box.
                drop((!other.is_null()).then(|| unsafe { Box::from_raw(other) }));
                CALLS.fetch_add(4, Relaxed);
            }
        });
    }
    &CALLS
}

fn wait_for(calls: &AtomicUsize, more: usize) {
    let target = calls.load(Relaxed) + more;
    while calls.load(Relaxed) < target {
        thread::yield_now();
    }
}

#[test]
fn calls_between_start_and_stop_are_recorded() {
    let messages = alone(|| {
        assert_eq!(stop_recording().unwrap(), None);
        fs::write("trace", "an older file").unwrap();
        let older = block(1);
        start_recording("trace").unwrap();
        assert_eq!(start_recording("trace").unwrap_err().kind(), ErrorKind::ResourceBusy);
        drop(older);
        let mut grown = block(2);
        profile::step();
        grown.reserve_exact(MARK + 3);
        // SAFETY: the size is not zero.
        let huge = unsafe { alloc::alloc(Layout::from_size_align(1 << 60, 1).unwrap()) };
        assert!(black_box(huge).is_null());
        assert_eq!(stop_recording().unwrap(), Some(fs::canonicalize("trace").unwrap()));
        drop((grown, block(4)));
        assert_eq!(marks("trace"), "+2 step -2 +3 failed");
        let text = fs::read_to_string("trace").unwrap();
        assert!(text.ends_with('\n') && !text.contains('\0'));
    });
    assert_eq!(messages, "");
}

#[test]
fn a_recording_holds_the_programs_calls_and_none_of_its_own() {
    alone(|| {
        // The harness's thread must be done allocating, and waiting for this one.
        let is_exact = |attempt| {
            // Long enough that the standard library would allocate to open it.
            let folder = format!("{attempt:0200}/{attempt:0200}");
            fs::create_dir_all(&folder).unwrap();
            start_recording(folder + "/trace").unwrap();
            profile::step();
            churn(50_000);
            profile::step();
            let events = Reader::open(stop_recording().unwrap().unwrap()).unwrap();
            let actions: Vec<_> = events.map(|event| event.unwrap().action).collect();
            let between = actions.split(|&action| action == Action::Step).nth(1);
            between.unwrap().len() == 100_000
        };
        assert!((0..3).any(is_exact));
    });
}

#[test]
fn threads_lose_no_call() {
    alone(|| {
        start_recording("trace").unwrap();
        thread::scope(|scope| {
            for mark in 0..4 {
                scope.spawn(move || (0..10_000).for_each(|_| drop(block(mark))));
            }
        });
        stop_recording().unwrap();
        let marks = marks("trace");
        for mark in ["0", "1", "2", "3"] {
            let own = marks.split(' ').filter(|word| word.ends_with(mark));
            assert!(own.map(|word| &word[..1]).eq(["+", "-"].repeat(10_000)));
        }
    });
}

#[test]
fn a_failed_realloc_leaves_the_block_live() {
    alone(|| {
        start_recording("trace").unwrap();
        let mut kept = block(1);
        assert!(black_box(&mut kept).try_reserve_exact(1 << 60).is_err());
        drop(kept);
        stop_recording().unwrap();
        assert_eq!(marks("trace"), "+1 -1 failed +1 -1");
    });
}

#[test]
fn a_bad_path_is_an_error_and_harms_nothing() {
    alone(|| {
        fs::create_dir("folder").unwrap();
        for path in ["absent/trace", "folder", "", "nul\0", &"long/".repeat(1000)] {
            let error = start_recording(path).unwrap_err();
            assert!(error.to_string().starts_with(&format!("cannot record to {path}: ")));
        }
        assert_eq!(files(Path::new(".")), [Path::new("./folder")]);
        start_recording("trace").unwrap();
    });
}

#[test]
fn the_variable_records_each_process_and_replaces_nothing() {
    let (mut command, folder) = rerun(|| {
        drop(block(1));
        env::set_current_dir("..").unwrap();
        churn(10_000);
        drop(block(2));
    });
    for _ in 0..2 {
        assert_eq!(succeed(command.env("TENSALLOC_RECORD", "trace")), "");
    }
    assert_eq!(succeed(command.env("TENSALLOC_RECORD", "")), "");
    let message = succeed(command.env("TENSALLOC_RECORD", "absent/trace"));
    assert!(message.starts_with("tensalloc: TENSALLOC_RECORD=absent/trace: "), "{message}");

    let traces = files(folder.path());
    assert_eq!(traces.iter().map(marks).collect::<Vec<_>>(), ["+1 -1 +2 -2"; 2]);
    assert!(traces[0].ends_with("trace") && !fs::read(&traces[0]).unwrap().contains(&0));
}

#[test]
fn addresses_stay_in_order_while_threads_trade_and_recordings_come_and_go() {
    alone(|| {
        let calls = start_trading();
        for length in [200_000].into_iter().chain([1000; 20]) {
            start_recording("trace").unwrap();
            wait_for(calls, length + 100);
            stop_recording().unwrap();
            // The reader refuses an address that is allocated while it is live.
            let events = Reader::open("trace").unwrap().map(Result::unwrap).count();
            assert!(events >= length, "{events} of {length}");
        }
    });
}

#[test]
fn a_forked_child_has_a_trace_of_its_own() {
    // Another library, whose handler allocates in the child before the recorder's has run.
    static IN_USE: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        if IN_USE.load(Relaxed) {
            drop(block(9));
        }
    }
    extern "C" fn load() {
        // SAFETY: the heap may be called in a child.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    #[used]
    #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array.00101"))]
    static LOAD_FIRST: extern "C" fn() = load;

    let messages = alone(|| {
        IN_USE.store(true, Relaxed);
        start_recording("trace").unwrap();
        let mut inherited = Some(block(1));
        start_trading();
        for _ in 0..10 {
            let child = forked(|| {
                drop((inherited.take(), block(2)));
                let grandchild = forked(|| drop(block(3)));
                assert_eq!(marks(format!("trace.{grandchild}")), "+3 -3");
            });
            assert_eq!(marks(format!("trace.{child}")), "+2 -2");
        }
        drop(inherited);
        stop_recording().unwrap();
        assert_eq!(marks("trace"), "+1 -1");
        let child = forked(|| drop(block(4)));
        assert!(!Path::new(&format!("trace.{child}")).exists());
    });
    assert_eq!(messages, "");
}

#[cfg(target_os = "linux")]
#[test]
fn a_child_made_without_fork_handlers_leaves_its_parents_trace_alone() {
    let messages = alone(|| {
        start_recording("trace").unwrap();
        // SAFETY: the child only calls the heap, and ends without its parent's exit handlers.
        unsafe {
            let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as libc::pid_t;
            if child == 0 {
                (0..100).for_each(|_| drop(block(2)));
                libc::_exit(0);
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        drop(block(1));
        assert_eq!(marks("trace"), "+1 -1");
        stop_recording().unwrap();
    });
    assert_eq!(messages, "");
}

#[test]
fn the_trace_is_whole_however_the_process_ends() {
    let (mut command, folder) = rerun(|| {
        set_limit(libc::RLIMIT_CORE as _, 0);
        let ending = env::var("ENDING").unwrap();
        start_recording(&ending).unwrap();
        wait_for(start_trading(), 30_000);
        let _last = block(1);
        match &*ending {
            // SAFETY: the call has no precondition.
            "_exit" => unsafe { libc::_exit(0) },
            // SAFETY: as above.
            "kill" => _ = unsafe { libc::raise(libc::SIGKILL) },
            "exec" => panic!("{}", Command::new("true").exec()),
            "abort" => process::abort(),
            _ => process::exit(0),
        }
    });
    let (killed, aborted) = (Some(libc::SIGKILL), Some(libc::SIGABRT));
    let endings =
        [("exit", None), ("_exit", None), ("exec", None), ("kill", killed), ("abort", aborted)];
    for (ending, signal) in endings {
        let status = command.env("ENDING", ending).output().unwrap().status;
        assert_eq!((status.signal(), status.success()), (signal, signal.is_none()), "{ending}");
        assert_eq!(marks(folder.path().join(ending)), "+1", "{ending}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_trace_does_not_count_as_the_programs_memory() {
    let resident = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let kibibytes = status.split_once("VmRSS:").unwrap().1.split_whitespace().next();
        kibibytes.unwrap().parse::<u64>().unwrap() << 10
    };
    alone(|| {
        start_recording("trace").unwrap();
        let before = resident();
        churn(600_000);
        assert!(fs::metadata("trace").unwrap().len() > 24 << 20);
        let added = resident().saturating_sub(before);
        assert!(added < 3 << 20, "{added} bytes");
    });
}
