//! `tensalloc run`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`run` is not built yet")
}
