//! The mutants that cargo-mutants lists, and the expression or function body that each one changes.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Expr, ExprBinary, ExprUnary};

pub struct Mutant {
    /// `FILE:LINE:COLUMN: what changes`.
    pub name: String,
    pub file: String,
    /// The bytes of the file that it replaces.
    pub span: Range<usize>,
    pub replacement: String,
    /// The bytes around `span` that can be swapped whole for their mutated form.
    pub site: Range<usize>,
    /// Whether the site is a function's statements, and not an expression.
    pub is_body: bool,
    /// The index of the site's first mutant, which names the site. A site's mutants are adjacent.
    pub first: usize,
}

/// Every mutant that `.cargo/mutants.toml` selects, by file and site, with outer sites first.
pub fn list(root: &Path) -> Result<Vec<Mutant>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["mutants", "--workspace", "--list", "--json"]);
    let listing = cargo.current_dir(root).stderr(Stdio::inherit()).output()?;
    ensure!(listing.status.success(), "this needs `cargo install --locked cargo-mutants`");
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for entry in serde_json::from_slice::<Vec<Value>>(&listing.stdout)? {
        by_file.entry(text(&entry["file"])?).or_default().push(entry);
    }
    let mut mutants = Vec::<Mutant>::new();
    for (file, entries) in by_file {
        let source = fs::read_to_string(root.join(&file))?;
        let mut sites = Sites::default();
        sites.visit_file(&syn::parse_file(&source).with_context(|| file.clone())?);
        let found = entries.iter().map(|entry| Mutant::new(entry, &source, &sites));
        let mut found = found.collect::<Result<Vec<_>>>()?;
        found.sort_by_key(|it| (it.site.start, usize::MAX - it.site.end, !it.is_body));
        for mut mutant in found {
            let sibling = mutants.last().filter(|last| {
                (&last.file, &last.site, last.is_body) == (&file, &mutant.site, mutant.is_body)
            });
            mutant.first = sibling.map_or(mutants.len(), |sibling| sibling.first);
            mutants.push(mutant);
        }
    }
    Ok(mutants)
}

impl Mutant {
    fn new(entry: &Value, source: &str, sites: &Sites) -> Result<Self> {
        let name = text(&entry["name"])?;
        let offset = |end: &str| offset(source, &entry["span"][end]).with_context(|| name.clone());
        let (span, is_body) = (offset("start")?..offset("end")?, entry["genre"] == "FnValue");
        let site = if is_body { Some(span.clone()) } else { sites.around(&span) };
        Ok(Self {
            site: site.with_context(|| format!("no expression holds {name}"))?,
            file: text(&entry["file"])?,
            replacement: text(&entry["replacement"])?,
            first: 0,
            name,
            span,
            is_body,
        })
    }
}

fn text(value: &Value) -> Result<String> {
    Ok(value.as_str().context("cargo-mutants has changed its JSON")?.into())
}

/// The byte at a line and column, which count from one.
fn offset(source: &str, place: &Value) -> Option<usize> {
    let [line, column] = ["line", "column"].map(|key| Some(place[key].as_u64()? as usize - 1));
    let start: usize = source.split_inclusive('\n').take(line?).map(str::len).sum();
    Some(start + source[start..].char_indices().nth(column?)?.0)
}

/// The expressions of a file that can be wrapped in parentheses. A chain of operators counts only as a
/// whole, because a replaced operator can change how the chain is grouped.
#[derive(Default)]
struct Sites(Vec<Range<usize>>);

impl Sites {
    fn around(&self, span: &Range<usize>) -> Option<Range<usize>> {
        let holds = |site: &&Range<usize>| site.start <= span.start && span.end <= site.end;
        self.0.iter().filter(holds).min_by_key(|site| site.len()).cloned()
    }

    fn visit_operands(&mut self, chain: &Expr) {
        match chain {
            Expr::Binary(ExprBinary { left, right, .. }) => {
                self.visit_operands(left);
                self.visit_operands(right);
            }
            Expr::Unary(ExprUnary { expr, .. }) => self.visit_operands(expr),
            operand => {
                self.0.push(operand.span().byte_range());
                visit::visit_expr(self, operand);
            }
        }
    }
}

impl Visit<'_> for Sites {
    fn visit_expr(&mut self, expr: &Expr) {
        if binds(expr) {
            return visit::visit_expr(self, expr);
        }
        self.0.push(expr.span().byte_range());
        self.visit_operands(expr);
    }
}

/// Whether it is a condition with a `let`, which cannot be wrapped.
fn binds(expr: &Expr) -> bool {
    match expr {
        Expr::Binary(ExprBinary { left, right, .. }) => binds(left) || binds(right),
        _ => matches!(expr, Expr::Let(_)),
    }
}
