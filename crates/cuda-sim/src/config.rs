//! What machine to simulate, and the text form in which that crosses the C boundary.

use std::fmt;
use std::str::FromStr;

use crate::Failure;

/// The most devices that a machine can have.
pub(crate) const MAX_DEVICES: usize = 16;

/// When queued work runs. A host that waits always gets the work that it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// Each driver call runs a random amount of work, on random streams.
    Random,
    /// Only when [`Sim`](crate::Sim) says so.
    Manual,
    /// As `Manual`, and this many [ticks](crate::Sim::tick) after it was queued.
    Lag(u64),
    /// At once.
    Eager,
}

/// A simulated machine.
///
/// The variable `CUDA_SIM` sets these fields by name, as in `devices=1 vmm=0 fatal=1`. A flag is 0 or
/// 1: by default `vmm`, `pools` and `peer_access` are 1, and `fatal` and `seed` are 0. The `schedule`
/// is `random`, which is the default, or `eager`, `manual` or `lag:N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// How many devices it has, at most 16. The default is 2.
    pub devices: usize,
    /// The `CUdevice` of the first, which the others follow. `cuda.h` does not promise the default, 0.
    pub first_handle: u16,
    /// Bytes of memory on each. The default is 80 GiB.
    pub capacity: u64,
    /// Whether they have virtual memory management.
    pub vmm: bool,
    /// Whether they have the driver's pools.
    pub pools: bool,
    /// Whether they can reach each other's memory.
    pub peer_access: bool,
    /// When queued work runs.
    pub schedule: Schedule,
    /// Decides the order of streams, and random failures.
    pub seed: u64,
    /// Whether to print the first violation and abort.
    pub fatal: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: 2,
            first_handle: 0,
            capacity: 80 << 30,
            vmm: true,
            pools: true,
            peer_access: true,
            schedule: Schedule::Random,
            seed: 0,
            fatal: false,
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, first_handle, capacity, seed, .. } = self;
        let [vmm, pools, peers, fatal] =
            [self.vmm, self.pools, self.peer_access, self.fatal].map(u8::from);
        write!(
            f,
            "devices={devices} first_handle={first_handle} capacity={capacity} seed={seed} "
        )?;
        write!(f, "vmm={vmm} pools={pools} peer_access={peers} fatal={fatal} schedule=")?;
        match self.schedule {
            Schedule::Random => f.write_str("random"),
            Schedule::Manual => f.write_str("manual"),
            Schedule::Lag(ticks) => write!(f, "lag:{ticks}"),
            Schedule::Eager => f.write_str("eager"),
        }
    }
}

impl FromStr for Config {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut config = Self::default();
        read_settings(text, |key, value| {
            match key {
                "devices" => {
                    config.devices = value.parse().ok().filter(|&count| count <= MAX_DEVICES)?
                }
                "first_handle" => config.first_handle = value.parse().ok()?,
                "capacity" => config.capacity = value.parse().ok()?,
                "seed" => config.seed = value.parse().ok()?,
                "vmm" => config.vmm = flag(value)?,
                "pools" => config.pools = flag(value)?,
                "peer_access" => config.peer_access = flag(value)?,
                "fatal" => config.fatal = flag(value)?,
                "schedule" => {
                    config.schedule = match value {
                        "random" => Schedule::Random,
                        "manual" => Schedule::Manual,
                        "eager" => Schedule::Eager,
                        _ => Schedule::Lag(value.strip_prefix("lag:")?.parse().ok()?),
                    }
                }
                _ => return None,
            }
            Some(())
        })?;
        Ok(config)
    }
}

/// A machine, and the failures that it starts with.
pub(crate) struct Setup {
    pub config: Config,
    pub failures: Vec<Failure>,
}

impl From<Config> for Setup {
    fn from(config: Config) -> Self {
        Self { config, failures: Vec::new() }
    }
}

impl Setup {
    /// What `CUDA_SIM` and `CUDA_SIM_FAIL` say, and then `settings`.
    pub fn from_environment(settings: &str) -> Result<Self, String> {
        let read = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        let (config, rules) = (read("CUDA_SIM"), read("CUDA_SIM_FAIL"));
        config.parse::<Config>().map_err(|error| format!("{error} in CUDA_SIM"))?;
        let rules = rules.split(';').filter(|rule| !rule.trim().is_empty());
        let failures: Result<_, _> = rules.map(str::parse).collect();
        Ok(Self {
            config: format!("{config} {settings}").parse()?,
            failures: failures.map_err(|error| format!("{error} in CUDA_SIM_FAIL"))?,
        })
    }
}

/// Hands each `key=value` word to `set`, which refuses one by returning `None`.
pub(crate) fn read_settings(
    text: &str,
    mut set: impl FnMut(&str, &str) -> Option<()>,
) -> Result<(), String> {
    text.split_whitespace().try_for_each(|word| {
        word.split_once('=')
            .and_then(|(key, value)| set(key, value))
            .ok_or_else(|| format!("bad setting `{word}`"))
    })
}

pub(crate) fn flag(value: &str) -> Option<bool> {
    match value {
        "0" => Some(false),
        "1" => Some(true),
        _ => None,
    }
}
