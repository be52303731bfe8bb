//! The program gets the library, and is otherwise as if it had been started directly.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Install, LIBRARY, assert_says, stdout};

#[test]
fn the_library_is_found_in_each_layout_and_reaches_child_processes() {
    for (command, library) in
        [("release", "release"), ("bin", "lib"), ("my env/bin", "my env/lib"), ("é;", "é;")]
    {
        let install = Install::with(command, Some(library));
        let script = "cd /; cat /proc/self/maps; true";
        let maps = stdout(&mut install.command(&["run", "--", "sh", "-c", script]));
        assert!(maps.contains(install.path(library).join(LIBRARY).to_str().unwrap()), "{maps}");
    }
}

#[test]
fn a_library_that_cannot_be_preloaded_stops_the_run() {
    let run = |install: &Install| install.command(&["run", "echo", "ran"]);
    let missing = Install::with("bin", None);
    assert_says(&mut run(&missing), 125, "cargo build --release --package tensalloc-preload");
    fs::write(missing.path("bin").join(LIBRARY), "").unwrap();
    assert_says(&mut run(&missing), 125, "not a whole shared library");
    assert_says(&mut run(&Install::with("a:b", Some("a:b"))), 125, "would split its path");
}

#[test]
fn other_preloads_stay_and_a_nested_run_adds_nothing() {
    let install = Install::new();
    let nested = r#"LD_PRELOAD="libm.so.6 libdl.so.2" "$0" run "$0" run printenv LD_PRELOAD"#;
    let library = install.path("bin").join(LIBRARY);
    let expected = format!("{}:libm.so.6:libdl.so.2\n", library.display());
    assert_eq!(stdout(&mut install.shell(nested)), expected);
}

#[test]
fn arguments_input_and_status_pass_through() {
    let install = Install::new();
    let script = r#"echo in | "$0" run sh -c 'cat; printf "[%s]" "$0" "$@"; exit 7' "$(printf '\377')" \
        --record '' -- 'a b' --help"#;
    let output = install.shell(script).output().unwrap();
    assert_eq!(output.stdout, b"in\n[\xff][--record][][--][a b][--help]");
    assert_eq!(output.status.code(), Some(7));
    let name = stdout(&mut install.command(&["run", "cat", "/proc/self/cmdline"]));
    assert_eq!(name, "cat\0/proc/self/cmdline\0");
}

#[test]
fn signals_reach_the_program_and_its_death_is_the_commands() {
    let install = Install::new();
    let script = "trap 'exit 9' USR1; echo ready; read never";
    for (signal, code, death) in [
        (Signal::USR1, Some(9), None),
        (Signal::TERM, None, Some(libc::SIGTERM)),
        (Signal::KILL, None, Some(libc::SIGKILL)),
    ] {
        let mut command = install.command(&["run", "sh", "-c", script]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        kill_process(Pid::from_child(&child), signal).unwrap();
        let status = child.wait().unwrap();
        assert_eq!((status.code(), status.signal()), (code, death));
    }
}

#[test]
fn the_program_ignores_the_signals_that_the_caller_does() {
    let install = Install::new();
    for setup in ["true", "trap '' PIPE HUP"] {
        let masks = |prefix| {
            let script = format!("{setup}; {prefix} grep -E '^Sig(Ign|Blk)' /proc/self/status");
            stdout(&mut install.shell(&script))
        };
        assert_eq!(masks(r#""$0" run"#), masks(""), "{setup}");
    }
}

#[test]
fn a_program_that_cannot_start_has_a_shells_status() {
    let install = Install::new();
    fs::write(install.path("text"), "").unwrap();
    let run = |name| install.command(&["run", name]);
    assert_says(&mut run("no-such-program"), 127, "cannot run no-such-program: it is not in PATH");
    assert_says(&mut run("./absent"), 127, "cannot run ./absent: No such file");
    assert_says(&mut run("./text"), 126, "cannot run ./text: Permission denied");
    assert_says(run("text").env("PATH", ":/bin"), 126, "Permission denied");
    assert_says(&mut run("./bin"), 126, "is a directory");
    assert_says(&mut install.command(&["run"]), 2, "<COMMAND>");
}

#[test]
fn a_static_program_runs_with_a_warning() {
    let install = Install::new();
    fs::write(install.path("main.c"), "int main(void) { return 3; }").unwrap();
    stdout(Command::new("cc").args(["-static", "main.c"]).current_dir(&install.root));
    let warning = "warning: ./a.out is linked statically, so it will not use tensalloc";
    assert_says(&mut install.command(&["run", "./a.out"]), 3, warning);
}
