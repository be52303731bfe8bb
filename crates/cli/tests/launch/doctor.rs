//! `doctor` reports the conditions that it is started under.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::{Install, LIBRARY, stdout};

/// What the report says of `subject`, and its advice on that if it has any.
#[track_caller]
fn about(subject: &str, report: &str) -> (String, Option<String>) {
    let after = |start: &str| {
        report.lines().find_map(|line| Some(line.strip_prefix(start)?.trim().to_owned()))
    };
    (after(subject).expect(report), after(&format!("- {subject}:")))
}

#[test]
fn every_subject_has_a_line() {
    let install = Install::new();
    let report = stdout(install.command(&["doctor"]).env_clear().env("TENSALLOC_LIMIT", "1G"));
    for subject in ["huge pages", "page moving", "memory", "overcommit", "mappings", "GPU"] {
        assert_ne!(about(subject, &report).0, "");
    }
    let library = install.path("bin").join(LIBRARY).display().to_string();
    assert_eq!(about("library", &report), (library, None));
    assert_eq!(about("giving back", &report), ("yes".into(), None));
    assert_eq!(about("variables", &report), ("TENSALLOC_LIMIT=1G".into(), None));
}

#[test]
fn a_missing_library_and_a_limit_come_with_their_remedies() {
    let install = Install::with("bin", None);
    let report = stdout(&mut install.shell(r#"ulimit -v 8388608; ulimit -d 4194304; "$0" doctor"#));
    assert!(about("library", &report).1.unwrap().contains("cargo build"));
    let (state, advice) = about("address space", &report);
    assert_eq!(state, "4.00 GiB by `ulimit -d`");
    assert!(advice.unwrap().contains("`ulimit -d unlimited`"));
    assert!(report.contains("To change:") && !report.contains("Nothing to change"));
}

/// Has the kernel refuse one system call to `command`, as a sandbox may.
fn refusing(call: libc::c_long, command: &mut Command) -> &mut Command {
    let rule = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        rule(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        rule(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        rule(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the child makes two system calls, with a filter that outlives them.
    unsafe {
        command.pre_exec(move || {
            let filter = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize);
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &filter) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        })
    }
}

#[test]
fn a_sandbox_that_refuses_a_call_is_found_out() {
    let install = Install::new();
    for (call, subject, name) in
        [(libc::SYS_mremap, "page moving", "mremap"), (libc::SYS_madvise, "giving back", "madvise")]
    {
        let (state, advice) =
            about(subject, &stdout(refusing(call, &mut install.command(&["doctor"]))));
        assert!(state.starts_with("no:") && advice.unwrap().contains(name), "{state}");
    }
}
