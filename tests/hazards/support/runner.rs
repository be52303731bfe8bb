//! Runs each scenario in a process of its own, and reports as libtest does.

use std::ffi::CStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Condvar, Mutex, mpsc};
use std::time::Duration;
use std::{env, io, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use tensalloc::internal::heap::IS_POSIX_ONLY;

use super::{GIB, MIB, kernel, process};

/// Tells a process which scenario it is to run.
const SCENARIO: &CStr = c"HAZARD";
/// Names the program that starts each process, where the kernel cannot.
const EMULATOR: &CStr = c"HAZARDS_EMULATOR";
/// What the scenarios that run at one time may hold together.
const MEMORY_BUDGET: usize = 4 * GIB + 512 * MIB;
/// Many scenarios mostly sleep, so more of them run at once than a small machine has cores.
const PARALLEL_SCENARIOS: usize = 5;
/// A scenario that takes this long has hung, however loaded the machine is.
const HANG: Duration = Duration::from_secs(300);

/// A test, and the process that it needs.
#[derive(Clone, Copy)]
pub struct Scenario {
    path: &'static str,
    body: fn(),
    memory: usize,
    portable: bool,
    linux_only: bool,
    variable: Option<(&'static str, &'static str)>,
    warns: bool,
    address_space: Option<usize>,
}

/// A scenario named after its function, or given as `name = closure`.
macro_rules! scenario {
    ($name:ident) => {
        scenario!($name = $name)
    };
    ($name:ident = $body:expr) => {
        Scenario::new(concat!(module_path!(), "::", stringify!($name)), $body)
    };
}
pub(crate) use scenario;

impl Scenario {
    pub const fn new(path: &'static str, body: fn()) -> Self {
        Self {
            path,
            body,
            memory: 384 * MIB,
            portable: false,
            linux_only: false,
            variable: None,
            warns: false,
            address_space: None,
        }
    }

    /// It holds up to this much memory.
    pub const fn holds(self, memory: usize) -> Self {
        Self { memory, ..self }
    }

    /// It also runs under an emulator.
    pub const fn portable(self) -> Self {
        Self { portable: true, ..self }
    }

    /// It tests what only the Linux back end does, and is left out with the POSIX one.
    pub const fn linux_only(self) -> Self {
        Self { linux_only: true, ..self }
    }

    /// It starts with this environment variable.
    pub const fn with(self, name: &'static str, value: &'static str) -> Self {
        Self { variable: Some((name, value)), ..self }
    }

    /// It starts with this environment variable, which the heap must name on stderr, once.
    pub const fn with_bad(self, name: &'static str, value: &'static str) -> Self {
        Self { warns: true, ..self.with(name, value) }
    }

    /// It starts under `ulimit -v`.
    pub const fn address_space(self, bytes: usize) -> Self {
        Self { address_space: Some(bytes), ..self }
    }

    fn name(&self) -> &'static str {
        self.path.trim_start_matches("hazards::scenarios::")
    }

    fn command(&self) -> io::Result<Command> {
        let binary = env::current_exe()?;
        let mut command =
            Command::new(variable(EMULATOR).map_or(binary.as_os_str(), AsRef::as_ref));
        if emulated() {
            command.arg(binary);
        }
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"TENSALLOC_") {
                command.env_remove(name);
            }
        }
        command.env(&*SCENARIO.to_string_lossy(), self.name()).envs(self.variable);
        // A backtrace allocates, in a process whose heap may be full or broken.
        command.env("RUST_BACKTRACE", "0").stderr(Stdio::piped());
        if let Some(bytes) = self.address_space {
            let limit = move || process::set_limit(process::Limit::AddressSpace, bytes);
            // SAFETY: the closure makes two system calls and nothing else.
            unsafe { command.pre_exec(limit) };
        }
        Ok(command)
    }

    fn run_in_child(&self) -> Result<(), Failed> {
        let _share = Share::wait_for(self.memory);
        let mut child = self.command()?.spawn()?;
        let pipe = child.stderr.take().expect("stderr is piped");
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(io::read_to_string(pipe)));
        let Ok(stderr) = receiver.recv_timeout(HANG) else {
            child.kill()?;
            child.wait()?;
            return Err(format!("still running after {HANG:?}").into());
        };
        let (status, stderr) = (child.wait()?, stderr?);
        if !status.success() {
            return Err(format!("{status}\n{}", stderr.trim()).into());
        }
        let name = self.variable.map_or("TENSALLOC_", |(name, _)| name);
        let warnings = stderr.lines().filter(|line| line.contains(name)).count();
        if warnings != usize::from(self.warns) {
            return Err(format!("{warnings} lines of stderr name {name}\n{stderr}").into());
        }
        Ok(())
    }
}

/// A part of [`MEMORY_BUDGET`].
struct Share(usize);

static UNSHARED: Mutex<usize> = Mutex::new(MEMORY_BUDGET);
static SHARE_RETURNED: Condvar = Condvar::new();

impl Share {
    fn wait_for(bytes: usize) -> Self {
        let left = UNSHARED.lock().unwrap();
        *SHARE_RETURNED.wait_while(left, |left| *left < bytes).unwrap() -= bytes;
        Self(bytes)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        *UNSHARED.lock().unwrap() += self.0;
        SHARE_RETURNED.notify_all();
    }
}

/// Reads an environment variable without allocating.
pub fn variable(name: &CStr) -> Option<&'static str> {
    // SAFETY: nothing in this program changes its own environment, so the string lives on.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_str().expect("a UTF-8 value"))
    }
}

/// Whether this process runs under an emulator.
pub fn emulated() -> bool {
    variable(EMULATOR).is_some()
}

/// Runs the scenario that this process was started for, or else starts a process for each.
pub fn run(groups: &'static [&'static [Scenario]]) {
    let mut scenarios = groups.iter().copied().flatten();
    if let Some(name) = variable(SCENARIO) {
        let scenario = scenarios.find(|scenario| scenario.name() == name);
        process::end_on_panic_or_with_parent();
        kernel::stand_between();
        return (scenario.unwrap_or_else(|| panic!("no scenario is named {name}")).body)();
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(PARALLEL_SCENARIOS);
    let trials = scenarios
        .filter(|scenario| scenario.portable || !emulated())
        .filter(|scenario| !(scenario.linux_only && IS_POSIX_ONLY))
        .map(|scenario| Trial::test(scenario.name(), || scenario.run_in_child()));
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
