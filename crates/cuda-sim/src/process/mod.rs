//! The way into the machine: every call is counted, may be refused or failed, and takes one lock.

pub mod calls;
pub mod life;
mod lock;
pub mod published;
pub mod thread;

pub use lock::Locked;

use crate::status::{Result, Status};
use crate::violation::Kind;
use calls::Call;

/// Runs the body of a driver call on the locked machine.
///
/// With `quick`, it first tries an answer that needs no lock, as a card's cheapest calls do.
macro_rules! call {
    ($name:ident, $body:expr) => {
        $crate::process::call!($name, quick: || None, $body)
    };
    ($name:ident, quick: $quick:expr, $body:expr) => {{
        static CALL: $crate::process::calls::Call = $crate::process::calls::Call::new(stringify!($name));
        $crate::process::enter(&CALL, $quick, $body)
    }};
}
pub(crate) use call;

#[inline]
pub fn enter(
    call: &'static Call,
    quick: impl FnOnce() -> Option<()>,
    body: impl FnOnce(&mut Locked) -> Result,
) -> Status {
    if let Some(status) = life::refusal(call.name) {
        return status;
    }
    call.count();
    if !thread::in_callback() && !published::has_failures() && quick().is_some() {
        return Status::SUCCESS;
    }
    locked(call.name, |machine| {
        if thread::in_callback() {
            const WHY: &str = "a host function or a destructor may not call the driver";
            // A card lets these two through, though `cuda.h` forbids them too.
            if !matches!(call.name, "cuEventQuery" | "cuEventRecord") {
                return Err(Status::NOT_PERMITTED.blame(Kind::Callback, WHY));
            }
            machine.report(Kind::Callback, WHY);
        }
        machine.injected_failure().map_or_else(|| body(machine), |status| Err(status.into()))
    })
}

/// Runs `body`, records its violation, and lets the schedule go on.
pub fn locked(name: &'static str, body: impl FnOnce(&mut Locked) -> Result) -> Status {
    let mut machine = Locked::new(name);
    let status = body(&mut machine).map_or_else(
        |fault| {
            fault
                .violation
                .into_iter()
                .for_each(|violation| machine.report(violation.kind, violation.message));
            fault.status
        },
        |()| Status::SUCCESS,
    );
    published::update(&machine);
    machine.progress();
    machine.leave();
    status
}
