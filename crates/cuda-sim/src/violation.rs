//! Broken rules.

use std::fmt;

/// Which sort of rule was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Two accesses to the same physical bytes conflict, and nothing orders them.
    ///
    /// An access is a fill, a copy, a kernel, an allocation or free in a driver's pool, or the CPU's
    /// use of pinned memory.
    Race,
    /// Work names memory that is not there, or that its device may not use.
    BadAccess,
    /// Memory was taken away before the host had proof that its work was complete.
    ///
    /// Unmapping, freeing and unpinning all need that proof. It comes only from a successful query or
    /// wait, a host function, or a user object's destructor.
    PendingWork,
    /// A handle was used after its destruction.
    DeadHandle,
    /// A call broke a stream capture.
    ///
    /// That includes a query or a wait across the capture's boundary.
    Capture,
    /// A graph's memory was taken away, or given to another owner, during its life.
    ///
    /// It is reported at a launch, unless new memory has replaced what was released; or when
    /// `Sim::expect_private` names memory that a live graph uses.
    GraphMemory,
    /// A host function or a user object's destructor called the driver.
    Callback,
    /// No context was current, or the wrong one.
    ///
    /// That includes a context that is not retained, and an event that is recorded in another context
    /// than its own.
    Context,
    /// A forked child called the driver.
    Fork,
    /// The driver refuses these arguments.
    ///
    /// A size or an address is not a whole granule, mapping or block.
    Invalid,
}

/// One broken rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The sort of rule.
    pub kind: Kind,
    /// The call, and what was wrong with it.
    pub message: String,
}

impl Violation {
    /// Reads what `Display` wrote.
    pub(crate) fn parse(line: &str) -> Option<Self> {
        use Kind::*;
        let (name, message) = line.split_once(": ")?;
        let kinds = [
            Race,
            BadAccess,
            PendingWork,
            DeadHandle,
            Capture,
            GraphMemory,
            Callback,
            Context,
            Fork,
            Invalid,
        ];
        let kind = kinds.into_iter().find(|kind| format!("{kind:?}") == name)?;
        Some(Self { kind, message: message.into() })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}
