//! `tensalloc report`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`report` is not built yet")
}
