//! Real programs do their work on the library.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{preloaded, stdout};

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.0);
        shell
    }
}

#[test]
fn python() {
    let folder = Folder::with(&[("work.py", include_str!("work.py"))]);
    // Without Python's own small-object allocator, every object is a block.
    let mut python = folder.shell("PYTHONMALLOC=malloc python3 -W ignore work.py");
    let expected = stdout(&mut python);
    assert_eq!(stdout(preloaded(&mut python)), expected.replace("glibc", "tensalloc"));
}

#[test]
fn git() {
    let script = r#"
        export HOME=$PWD GIT_CONFIG_NOSYSTEM=1
        export GIT_AUTHOR_DATE="1700000000 +0000" GIT_COMMITTER_DATE="1700000000 +0000"
        git config --global user.name Tester
        git config --global user.email tester@example.org
        git -c init.defaultBranch=main init -q origin
        cd origin
        for round in 1 2 3 4; do
            for file in a b c; do seq $round $round 60000 | sed "s/^/$file/" > $file; done
            git add .
            git commit -qm "round $round"
        done
        git -c pack.threads=4 repack -adfq
        git clone -q --no-local . ../clone
        cd ../clone
        git fsck --strict
        git log --format=%H --stat
    "#;
    let log = |on_tensalloc| {
        let folder = Folder::with(&[]);
        let mut git = folder.shell(script);
        // Under a hook, these name the repository that the tests are run from.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"GIT_") {
                git.env_remove(name);
            }
        }
        stdout(if on_tensalloc { preloaded(&mut git) } else { &mut git })
    };
    assert_eq!(log(true), log(false));
}

#[test]
fn gcc() {
    let source = r#"
        #include <cstdio>
        #include <map>
        int main() {
            std::map<int, long> sums;
            for (int i = 0; i < 100000; i++) sums[i % 1000] += i;
            std::printf("%ld", sums[7]);
        }
    "#;
    let folder = Folder::with(&[("main.cpp", source)]);
    stdout(&mut folder.shell("g++ -O1 main.cpp -o expected"));
    let mut gcc = folder.shell("g++ -O1 main.cpp -o built; cmp built expected; ./built");
    assert_eq!(stdout(preloaded(&mut gcc)), "4950700");
}

#[test]
fn cargo() {
    let manifest = r#"
        package = { name = "tiny", edition = "2021" }
        bin = [{ name = "tiny", path = "main.rs" }]
        [workspace]
    "#;
    let source = r#"
        fn main() {
            let sum = std::thread::spawn(|| (1..=100).collect::<Vec<u32>>().iter().sum::<u32>());
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            print!("{} {}", sum.join().unwrap(), maps.contains("libtensalloc_preload"));
        }
    "#;
    let folder = Folder::with(&[("Cargo.toml", manifest), ("main.rs", source)]);
    let mut cargo = folder.shell(r#""$0" run --quiet --offline --target-dir target"#);
    assert_eq!(stdout(preloaded(cargo.arg(env!("CARGO")))), "5050 true");
}
