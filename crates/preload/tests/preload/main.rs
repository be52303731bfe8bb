//! The library under `LD_PRELOAD`. Each case is a function in `c/`, run in a process of its own.

#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod misuse;
mod programs;
mod reclaimer;
mod rust;
mod support;

use support::{Program, alone, as_glibc, compile_as, preloaded, recorded, stdout};

/// A module of tests, each of which passes one case of `program` to a function of `support`.
macro_rules! cases {
    ($module:ident = $program:expr; $($check:ident: $($case:ident),+;)+) => {
        mod $module {
            use super::*;

            pub static PROGRAM: Program = $program;
            $($(
                #[test]
                fn $case() {
                    $check(&PROGRAM, stringify!($case));
                }
            )+)+
        }
    };
}

cases! {
    malloc = Program::new("malloc.c");
    as_glibc:
        size_zero,
        every_size_is_aligned_and_usable,
        calloc_zeroes_dirty_memory,
        products_that_overflow,
        impossible_sizes,
        realloc_keeps_contents,
        aligned_variants,
        odd_alignments,
        address_space_runs_out,
        trim_returns_memory,
        statistics,
        libc_and_its_aliases_share_the_heap;
    alone:
        errno_survives_failing_system_calls,
        posix_memalign_fails_without_errno,
        live_blocks_may_look_freed;
}

cases! {
    process = Program::new("process.c").linking("early.c").loading("plugin.cpp");
    as_glibc:
        calls_before_main_and_after_exit,
        fork_among_threads,
        dlopen_of_a_cxx_plugin,
        cancelled_threads,
        main_thread_exits_last,
        main_thread_exits_first,
        forked_thread_returns,
        namespaces_need_one_thread;
    alone:
        reports_cancel_no_thread,
        the_reclaimer_comes_back_after_unshare;
    recorded:
        recording_changes_nothing;
}

cases! {
    guest = Program::new("guest.c").loading("deep_bound.c");
    as_glibc:
        a_deep_bound_plugin_shares_the_heap,
        libcs_own_handle_leads_to_the_heap,
        mallopt_keeps_every_page,
        free_memory_yields_to_mmap,
        mmap_gets_the_addresses_of_free_memory,
        no_thread_keeps_root,
        a_huge_block_grows_under_an_address_limit;
}

cases! {
    wrappers = Program::new("wrappers.c");
    alone: no_wrapper_runs_on_the_reclaimer;
}

#[test]
fn a_hook_that_allocates_sees_every_purge() {
    let mut command =
        std::process::Command::new(compile_as("hooks", "wrappers.c", ["-DHOOKS".into()]));
    stdout(preloaded(command.arg("a_hook_that_allocates_sees_every_purge")));
}

#[test]
fn a_program_at_a_fixed_address_that_names_munmap_has_no_hook() {
    let flags = ["-no-pie", "-fno-pie"].map(String::from);
    let mut command = std::process::Command::new(compile_as("fixed_address", "wrappers.c", flags));
    stdout(preloaded(command.arg("naming_munmap_is_no_hook")));
}

#[test]
fn loaded_late_it_leaves_libc_alone() {
    let mut command = guest::PROGRAM.case("dlopen_leaves_libc_alone");
    stdout(command.env("LIBRARY", support::library()));
}

#[test]
fn glibcs_variables_keep_every_page() {
    let tunables = "glibc.malloc.trim_threshold=0xffffffffffffffff:glibc.malloc.mmap_max=0";
    let variables = [("MALLOC_TRIM_THRESHOLD_", "-1"), ("MALLOC_MMAP_MAX_", "0")];
    for settings in [&variables[..], &[("GLIBC_TUNABLES", tunables)]] {
        let mut command = guest::PROGRAM.case("every_page_is_kept");
        stdout(command.envs(settings.iter().copied()));
        stdout(preloaded(&mut command));
    }
}

cases! {
    new = Program::new("new.cpp");
    as_glibc:
        every_operator,
        failure_throws_or_gives_null,
        handler_runs_until_it_gives_up,
        handler_makes_room,
        handler_throws;
}

cases! {
    replaced_new = Program::new("replaced_new.cpp");
    as_glibc: other_operators_go_through_the_programs_own, nothrow_new_leaves_the_loader_alone;
}

#[test]
fn a_plugin_with_its_own_runtime_catches_bad_alloc() {
    for kind in ["PLAIN", "ALIGNED"] {
        let flags = ["-shared", "-fPIC", "-static-libstdc++", "-D", kind].map(String::from);
        let mut command = process::PROGRAM.case("dlopen_of_a_plugin_with_its_own_runtime");
        command.env("LIBRARY", compile_as(kind, "own_runtime.cpp", flags));
        stdout(&mut command);
        stdout(preloaded(&mut command));
    }
}
