//! The heap's settings, which the `TENSALLOC_*` variables also make.

use std::ffi::c_int;
use std::time::Duration;

use tensalloc::HugePages;

use crate::boundary::status;
use crate::error::{Failure, Status};

const DECAY_NEVER: i64 = -1;

#[unsafe(no_mangle)]
extern "C" fn tensalloc_set_huge_pages(when: i32) -> Status {
    status(|| {
        tensalloc::set_huge_pages(match when {
            0 => HugePages::Auto,
            1 => HugePages::Never,
            2 => HugePages::Always,
            _ => {
                let choices = "TENSALLOC_HUGE_PAGES_AUTO, _NEVER or _ALWAYS";
                return Err(Failure::invalid(format_args!("{when} is not {choices}")));
            }
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_set_move_pages(enabled: c_int) -> Status {
    status(|| {
        tensalloc::set_move_pages(enabled != 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_set_reclaim(enabled: c_int) -> Status {
    status(|| {
        tensalloc::set_reclaim(enabled != 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensalloc_set_decay_time(milliseconds: i64) -> Status {
    status(|| {
        tensalloc::set_decay_time(match milliseconds {
            0.. => Duration::from_millis(milliseconds.cast_unsigned()),
            DECAY_NEVER => Duration::MAX,
            _ => {
                return Err(Failure::invalid(format_args!(
                    "the decay time is {milliseconds} ms: pass 0 or more, or TENSALLOC_DECAY_NEVER"
                )));
            }
        });
        Ok(())
    })
}
