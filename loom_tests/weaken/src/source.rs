//! Finds every ordering in the source that is not `Relaxed`, and the ways to weaken it.

use std::path::Path;
use std::{fmt, fs};

use proc_macro2::{Delimiter, Group, Ident, TokenStream, TokenTree};

use crate::Result;

/// The wrappers of the atomics, which pass on their callers' orderings.
const FACADE: &str = "crates/heap/src/sync";

/// Folders with no code that ships.
const SKIPPED: [&str; 2] = ["target", "tests"];

/// Each ordering, a guarantee that it can lose, and what is then left.
const STEPS: [(&str, &str, &str); 5] = [
    ("Acquire", "Acquire", "Relaxed"),
    ("Release", "Release", "Relaxed"),
    ("AcqRel", "Acquire", "Release"),
    ("AcqRel", "Release", "Acquire"),
    ("SeqCst", "SeqCst", "AcqRel"),
];

/// One ordering, weakened in one way.
pub struct Mutant {
    /// `FILE:LINE:COLUMN:N`, as `sync/mutation.rs` names it.
    pub site: String,
    /// The ordering that it gets.
    pub weakened: &'static str,
    /// Why no model can catch it, if the source says.
    pub reason: Option<String>,
    call: String,
    written: &'static str,
}

impl fmt::Display for Mutant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, {} to {}", self.call, self.written, self.weakened)
    }
}

/// The mutants of the Rust files at or under `path`, which is relative to the workspace.
pub fn scan(path: &Path) -> Result<Vec<Mutant>> {
    let mut mutants = Vec::new();
    if path.is_dir() {
        let mut entries = Vec::new();
        for entry in fs::read_dir(path)? {
            entries.push(entry?.path());
        }
        entries.retain(|entry| !is_skipped(entry));
        entries.sort();
        for entry in entries {
            mutants.extend(scan(&entry)?);
        }
    } else if path.extension().is_some_and(|end| end == "rs") && !path.starts_with(FACADE) {
        let name = path.display().to_string();
        let text = fs::read_to_string(path).map_err(|error| format!("{name}: {error}"))?;
        mutants = scan_text(&name, &text)?;
    }
    Ok(mutants)
}

fn scan_text(name: &str, text: &str) -> Result<Vec<Mutant>> {
    let tokens = text.parse().map_err(|error| format!("{name}: {error}"))?;
    let mut file = File { name, lines: text.lines().collect(), mutants: Vec::new(), bypass: None };
    file.walk(tokens, None)?;
    if let (Some(line), Some(Mutant { call, .. })) = (file.bypass, file.mutants.first()) {
        let advice = "take this file's atomics and fences from `sync`";
        return Err(
            format!("{call} orders memory, but line {line} names `atomic`; {advice}").into()
        );
    }
    Ok(file.mutants)
}

fn is_ordering(word: &Ident) -> bool {
    STEPS.iter().any(|step| word == step.0)
}

fn is_skipped(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || SKIPPED.contains(&&*name)
}

struct File<'a> {
    name: &'a str,
    lines: Vec<&'a str>,
    mutants: Vec<Mutant>,
    /// A line that names the standard library's `atomic` module, which loom cannot see into.
    bypass: Option<usize>,
}

