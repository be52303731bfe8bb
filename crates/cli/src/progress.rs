//! Progress bars. They draw on standard error if it is a terminal, and go when dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar for `total` bytes of work, or a running count if the total is unknown.
pub fn bar(activity: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {percent}%, {eta} left"),
        None => (ProgressBar::no_length(), "{msg}: {bytes} in {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear)
}
