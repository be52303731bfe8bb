//! Constructors: functions that run when the program or library is loaded.

/// Runs `function` at load. With `first`, it runs before the constructors that name no
/// priority, where the platform has priorities.
macro_rules! on_load {
    (first $function:expr) => {
        $crate::on_load::on_load!(@in ".init_array.00200", $function);
    };
    (@in $section:literal, $function:expr) => {
        const _: () = {
            extern "C" fn run() {
                // C promises `main` an `errno` of zero.
                let before = ::errno::errno();
                $function();
                ::errno::set_errno(before);
            }

            #[used]
            #[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
            #[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = $section))]
            static CONSTRUCTOR: extern "C" fn() = run;
        };
    };
    ($function:expr) => {
        $crate::on_load::on_load!(@in ".init_array", $function);
    };
}
pub(crate) use on_load;
