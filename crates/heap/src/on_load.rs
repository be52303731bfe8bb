//! Constructors: functions that run when the program or library is loaded.

/// Runs `function` at load. With `first`, it runs before the constructors that name no
/// priority, where the platform has priorities.
#[macro_export]
#[doc(hidden)]
macro_rules! constructor {
    (first $function:expr) => {
        $crate::constructor!(@in ".init_array.00200", $function);
    };
    (@in $section:literal, $function:expr) => {
        const _: () = {
            extern "C" fn run() {
                // C promises `main` an `errno` of zero.
                let before = $crate::on_load::errno();
                let function: fn() = $function;
                function();
                $crate::on_load::set_errno(before);
            }

            #[used]
            #[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
            #[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = $section))]
            static CONSTRUCTOR: extern "C" fn() = run;
        };
    };
    ($function:expr) => {
        $crate::constructor!(@in ".init_array", $function);
    };
}
pub use constructor as on_load;
pub use errno::{errno, set_errno};
