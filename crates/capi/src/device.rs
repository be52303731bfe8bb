//! Naming a device.

use tensalloc::Device;
use tensalloc_hooks::device as pools;

use crate::error::{Failure, Result};

/// `tensalloc_device`: the kind of device in the upper half, and its ordinal in the lower.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct DeviceCode(i32);

impl DeviceCode {
    const CUDA: i32 = 1 << 16;

    pub fn of(device: Device) -> Self {
        match device {
            Device::Cuda(ordinal) => Self(Self::CUDA + i32::from(ordinal)),
            _ => Self(0),
        }
    }

    /// The GPU's ordinal, or `None` for the host.
    pub fn gpu(self) -> Result<Option<u16>> {
        match (self.0, u16::try_from(self.0.wrapping_sub(Self::CUDA))) {
            (0, _) => Ok(None),
            (_, Ok(ordinal)) => Ok(Some(ordinal)),
            (code, _) => Err(Failure::invalid(format_args!(
                "{code} is not a device: pass TENSALLOC_HOST or TENSALLOC_CUDA(ordinal)"
            ))),
        }
    }

    pub fn device(self) -> Result<Device> {
        Ok(self.gpu()?.map_or(Device::Host, Device::Cuda))
    }
}

/// Makes sure that `device` has an allocator, to make, fill and copy its storages.
pub fn open(device: Device) -> Result<()> {
    if let Device::Cuda(ordinal) = device {
        pools::pool(ordinal.into())?;
    }
    Ok(())
}
