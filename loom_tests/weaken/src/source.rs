//! Finds every ordering in the source that is not `Relaxed`, and the ways to weaken it.

use std::path::Path;
use std::{fmt, fs};

use proc_macro2::{Delimiter, Group, Ident, TokenStream, TokenTree};

use crate::Result;

/// The wrappers of the atomics, which pass on their callers' orderings.
const FACADE: &str = "crates/heap/src/sync";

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
        entries.sort();
        for entry in entries {
            mutants.extend(scan(&entry)?);
        }
    } else if path.extension().is_some_and(|end| end == "rs") && !path.starts_with(FACADE) {
        let name = path.display().to_string();
        let text = fs::read_to_string(path).map_err(|error| format!("{name}: {error}"))?;
        let tokens = text.parse().map_err(|error| format!("{name}: {error}"))?;
        let mut file = File { name, lines: text.lines().collect(), mutants: &mut mutants };
        file.walk(tokens, None)?;
    }
    Ok(mutants)
}

struct File<'a> {
    name: String,
    lines: Vec<&'a str>,
    mutants: &'a mut Vec<Mutant>,
}

impl File<'_> {
    /// Visits `tokens`, which are the arguments of `call` if there is one.
    fn walk(&mut self, tokens: TokenStream, call: Option<&Ident>) -> Result<()> {
        let (mut tokens, mut orderings) = (tokens.into_iter(), 0);
        let mut previous: Option<Ident> = None;
        while let Some(token) = tokens.next() {
            let before = previous.take();
            match token {
                TokenTree::Ident(word) if word == "use" => {
                    tokens.find(|token| token.to_string() == ";");
                }
                TokenTree::Ident(word) if word == "Relaxed" => orderings += 1,
                TokenTree::Ident(word) if STEPS.iter().any(|step| word == step.0) => {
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

    fn enter(&mut self, group: &Group, name: Option<Ident>) -> Result<()> {
        match group.delimiter() {
            Delimiter::Parenthesis => self.walk(group.stream(), name.as_ref()),
            Delimiter::Brace if name.is_some_and(|name| name == "tests") => Ok(()),
            _ => self.walk(group.stream(), None),
        }
    }

    fn add(&mut self, ordering: &Ident, call: Option<&Ident>, nth: usize) -> Result<()> {
        let Some(call) = call else {
            let (name, line) = (&self.name, ordering.span().start().line);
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
