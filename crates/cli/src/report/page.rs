//! Puts the style, the data and the script in one file.

use serde_json::Value;

/// The page for `data`. Nothing from a trace becomes markup: it is all in one JSON string, which the
/// script shows as text.
pub fn render(data: &Value) -> String {
    // Only `<` can end a script element or change how it is parsed, and JSON has it only in strings.
    let data = data.to_string().replace('<', "\\u003c");
    format!(
        include_str!("page/index.html"),
        style = include_str!("page/style.css"),
        data = data,
        script = concat!(
            include_str!("page/common.js"),
            include_str!("page/chart.js"),
            include_str!("page/sections.js"),
            include_str!("page/main.js"),
        ),
    )
}
