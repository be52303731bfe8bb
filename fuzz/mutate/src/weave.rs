//! Writes a source file with all its mutants in it. Each site becomes
//! `match mutant::at(SITE) { 0 => original, 1 => first mutant, ... }`.

use std::ops::Range;

use crate::mutant::Mutant;

#[derive(Default)]
pub struct Woven {
    pub text: String,
    /// Where each mutant's arm is in `text`.
    arms: Vec<(Range<usize>, usize)>,
    /// Where each site's `match` is, with its mutants.
    sites: Vec<(Range<usize>, Vec<usize>)>,
}

/// What a compiler error rules out.
pub enum Blame<'a> {
    /// The mutant does not compile.
    Mutant(usize),
    /// These mutants cannot be chosen at run time, as in a constant.
    Site(&'a [usize]),
}

impl Woven {
    /// Weaves the `chosen` of `mutants` into `source`, which is their file.
    pub fn new(source: &str, mutants: &[Mutant], chosen: &[usize]) -> Self {
        let mut woven = Self { text: "#![allow(warnings)]".into(), ..Self::default() };
        woven.write(source, 0..source.len(), mutants, chosen);
        woven
    }

    /// What to rule out for an error that starts at this byte of the text.
    pub fn blame(&self, byte: usize) -> Option<Blame<'_>> {
        let arm = self.arms.iter().find(|(arm, _)| arm.contains(&byte));
        // Inner sites end first, so the first one found is the innermost.
        let site = || self.sites.iter().find(|(site, _)| site.contains(&byte));
        arm.map(|arm| Blame::Mutant(arm.1)).or_else(|| Some(Blame::Site(&site()?.1)))
    }

    fn write(&mut self, source: &str, part: Range<usize>, all: &[Mutant], mut chosen: &[usize]) {
        let mut done = part.start;
        while let Some(&next) = chosen.first() {
            let Mutant { site, first, is_body, .. } = &all[next];
            let here = chosen.split_off(..chosen.partition_point(|&it| all[it].first == *first));
            let inner =
                chosen.split_off(..chosen.partition_point(|&it| all[it].site.start < site.end));
            let (here, inner) = here.zip(inner).expect("both are prefixes");
            let [open, close] = if *is_body { ["{", "}"] } else { ["(", ")"] };
            // A `match` that is a statement has no semicolon, so it must stay a bare `match`.
            let is_bare = source[site.clone()].starts_with("match ");
            let [outer_open, outer_close] = if is_bare { ["", ""] } else { ["(", ")"] };

            self.text += &source[done..site.start];
            let start = self.text.len();
            self.text += outer_open;
            self.text += &format!("match tensalloc_heap::mutant::at({first}) {{ 0 => {open}");
            self.write(source, site.clone(), all, inner);
            self.text += &format!("{close},");
            for &index in here {
                let (Mutant { span, replacement, .. }, arm) = (&all[index], self.text.len());
                let (before, after) =
                    (&source[site.start..span.start], &source[span.end..site.end]);
                let choice = index - first + 1;
                self.text += &format!(" {choice} => {open}{before} {replacement} {after}{close},");
                self.arms.push((arm..self.text.len(), index));
            }
            self.text += " _ => unreachable!() }";
            self.text += outer_close;
            self.sites.push((start..self.text.len(), here.to_vec()));
            done = site.end;
        }
        self.text += &source[done..part.end];
    }
}
