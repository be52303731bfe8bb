//! Tests that need a process to themselves.

use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::{env, thread};

use tempfile::TempDir;

const IS_CHILD: &str = "PROFILE_TEST_IS_CHILD";

/// A command that runs the calling test again, and the empty folder that it runs in. In that
/// process, this runs `body` and exits.
pub fn rerun(body: impl FnOnce()) -> (Command, TempDir) {
    if env::var_os(IS_CHILD).is_some() {
        body();
        process::exit(0);
    }
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(IS_CHILD, "1").current_dir(&folder);
    (command, folder)
}

/// Runs `body` in a forked child, which must succeed within a minute, and returns its id.
pub fn forked(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `body`, and leaves without running its parent's exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        child
    }
}
