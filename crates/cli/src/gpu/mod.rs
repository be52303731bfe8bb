//! What the command does on a GPU.

#![allow(dead_code)]

/// One line on the driver and its devices, or on why there are none.
pub fn describe() -> String {
    "not looked for".into()
}

/// `doctor --gpu`.
pub fn check() -> anyhow::Result<String> {
    anyhow::bail!("the check is not built yet")
}