impl File<'_> {
    /// Visits `tokens`, which are the arguments of `call` if there is one.
    fn walk(&mut self, tokens: TokenStream, call: Option<&Ident>) -> Result<()> {
        let (mut tokens, mut orderings) = (tokens.into_iter().peekable(), 0);
        let mut previous: Option<Ident> = None;
        while let Some(token) = tokens.next() {
            let before = previous.take();
            // No ordering has arguments, but a variant of the same name may.
            let has_arguments = matches!(tokens.peek(), Some(TokenTree::Group(group))
                if group.delimiter() == Delimiter::Parenthesis);
            match token {
                TokenTree::Ident(word) if word == "use" => {
                    self.import(tokens.by_ref().take_while(|it| it.to_string() != ";").collect())?;
                }
                TokenTree::Ident(word) if word == "atomic" => {
                    self.bypass = Some(word.span().start().line);
                }
                TokenTree::Ident(word) if word == "Relaxed" => orderings += 1,
                TokenTree::Ident(word) if !has_arguments && is_ordering(&word) => {
                    self.add(&word, call, orderings)?;
                    orderings += 1;
                }
                TokenTree::Ident(word) => previous = Some(word),
                TokenTree::Group(group) => self.enter(&group, before)?,
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
        }
        Ok(())
    }

    /// Visits the paths of a `use`.
    fn import(&mut self, tokens: TokenStream) -> Result<()> {
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.next() {
            let is_renamed = matches!(tokens.peek(), Some(TokenTree::Ident(next)) if next == "as");
            let (name, line) = (self.name, token.span().start().line);
            match token {
                TokenTree::Ident(word) if word == "atomic" => self.bypass = Some(line),
                TokenTree::Ident(word) if is_renamed && is_ordering(&word) => {
                    return Err(format!("{name}:{line}: import {word} under its own name").into());
                }
                TokenTree::Group(group) => self.import(group.stream())?,
                _ => {}
            }
        }
        Ok(())
    }

    fn enter(&mut self, group: &Group, name: Option<Ident>) -> Result<()> {
        match group.delimiter() {
            Delimiter::Parenthesis => self.walk(group.stream(), name.as_ref()),
            Delimiter::Brace if name.is_some_and(|name| name == "tests") => Ok(()),
            _ => self.walk(group.stream(), None),
        }
    }

    fn add(&mut self, ordering: &Ident, call: Option<&Ident>, nth: usize) -> Result<()> {
        let Some(call) = call else {
            let (name, line) = (self.name, ordering.span().start().line);
            return Err(format!("{name}:{line}: write {ordering} in the call that uses it").into());
        };
        let at = call.span().start();
        for &(written, lost, weakened) in STEPS.iter().filter(|step| ordering == step.0) {
            self.mutants.push(Mutant {
                site: format!("{}:{}:{}:{nth}", self.name, at.line, at.column + 1),
                weakened,
                reason: self.reason(at.line, lost),
                call: format!("{}:{} {call}", self.name, at.line),
                written,
            });
        }
        Ok(())
    }

    /// What follows `Unmodelled LOST:` in the comment on the statement that includes `line`.
    fn reason(&self, line: usize, lost: &str) -> Option<String> {
        let above = self.lines[..line - 1].iter().rev().map(|line| line.trim());
        let mut comment: Vec<&str> = above
            .skip_while(|line| !line.starts_with("//") && !line.ends_with([';', '{', '}']))
            .map_while(|line| Some(line.strip_prefix("//")?.trim()))
            .collect();
        comment.reverse();
        let comment = comment.join(" ");
        let (_, reason) = comment.split_once(&format!("Unmodelled {lost}: "))?;
        Some(reason.split(" Unmodelled ").next()?.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::scan_text;

    fn sites(text: &str) -> Result<Vec<String>, String> {
        let mutants = scan_text("a.rs", text).map_err(|error| error.to_string())?;
        Ok(mutants.iter().map(|it| format!("{}={}", it.site, it.weakened)).collect())
    }

    #[test]
    fn each_guarantee_of_each_ordering_is_a_mutant() {
        let text = "use crate::sync::{AcqRel, Acquire};\nx.fetch_update(AcqRel, Acquire, f);";
        let expected = ["a.rs:2:3:0=Release", "a.rs:2:3:0=Acquire", "a.rs:2:3:1=Relaxed"];
        assert_eq!(sites(text).unwrap(), expected);
    }

    #[test]
    fn relaxed_atomics_variants_and_unit_tests_need_no_model() {
        let text = "use std::sync::atomic::AtomicU8; x.load(Relaxed); f(Work::Release(a));
                    mod tests { x.load(Acquire); }";
        assert_eq!(sites(text), Ok(Vec::new()));
    }

    #[test]
    fn an_ordering_that_bypasses_sync_or_hides_from_the_scan_is_refused() {
        for (text, advice) in [
            ("use std::sync::{Arc, atomic::AtomicU8}; x.load(Acquire);", "from `sync`"),
            ("core::sync::atomic::fence(SeqCst);", "from `sync`"),
            ("use crate::sync::{Acquire as Take}; x.load(Take);", "its own name"),
            ("let order = Release; x.store(0, order);", "in the call"),
        ] {
            assert!(sites(text).unwrap_err().contains(advice), "{text}");
        }
    }
}
