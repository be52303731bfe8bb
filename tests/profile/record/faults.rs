//! Whatever happens to the file ends the recording, and never the program.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use tensalloc::profile::trace::Reader;
use tensalloc::profile::{start_recording, stop_recording};

use super::{alone, block, churn, marks, set_limit, start_trading, succeed, wait_for};
use crate::process::rerun;

const TRUNCATED: &str = "tensalloc: the heap recording ends early: the file was truncated";

fn length(path: &str) -> u64 {
    fs::metadata(path).unwrap().len()
}

fn resize(path: &str, length: u64) {
    File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

#[track_caller]
fn assert_each_starts(messages: &str, expected: &str, count: usize) {
    assert!(messages.lines().all(|line| line.starts_with(expected)), "{messages}");
    assert_eq!(messages.lines().count(), count, "{messages}");
}

/// Truncates nine recordings, at different lengths and with different amounts still to come.
fn truncate_in_every_way() {
    for left in [0, 100, 50_000] {
        for pairs in [0, 10, 20_000] {
            start_recording("trace").unwrap();
            churn(5_000);
            resize("trace", left);
            churn(pairs);
            assert_eq!(stop_recording().unwrap_err().kind(), ErrorKind::UnexpectedEof);
            assert_eq!(length("trace"), left);
        }
    }
    start_recording("trace").unwrap();
    drop(block(1));
    churn(5_000);
    stop_recording().unwrap();
    assert_eq!(marks("trace"), "+1 -1");
}

#[test]
fn a_truncated_file_ends_the_recording_and_stays_as_it_was_left() {
    assert_each_starts(&alone(truncate_in_every_way), TRUNCATED, 9);
}

#[test]
fn a_file_may_be_truncated_at_any_instant_while_threads_write_and_grow_it() {
    let messages = alone(|| {
        let calls = start_trading();
        for round in 0..100 {
            start_recording("trace").unwrap();
            wait_for(calls, round * 37);
            resize("trace", 0);
            wait_for(calls, round % 3 * 100);
            assert_eq!(stop_recording().unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
    });
    assert_each_starts(&messages, TRUNCATED, 100);
}

#[test]
fn a_file_that_is_emptied_and_made_long_again_is_no_recording() {
    let messages = alone(|| {
        start_recording("trace").unwrap();
        churn(100);
        [0, 1 << 20].into_iter().for_each(|length| resize("trace", length));
        assert_eq!(stop_recording().unwrap_err().kind(), ErrorKind::UnexpectedEof);
        assert_eq!(length("trace"), 1 << 20);
    });
    assert_each_starts(&messages, TRUNCATED, 1);
}

#[test]
fn a_program_that_the_variable_records_outlives_its_trace() {
    let (mut command, _folder) = rerun(|| {
        File::create("trace").unwrap();
        churn(20_000);
        assert_eq!(length("trace"), 0);
    });
    assert_each_starts(&succeed(command.env("TENSALLOC_RECORD", "trace")), TRUNCATED, 1);
}

#[cfg(target_os = "linux")]
#[test]
fn a_sandbox_that_refuses_the_kernels_copy_changes_nothing() {
    let messages = alone(|| {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_process_vm_readv as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the calls only read the program, and restrict only this thread.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
        }
        truncate_in_every_way();
    });
    assert_each_starts(&messages, TRUNCATED, 9);
}

#[test]
fn running_out_of_room_is_one_message_and_an_error() {
    let messages = alone(|| {
        set_limit(libc::RLIMIT_FSIZE as _, 100_001);
        start_recording("trace").unwrap();
        let _first = block(1);
        File::open("absent").unwrap_err();
        churn(10_000);
        assert_eq!(io::Error::last_os_error().kind(), ErrorKind::NotFound, "errno changed");
        assert_eq!(stop_recording().unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert_eq!(marks("trace"), "+1");
        start_recording("next").unwrap();
        wait_for(start_trading(), 50_000);
        stop_recording().unwrap_err();
        assert!(Reader::open("next").unwrap().map(Result::unwrap).count() > 1000);
        set_limit(libc::RLIMIT_FSIZE as _, 0);
        assert_eq!(start_recording("last").unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert!(!Path::new("last").exists());
    });
    assert_each_starts(&messages, "tensalloc: the heap recording ends early: file too large", 2);
}

#[test]
fn the_programs_own_files_are_never_written() {
    let messages = alone(|| {
        start_recording("trace").unwrap();
        // SAFETY: nothing else in this process has a file open. Daemons do this.
        (3..64).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
        let own = File::create("own").unwrap();
        churn(10_000);
        drop(block(1));
        fs::rename("trace", "moved").unwrap();
        fs::rename("own", "trace").unwrap();
        churn(20_000);
        assert_eq!(stop_recording().unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!((own.metadata().unwrap().len(), &*marks("moved")), (0, "+1 -1"));
    });
    assert_eq!(messages.lines().count(), 1, "{messages}");
}
