//! System-call filters for the calling thread.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog,
};
use syscalls::Sysno;

use super::process::check;

/// Installs a filter with one answer for `calls` and another for the rest.
pub fn filter(calls: impl Iterator<Item = Sysno>, listed: u32, others: u32) {
    let test = |call: Sysno| [skip_unless(call.id() as u32, 1), answer(listed)];
    let mut code = vec![load(offset_of!(seccomp_data, nr))];
    code.extend(calls.flat_map(test));
    code.push(answer(others));
    install(&mut code);
}

/// Makes `call` fail when its first argument is `command`.
pub fn refuse_command(call: Sysno, command: libc::c_int) {
    install(&mut [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(call.id() as u32, 3),
        load(offset_of!(seccomp_data, args)),
        skip_unless(command as u32, 1),
        answer(refusal(libc::EPERM)),
        answer(libc::SECCOMP_RET_ALLOW),
    ]);
}

/// The answer that makes a call fail with `errno`.
pub fn refusal(errno: libc::c_int) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

fn skip_unless(value: u32, steps: u8) -> sock_filter {
    sock_filter { code: (BPF_JMP | BPF_JEQ | BPF_K) as u16, jt: 0, jf: steps, k: value }
}

fn answer(action: u32) -> sock_filter {
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k: action }
}

/// Installs a filter that is given as BPF instructions.
pub fn install(code: &mut [sock_filter]) {
    let program = sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // SAFETY: the kernel only reads the program.
    unsafe {
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize));
        check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program));
    }
}
