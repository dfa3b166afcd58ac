//! Reads callgrind's output: instructions by function, and allocations.

use std::collections::BTreeMap;

use crate::Result;

const ALLOCATORS: [&str; 6] = [
    "malloc",
    "calloc",
    "realloc",
    "posix_memalign",
    "aligned_alloc",
    "memalign",
];

/// The function that holds cqtrace's polling loop.
pub const LOOP: &str = "poll_until_done";
const STAND_IN: &str = "fake-mlx5.so";

/// The command that counts all of a program, into `file`.
pub fn whole(file: &str) -> String {
    let options = "--fair-sched=yes --compress-strings=no --compress-pos=no";
    format!("valgrind --tool=callgrind {options} --callgrind-out-file={file}")
}

/// Counts only the instructions and calls inside [`LOOP`], into a file for each thread.
pub fn in_loop(file: &str) -> String {
    format!(
        "{} --toggle-collect=*{LOOP} --separate-threads=yes",
        whole(file)
    )
}

#[derive(Default)]
pub struct Counts {
    /// Instructions by object file and function, excluding those of callees.
    pub instructions: BTreeMap<(String, String), f64>,
    pub allocations: f64,
}

impl Counts {
    pub fn parse(text: &str) -> Result<Self> {
        if !text.contains("\npositions: line\nevents: Ir\n") {
            return Err("callgrind's columns are not the expected ones".into());
        }
        let mut counts = Self::default();
        let mut object = "";
        let mut function = "";
        let mut callee = "";
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("ob", path)) => object = path.rsplit('/').next().unwrap_or(path),
                // Recursion and symbol versions are marked after the name.
                Some(("fn", name)) => function = name.split(['\'', '@']).next().unwrap_or(name),
                Some(("cfn", name)) => callee = name.split(['\'', '@']).next().unwrap_or(name),
                Some(("calls", call)) => {
                    if ALLOCATORS.contains(&callee) {
                        counts.allocations += column(call, 0)?;
                    }
                    // Skip the callee's cost, which is also listed under its own name.
                    lines.next();
                }
                None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                    let name = if function.starts_with("0x") {
                        "(no symbol)"
                    } else {
                        function
                    };
                    *counts
                        .instructions
                        .entry((object.to_owned(), name.to_owned()))
                        .or_default() += column(line, 1)?;
                }
                _ => {}
            }
        }
        if counts.instructions.is_empty() {
            Err("callgrind counted nothing: was the loop renamed?".into())
        } else {
            Ok(counts)
        }
    }

    /// Subtracts a shorter run's counts, and divides the remaining instructions by the number of extra messages.
    pub fn per_extra_message(mut self, shorter: &Self, messages: u64) -> Self {
        for (name, count) in &shorter.instructions {
            *self.instructions.entry(name.clone()).or_default() -= count;
        }
        self.instructions
            .values_mut()
            .for_each(|count| *count /= messages as f64);
        self
    }

    /// The instructions outside the stand-in.
    pub fn own_instructions(&self) -> f64 {
        self.instructions
            .iter()
            .filter(|((object, _), _)| object != STAND_IN)
            .map(|(_, count)| count)
            .sum()
    }

    pub fn profile(&self) -> String {
        let mut functions: Vec<_> = self
            .instructions
            .iter()
            .filter(|&(_, &count)| count >= 0.05)
            .collect();
        functions.sort_by(|one, other| other.1.total_cmp(one.1));
        functions
            .iter()
            .map(|((object, function), count)| format!("{count:7.1}  {object:22}  {function}\n"))
            .collect()
    }
}

/// Parses one column of a line. Callgrind omits trailing zeros.
fn column(line: &str, index: usize) -> Result<f64> {
    Ok(line.split_whitespace().nth(index).unwrap_or("0").parse()?)
}
