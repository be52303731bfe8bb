//! Tables with aligned columns.

#[derive(Clone, Copy)]
pub enum Style {
    Plain,
    Markdown,
}

/// Lays out `rows`, of which the first is the header. Only the first column is aligned left.
pub fn render(title: &str, rows: &[Vec<String>], style: Style) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let pad = |(column, (cell, &width))| match column {
            0 => format!("{cell:<width$}"),
            _ => format!("{cell:>width$}"),
        };
        let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(pad).collect();
        match style {
            Style::Plain => format!("{}\n", cells.join("  ")),
            Style::Markdown => format!("| {} |\n", cells.join(" | ")),
        }
    };
    let header = line(&rows[0]);
    let body: String = rows[1..].iter().map(line).collect();
    match style {
        Style::Plain => format!("\n{title}\n{header}{body}"),
        Style::Markdown => {
            let rule = "---:|".repeat(widths.len() - 1);
            format!("\n### {title}\n\n{header}|---|{rule}\n{body}")
        }
    }
}
