//! Where memory lives.

use core::fmt;
use core::str::FromStr;

/// The host, or one GPU. Written as PyTorch writes it: `cpu`, `cuda:0`.
///
/// ```
/// use tensalloc::Device;
///
/// assert_eq!("cuda:1".parse(), Ok(Device::Cuda(1)));
/// assert_eq!(Device::Host.to_string(), "cpu");
/// assert!("cuda:-1".parse::<Device>().is_err());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    #[default]
    Host,
    /// The CUDA device with this ordinal.
    Cuda(u16),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for Device {
    type Err = ParseDeviceError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let device = match name.split_once(':') {
            None if name == "cpu" => Some(Self::Host),
            Some(("cuda", index)) => index.parse().ok().map(Self::Cuda),
            _ => None,
        };
        device.ok_or_else(|| ParseDeviceError { name: name.into() })
    }
}

/// A string that names no [`Device`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseDeviceError {
    name: Box<str>,
}

impl fmt::Display for ParseDeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is not a device: write `cpu`, or `cuda:N` with the GPU's index", self.name)
    }
}

impl std::error::Error for ParseDeviceError {}
