//! `tensalloc doctor`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`doctor` is not built yet")
}
