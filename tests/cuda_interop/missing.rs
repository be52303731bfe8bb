//! Machines with no driver, or no GPU.

use std::path::Path;
use std::process::Command;

use cuda_sim::{Config, Sim};
use tensalloc::cuda::{DriverError, DriverErrorKind, PinnedPool, Pool};
use tensalloc::{Device, Storage};

use crate::support::{Outcome, alone};

fn assert_refused(ordinal: u16, kind: DriverErrorKind, words: &str) -> Outcome {
    let pinned = PinnedPool::new(ordinal).err();
    for error in [Pool::new(ordinal).err(), Pool::global(ordinal).err(), pinned] {
        let error = error.ok_or("a pool was made")?;
        assert_eq!(DriverError::of(&error).map(DriverError::kind), Some(kind));
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(Storage::builder().device(Device::Cuda(ordinal)).zeroed(1).is_err());
    assert_eq!(Storage::from_slice(&[1u8, 2])?.as_slice::<u8>()?, [1, 2]);
    Ok(())
}

fn put_empty_library(path: &Path) {
    let built = Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(path).status();
    assert!(built.unwrap().success());
}

#[test]
fn no_library() -> Outcome {
    alone(
        |_| (),
        // SAFETY: a library of this name is the driver, or the simulator.
        || match unsafe { cudarc::driver::sys::is_culib_present() } {
            true => Ok(()),
            false => assert_refused(0, DriverErrorKind::NoDriver, "install NVIDIA's driver"),
        },
    )
}

#[test]
fn a_library_without_the_calls() -> Outcome {
    let folder = tempfile::tempdir()?;
    let with_empty_library = |test: &mut Command| {
        put_empty_library(&folder.path().join("libcuda.so.1"));
        test.env("LD_LIBRARY_PATH", folder.path());
    };
    alone(with_empty_library, || assert_refused(0, DriverErrorKind::NoDriver, "lacks cuInit"))
}

#[test]
fn no_gpu() -> Outcome {
    let _sim = Sim::new(Config { devices: 0, ..Config::default() });
    assert_refused(0, DriverErrorKind::NoDevice, "no GPU")
}

#[test]
fn too_few_gpus() -> Outcome {
    let _sim = Sim::new(Config::default());
    assert_refused(2, DriverErrorKind::NoDevice, "there is no GPU cuda:2: the driver finds 2")?;
    assert_refused(u16::MAX, DriverErrorKind::NoDevice, "there is no GPU cuda:65535")
}

#[test]
fn the_toolkits_stub_does_not_hide_the_driver() -> Outcome {
    let folder = tempfile::tempdir()?;
    let with_stub_first = |test: &mut Command| {
        put_empty_library(&folder.path().join("libcuda.so"));
        std::os::unix::fs::symlink(cuda_sim::library(), folder.path().join("libcuda.so.1"))
            .unwrap();
        test.env("LD_LIBRARY_PATH", folder.path());
    };
    alone(with_stub_first, || Ok(Pool::new(0)?.stream()?.builder().zeroed(1).map(drop)?))
}
