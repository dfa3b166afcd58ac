//! Splits a command line as glibc's `getopt_long` does with perftest's table of options.
//!
//! clap cannot do this, since it would let cqtrace's own flags make an abbreviation ambiguous that
//! perftest accepts.

use super::options::{OPTIONS, PerftestOption};
use super::refused::REFUSED;
use crate::error::{Error, Result};

/// One of cqtrace's own long flags.
pub struct OwnFlag {
    pub name: String,
    pub takes_value: bool,
}

pub enum Argument<'a> {
    /// With its value, which is empty if it takes none.
    Perftest(&'static PerftestOption, &'a str),
    Own(&'a OwnFlag, Option<&'a str>),
    Operand(&'a str),
}

#[derive(Clone, Copy)]
enum LongOption<'a> {
    Supported(&'static PerftestOption),
    /// Its name, and the feature that it belongs to.
    Refused(&'static str, &'static str),
    Own(&'a OwnFlag),
}

/// Yields the arguments in order, so that `--help` is answered before a later mistake is seen.
pub struct Getopt<'a> {
    words: std::slice::Iter<'a, String>,
    own: &'a [OwnFlag],
    /// The short options that remain of the current word.
    cluster: &'a str,
    has_only_operands: bool,
}

/// The refused options: each one's letter if it has one, its name, and its feature.
fn refused_options() -> impl Iterator<Item = (Option<char>, &'static str, &'static str)> {
    REFUSED.iter().flat_map(|&(feature, names)| {
        names
            .split_whitespace()
            .map(move |name| match name.split_once('/') {
                Some((letter, name)) => (letter.chars().next(), name, feature),
                None => (None, name, feature),
            })
    })
}

fn refusal(spelling: &str, feature: &str) -> Error {
    Error::usage(format!(
        "{spelling} is not supported: cqtrace has no {feature}"
    ))
    .help("leave it out, or use perftest for this test")
}

fn unknown(spelling: &str) -> Error {
    Error::usage(format!("there is no option {spelling}")).help("--help lists the options")
}

impl<'a> Getopt<'a> {
    pub fn new(words: &'a [String], own: &'a [OwnFlag]) -> Self {
        Self {
            words: words.iter(),
            own,
            cluster: "",
            has_only_operands: false,
        }
    }

    /// The next word is the value, even if it starts with a dash.
    fn next_value(&mut self, spelling: &str) -> Result<&'a str> {
        let missing =
            || Error::usage(format!("{spelling} needs a value")).help("--help describes it");
        self.words.next().map(String::as_str).ok_or_else(missing)
    }

    fn short_option(&mut self, letter: char) -> Result<Argument<'a>> {
        self.cluster = &self.cluster[letter.len_utf8()..];
        let Some(option) = OPTIONS.iter().find(|option| option.short == Some(letter)) else {
            return Err(match refused_options().find(|it| it.0 == Some(letter)) {
                Some((_, name, feature)) => refusal(&format!("-{letter} (--{name})"), feature),
                None => unknown(&format!("-{letter}")),
            });
        };
        let value = match option.value_name {
            None => "",
            Some(_) if self.cluster.is_empty() => self.next_value(&format!("-{letter}"))?,
            Some(_) => std::mem::take(&mut self.cluster),
        };
        Ok(Argument::Perftest(option, value))
    }

    /// An exact name wins. Otherwise cqtrace's flags count only where none of perftest's matches.
    fn resolve(&self, given: &str) -> Result<LongOption<'a>> {
        let matching = |matches: &dyn Fn(&str) -> bool| -> [Vec<(&'a str, LongOption<'a>)>; 2] {
            let supported = OPTIONS
                .iter()
                .filter(|option| option.names().any(matches))
                .map(|option| (option.long, LongOption::Supported(option)));
            let refused = refused_options()
                .filter(|(_, name, _)| matches(name))
                .map(|(_, name, feature)| (name, LongOption::Refused(name, feature)));
            let own = (self.own.iter().filter(|flag| matches(&flag.name)))
                .map(|flag| (flag.name.as_str(), LongOption::Own(flag)));
            [supported.chain(refused).collect(), own.collect()]
        };
        let exact = matching(&|name| name == given);
        let abbreviated = matching(&|name| !given.is_empty() && name.starts_with(given));
        match exact
            .iter()
            .chain(&abbreviated)
            .find(|found| !found.is_empty())
            .map(Vec::as_slice)
        {
            None => Err(unknown(&format!("--{given}"))),
            Some([(_, only)]) => Ok(*only),
            Some(several) => {
                let names: Vec<String> = several
                    .iter()
                    .map(|(name, _)| format!("--{name}"))
                    .collect();
                Err(Error::usage(format!("--{given} is ambiguous"))
                    .help(format!("it starts each of {}", names.join(", "))))
            }
        }
    }

    fn long_option(&mut self, word: &'a str) -> Result<Argument<'a>> {
        let (given, attached) = match word.split_once('=') {
            Some((given, value)) => (given, Some(value)),
            None => (word, None),
        };
        let option = self.resolve(given)?;
        let mut value = |name: &str, takes_value: bool| match (attached, takes_value) {
            (Some(_), false) => Err(Error::usage(format!("--{name} takes no value"))
                .help("leave out the = and what follows it")),
            (None, true) => self.next_value(&format!("--{name}")).map(Some),
            _ => Ok(attached),
        };
        match option {
            LongOption::Supported(option) => {
                let value = value(option.long, option.value_name.is_some())?;
                Ok(Argument::Perftest(option, value.unwrap_or_default()))
            }
            LongOption::Refused(name, feature) => Err(refusal(&format!("--{name}"), feature)),
            LongOption::Own(flag) => Ok(Argument::Own(flag, value(&flag.name, flag.takes_value)?)),
        }
    }
}

impl<'a> Iterator for Getopt<'a> {
    type Item = Result<Argument<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(letter) = self.cluster.chars().next() {
                return Some(self.short_option(letter));
            }
            let word = self.words.next()?;
            if self.has_only_operands || word == "-" || !word.starts_with('-') {
                return Some(Ok(Argument::Operand(word)));
            }
            match word.strip_prefix("--") {
                Some("") => self.has_only_operands = true,
                Some(long) => return Some(self.long_option(long)),
                None => self.cluster = &word[1..],
            }
        }
    }
}
