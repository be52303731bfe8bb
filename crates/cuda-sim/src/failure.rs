//! Rules that make driver calls fail.

use std::fmt;
use std::str::FromStr;

use crate::config::{flag, read_settings};
use crate::status::Status;

/// The calls whose failure is `OUT_OF_MEMORY` unless a rule names another.
const ALLOCATING: &str = "cuMemAlloc*,cuMemCreate,cuMemMap,cuMemSetAccess,cuMemAddressReserve,cuMemHostAlloc,\
    cuMemHostRegister,cuMemPoolCreate,cuStreamCreate*,cuEventCreate,cuUserObjectCreate,cuGraphInstantiate*";

/// Which calls fail, and how. A call that fails has no effect.
///
/// A *pattern* is a list of call names, without `_v2`, separated by commas. A name that ends in `*`
/// is a prefix.
///
/// The variable `CUDA_SIM_FAIL` holds rules with `;` between them, as in
/// `calls=cuMemAlloc* nth=3; calls=cuEvent* rate=0.01`. `calls` is the pattern. `except`, `nth`,
/// `onwards=1`, `rate` and `error` are the methods of those names, and `error=0` is
/// [`silently`](Self::silently).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Failure {
    pub(crate) calls: String,
    pub(crate) except: String,
    nth: Option<u64>,
    onwards: bool,
    rate: f64,
    error: Option<u32>,
    seen: u64,
}

impl Failure {
    /// Fails the calls that match `pattern`, every time.
    pub fn of(pattern: &str) -> Self {
        let calls = pattern.replace(' ', "");
        Self {
            calls,
            except: String::new(),
            nth: None,
            onwards: false,
            rate: 1.0,
            error: None,
            seen: 0,
        }
    }

    /// Fails every call but those that name an error.
    pub fn any() -> Self {
        Self::of("*")
    }

    /// Spares the calls that match `pattern` too, and does not count them.
    pub fn except(self, pattern: &str) -> Self {
        Self { except: format!("{},{}", self.except, pattern.replace(' ', "")), ..self }
    }

    /// Fails only the `n`th matching call from now. The next is the first.
    pub fn nth(self, n: u64) -> Self {
        Self { nth: Some(n), ..self }
    }

    /// Fails those after the [`nth`](Self::nth) too.
    pub fn onwards(self) -> Self {
        Self { onwards: true, ..self }
    }

    /// Fails each with this probability.
    pub fn rate(self, rate: f64) -> Self {
        Self { rate, ..self }
    }

    /// Returns this `CUresult`. The default is `OUT_OF_MEMORY` from a call that allocates, and
    /// `UNKNOWN` from any other.
    pub fn error(self, code: u32) -> Self {
        Self { error: Some(code), ..self }
    }

    /// Returns success, and still does nothing. With `cuStreamWaitEvent` it takes the waits out of
    /// a program, to show that its test would notice. Not for a call that has results.
    pub fn silently(self) -> Self {
        self.error(Status::SUCCESS.0)
    }

    /// Counts a call, and returns its error if it is to fail.
    pub(crate) fn strikes(&mut self, call: &str, random: &mut fastrand::Rng) -> Option<Status> {
        if !matches(&self.calls, call) || matches(&self.except, call) {
            return None;
        }
        self.seen += 1;
        let due = self.nth.is_none_or(|nth| self.seen == nth || (self.onwards && self.seen > nth));
        (due && random.f64() < self.rate).then(|| match self.error {
            Some(code) => Status(code),
            None if matches(ALLOCATING, call) => Status::OUT_OF_MEMORY,
            None => Status::UNKNOWN,
        })
    }
}

pub(crate) fn matches(pattern: &str, call: &str) -> bool {
    pattern
        .split(',')
        .any(|name| name.strip_suffix('*').map_or(name == call, |prefix| call.starts_with(prefix)))
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "calls={} except={} onwards={} rate={}",
            self.calls,
            self.except,
            u8::from(self.onwards),
            self.rate
        )?;
        self.nth.map_or(Ok(()), |nth| write!(f, " nth={nth}"))?;
        self.error.map_or(Ok(()), |error| write!(f, " error={error}"))
    }
}

impl FromStr for Failure {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rule = Self::any();
        read_settings(text, |key, value| {
            match key {
                "calls" => rule.calls = value.into(),
                "except" => rule.except = value.into(),
                "nth" => rule.nth = Some(value.parse().ok().filter(|&nth| nth > 0)?),
                "onwards" => rule.onwards = flag(value)?,
                "rate" => {
                    rule.rate = value.parse().ok().filter(|rate| (0.0..=1.0).contains(rate))?
                }
                // cudarc holds a result in an enum, so an unlisted value would be undefined behaviour.
                "error" => {
                    rule.error =
                        Some(value.parse().ok().filter(|&code| Status(code).name().is_some())?)
                }
                _ => return None,
            }
            Some(())
        })?;
        Ok(rule)
    }
}
