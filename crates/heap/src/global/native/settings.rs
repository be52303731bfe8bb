//! The `TENSALLOC_*` variables, read once when the library is loaded, and the two settings of glibc's
//! that programs rely on for more than speed.

use core::ffi::{CStr, c_int};
use core::time::Duration;

use super::{HEAP, reclaimer};
use crate::huge_pages::HugePages;
use crate::os::{process, warn};
use crate::sync::{AtomicU8, Relaxed};

const M_TRIM_THRESHOLD: c_int = -1;
const M_MMAP_MAX: c_int = -4;

/// Applies one of `mallopt`'s parameters.
///
/// A program that turns off both trimming and `mmap` knows that glibc never takes a page from it. MPI
/// libraries keep pages registered with a network card on the strength of that.
pub fn set_malloc_option(parameter: c_int, value: isize) {
    static TURNED_OFF: AtomicU8 = AtomicU8::new(0);
    let (bit, is_off) = match parameter {
        M_TRIM_THRESHOLD => (1, value.cast_unsigned() >= c_int::MAX as usize),
        M_MMAP_MAX => (2, value == 0),
        _ => return,
    };
    let change = |bits: u8| bits & !bit | if is_off { bit } else { 0 };
    let (Ok(before) | Err(before)) =
        TURNED_OFF.fetch_update(Relaxed, Relaxed, |bits| Some(change(bits)));
    HEAP.set_pinned(change(before) == 3);
}

/// Applies the same from glibc's variables and tunables, which launchers set for such programs.
fn apply_malloc_options() {
    let options = [
        (M_TRIM_THRESHOLD, c"MALLOC_TRIM_THRESHOLD_", "glibc.malloc.trim_threshold="),
        (M_MMAP_MAX, c"MALLOC_MMAP_MAX_", "glibc.malloc.mmap_max="),
    ];
    for (parameter, variable, tunable) in options {
        let set = |text: &str| {
            let number = text
                .strip_prefix("0x")
                .map_or_else(|| text.parse(), |hex| i128::from_str_radix(hex, 16));
            number.into_iter().for_each(|number| set_malloc_option(parameter, number as isize));
        };
        process::with_variable(variable, |value| str::from_utf8(value).into_iter().for_each(set));
        process::with_variable(c"GLIBC_TUNABLES", |list| {
            let settings = str::from_utf8(list).unwrap_or("").split(':');
            settings.filter_map(|setting| setting.strip_prefix(tunable)).for_each(set);
        });
    }
}

pub fn apply() {
    const SWITCH: [(&str, bool); 2] = [("on", true), ("off", false)];
    const WHEN: [(&str, HugePages); 3] =
        [("auto", HugePages::Auto), ("never", HugePages::Never), ("always", HugePages::Always)];

    if let Some(bytes) = read(c"TENSALLOC_LIMIT", "a size such as 512M or 4GiB", parse_size) {
        HEAP.set_limit(None, Some(bytes));
    }
    if let Some(when) =
        read(c"TENSALLOC_HUGE_PAGES", "auto, never or always", |text| one_of(text, &WHEN))
    {
        HEAP.set_huge_pages(when);
    }
    if read(c"TENSALLOC_MOVE_PAGES", "on or off", |text| one_of(text, &SWITCH)) == Some(false) {
        HEAP.set_moves(false);
    }
    if let Some(on) = read(c"TENSALLOC_RECLAIM", "on or off", |text| one_of(text, &SWITCH)) {
        reclaimer::set_enabled(on);
    }
    if let Some(time) = read(c"TENSALLOC_DECAY_TIME", "a number of seconds, or never", parse_time) {
        HEAP.set_decay_time(time);
    }
    apply_malloc_options();
}

/// The value of the variable `name`. An empty one counts as unset, and a bad one is reported.
fn read<T>(name: &CStr, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut value = None;
    process::with_variable(name, |bytes| {
        let bytes = bytes.trim_ascii();
        value = str::from_utf8(bytes).ok().and_then(parse);
        if value.is_none() && !bytes.is_empty() {
            let (name, shown) =
                (name.to_bytes().escape_ascii(), bytes[..bytes.len().min(40)].escape_ascii());
            warn(format_args!("{name}={shown} is not {expected}; using the default"));
        }
    });
    value
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
}

fn parse_time(text: &str) -> Option<Duration> {
    let seconds =
        || Duration::try_from_secs_f64(text.strip_suffix('s').unwrap_or(text).parse().ok()?).ok();
    one_of(text, &[("never", Duration::MAX)]).or_else(seconds)
}

/// A decimal number of bytes, or of binary K, M, G or T, which `B` or `iB` may follow.
fn parse_size(text: &str) -> Option<usize> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let (number, unit) = (&text[..text.len() - unit.len()], unit.trim_start());
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    let shift = one_of(unit, &[("", 0), ("b", 0)]).or_else(|| {
        let (prefix, rest) = unit.split_at_checked(1)?;
        one_of(rest, &[("", ()), ("b", ()), ("ib", ())])?;
        one_of(prefix, &[("k", 10), ("m", 20), ("g", 30), ("t", 40)])
    })?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let part = (u128::from(fraction.parse::<u64>().ok()?) << shift) / scale;
    ((u128::from(whole.parse::<u64>().ok()?) << shift) + part).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_take_binary_suffixes_in_any_case() {
        for (text, bytes) in [
            ("0", 0),
            ("12", 12),
            ("12B", 12),
            ("3k", 3 << 10),
            ("64 MB", 64 << 20),
            ("2TiB", 2 << 40),
            ("1.5G", 3 << 29),
            ("0.01k", 10),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_no_size() {
        let malformed = ["", "M", "-1", "1.G", "1.2.3", "1iB", "1GG", "1é"];
        for text in malformed.into_iter().chain(["99999999999T", "99999999999999999999"]) {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }
}
