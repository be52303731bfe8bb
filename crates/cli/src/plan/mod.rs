//! `tensalloc plan`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`plan` is not built yet")
}
