//! A whole number in a CSV's cell, in any form that can mean only one.

use anyhow::{Context, Result, bail};

use super::quote;

/// `name` is the column's.
pub fn number(name: &str, cell: &[u8]) -> Result<u64> {
    let text = str::from_utf8(cell).unwrap_or_default().trim();
    let expanded = expand(text);
    let digits = match (&expanded, text.split_once(['.', ','])) {
        (Some(digits), _) => digits,
        // Three zeros could be thousands.
        (None, Some((whole, "0" | "00"))) => whole,
        _ => text,
    };
    if !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) {
        let overflow = || format!("{name} overflows: the most is {}", u64::MAX);
        return digits.parse().ok().with_context(overflow);
    }
    let advice = if text.starts_with('-') {
        "it cannot be negative"
    } else if text.to_ascii_uppercase().contains("E+") {
        "this form can drop digits, so format the column as a number with no decimals"
    } else {
        "write a whole number in digits, with no unit and no separator of thousands"
    };
    bail!("{name} is {}: {advice}", quote(cell))
}

/// The digits of a whole number in scientific notation, if it spells out all of them. NumPy's
/// `4.096000e+03` does, and a spreadsheet's `1.07E+09` does not.
fn expand(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, decimals) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let (moved, fraction) = decimals.split_at_checked(exponent.parse().ok()?)?;
    fraction.bytes().all(|digit| digit == b'0').then(|| [whole, moved].concat())
}
